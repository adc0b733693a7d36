// Gathers elementwise nodes into chains.
#include "backend/simd/elementwise.h"
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "graph/ops/ops.h"
#include "simd/elementwise/typed.h"
#include "simd/reduce/reduce.h"

typedef struct chain {
  const lw_graph *graph;
  const lw_node *nodes[LW_MAX_CHAIN_NODES];
  int32_t count;
} chain;

bool lw_is_typed(const lw_graph *graph, const lw_node *node) {
  return node->op == LW_OP_CAST || node->op == LW_OP_WHERE ||
         !lw_computes_in_f32(lw_dtype_of(graph, node->outputs[0]));
}

static bool has_kernel(const lw_graph *graph, const lw_node *node) {
  const lw_dtype dtype = lw_dtype_of(graph, node->inputs[0]);
  const lw_dtype result = lw_dtype_of(graph, node->outputs[0]);
  const bool is_typed = lw_is_typed(graph, node);
  switch (node->op) {
  case LW_OP_CAST:
    return lw_dtype_in(LW_TYPED_CASTS, dtype) && lw_dtype_in(LW_TYPED_CASTS, result);
  case LW_OP_UNARY:
    return is_typed ? lw_typed_has_unary(dtype, node->attrs.fn) : lw_simd_has_unary(node->attrs.fn);
  case LW_OP_BINARY:
    if (!is_typed) return lw_simd_has_binary(node->attrs.fn);
    return dtype == lw_dtype_of(graph, node->inputs[1]) &&
           lw_typed_has_binary(dtype, node->attrs.fn);
  default:
    return node->op == LW_OP_WHERE || (node->op == LW_OP_AFFINE && !is_typed);
  }
}

// A zero divisor is blamed on the step, so such a node comes first in its chain.
static bool divides_integers(const lw_graph *graph, const lw_node *node) {
  return node->op == LW_OP_BINARY && lw_binary_is(node->attrs.fn, LW_ROUNDS) &&
         lw_is_integer(lw_dtype_of(graph, node->outputs[0]));
}

static bool can_follow(const lw_graph *graph, const lw_node *node) {
  return lw_op_is_elementwise(node->op) && has_kernel(graph, node) &&
         !divides_integers(graph, node);
}

static bool computes(const chain *c, lw_value value) {
  for (int32_t i = 0; i < c->count; i++) {
    if (c->nodes[i]->outputs[0] == value) return true;
  }
  return false;
}

static bool escapes(const chain *c, lw_value value) {
  int32_t uses = 0;
  for (int32_t i = 0; i < c->count; i++) {
    for (int32_t j = 0; j < c->nodes[i]->input_count; j++) uses += c->nodes[i]->inputs[j] == value;
  }
  return uses == 0 || uses < lw_info(c->graph, value)->uses;
}

// Lists the values that come from outside, each once. There is room for every input of every node.
static int32_t list_reads(const chain *c, lw_value *reads) {
  int32_t count = 0;
  for (int32_t i = 0; i < c->count; i++) {
    for (int32_t j = 0; j < c->nodes[i]->input_count; j++) {
      const lw_value value = c->nodes[i]->inputs[j];
      bool known = computes(c, value);
      for (int32_t k = 0; k < count; k++) known |= reads[k] == value;
      if (!known) reads[count++] = value;
    }
  }
  return count;
}

// Steps form no cycle if a chain with several results reads only what precedes all of it.
static bool is_valid(const chain *c) {
  lw_value reads[3 * LW_MAX_CHAIN_NODES];
  const int32_t read_count = list_reads(c, reads);
  int32_t write_count = 0;
  for (int32_t i = 0; i < c->count; i++) write_count += escapes(c, c->nodes[i]->outputs[0]);
  for (int32_t i = 0; write_count > 1 && i < read_count; i++) {
    const lw_node *producer = lw_info(c->graph, reads[i])->producer;
    if (producer && producer->index > c->nodes[0]->index) return false;
  }
  return read_count <= LW_MAX_CHAIN_READS && write_count <= LW_MAX_CHAIN_WRITES;
}

// The earliest node after the chain's last that could join it.
static const lw_node *next_link(const lw_offer *offer, const chain *c) {
  const lw_type *shape = lw_type_of(c->graph, c->nodes[0]->outputs[0]);
  const lw_node *best = NULL;
  for (int32_t i = 0; i < c->count; i++) {
    size_t cursor = 0;
    for (const lw_node *user;
         (user = lw_next_free_user(offer, c->nodes[i]->outputs[0], &cursor));) {
      if (user->index <= c->nodes[c->count - 1]->index || (best && user->index >= best->index))
        continue;
      if (can_follow(c->graph, user) && lw_same_dims(shape, lw_type_of(c->graph, user->outputs[0])))
        best = user;
    }
  }
  return best;
}

// A transposed operand is faster to copy in tiles than to gather. A repeated one is never copied.
static lw_need need_of(const lw_graph *graph, lw_value value) {
  const lw_node *view = lw_made_by(graph, value, LW_OP_PERMUTE);
  if (!view || lw_made_by(graph, view->inputs[0], LW_OP_BROADCAST)) return LW_NEED_ANY;
  return LW_NEED_ROWS;
}

// A reduction along the rows of the chain's only result, which then never reaches memory.
static const lw_node *final_reduction(const lw_offer *offer, const chain *c) {
  const lw_value last = c->nodes[c->count - 1]->outputs[0];
  const lw_type *type = lw_type_of(c->graph, last);
  const lw_node *user = lw_sole_user(offer, last);
  if (!user || user->op != LW_OP_REDUCE || !lw_dtype_in(LW_REDUCED_TYPES, type->dtype) ||
      user->attrs.reduce.axes.count != 1 || user->attrs.reduce.axes.at[0] != type->rank - 1)
    return NULL;
  for (int32_t i = 0; i < c->count - 1; i++)
    if (escapes(c, c->nodes[i]->outputs[0])) return NULL;
  const lw_size width = lw_dim_from_end(type, 1);
  const bool fits = lw_size_min(&c->graph->sizes, width) >= 1 &&
                    lw_size_max(&c->graph->sizes, width) <= LW_MAX_CHAIN_ROW;
  return fits ? user : NULL;
}

const char *lw_simd_claim_elementwise(const lw_offer *offer, lw_claim *claim) {
  const lw_graph *graph = offer->graph;
  if (!has_kernel(graph, offer->node)) return "no SIMD kernel has this function for this type";
  chain c = {graph, {offer->node}, 1};
  while (c.count < LW_MAX_CHAIN_NODES) {
    const lw_node *link = next_link(offer, &c);
    if (!link) break;
    c.nodes[c.count++] = link;
  }
  while (!is_valid(&c)) c.count--;

  const lw_node *reduction = final_reduction(offer, &c);
  for (int32_t i = 0; i < c.count; i++) {
    if (i > 0) lw_claim_cover(claim, c.nodes[i]);
    if (!reduction && escapes(&c, c.nodes[i]->outputs[0]))
      lw_claim_write(claim, c.nodes[i]->outputs[0]);
  }
  if (reduction) {
    lw_claim_cover(claim, reduction);
    lw_claim_write(claim, reduction->outputs[0]);
  }
  lw_value reads[3 * LW_MAX_CHAIN_NODES];
  const int32_t read_count = list_reads(&c, reads);
  for (int32_t i = 0; i < read_count; i++) lw_claim_read(claim, reads[i], need_of(graph, reads[i]));
  const lw_type *first = lw_type_of(graph, claim->reads[0]),
                *result = lw_type_of(graph, claim->writes[0]);
  claim->in_place = claim->write_count == 1 && first->dtype == result->dtype &&
                    lw_fills(first, result) && !reduction &&
                    !lw_is_typed(graph, c.nodes[c.count - 1]) &&
                    !divides_integers(graph, offer->node);
  claim->runner = &lw_elementwise_runner;
  claim->tier = lw_binary_tier(&offer->target->cpu);
  claim->kernel = reduction     ? "elementwise_reduce"
                  : c.count > 1 ? "elementwise_chain"
                                : "elementwise";
  return NULL;
}
