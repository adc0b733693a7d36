// libFuzzer's entry, for stored graphs or, with FUZZ_RECIPES, for recipes.
#include "tests/fuzz/exercise.h"

#ifdef FUZZ_RECIPES

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
  exercise_recipe(data, bytes);
  return 0;
}

#else

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
  exercise_stored(data, bytes);
  return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t most);

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most, unsigned seed) {
  // Most mutations keep the length, because a shifted structure is simply malformed.
  if (seed % 4) return LLVMFuzzerMutate(data, bytes, seed % 4 == 1 || !bytes ? most : bytes);
  resize_stored(data, bytes, seed);
  return bytes;
}

#endif
