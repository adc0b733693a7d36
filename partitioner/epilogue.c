#include "partitioner/epilogue.h"

#include "graph/ops/ops.h"
#include "partitioner/tagging.h"

// A scale, a shift, two stages, a dequantize and a sum.
enum { MAX_CHAIN = 8 };

// A fusion while it is being matched, with the nodes that it would cover after its first.
typedef struct chain {
  const lw_offer *offer;
  const lw_claim *claim;
  lw_epilogue_test *test;
  lw_fusion fusion;
  bool alone; // it is no projection among others, so whatever it reads cannot depend on its step
  int32_t length;
  const lw_node *nodes[MAX_CHAIN];
} chain;

static const lw_node *next_node(const chain *c, lw_op op, lw_epilogue_role role) {
  const lw_node *node = lw_sole_user(c->offer, c->fusion.output);
  if (!node || node->op != op) return NULL;
  const lw_type *from = lw_type_of(c->offer->graph, c->fusion.output);
  const lw_type *to = lw_type_of(c->offer->graph, node->outputs[0]);
  const bool converts = role == LW_QUANTIZES || role == LW_DEQUANTIZES;
  const bool fits = converts ? node->inputs[0] == c->fusion.output
                             : from->dtype == to->dtype && lw_same_dims(from, to);
  return fits && c->test(c->offer, c->claim, &c->fusion, role, node) ? node : NULL;
}

// NULL does nothing.
static const lw_node *extend(chain *c, const lw_node *node) {
  if (!node) return NULL;
  c->fusion.output = node->outputs[0];
  return c->nodes[c->length++] = node;
}

// The other operand of the next node, if that is the binary `fn`.
static lw_value next_operand(const chain *c, lw_binary fn, lw_epilogue_role role,
                             const lw_node **node) {
  *node = next_node(c, LW_OP_BINARY, role);
  if (!*node || (*node)->attrs.fn != (int32_t)fn) return LW_NO_VALUE;
  return lw_other_operand(*node, c->fusion.output);
}

// Whether no arithmetic leads to the value, so that projections that read it cannot form a cycle.
static bool is_given(const lw_graph *graph, lw_value value) {
  const lw_node *producer = value == LW_NO_VALUE ? NULL : lw_info(graph, value)->producer;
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
  const lw_value operand = next_operand(c, fn, LW_SCALES, &node);
  if (!is_by_column(c, operand)) return;
  *slot = operand;
  extend(c, node);
}

static void match_affine(chain *c) {
  const lw_node *node = next_node(c, LW_OP_AFFINE, LW_SCALES);
  if (node && is_by_column(c, node->inputs[1]) && is_by_column(c, node->inputs[2])) {
    c->fusion.scale = node->inputs[1];
    c->fusion.shift = node->inputs[2];
    extend(c, node);
    return;
  }
  match_by_column(c, LW_BINARY_MUL, &c->fusion.scale);
  match_by_column(c, LW_BINARY_ADD, &c->fusion.shift);
}

static void match_stage(chain *c, lw_stage *stage) {
  stage->activation = extend(c, next_node(c, LW_OP_UNARY, LW_ACTIVATES));
  stage->quantize = extend(c, next_node(c, LW_OP_QUANTIZE, LW_QUANTIZES));
}

// The dequantize is covered only together with the node after it.
static bool match_operand(chain *matched, lw_binary fn) {
  chain c = *matched;
  const lw_graph *graph = c.offer->graph;
  if (c.fusion.first.quantize &&
      !(c.fusion.dequantize = extend(&c, next_node(&c, LW_OP_DEQUANTIZE, LW_DEQUANTIZES))))
    return false;
  const lw_node *node;
  const lw_value operand = next_operand(&c, fn, LW_COMBINES, &node);
  if (operand == LW_NO_VALUE) return false;
  const lw_type *type = lw_type_of(graph, operand), *result = lw_type_of(graph, c.fusion.output);
  if (type->dtype != result->dtype || !lw_fills(type, result)) return false;
  const lw_node *dequantize = lw_made_by(graph, operand, LW_OP_DEQUANTIZE);
  if (dequantize && c.test(c.offer, c.claim, &c.fusion, LW_DEQUANTIZES, dequantize))
    c.fusion.operand_dequantize = dequantize;
  c.fusion.operand = c.fusion.operand_dequantize ? dequantize->inputs[0] : operand;
  c.fusion.multiplies = fn == LW_BINARY_MUL;
  extend(&c, node);
  *matched = c;
  return true;
}

// `c` gives only the offer, the claim and the test.
static chain match(chain c, const lw_node *node, bool alone) {
  c.alone = alone;
  c.fusion = (lw_fusion){.node = node,
                         .scale = LW_NO_VALUE,
                         .shift = LW_NO_VALUE,
                         .operand = LW_NO_VALUE,
                         .output = node->outputs[0]};
  match_affine(&c);
  match_stage(&c, &c.fusion.first);
  if (alone && (match_operand(&c, LW_BINARY_ADD) || match_operand(&c, LW_BINARY_MUL)))
    match_stage(&c, &c.fusion.last);
  return c;
}

static lw_fusion cover(lw_claim *claim, const chain *c) {
  lw_claim_cover(claim, c->fusion.node);
  for (int32_t i = 0; i < c->length; i++) lw_claim_cover(claim, c->nodes[i]);
  lw_claim_see_through(claim, c->fusion.operand_dequantize);
  return c->fusion;
}

lw_fusion lw_cover_epilogue(const lw_offer *offer, lw_claim *claim, lw_epilogue_test *test) {
  const chain c = match((chain){offer, claim, .test = test}, offer->node, true);
  return cover(claim, &c);
}

const lw_node *lw_match_prologue(const lw_offer *offer, lw_unary fn) {
  const lw_node *node = lw_made_by(offer->graph, offer->node->inputs[0], LW_OP_UNARY);
  if (!offer->target->fusion || !node || node->attrs.fn != (int32_t)fn) return NULL;
  // If the step that makes its input has taken it over, it costs nothing there.
  const lw_value input = node->inputs[0];
  return offer->tagging->written[input] || !lw_info(offer->graph, input)->producer ? node : NULL;
}

// Fills `chains`, the offered node's first, and returns how many there are.
static int32_t match_projections(chain blank, lw_projection_test *joins, chain *chains) {
  const lw_offer *offer = blank.offer;
  const lw_value input = offer->node->inputs[0];
  int32_t count = 1;
  if (!joins || !is_given(offer->graph, offer->node->inputs[2])) return count;
  chains[0] = match(blank, offer->node, false);
  size_t cursor = 0;
  while (count < LW_MAX_PROJECTIONS) {
    const lw_node *node = lw_next_free_user(offer, input, &cursor);
    if (!node) break;
    bool fits = node->op == LW_OP_LINEAR && node->inputs[0] == input;
    for (int32_t i = 0; i < count; i++) fits = fits && chains[i].fusion.node != node;
    if (fits && is_given(offer->graph, node->inputs[2]) && joins(offer, node))
      chains[count++] = match(blank, node, false);
  }
  return count;
}

// If the first chain and another end in one multiplication, makes them the gated pair chains[0..1].
static bool match_gate(chain *chains, int32_t count) {
  const lw_node *gate;
  const lw_value other = next_operand(&chains[0], LW_BINARY_MUL, LW_COMBINES, &gate);
  for (int32_t i = 1; i < count; i++) {
    if (chains[i].fusion.output != other ||
        next_node(&chains[i], LW_OP_BINARY, LW_COMBINES) != gate)
      continue;
    chains[1] = chains[i];
    extend(&chains[1], gate);
    chains[0].fusion.output = chains[1].fusion.operand = gate->outputs[0];
    chains[1].fusion.multiplies = true;
    return true;
  }
  return false;
}

lw_projections lw_cover_projections(const lw_offer *offer, lw_claim *claim, lw_epilogue_test *test,
                                    lw_projection_test *joins) {
  chain chains[LW_MAX_PROJECTIONS];
  const int32_t count = match_projections((chain){offer, claim, .test = test}, joins, chains);
  if (count == 1)
    return (lw_projections){.count = 1, .at = {lw_cover_epilogue(offer, claim, test)}};
  lw_projections projections = {.gated = match_gate(chains, count)};
  projections.count = projections.gated ? 2 : count;
  for (int32_t i = 0; i < projections.count; i++) projections.at[i] = cover(claim, &chains[i]);
  return projections;
}
