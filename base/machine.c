#include "base/machine.h"

#include <cpuinfo.h>
#include <pthread.h>
#include <time.h>

#include "base/accelerate.h"
#include "base/tensor.h"

static size_t share_of(const struct cpuinfo_cache *cache, size_t otherwise) {
  if (!cache || !cache->size) return otherwise;
  const uint32_t threads_per_core = LW_MAX(cpuinfo_get_core(0)->processor_count, 1);
  return cache->size / LW_MAX(cache->processor_count / threads_per_core, 1);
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
static void watch_forks(void) { watches_forks = pthread_atfork(NULL, NULL, count_fork) == 0; }

uint32_t lw_machine_process(void) { return generation; }

lw_status lw_machine_detect(lw_cpu *cpu, lw_error *error) {
  if (!cpuinfo_initialize()) return lw_fail(error, LW_UNSUPPORTED, "the CPU cannot be identified");
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (pthread_once(&once, watch_forks) != 0 || !watches_forks) return lw_no_memory(error);
  const enum cpuinfo_vendor vendor = cpuinfo_get_core(0)->vendor;
  *cpu = (lw_cpu){.vendor = vendor == cpuinfo_vendor_amd     ? LW_AMD
                            : vendor == cpuinfo_vendor_intel ? LW_INTEL
                            : vendor == cpuinfo_vendor_apple ? LW_APPLE
                                                             : LW_OTHER_VENDOR};
#define X86(name) cpuinfo_has_x86_##name()
#define ARM(name) cpuinfo_has_arm_##name()
#define DETECT(feature, name, found) cpu->has |= (found) ? (feature) : 0;
  LW_FEATURES(DETECT)
  cpu->use = cpu->has;
  const struct cpuinfo_processor *first = cpuinfo_get_processor(0);
  cpu->l1_bytes = share_of(first->cache.l1d, 32 << 10);
  cpu->l2_bytes = share_of(first->cache.l2, 256 << 10);
  cpu->l3_bytes = share_of(first->cache.l3, cpu->l2_bytes);
  return LW_OK;
}

const char *lw_machine_name(void) {
  const char *name = cpuinfo_get_package(0)->name;
  return *name ? name : "unnamed";
}

uint64_t lw_machine_nanoseconds(void) {
  struct timespec now;
  (void)clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}
