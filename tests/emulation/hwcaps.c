// Linked into programs that run under qemu, so that its CPU can seem to have fewer features.
// HIDDEN_HWCAP and HIDDEN_HWCAP2 are the bits to clear.
#include <stdlib.h>
#include <sys/auxv.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): glibc's other name
unsigned long __getauxval(unsigned long type);

__attribute__((visibility("default"))) unsigned long getauxval(unsigned long type) {
  const char *hidden = type == AT_HWCAP    ? getenv("HIDDEN_HWCAP")
                       : type == AT_HWCAP2 ? getenv("HIDDEN_HWCAP2")
                                           : NULL;
  return __getauxval(type) & ~(hidden ? strtoul(hidden, NULL, 0) : 0);
}
