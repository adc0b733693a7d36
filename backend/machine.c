#include "backend/machine.h"

#include <cpuinfo.h>
#include <time.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sched.h>
#endif

#include "graph/tensor.h"

static size_t share_of(const struct cpuinfo_cache *cache, size_t otherwise) {
  if (!cache || !cache->size) return otherwise;
  const uint32_t threads_per_core = LW_MAX(cpuinfo_get_core(0)->processor_count, 1);
  return cache->size / LW_MAX(cache->processor_count / threads_per_core, 1);
}

lw_status lw_machine_detect(lw_cpu *cpu, lw_error *error) {
  if (!cpuinfo_initialize()) return lw_fail(error, LW_UNSUPPORTED, "the CPU cannot be identified");
  *cpu = (lw_cpu){.isa = LW_SCALAR};
#if defined(__x86_64__)
  cpu->fp16 = cpuinfo_has_x86_avx2() && cpuinfo_has_x86_fma3() && cpuinfo_has_x86_f16c();
  if (cpu->fp16) cpu->isa = LW_AVX2;
  if (cpu->fp16 && cpuinfo_has_x86_avx512f() && cpuinfo_has_x86_avx512bw() &&
      cpuinfo_has_x86_avx512dq() && cpuinfo_has_x86_avx512vl())
    cpu->isa = LW_AVX512;
  cpu->int8_dot = cpu->isa == LW_AVX512 && cpuinfo_has_x86_avx512vnni();
  cpu->free_fp16_loads = cpuinfo_get_core(0)->vendor == cpuinfo_vendor_amd;
  cpu->fp16_arithmetic = cpuinfo_has_x86_avx512fp16();
#elif defined(__aarch64__)
  cpu->isa = LW_NEON;
  cpu->arm = true;
  cpu->int8_dot = cpuinfo_has_arm_neon_dot();
  cpu->fp16 = cpu->fp16_arithmetic = cpuinfo_has_arm_neon_fp16_arith();
#endif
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

#if defined(__APPLE__)

size_t lw_machine_cores(void) {
  int cores = 0;
  size_t size = sizeof cores;
  const bool known = sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, NULL, 0) == 0;
  return known && cores > 0 ? (size_t)cores : cpuinfo_get_cores_count();
}

#elif defined(__linux__)

static bool is_efficiency_core(const struct cpuinfo_core *core) {
  return core->uarch == cpuinfo_uarch_cortex_a53 || core->uarch == cpuinfo_uarch_cortex_a55r0 ||
         core->uarch == cpuinfo_uarch_cortex_a55 || core->uarch == cpuinfo_uarch_cortex_a510 ||
         core->uarch == cpuinfo_uarch_icestorm || core->uarch == cpuinfo_uarch_blizzard;
}

size_t lw_machine_cores(void) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cpuinfo_get_cores_count();
  size_t usable = 0;
  size_t fast = 0;
  for (uint32_t i = 0; i < cpuinfo_get_cores_count(); i++) {
    const struct cpuinfo_core *core = cpuinfo_get_core(i);
    bool mine = false;
    for (uint32_t k = 0; k < core->processor_count; k++)
      mine |= CPU_ISSET(cpuinfo_get_processor(core->processor_start + k)->linux_id, &allowed) != 0;
    usable += mine;
    fast += mine && !is_efficiency_core(core);
  }
  return fast ? fast : LW_MAX(usable, 1);
}

#else

size_t lw_machine_cores(void) { return cpuinfo_get_cores_count(); }

#endif

uint64_t lw_machine_nanoseconds(void) {
  struct timespec now;
  (void)clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}
