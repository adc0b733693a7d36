// A seeded part of `make fuzz-answers`, and tests of its judge.
#include "tests/fuzz/answers.h"
#include "tests/stored/fixtures.h"

// The seeds must reach each of these: an op, an op that a rewrite made, or a part of a kernel's
// name.
typedef struct sight {
  const char *op, *merged, *kernel;
  size_t count;
} sight;

static void note_sights(void *user, lw_model *model) {
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info info = {.size = sizeof info};
    assert_int_equal(lw_model_describe_node(model, i, &info, NULL), LW_OK);
    for (sight *s = user; s->op; s++)
      s->count += strstr(info.op, s->op) &&
                  (!s->merged || strstr(info.merged, s->merged) || strstr(info.name, s->merged)) &&
                  (!s->kernel || strstr(info.kernel, s->kernel));
  }
}

static void every_engine_gives_an_allowed_answer(void **state) {
  (void)state;
  // The nodes of an idiom are named "helper".
  sight sights[] = {{.op = "attention", .merged = "helper"},
                    {.op = "rope", .merged = "helper"},
                    {.op = "norm.layer", .merged = "helper"},
                    {.op = "norm.rms", .merged = "helper"},
                    {.op = "attention", .kernel = "attention.f32"},
                    {.op = "packed_attention"},
                    {.op = "fft", .kernel = "fft.f32"},
                    {.op = "concat", .kernel = "interleave"},
                    {.op = "solve"},
                    {.op = "linear", .kernel = "linear.e4m3"},
                    {.op = "reinterpret"},
                    {.op = "suppress", .kernel = "suppress.f32"},
                    {.op = "roi_align", .kernel = "roi_align.f32"},
                    {.op = "cache_attention"},
                    {.op = "cache_check"},
                    {.op = "norm", .kernel = "norm.bf16"},
                    {.op = "linear", .kernel = "linear.int4"},
                    {.op = "linear", .kernel = ".dynamic"},
                    {.op = "linear", .kernel = "linear.e2m3"},
                    {.op = "conv", .kernel = "winograd"},
#ifdef __x86_64__ // Apple's matrix units keep these layers apart
                    {.op = "conv", .kernel = "scaled.direct"},
                    {.op = "reduce.mean", .kernel = "conv_depthwise"},
#endif
                    {0}};
  search s = {.report = stdout, .see_model = note_sights, .user = sights};
  for (uint64_t seed = 0; seed < SEEDS; seed++) try_seed(&s, seed);
  print_tally(stdout, &s.found);
  if (s.found.wrong) fail_msg("to see a seed, run `make fuzz-answers ARGS=SEED`");
  assert_in_range(s.found.graphs, SEEDS / 2, SEEDS);
  if (SEEDS < 10000) return; // too few for the shares and sights below
  // A judge that allowed everything would pass too.
  assert_true(s.found.narrow > s.found.elements / 3 * 2);
  assert_true(s.found.unbounded < s.found.elements / 10);
  for (const sight *wanted = sights; wanted->op; wanted++)
    if (!wanted->count)
      fail_msg("no seed reached %s %s", wanted->op,
               wanted->kernel ? wanted->kernel : "by a rewrite");
}

typedef struct sabotage {
  float factor; // for the last element of each fp32 result
  bool done;
} sabotage;

static void spoil(void *user, const lw_tensor *answer) {
  sabotage *fault = user;
  const size_t count = lw_tensor_count(answer);
  float *last = answer->dtype == LW_F32 && count ? (float *)answer->data + count - 1 : NULL;
  if (!last || !isnormal(*last)) return;
  *last *= fault->factor;
  fault->done = true;
}

static void one_spoiled_element_is_noticed(void **state) {
  (void)state;
  const float factors[] = {NAN, 0, 1 + 0x1p-10F};
  search s = {.see_answer = spoil};
  size_t spoiled = 0;
  for (uint64_t seed = 0; seed < 200; seed++) {
    sabotage fault = {factors[seed % LW_COUNT_OF(factors)], false};
    s.user = &fault;
    try_seed(&s, seed);
    spoiled += fault.done;
  }
  assert_true(spoiled >= 30);
  assert_in_range(s.found.wrong, spoiled * 9 / 10, spoiled);
}

// Judges the floor of a linear layer that sums three numbers, and gives the range of the result.
static range floor_of_sum(float a, float b, float c) {
  static const float ones[] = {1, 1, 1};
  lw_graph *graph;
  lw_value values[2], sum, result;
  const lw_attr floor = {.name = "fn", .text = "floor"};
  assert_int_equal(lw_graph_create(&graph, NULL), LW_OK);
  assert_true(!lw_graph_add_input(graph, "x", LW_F32, 1, (lw_size[]){3}, &values[0], NULL) &&
              !lw_graph_add_constant(graph, LW_F32, 2, (int64_t[]){1, 3}, ones, sizeof ones,
                                     &values[1], NULL) &&
              !lw_graph_add_node(graph, "linear", NULL, values, 2, NULL, 0, &sum, 1, NULL) &&
              !lw_graph_add_node(graph, "unary", NULL, &sum, 1, &floor, 1, &result, 1, NULL) &&
              !lw_graph_add_output(graph, result, NULL));
  lw_tensor input = lw_tensor_of(lw_type_of(graph, values[0]), NULL);
  input.data = (float[]){a, b, c};
  judge j = judge_begin(graph);
  assert_int_equal(judge_call(&j, NULL, &input), LW_OK);
  const range r = judged_output(&j, 0)->ranges[0];
  judge_end(&j);
  lw_graph_destroy(graph);
  return r;
}

static void a_difference_needs_evidence(void **state) {
  (void)state;
  range r = floor_of_sum(0.25F, 0.5F, 1.75F);
  assert_true(r.low == 2 && r.high == 2 && !r.nan);
  r = floor_of_sum(1, 2, -1); // whole numbers sum exactly
  assert_true(r.low == 2 && r.high == 2 && !r.nan);
  r = floor_of_sum(0.1F, 0.2F, 1.7F);
  assert_true(r.low == 1 && r.high == 2 && !r.nan && r.cause == BY_TIE);
  r = floor_of_sum(1e8F, 2.5F, -1e8F);
  assert_true(holds(r, 0) && holds(r, 2) && r.high < 100 && r.cause == BY_CANCELLATION);
  r = floor_of_sum(3e38F, 3e38F, -3e38F);
  assert_true(holds(r, INFINITY) && r.cause == BY_OVERFLOW);
  r = floor_of_sum(INFINITY, 1, 1);
  assert_true(r.low == INFINITY && !r.nan);
  assert_true(is_only_nan(floor_of_sum(INFINITY, 1, -INFINITY)));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_difference_needs_evidence),
      cmocka_unit_test(one_spoiled_element_is_noticed),
      cmocka_unit_test(every_engine_gives_an_allowed_answer),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
