// libFuzzer's entry, for stored graphs or, with FUZZ_RECIPES, for recipes.
#include "tests/fuzz/exercise.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
#ifdef FUZZ_RECIPES
  exercise_recipe(data, bytes);
#else
  exercise_stored(data, bytes);
#endif
  return 0;
}
