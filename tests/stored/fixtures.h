// The stored models in tests/stored/format1, each with calls that eager PyTorch has answered.
#ifndef LW_TESTS_STORED_FIXTURES_H
#define LW_TESTS_STORED_FIXTURES_H

#include "tests/kernels/harness.h"

enum { MAX_CALLS = 4, MAX_INPUTS = 2 };

typedef struct call {
  lw_tensor inputs[MAX_INPUTS];
  lw_tensor expected; // in fp32
} call;

typedef struct fixture {
  const char *architecture, *format;
  const void *stored;
  size_t stored_bytes;
  size_t input_count, call_count;
  call calls[MAX_CALLS];
} fixture;

typedef struct outcome {
  double error;    // the worst call's RMS error, relative to the RMS of what was expected
  uint64_t digest; // of every output's bytes
} outcome;

// A file's bytes, which stay mapped.
const void *map_file(const char *path, size_t *bytes);

// NULL past the last. The first call reads the files, so make it before starting threads.
const fixture *fixture_at(size_t index);
#define FOR_EACH_FIXTURE(name)                                                                     \
  for (const fixture *name = fixture_at(0); (name); (name) = fixture_at((name) - fixture_at(0) + 1))
const fixture *fixture_named(const char *architecture, const char *format);

// Loads a model into a context of its own.
lw_status open_fixture(const fixture *f, const char *options, lw_model **model, lw_error *error);

// Makes the fixture's calls in order. Buffers come from `allocate`, or the stack if that is NULL.
lw_status play(const fixture *f, lw_model *model, void *(*allocate)(size_t bytes), outcome *result,
               lw_error *error);

// Opens, plays and destroys.
lw_status play_once(const fixture *f, const char *options, outcome *result, lw_error *error);

// Fails the test with the error's message.
#define assert_ok(f, status, error)                                                                \
  do {                                                                                             \
    if ((status) != LW_OK) fail_msg("%s-%s: %s", (f)->architecture, (f)->format, (error).message); \
  } while (0)

#endif
