// Identifying the CPU where Linux does not list it in /proc and sysfs, as on AWS Lambda or in a
// chroot. cpuinfo refuses to start there, but its decoders of CPUID and of the hwcaps need no file.
#ifndef LW_BASE_UNLISTED_H
#define LW_BASE_UNLISTED_H

#include <cpuinfo.h>
#include <stddef.h>

typedef struct lw_identity {
  enum cpuinfo_vendor vendor;
  char name[CPUINFO_PACKAGE_NAME_MAX];
  size_t l1_bytes, l2_bytes, l3_bytes; // one core's share, or zero if it is unknown
} lw_identity;

// Also makes the cpuinfo_has_* functions work, so no other thread may be calling those.
lw_identity lw_identify_unlisted(void);

#endif
