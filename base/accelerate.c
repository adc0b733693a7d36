#include "base/accelerate.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/machine.h"

#if defined(__APPLE__) && defined(__aarch64__)
#include <dlfcn.h>
#include <sys/sysctl.h>
#include <unistd.h>

static void *open_library(void) {
  // The fork may have come before this library was loaded. Only exec sets this flag.
  struct kinfo_proc self = {0};
  size_t size = sizeof self;
  if (sysctl((int[]){CTL_KERN, KERN_PROC, KERN_PROC_PID, getpid()}, 4, &self, &size, NULL, 0) ==
          0 &&
      !(self.kp_proc.p_flag & P_EXEC))
    return NULL;
  return dlopen("/System/Library/Frameworks/Accelerate.framework/Accelerate",
                RTLD_LAZY | RTLD_LOCAL);
}
#define FIND(library, name) dlsym(library, name)
#elif defined(LW_BLAS_STAND_IN)
#include <dlfcn.h>

// Only in the tests' build, and only for those that ask.
static void *open_library(void) {
  const char *name = getenv("LW_BLAS_STAND_IN");
  return name ? dlopen(name, RTLD_LAZY | RTLD_LOCAL) : NULL;
}
#define FIND(library, name) dlsym(library, name)
#else
static void *open_library(void) { return NULL; }
#define FIND(library, name) NULL
#endif

enum { ROW_MAJOR = 101, NOT_TRANSPOSED = 111, SINGLE_THREADED = 1 };

static struct {
  uint32_t process; // in which it may be used, or zero
  void (*sgemm)(int order, int a_form, int b_form, int m, int n, int k, float alpha, const float *a,
                int a_stride, const float *b, int b_stride, float beta, float *c, int c_stride);
  // From macOS 15 on. The setting is the calling thread's own.
  unsigned (*get_threading)(void);
  int (*set_threading)(unsigned threading);
} blas;

void lw_accelerate_sgemm(size_t m, size_t n, size_t k, const float *a, size_t a_stride,
                         const float *b, size_t b_stride, float *c, size_t c_stride) {
  // Our threads already have the cores.
  const bool can_set = blas.get_threading && blas.set_threading;
  const unsigned threading = can_set ? blas.get_threading() : SINGLE_THREADED;
  if (threading != SINGLE_THREADED) (void)blas.set_threading(SINGLE_THREADED);
  blas.sgemm(ROW_MAJOR, NOT_TRANSPOSED, NOT_TRANSPOSED, (int)m, (int)n, (int)k, 1, a, (int)a_stride,
             b, (int)b_stride, 1, c, (int)c_stride);
  if (threading != SINGLE_THREADED) (void)blas.set_threading(threading);
}

// A BLAS may skip the terms that have a zero, and so lose a NaN. One row may take another path.
static bool multiplies_zeros(void) {
  enum { SIDE = 32, COUNT = SIDE * SIDE };
  float zeros[COUNT] = {0}, nans[COUNT];
  for (size_t i = 0; i < COUNT; i++) nans[i] = NAN;
  for (int trial = 0; trial < 4; trial++) {
    const size_t m = trial < 2 ? 1 : SIDE;
    float c[COUNT] = {0};
    lw_accelerate_sgemm(m, SIDE, SIDE, trial % 2 ? zeros : nans, SIDE, trial % 2 ? nans : zeros,
                        SIDE, c, SIDE);
    for (size_t i = 0; i < m * SIDE; i++)
      if (!isnan(c[i])) return false;
  }
  return true;
}

static void load(void) {
  void *library = open_library();
  if (!library) return;
  blas.sgemm = (__typeof__(blas.sgemm))FIND(library, "cblas_sgemm");
  blas.get_threading = (__typeof__(blas.get_threading))FIND(library, "BLASGetThreading");
  blas.set_threading = (__typeof__(blas.set_threading))FIND(library, "BLASSetThreading");
  if (blas.sgemm && multiplies_zeros()) blas.process = lw_machine_process();
}

bool lw_has_accelerate(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  return pthread_once(&once, load) == 0 && blas.process == lw_machine_process();
}
