// A seeded part of what `make fuzz` does, and a replay of its finds. Best run by `make test-asan`.
#include <glob.h>
#include <stdlib.h>

#include "base/attrs.h"
#include "tests/fuzz/exercise.h"
#include "tests/stored/fixtures.h"

// Gives the share of the folder's files that ran.
static double replay(const char *pattern) {
  glob_t files;
  if (glob(pattern, 0, NULL, &files) != 0) fail_msg("there is nothing in %s", pattern);
  double ran = 0;
  for (size_t i = 0; i < files.gl_pathc; i++) {
    const char *path = files.gl_pathv[i];
    print_message("%s\n", path);
    size_t bytes;
    const void *data = map_file(path, &bytes);
    ran += (strstr(path, "/recipe-") ? exercise_recipe : exercise_stored)(data, bytes) == LW_OK;
  }
  const double share = ran / (double)files.gl_pathc;
  globfree(&files);
  return share;
}

// Any status will do: the test is that of the sanitizers.
static void finds_stay_fixed(void **state) {
  (void)state;
  replay("tests/fuzz/finds/*");
}

static void seeds_still_run(void **state) {
  (void)state;
  assert_true(replay("tests/fuzz/seeds/*") > 0.9);
}

static void every_truncation_is_refused(void **state) {
  (void)state;
  const fixture *f = fixture_named("cnn", "int8");
  for (size_t bytes = 0; bytes < f->stored_bytes; bytes += 1 + bytes / 256) {
    lw_graph *graph;
    const void *part = memcpy(guarded(bytes), f->stored, bytes);
    assert_int_equal(lw_graph_load(part, bytes, NULL, &graph, NULL), LW_DAMAGED);
    release_guarded();
  }
}

static stored_graph seed_of(const fixture *f) {
  lw_graph *graph;
  stored_graph seed;
  assert_int_equal(lw_graph_load(f->stored, f->stored_bytes, NULL, &graph, NULL), LW_OK);
  assert_int_equal(store_without_weights(graph, true, &seed), LW_OK);
  lw_graph_destroy(graph);
  return seed;
}

// Or the fuzzer's seeds would lead nowhere.
static void models_run_on_made_up_weights(void **state) {
  (void)state;
  FOR_EACH_FIXTURE (f) {
    stored_graph seed = seed_of(f);
    assert_int_equal(exercise_stored(seed.data, seed.bytes), LW_OK);
    free(seed.data);
  }
}

static void changed_bytes_give_a_result_or_an_error(void **state) {
  (void)state;
  size_t ran = 0, refused = 0;
  FOR_EACH_FIXTURE (f) {
    stored_graph seed = seed_of(f);
    for (int round = 0; round < 40; round++) {
      uint8_t *byte = seed.data + random_bits() % seed.bytes, original = *byte;
      *byte ^= 1 << random_bits() % 8;
      *(exercise_stored(seed.data, seed.bytes) == LW_OK ? &ran : &refused) += 1;
      *byte = original;
    }
    free(seed.data);
  }
  assert_true(ran > 0 && refused > 0);
}

static void odd_graphs_give_a_result_or_an_error(void **state) {
  (void)state;
  enum { ROUNDS = 1000 };
  size_t ran = 0;
  for (int round = 0; round < ROUNDS; round++) {
    uint8_t recipe[13];
    for (size_t i = 0; i < sizeof recipe; i++) recipe[i] = (uint8_t)random_bits();
    ran += exercise_recipe(recipe, 4 + round % 10) == LW_OK;
  }
  assert_in_range(ran, ROUNDS / 2, ROUNDS);
}

// A recipe's first byte is its op, less one.
static void bodies_and_recurrent_layers_run_and_bear_damage(void **state) {
  (void)state;
  static const lw_op ops[] = {LW_OP_IF, LW_OP_WHILE, LW_OP_FOR, LW_OP_RECURRENT};
  for (size_t i = 0; i < LW_COUNT_OF(ops); i++) {
    size_t ran = 0, refused = 0;
    for (uint8_t seed = 0; seed < 12; seed++) {
      stored_graph stored;
      assert_int_equal(store_recipe((uint8_t[]){ops[i] - 1, seed, 0, 0}, 4, &stored), LW_OK);
      ran += exercise_stored(stored.data, stored.bytes) == LW_OK;
      for (int round = 0; round < 20; round++) {
        uint8_t *byte = stored.data + random_bits() % stored.bytes, original = *byte;
        *byte ^= 1 << random_bits() % 8;
        refused += exercise_stored(stored.data, stored.bytes) != LW_OK;
        *byte = original;
      }
      free(stored.data);
    }
    assert_true(ran >= 6 && refused > 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(finds_stay_fixed),
      cmocka_unit_test(seeds_still_run),
      cmocka_unit_test(every_truncation_is_refused),
      cmocka_unit_test(models_run_on_made_up_weights),
      cmocka_unit_test(changed_bytes_give_a_result_or_an_error),
      cmocka_unit_test(bodies_and_recurrent_layers_run_and_bear_damage),
      cmocka_unit_test(odd_graphs_give_a_result_or_an_error),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
