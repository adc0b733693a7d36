#include "base/machine.h"

#include <cpuinfo.h>
#include <pthread.h>
#include <time.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "base/accelerate.h"
#include "base/apple.h"
#include "base/tensor.h"
#include "base/unlisted.h"

static size_t share_of(const struct cpuinfo_cache *cache) {
  if (!cache) return 0;
  const uint32_t threads_per_core = LW_MAX(cpuinfo_get_core(0)->processor_count, 1);
  return cache->size / LW_MAX(cache->processor_count / threads_per_core, 1);
}

// cpuinfo may also start with no cores, if it can parse none.
bool lw_machine_is_listed(void) { return cpuinfo_initialize() && cpuinfo_get_cores_count() > 0; }

static lw_identity identity;

static void identify(void) {
  if (!lw_machine_is_listed()) {
    identity = lw_identify_unlisted();
    return;
  }
  const struct cpuinfo_processor *first = cpuinfo_get_processor(0);
  identity = (lw_identity){.vendor = first->core->vendor,
                           .l1_bytes = share_of(first->cache.l1d),
                           .l2_bytes = share_of(first->cache.l2),
                           .l3_bytes = share_of(first->cache.l3)};
  memcpy(identity.name, cpuinfo_get_package(0)->name, sizeof identity.name);
}

// Only for a CPU with SME, whose microkernels are written for one length of vector.
static size_t streaming_bytes(void) {
#ifdef __aarch64__
  register size_t bytes __asm__("x0");
  __asm__ volatile(".inst 0x04BF5820" : "=r"(bytes)); // rdsvl x0, #1
  return bytes;
#else
  return 0;
#endif
}

static uint32_t generation = 1; // changes only in a new child, which has one thread
static bool watches_forks;

static void count_fork(void) { generation++; }

static void start(void) {
  identify();
  watches_forks = pthread_atfork(NULL, NULL, count_fork) == 0;
}

uint32_t lw_machine_process(void) { return generation; }

lw_status lw_machine_detect(lw_cpu *cpu, lw_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (pthread_once(&once, start) != 0 || !watches_forks) return lw_no_memory(error);
  const enum cpuinfo_vendor vendor = identity.vendor;
  *cpu = (lw_cpu){.vendor = vendor == cpuinfo_vendor_amd     ? LW_AMD
                            : vendor == cpuinfo_vendor_intel ? LW_INTEL
                            : vendor == cpuinfo_vendor_apple ? LW_APPLE
                                                             : LW_OTHER_VENDOR};
#define X86(name) cpuinfo_has_x86_##name()
#define ARM(name) cpuinfo_has_arm_##name()
#define DETECT(feature, name, found) cpu->has |= (found) ? (feature) : 0;
  LW_FEATURES(DETECT)
#ifdef LW_SIMDE
  if (lw_cpu_has(cpu, LW_CPU_AVX2))
    cpu->has |= LW_CPU_AVX512 | LW_CPU_AVX_VNNI | LW_CPU_AVX512_VNNI | LW_CPU_BF16 | LW_CPU_AMX;
#endif
  cpu->use = cpu->has;
  cpu->l1_bytes = identity.l1_bytes ? identity.l1_bytes : 32 << 10;
  cpu->l2_bytes = identity.l2_bytes ? identity.l2_bytes : 256 << 10;
  cpu->l3_bytes = identity.l3_bytes ? identity.l3_bytes : cpu->l2_bytes;
#if defined(__APPLE__) && defined(__aarch64__)
  lw_apple_describe(sysctlbyname, cpu);
#endif
  return LW_OK;
}

static bool may_use_amx;

// The permission holds for every thread, and for the children of fork().
static void request_amx(void) {
#if defined(LW_SIMDE)
  may_use_amx = true;
#elif defined(__linux__) && defined(__x86_64__)
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; // which older headers lack
  may_use_amx = syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
#endif
}

lw_features lw_machine_request(lw_features wanted) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!(wanted & LW_CPU_AMX)) return 0;
  return pthread_once(&once, request_amx) == 0 && may_use_amx ? 0 : LW_CPU_AMX;
}

const char *lw_machine_name(void) { return *identity.name ? identity.name : "unnamed"; }

uint64_t lw_machine_nanoseconds(void) {
  struct timespec now;
  (void)clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}
