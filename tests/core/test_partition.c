// Tagging, with an engine that fuses more than it may.
#include <string.h>

#include "partitioner/partition.h"
#include "tests/core/sketch.h"

static const char *refuse(const lw_offer *offer, lw_claim *claim) {
  (void)offer, (void)claim;
  return "refused";
}

// Covers any sum that follows a unary op, whatever else that sum reads.
static const char *claim_greedily(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  const lw_value result = node->outputs[0];
  for (int32_t i = 0; i < node->input_count; i++)
    lw_claim_read(claim, node->inputs[i], LW_NEED_ANY);
  lw_claim_write(claim, result);
  const lw_node *sum = node->op == LW_OP_UNARY ? lw_free_user(offer, result, LW_OP_BINARY) : NULL;
  if (!sum) return NULL;
  lw_claim_cover(claim, sum);
  lw_claim_read(claim, lw_other_operand(sum, result), LW_NEED_ANY);
  lw_claim_write(claim, sum->outputs[0]);
  return NULL;
}

static lw_value unary(lw_graph *graph, const char *fn, lw_value x) {
  return sketch_node(graph, "unary", VALUES(x), ATTRS(FN(fn)));
}

// exp(x) + x is safe to fuse. With y = abs(x), y + softmax(y) is not.
static lw_graph *make_graph(int cycles) {
  lw_graph *graph = sketch_graph();
  lw_value x = sketch_input(graph, LW_F32, DIMS(4));
  for (int i = 0; i <= cycles; i++) {
    x = sketch_binary(graph, "add", unary(graph, "exp", x), x);
    if (i == cycles) break;
    const lw_value y = unary(graph, "abs", x);
    x = sketch_binary(graph, "add", y, sketch_node(graph, "softmax", VALUES(y), NO_ATTRS));
  }
  sketch_output(graph, x);
  SUCCEEDS(lw_mark_boundary(graph, &sketch_error));
  return graph;
}

static void assert_in_order(const lw_graph *graph, const lw_partition *partition) {
  bool written[64] = {0};
  assert_in_range(graph->values.count, 0, LW_COUNT_OF(written));
  for (size_t i = 0; i < partition->claims.count; i++) {
    const lw_claim *claim = &partition->claims.at[i];
    for (int32_t k = 0; k < claim->read_count; k++)
      assert_true(written[claim->reads[k]] || !lw_info(graph, claim->reads[k])->producer);
    for (int32_t k = 0; k < claim->write_count; k++) written[claim->writes[k]] = true;
  }
  assert_true(written[graph->outputs.at[0]]);
}

static void only_a_cycle_is_unfused_and_it_says_why(void **state) {
  (void)state;
  lw_claim_function *const engines[LW_VIEW] = {refuse, claim_greedily, refuse};
  const lw_target target = {.engines = 7, .fusion = true};
  for (int cycles = 0; cycles <= 3; cycles++) {
    lw_graph *graph = make_graph(cycles);
    lw_partition partition = {0};
    SUCCEEDS(lw_partition_graph(graph, &target, engines, &partition, &sketch_error));
    assert_int_equal(partition.had_cycle, cycles > 0);
    assert_in_order(graph, &partition);
    int fused = 0, explained = 0;
    for (size_t i = 0; i < partition.claims.count; i++) {
      const lw_node *node = partition.claims.at[i].covered[0];
      fused += partition.claims.at[i].covered_count > 1;
      if (!strstr(partition.claims.at[i].reason, "wait for each other")) continue;
      assert_true(node->op == LW_OP_UNARY && node->attrs.fn == LW_UNARY_ABS);
      explained++;
    }
    assert_int_equal(fused, cycles + 1);
    assert_int_equal(explained, cycles);
    lw_partition_free(&partition);
    lw_graph_destroy(graph);
  }
}

static const char *must_not_be_asked(const lw_offer *offer, lw_claim *claim) {
  (void)claim;
  fail_msg("a second engine was asked about node %zu", (size_t)offer->node->index);
  return NULL;
}

// Claiming may fetch scales, which is wasted on a node that another engine gets.
static void engines_are_asked_only_until_one_accepts(void **state) {
  (void)state;
  for (lw_engine_id first = LW_XNNPACK; first <= LW_SIMD; first++) {
    lw_claim_function *engines[LW_VIEW] = {must_not_be_asked, must_not_be_asked, must_not_be_asked};
    engines[first] = claim_greedily;
    const lw_target target = {.cpu.has = first == LW_SIMD ? LW_CPU_AVX2 : LW_CPU_NEON,
                              .engines = 7};
    lw_graph *graph = make_graph(1);
    lw_partition partition = {0};
    SUCCEEDS(lw_partition_graph(graph, &target, engines, &partition, &sketch_error));
    assert_in_order(graph, &partition);
    lw_partition_free(&partition);
    lw_graph_destroy(graph);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(only_a_cycle_is_unfused_and_it_says_why),
                                     cmocka_unit_test(engines_are_asked_only_until_one_accepts)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
