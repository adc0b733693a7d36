#include "base/unlisted.h"

// The headers that follow are internal to the pinned cpuinfo.
#if defined(__x86_64__)
#include <x86/api.h>

static size_t share_of(const struct cpuinfo_x86_cache *cache, uint32_t thread_bits) {
  return cache->size >> (cache->apic_bits > thread_bits ? cache->apic_bits - thread_bits : 0);
}

lw_identity lw_identify_unlisted(void) {
  struct cpuinfo_x86_processor processor = {0};
  cpuinfo_x86_init_processor(&processor);
  const uint32_t thread_bits = processor.topology.thread_bits_length;
  lw_identity identity = {.vendor = processor.vendor,
                          .l1_bytes = share_of(&processor.cache.l1d, thread_bits),
                          .l2_bytes = share_of(&processor.cache.l2, thread_bits),
                          .l3_bytes = share_of(&processor.cache.l3, thread_bits)};
  char brand[CPUINFO_PACKAGE_NAME_MAX];
  (void)cpuinfo_x86_normalize_brand_string(processor.brand_string, brand);
  (void)cpuinfo_x86_format_package_name(processor.vendor, brand, identity.name);
  return identity;
}

#elif defined(__linux__)
#include <arm/linux/api.h>
#include <sys/auxv.h>

lw_identity lw_identify_unlisted(void) {
  uint32_t hwcap;
  uint64_t hwcap2, midr = 0;
  cpuinfo_arm_linux_hwcap_from_getauxval(&hwcap, &hwcap2);
  if (hwcap & HWCAP_CPUID) __asm__ volatile("mrs %0, midr_el1" : "=r"(midr));
  const struct cpuinfo_arm_chipset chipset = {0};
  cpuinfo_arm64_linux_decode_isa_from_proc_cpuinfo(hwcap, hwcap2, (uint32_t)midr, &chipset,
                                                   &cpuinfo_isa);
  lw_identity identity = {0};
  enum cpuinfo_uarch uarch = cpuinfo_uarch_unknown;
  cpuinfo_arm_decode_vendor_uarch((uint32_t)midr, &identity.vendor, &uarch);
  // As for a cluster of one core. How many share the L3 cache is unknown.
  struct cpuinfo_cache l1i = {0}, l1d = {0}, l2 = {0}, l3 = {0};
  cpuinfo_arm_decode_cache(uarch, 1, (uint32_t)midr, &chipset, 0, 8, &l1i, &l1d, &l2, &l3);
  identity.l1_bytes = l1d.size;
  identity.l2_bytes = l2.size;
  return identity;
}

#else

lw_identity lw_identify_unlisted(void) { return (lw_identity){0}; }

#endif
