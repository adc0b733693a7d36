// The memory plan: lifetimes, views, the caller's buffers and state.
#include "backend/runtime/plan.h"
#include "graph/views.h"
#include "tests/core/sketch.h"

static uint32_t below(uint32_t *seed, uint32_t bound) {
  *seed = *seed * 1664525U + 1013904223U;
  return (*seed >> 8) % bound;
}

static void blocks_alive_together_never_overlap(void **state) {
  (void)state;
  enum { COUNT = 300 };
  static lw_allocation blocks[COUNT];
  int32_t live[COUNT];
  uint32_t seed = 1;
  size_t sum = 0;
  for (int32_t i = 0; i < COUNT; i++) {
    blocks[i] = (lw_allocation){.first = i / 2, .bytes = below(&seed, 5) ? below(&seed, 5000) : 0};
    blocks[i].last = i / 2 + (int32_t)below(&seed, i % 50 ? 4 : 100);
    sum += blocks[i].bytes;
  }
  const size_t total = lw_assign_offsets(blocks, COUNT, &(lw_arena_layout){.live = live});
  assert_true(total < sum / 8);
  for (const lw_allocation *a = blocks; a < blocks + COUNT; a++) {
    assert_true(a->offset % LW_ALIGNMENT == 0 && a->offset + a->bytes <= total);
    for (const lw_allocation *b = a + 1; b < blocks + COUNT && b->first <= a->last; b++)
      assert_true(!a->bytes || !b->bytes || a->offset + a->bytes <= b->offset ||
                  b->offset + b->bytes <= a->offset);
  }
}

static lw_tensor random_factors_of_24(uint32_t *seed) {
  lw_tensor tensor = {.rank = 4, .dims = {1, 1, 1, 1}};
  for (int i = 0; i < 4; i++) tensor.dims[below(seed, 4)] *= i ? 2 : 3;
  lw_tensor_make_dense(&tensor);
  return tensor;
}

static void a_reshaped_view_keeps_each_element(void **state) {
  (void)state;
  uint32_t seed = 2;
  int viewed = 0;
  for (int round = 0; round < 2000; round++) {
    lw_tensor x = random_factors_of_24(&seed);
    lw_tensor view = random_factors_of_24(&seed);
    const int64_t factor = (int64_t)below(&seed, 5) - 1; // reversed, repeated, dense or gapped
    for (uint32_t axis = below(&seed, 4) + 1; axis-- > 0;) x.strides[axis] *= factor;
    int64_t offset;
    if (!lw_view_of(LW_OP_RESHAPE, NULL, &x, &view, &offset)) {
      assert_false(lw_tensor_is_dense(&x));
      continue;
    }
    viewed += !lw_tensor_is_dense(&x);
    for (size_t i = 0; i < 24; i++)
      assert_int_equal(lw_tensor_offset(&view, 4, i), lw_tensor_offset(&x, 4, i));
  }
  assert_true(viewed > 200);
}

static void count_event(void *user, const lw_event *event) {
  (void)event;
  ++*(int *)user;
}

static void the_callers_strides_are_honoured_without_copies(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(2, 3));
  const lw_value sum = sketch_binary(g, "add", x, x);
  sketch_output(g, sketch_node(g, "permute", VALUES(sum), ATTRS(INTS("order", 1, 0))));
  lw_model *model = sketch_model(g, "engines=fallback");
  int steps = 0;
  lw_model_observe(model, count_event, &steps);
  lw_tensor input = sketch_tensor(ARRAY(float, 1, 2, 3, 4, 5, 6), LW_F32, DIMS(2, 3));
  GIVES(model, &input, 1, 2, 8, 4, 10, 6, 12);
  assert_int_equal(steps, 2);

  float result[6];
  const lw_tensor output = {result, LW_F32, 2, {3, 2}, true, {1, 3}};
  input = (lw_tensor){input.data, LW_F32, 2, {2, 3}, true, {1, 2}};
  SUCCEEDS(lw_model_run(model, &input, 1, &output, 1, &sketch_error));
  assert_memory_equal(result, ARRAY(float, 2, 6, 10, 4, 8, 12), sizeof result);
  assert_int_equal(steps, 3);
  lw_model_destroy(model);
}

static void every_kind_of_value_can_be_an_output(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(2));
  const lw_value constant = sketch_constant(g, ARRAY(float, 10, 20), DIMS(2));
  const lw_value sum = sketch_binary(g, "add", x, constant);
  const lw_value chosen[] = {x, constant, sum, sum, sketch_binary(g, "mul", sum, x)};
  float results[5][2];
  lw_tensor outputs[5];
  for (int i = 0; i < 5; i++) {
    sketch_output(g, chosen[i]);
    outputs[i] = sketch_tensor(results[i], LW_F32, DIMS(2));
  }
  lw_model *model = sketch_model(g, NULL);
  const lw_tensor input = sketch_tensor(ARRAY(float, 1, 2), LW_F32, DIMS(2));
  SUCCEEDS(lw_model_run(model, &input, 1, outputs, 5, &sketch_error));
  assert_memory_equal(results, ARRAY(float, 1, 2, 10, 20, 11, 22, 11, 22, 11, 44), sizeof results);
  lw_model_destroy(model);
}

static lw_value add_state(lw_graph *g, const char *name, const float *initial) {
  lw_value state;
  SUCCEEDS(
      lw_graph_add_state(g, name, sketch_constant(g, initial, DIMS(3)), &state, &sketch_error));
  return state;
}

// Puts 9 at the input's position, and gives the new contents, or their change.
static lw_model *make_cache(bool give_change) {
  static const float initial[] = {1, 2, 3};
  static const float nine = 9;
  lw_graph *g = sketch_graph();
  const lw_value position = sketch_input(g, LW_I64, DIMS(1));
  const lw_value cache = add_state(g, "cache", initial);
  const lw_value filled =
      sketch_node(g, "index_put", VALUES(cache, sketch_constant(g, &nine, DIMS(1)), position),
                  ATTRS(INTS("axis", 0)));
  SUCCEEDS(lw_graph_update_state(g, cache, filled, &sketch_error));
  sketch_output(g, give_change ? sketch_binary(g, "sub", filled, cache) : filled);
  return sketch_model(g, NULL);
}

static void a_cache_survives_a_bad_position_and_can_be_shared(void **state) {
  (void)state;
  lw_model *contents = make_cache(false);
  lw_model *change = make_cache(true);
  int64_t position = 0;
  const lw_tensor input = sketch_tensor(&position, LW_I64, DIMS(1));
  const lw_tensor output = sketch_tensor((float[3]){0}, LW_F32, DIMS(3));
  GIVES(contents, &input, 1, 9, 2, 3);
  position = 3;
  FAILS(lw_model_run(contents, &input, 1, &output, 1, &sketch_error), LW_BAD_DATA, "'layer'");
  position = 1;
  GIVES(change, &input, 1, 0, 7, 0);
  GIVES(change, &input, 1, 0, 0, 0);
  SUCCEEDS(lw_model_share_state(change, contents, &sketch_error));
  GIVES(change, &input, 1, 0, 7, 0);
  lw_model_destroy(change);
  position = 0;
  GIVES(contents, &input, 1, 9, 9, 3);
  lw_model_destroy(contents);
}

static void states_are_updated_all_at_once(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value a = add_state(g, "a", ARRAY(float, 1, 2, 3));
  const lw_value b = add_state(g, "b", ARRAY(float, 4, 5, 6));
  const lw_value reversed =
      sketch_node(g, "slice", VALUES(a),
                  ATTRS(INTS("axis", 0), INTS("start", 2), INTS("length", 3), INTS("step", -1)));
  SUCCEEDS(lw_graph_update_state(g, a, b, &sketch_error));
  SUCCEEDS(lw_graph_update_state(g, b, reversed, &sketch_error));
  sketch_output(g, b);
  lw_model *model = sketch_model(g, NULL);
  GIVES(model, NULL, 0, 4, 5, 6);
  GIVES(model, NULL, 0, 3, 2, 1);
  GIVES(model, NULL, 0, 6, 5, 4);
  lw_model_destroy(model);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(blocks_alive_together_never_overlap),
      cmocka_unit_test(a_reshaped_view_keeps_each_element),
      cmocka_unit_test(the_callers_strides_are_honoured_without_copies),
      cmocka_unit_test(every_kind_of_value_can_be_an_output),
      cmocka_unit_test(a_cache_survives_a_bad_position_and_can_be_shared),
      cmocka_unit_test(states_are_updated_all_at_once),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
