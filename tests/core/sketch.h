// Shorthands for building and running small graphs. Each fails the test if the call does.
#ifndef LW_TESTS_CORE_SKETCH_H
#define LW_TESTS_CORE_SKETCH_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/tensor.h"

// The message of the latest call that was given it.
extern lw_error sketch_error;

#define SUCCEEDS(call) sketch_expect(call, LW_OK, "")
#define FAILS(call, status, words) sketch_expect(call, status, words)
void sketch_expect(lw_status got, lw_status status, const char *words);

#define ARRAY(type, ...) ((type[]){__VA_ARGS__})
#define COUNT(type, ...) LW_COUNT_OF(ARRAY(type, __VA_ARGS__))
#define DIMS(...) (int32_t)COUNT(int64_t, __VA_ARGS__), ARRAY(int64_t, __VA_ARGS__)
#define VALUES(...) ARRAY(lw_value, __VA_ARGS__), COUNT(lw_value, __VA_ARGS__)
#define ATTRS(...) ARRAY(lw_attr, __VA_ARGS__), COUNT(lw_attr, __VA_ARGS__)
#define NO_ATTRS NULL, 0
#define FN(function) {.name = "fn", .text = (function)}
#define INTS(key, ...)                                                                             \
  {.name = (key), .ints = ARRAY(int64_t, __VA_ARGS__), .count = COUNT(int64_t, __VA_ARGS__)}

lw_graph *sketch_graph(void);
lw_size sketch_symbol(lw_graph *graph, int64_t min, int64_t max);
lw_value sketch_input(lw_graph *graph, lw_dtype dtype, int32_t rank, const lw_size *dims);
lw_value sketch_constant(lw_graph *graph, const float *data, int32_t rank, const int64_t *dims);
lw_value sketch_node(lw_graph *graph, const char *op, const lw_value *inputs, size_t input_count,
                     const lw_attr *attrs, size_t attr_count);
lw_value sketch_binary(lw_graph *graph, const char *fn, lw_value a, lw_value b);
void sketch_output(lw_graph *graph, lw_value value);

typedef struct sketch_store {
  char bytes[8192];
  size_t size;
} sketch_store;

// Writes a stored graph's bytes to the sketch_store `user`.
bool sketch_append(void *user, const void *data, size_t bytes);

// In a context of its own. Destroys the graph.
lw_model *sketch_model(lw_graph *graph, const char *options);

lw_tensor sketch_tensor(void *data, lw_dtype dtype, int32_t rank, const int64_t *dims);

// Runs a model of one fp32 output, and requires exactly these elements.
#define GIVES(model, inputs, count, ...)                                                           \
  sketch_gives(model, inputs, count, ARRAY(float, __VA_ARGS__), COUNT(float, __VA_ARGS__))
void sketch_gives(lw_model *model, const lw_tensor *inputs, size_t input_count, const float *wanted,
                  size_t count);

#endif
