#include "partitioner/epilogue.h"

#include <math.h>

#include "graph/ops/ops.h"

// A product, a scale, a shift, an operand and an activation.
enum { MAX_CHAIN = 5 };

// A fusion while it is being matched, with the nodes that it would cover after the product.
typedef struct chain {
  const lw_offer *offer;
  lw_fusion fusion;
  bool alone; // it has no siblings, so whatever it reads cannot depend on its step
  int32_t length;
  const lw_node *nodes[MAX_CHAIN];
} chain;

static const lw_node *next_node(const chain *c, lw_op op) {
  const lw_node *node = lw_sole_user(c->offer, c->fusion.output);
  if (!node || node->op != op) return NULL;
  const lw_type *from = lw_type_of(c->offer->graph, c->fusion.output);
  const lw_type *to = lw_type_of(c->offer->graph, node->outputs[0]);
  return from->dtype == to->dtype && lw_same_dims(from, to) ? node : NULL;
}

static void extend(chain *c, const lw_node *node) {
  c->nodes[c->length++] = node;
  c->fusion.output = node->outputs[0];
}

// The other operand of the next node, if that is the binary `fn`.
static lw_value next_operand(const chain *c, lw_binary fn, const lw_node **node) {
  *node = next_node(c, LW_OP_BINARY);
  if (!*node || (*node)->attrs.fn != (int32_t)fn) return LW_NO_VALUE;
  return lw_other_operand(*node, c->fusion.output);
}

// Whether no arithmetic leads to the value, so that siblings that read it cannot form a cycle.
static bool is_given(const lw_graph *graph, lw_value value) {
  const lw_node *producer = lw_info(graph, value)->producer;
  while (producer && lw_op_is_view(producer->op))
    producer = lw_info(graph, producer->inputs[0])->producer;
  return !producer;
}

static bool is_by_column(const chain *c, lw_value value) {
  const lw_graph *graph = c->offer->graph;
  if (value == LW_NO_VALUE || value == c->fusion.output) return false;
  if (!c->alone && !is_given(graph, value)) return false;
  const lw_type *type = lw_type_of(graph, value);
  return lw_type_count(type) == 1 || lw_is_per_channel(type, lw_type_of(graph, c->fusion.output));
}

static void match_by_column(chain *c, lw_binary fn, lw_value *slot) {
  const lw_node *node;
  const lw_value operand = next_operand(c, fn, &node);
  if (!is_by_column(c, operand)) return;
  *slot = operand;
  extend(c, node);
}

static void match_affine(chain *c) {
  const lw_node *node = next_node(c, LW_OP_AFFINE);
  if (node && is_by_column(c, node->inputs[1]) && is_by_column(c, node->inputs[2])) {
    c->fusion.scale = node->inputs[1];
    c->fusion.shift = node->inputs[2];
    extend(c, node);
    return;
  }
  match_by_column(c, LW_BINARY_MUL, &c->fusion.scale);
  match_by_column(c, LW_BINARY_ADD, &c->fusion.shift);
}

static void match_operand(chain *c, lw_binary fn, lw_combine combine) {
  const lw_graph *graph = c->offer->graph;
  const lw_node *node;
  const lw_value operand = next_operand(c, fn, &node);
  if (!c->alone || c->fusion.combine || operand == LW_NO_VALUE) return;
  const lw_type *type = lw_type_of(graph, operand), *result = lw_type_of(graph, c->fusion.output);
  if (type->dtype != result->dtype || !lw_fills(type, result)) return;
  c->fusion.operand = operand;
  c->fusion.combine = combine;
  extend(c, node);
}

static void match_activation(chain *c) {
  const lw_node *node = next_node(c, LW_OP_UNARY);
  if (!node) return;
  const lw_activation activation = {node->attrs.fn, (float)node->attrs.unary.alpha,
                                    (float)node->attrs.unary.beta};
  if (!lw_is_activation(activation.fn) || isnan(activation.alpha) || isnan(activation.beta)) return;
  c->fusion.activation = activation;
  extend(c, node);
}

static lw_value bias_of(const lw_node *node) {
  return node->op == LW_OP_MATMUL ? LW_NO_VALUE : node->inputs[2];
}

static chain match(const lw_offer *offer, const lw_node *node, bool alone) {
  chain c = {.offer = offer,
             .alone = alone,
             .fusion = {.node = node,
                        .bias = bias_of(node),
                        .scale = LW_NO_VALUE,
                        .shift = LW_NO_VALUE,
                        .operand = LW_NO_VALUE,
                        .output = node->outputs[0],
                        .activation = LW_NO_ACTIVATION}};
  match_affine(&c);
  match_operand(&c, LW_BINARY_ADD, LW_ADD_BEFORE);
  match_activation(&c);
  match_operand(&c, LW_BINARY_ADD, LW_ADD_AFTER);
  match_operand(&c, LW_BINARY_MUL, LW_MULTIPLY_AFTER);
  return c;
}

static void cover(lw_claim *claim, const chain *c) {
  if (c->fusion.node != c->offer->node) lw_claim_cover(claim, c->fusion.node);
  for (int32_t i = 0; i < c->length; i++) lw_claim_cover(claim, c->nodes[i]);
  const lw_value reads[] = {c->fusion.operand, c->fusion.bias, c->fusion.scale, c->fusion.shift};
  for (size_t i = 0; i < LW_COUNT_OF(reads); i++) lw_claim_read(claim, reads[i], LW_NEED_DENSE);
}

lw_fusion lw_claim_fusion(const lw_offer *offer, lw_claim *claim) {
  const chain c = match(offer, offer->node, true);
  cover(claim, &c);
  lw_claim_write(claim, c.fusion.output);
  return c.fusion;
}

void lw_claim_operand_in_place(lw_claim *claim, const lw_fusion *fusion) {
  const lw_value operand = fusion->operand, *inputs = fusion->node->inputs;
  claim->in_place = operand != LW_NO_VALUE && operand == claim->reads[0] && operand != inputs[0] &&
                    operand != inputs[1] && operand != fusion->bias && operand != fusion->scale &&
                    operand != fusion->shift;
}

static bool has_given_bias(const lw_graph *graph, const lw_node *node) {
  return bias_of(node) == LW_NO_VALUE || is_given(graph, bias_of(node));
}

// Fills `chains`, the offered node's first, and returns how many there are.
static int32_t match_projections(const lw_offer *offer, lw_projection_test *test, chain *chains) {
  const lw_value input = offer->node->inputs[0];
  int32_t count = 1;
  if (!test || !has_given_bias(offer->graph, offer->node)) return count;
  chains[0] = match(offer, offer->node, false);
  size_t cursor = 0;
  while (count < LW_MAX_PROJECTIONS) {
    const lw_node *node = lw_next_free_user(offer, input, &cursor);
    if (!node) break;
    bool fits = node->op == LW_OP_LINEAR && node->inputs[0] == input;
    for (int32_t i = 0; i < count; i++) fits = fits && chains[i].fusion.node != node;
    if (fits && has_given_bias(offer->graph, node) && test(offer, node))
      chains[count++] = match(offer, node, false);
  }
  return count;
}

// If the first chain and another end in one multiplication, makes them the gated pair chains[0..1].
static bool match_gate(chain *chains, int32_t count) {
  const lw_node *product;
  const lw_value other = next_operand(&chains[0], LW_BINARY_MUL, &product);
  for (int32_t i = 1; i < count; i++) {
    if (chains[i].fusion.output != other || next_node(&chains[i], LW_OP_BINARY) != product)
      continue;
    chains[1] = chains[i];
    extend(&chains[1], product);
    chains[0].fusion.output = chains[1].fusion.output;
    return true;
  }
  return false;
}

lw_projections lw_claim_projections(const lw_offer *offer, lw_claim *claim,
                                    lw_projection_test *test) {
  chain chains[LW_MAX_PROJECTIONS];
  const int32_t count = match_projections(offer, test, chains);
  if (count == 1) return (lw_projections){.count = 1, .at = {lw_claim_fusion(offer, claim)}};
  lw_projections projections = {.gated = match_gate(chains, count)};
  projections.count = projections.gated ? 2 : count;
  for (int32_t i = 0; i < projections.count; i++) {
    cover(claim, &chains[i]);
    projections.at[i] = chains[i].fusion;
    if (i == 0 || !projections.gated) lw_claim_write(claim, projections.at[i].output);
  }
  if (projections.gated) {
    projections.at[1].operand = projections.at[1].output;
    projections.at[1].combine = LW_MULTIPLY_AFTER;
  }
  return projections;
}
