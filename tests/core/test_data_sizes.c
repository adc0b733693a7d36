// Sizes that depend on data: what follows from them, how they are planned, and what is refused.
#include <math.h>

#include "backend/model.h"
#include "tests/core/sketch.h"

static lw_size data_size(lw_graph *g, lw_size min, lw_size max) {
  lw_size size;
  SUCCEEDS(lw_graph_add_size(g, "data", min, max, &size, &sketch_error));
  return size;
}

static lw_value sum(lw_graph *g, lw_value x) {
  const lw_value total = sketch_node(g, "reduce", VALUES(x), ATTRS(FN("sum"), INTS("axes", 0)));
  return sketch_node(g, "reshape", VALUES(total), ATTRS({.name = "shape"}));
}

static void set_size(lw_graph *g, lw_value number, lw_size size) {
  sketch_node(g, "set_size", VALUES(number), ATTRS(INTS("size", size)));
}

// x[x > limit], of which there may be `most`.
static lw_value above(lw_graph *g, lw_value x, lw_value limit, lw_size most, lw_size *count) {
  const lw_value chosen = sketch_binary(g, "gt", x, limit);
  *count = data_size(g, 0, most);
  set_size(g, sum(g, sketch_node(g, "cast", VALUES(chosen), ATTRS(INTS("dtype", LW_I64)))), *count);
  lw_value places = sketch_node(g, "nonzero", VALUES(chosen), ATTRS(INTS("size", *count)));
  places = sketch_node(g, "reshape", VALUES(places), ATTRS(INTS("shape", *count)));
  return sketch_node(g, "index", VALUES(x, places), ATTRS(INTS("axis", 0)));
}

// With y = 2x and z = y[y > a]: the sum of z[z > b], plus y. So y outlives two changes of segment.
static void later_sizes_follow(void **state) {
  (void)state;
  enum { MOST = 3000 };
  static sketch_store stored;
  lw_graph *g = sketch_graph();
  lw_size n = sketch_symbol(g, 0, MOST), first, second;
  const lw_value x = sketch_input(g, LW_F32, DIMS(n)), y = sketch_binary(g, "add", x, x);
  const lw_value z = above(g, y, sketch_input(g, LW_F32, 0, NULL), n, &first);
  const lw_value w = above(g, z, sketch_input(g, LW_F32, 0, NULL), first, &second);
  sketch_output(g, sketch_binary(g, "add", y, sum(g, w)));
  sketch_output(g, y);
  SUCCEEDS(lw_graph_save(g, &(lw_writer){sizeof(lw_writer), &stored, sketch_append, NULL},
                         &sketch_error));
  lw_graph_destroy(g);

  static const char *const options[] = {NULL, "engines=xnnpack,fallback", "engines=fallback"};
  // The length, a and b. The arena grows in each segment, and the last call repeats an earlier one.
  static const int calls[][3] = {{9, 4, 8},      {MOST, 99, 0}, {MOST, 10, 99}, {MOST, 10, 12},
                                 {MOST, -1, -1}, {0, 0, 0},     {MOST, 10, 12}, {MOST, 10, 12}};
  static float xs[MOST], results[2][MOST];
  for (size_t i = 0; i < MOST; i++) xs[i] = (float)(i * 7 % 11);
  for (size_t option = 0; option < LW_COUNT_OF(options); option++) {
    SUCCEEDS(lw_graph_load(stored.bytes, stored.size, NULL, &g, &sketch_error));
    lw_model *model = sketch_model(g, options[option]);
    assert_int_equal(model->segment_count, 3);
    for (size_t call = 0; call < LW_COUNT_OF(calls); call++) {
      const int count = calls[call][0];
      float a = (float)calls[call][1], b = (float)calls[call][2], total = 0;
      const lw_tensor inputs[] = {sketch_tensor(xs, LW_F32, DIMS(count)),
                                  sketch_tensor(&a, LW_F32, 0, NULL),
                                  sketch_tensor(&b, LW_F32, 0, NULL)};
      const lw_tensor outputs[] = {sketch_tensor(results[0], LW_F32, DIMS(count)),
                                   sketch_tensor(results[1], LW_F32, DIMS(count))};
      const char *arena = model->plan.arena;
      SUCCEEDS(lw_model_run(model, inputs, 3, outputs, 2, &sketch_error));
      if (call >= 5) assert_ptr_equal(model->plan.arena, arena);
      for (int i = 0; i < count; i++) total += 2 * xs[i] > fmaxf(a, b) ? 2 * xs[i] : 0;
      for (int i = 0; i < count; i++)
        assert_true(results[0][i] == 2 * xs[i] + total && results[1][i] == 2 * xs[i]);
    }
    lw_model_destroy(model);
  }
}

static void nonzero_lists_places_and_fills_up(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(2, 3));
  const lw_value places = sketch_node(g, "nonzero", VALUES(x), ATTRS(INTS("size", 3)));
  sketch_output(g, sketch_node(g, "cast", VALUES(places), ATTRS(INTS("dtype", LW_F32))));
  lw_model *model = sketch_model(g, NULL);
  lw_tensor input = sketch_tensor(ARRAY(float, -0.0F, 0, NAN, 2, 0, 0), LW_F32, DIMS(2, 3));
  GIVES(model, &input, 1, 0, 2, 1, 0, -1, -1);
  input.data = ARRAY(float, 0, 1, 1, 0, 1, 1);
  GIVES(model, &input, 1, 0, 1, 0, 2, 1, 1);
  lw_model_destroy(model);
}

typedef struct room {
  int64_t places[12];
  float doubled[6];
  int64_t capacity, rows;
  bool by_columns;
} room;

static bool give_room(void *user, size_t index, lw_tensor *output) {
  room *r = user;
  output->data = index ? (void *)r->doubled : r->places;
  if (index) return true;
  r->rows = output->dims[0];
  output->strided = r->by_columns;
  output->strides[0] = 1;
  output->strides[1] = r->rows;
  return r->rows <= r->capacity;
}

static void the_caller_allocates_outputs_once_their_sizes_are_known(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(2, 3)), doubled = sketch_binary(g, "add", x, x);
  sketch_output(g, sketch_node(g, "argwhere", VALUES(x), NULL, 0));
  sketch_output(g, doubled);
  lw_model *model = sketch_model(g, NULL);
  float xs[6] = {0};
  const lw_tensor input = sketch_tensor(xs, LW_F32, DIMS(2, 3));
  lw_tensor outputs[2] = {0};
  FAILS(lw_model_infer(model, &input, 1, outputs, 2, &sketch_error), LW_UNSUPPORTED, "_allocating");
  FAILS(lw_model_run(model, &input, 1, outputs, 2, &sketch_error), LW_UNSUPPORTED, "_allocating");
  // Each pattern of zeros twice, so that the strides change while the sizes stay.
  for (unsigned call = 0; call < 2 << 6; call++) {
    room r = {.capacity = 4, .by_columns = call % 2};
    for (unsigned i = 0; i < 6; i++) xs[i] = (float)(call >> (i + 1) & 1);
    const lw_status status =
        lw_model_run_allocating(model, &input, 1, give_room, &r, &sketch_error);
    assert_int_equal(r.rows, __builtin_popcount(call / 2));
    if (r.rows > r.capacity) {
      FAILS(status, LW_NO_MEMORY, "no room for output 0");
      continue;
    }
    SUCCEEDS(status);
    for (int64_t i = 0, row = 0; i < 6; i++) {
      assert_true(r.doubled[i] == 2 * xs[i]);
      if (xs[i] == 0) continue;
      assert_int_equal(r.places[r.by_columns ? row : 2 * row], i / 3);
      assert_int_equal(r.places[r.by_columns ? r.rows + row : 2 * row + 1], i % 3);
      row++;
    }
  }
  lw_model_destroy(model);
}

static void bounds_and_guards_are_checked(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_size count = data_size(g, 1, 9);
  const lw_value x = sketch_input(g, LW_F32, DIMS(4));
  set_size(g, sketch_input(g, LW_I32, 0, NULL), count);
  sketch_output(
      g, sum(g, sketch_node(g, "slice", VALUES(x),
                            ATTRS(INTS("axis", 0), INTS("start", 0), INTS("length", count)))));
  lw_model *model = sketch_model(g, NULL);
  int32_t length = 3;
  const lw_tensor inputs[] = {sketch_tensor(ARRAY(float, 1, 2, 4, 8), LW_F32, DIMS(4)),
                              sketch_tensor(&length, LW_I32, 0, NULL)};
  const lw_tensor output = sketch_tensor(&(float){0}, LW_F32, 0, NULL);
  GIVES(model, inputs, 2, 7);
  length = 10;
  FAILS(lw_model_run(model, inputs, 2, &output, 1, &sketch_error), LW_BAD_DATA,
        "a size of 10, but it must be from 1 to 9");
  length = 0;
  FAILS(lw_model_run(model, inputs, 2, &output, 1, &sketch_error), LW_BAD_DATA, "a size of 0");
  length = 5;
  for (int again = 0; again < 2; again++)
    FAILS(lw_model_run(model, inputs, 2, &output, 1, &sketch_error), LW_BAD_DATA,
          "a slice must lie within its axis");
  length = 3;
  GIVES(model, inputs, 2, 7);
  lw_model_destroy(model);
}

// Planning a segment again must not take the earlier update for a reader of the old contents.
static void a_state_is_still_updated_in_place(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_size count = data_size(g, 0, 4);
  lw_value cache;
  SUCCEEDS(lw_graph_add_state(g, "cache", sketch_constant(g, ARRAY(float, 0, 0, 0, 0), DIMS(4)),
                              &cache, &sketch_error));
  set_size(g, sketch_input(g, LW_I64, 0, NULL), count);
  const lw_value places = sketch_node(g, "iota", NULL, 0, ATTRS(INTS("size", count)));
  const lw_value one = sketch_constant(g, ARRAY(float, 1), 0, NULL);
  const lw_value next =
      sketch_node(g, "index_put", VALUES(cache, one, places), ATTRS(INTS("axis", 0), FN("sum")));
  SUCCEEDS(lw_graph_update_state(g, cache, next, &sketch_error));
  sketch_output(g, next);
  lw_model *model = sketch_model(g, NULL);
  int64_t length = 3;
  const lw_tensor input = sketch_tensor(&length, LW_I64, 0, NULL);
  GIVES(model, &input, 1, 1, 1, 1, 0);
  length = 1;
  GIVES(model, &input, 1, 2, 1, 1, 0);
  const lw_value kept = model->graph->states.at[0];
  assert_ptr_equal(model->env.tensors[lw_info(model->graph, kept)->update].data,
                   model->env.tensors[kept].data);
  lw_model_destroy(model);
}

static void misplaced_sizes_are_refused(void **state) {
  (void)state;
  static const char *const faults[] = {"has no set_size", "before that is set", "is set already",
                                       "input 2 has a size from data"};
  lw_context *context;
  SUCCEEDS(lw_context_create("threads=1", &context, &sketch_error));
  for (size_t fault = 0; fault < LW_COUNT_OF(faults); fault++) {
    lw_graph *g = sketch_graph();
    const lw_size count = data_size(g, 0, 9);
    const lw_value a = sketch_input(g, LW_I64, 0, NULL), b = sketch_input(g, LW_I64, 0, NULL);
    if (fault >= 2) set_size(g, a, count);
    const lw_value places = sketch_node(g, "iota", NULL, 0, ATTRS(INTS("size", count)));
    if (fault == 1 || fault == 2) set_size(g, b, count);
    if (fault == 3) sketch_input(g, LW_F32, DIMS(count));
    sketch_output(g, sum(g, places));
    lw_model *model;
    FAILS(lw_model_create(context, g, NULL, &model, &sketch_error), LW_INVALID, faults[fault]);
    lw_value result;
    FAILS(lw_graph_add_node(g, "set_size", NULL, VALUES(a), ATTRS(INTS("size", 3)), &result, 1,
                            &sketch_error),
          LW_INVALID, "'data'");
    lw_graph_destroy(g);
  }
  lw_context_destroy(context);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(later_sizes_follow),
      cmocka_unit_test(nonzero_lists_places_and_fills_up),
      cmocka_unit_test(the_caller_allocates_outputs_once_their_sizes_are_known),
      cmocka_unit_test(bounds_and_guards_are_checked),
      cmocka_unit_test(a_state_is_still_updated_in_place),
      cmocka_unit_test(misplaced_sizes_are_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
