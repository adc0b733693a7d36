// Linked into every test and fuzzer that makes models. With nothing timed at load, they get the
// policy's engines on any CPU or emulator, and leave the user's cache alone.
#include <stdlib.h>

__attribute__((constructor)) static void turn_tuning_off(void) {
  (void)setenv("LANEWISE_TUNING", "off", 0);
}
