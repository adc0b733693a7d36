#include "base/cores.h"

static size_t all_cores(void) { return lw_machine_is_listed() ? cpuinfo_get_cores_count() : 1; }

#if defined(__APPLE__)
#include <sys/sysctl.h>

#include "base/apple.h"

size_t lw_machine_cores(void) {
  const size_t cores = lw_apple_cores(sysctlbyname);
  return cores ? cores : all_cores();
}

#elif defined(__linux__)
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static bool is_little(enum cpuinfo_uarch uarch) {
  return uarch == cpuinfo_uarch_cortex_a53 || uarch == cpuinfo_uarch_cortex_a55r0 ||
         uarch == cpuinfo_uarch_cortex_a55 || uarch == cpuinfo_uarch_cortex_a510 ||
         uarch == cpuinfo_uarch_cortex_a520 || uarch == cpuinfo_uarch_icestorm ||
         uarch == cpuinfo_uarch_blizzard;
}

static bool is_listed(const char *list, long id) {
  for (char *end;; list = end + 1) {
    const long first = strtol(list, &end, 10);
    if (end == list) return false;
    const long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
    if (id >= first && id <= last) return true;
    if (*end != ',') return false;
  }
}

size_t lw_count_cores(const struct cpuinfo_processor *processors, size_t count,
                      const cpu_set_t *allowed, const char *atoms) {
  size_t usable = 0;
  size_t fast = 0;
  const struct cpuinfo_core *counted = NULL; // a core's processors are next to each other
  for (const struct cpuinfo_processor *p = processors; p < processors + count; p++) {
    if (p->core == counted || !CPU_ISSET(p->linux_id, allowed)) continue;
    counted = p->core;
    usable++;
    fast += !is_little(p->core->uarch) && !is_listed(atoms, p->linux_id);
  }
  if (fast) return fast;
  return usable ? usable : 1;
}

size_t lw_machine_cores(void) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return all_cores();
  if (!lw_machine_is_listed()) return (size_t)CPU_COUNT(&allowed);
  // On x86-64, cpuinfo takes every core to be like the one that it ran on.
  char atoms[128] = "";
  const int file = open("/sys/devices/cpu_atom/cpus", O_RDONLY | O_CLOEXEC);
  if (file >= 0) {
    if (read(file, atoms, sizeof atoms - 1) < 0) atoms[0] = 0;
    close(file);
  }
  return lw_count_cores(cpuinfo_get_processors(), cpuinfo_get_processors_count(), &allowed, atoms);
}

#else

size_t lw_machine_cores(void) { return all_cores(); }

#endif
