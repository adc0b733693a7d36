// Gathers elementwise nodes into chains.
#include "backend/simd/elementwise.h"
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "graph/ops/ops.h"
#include "simd/elementwise/elementwise.h"

typedef struct chain {
  const lw_graph *graph;
  const lw_node *nodes[LW_MAX_CHAIN_NODES];
  int32_t count;
} chain;

static bool has_function(const lw_node *node, lw_dtype dtype) {
  if (node->op == LW_OP_UNARY) return lw_simd_has_unary(node->attrs.fn);
  if (node->op != LW_OP_BINARY)
    return node->op == LW_OP_CAST || node->op == LW_OP_WHERE || node->op == LW_OP_AFFINE;
  // The sum of two truths is a truth, not two.
  return lw_simd_has_binary(node->attrs.fn) &&
         !(dtype == LW_BOOL && node->attrs.fn == LW_BINARY_ADD);
}

static const char *refusal(const lw_graph *graph, const lw_node *node) {
  if (!lw_op_is_elementwise(node->op)) return "not elementwise";
  const lw_dtype result = lw_dtype_of(graph, node->outputs[0]);
  for (int32_t i = -1; i < node->input_count; i++) {
    const lw_dtype dtype = i < 0 ? result : lw_dtype_of(graph, node->inputs[i]);
    const bool upcasts = i == 0 && node->op == LW_OP_CAST && (dtype == LW_I8 || dtype == LW_U8);
    if (!lw_computes_in_f32(dtype) && dtype != LW_BOOL && !upcasts)
      return lw_not_computed_in_f32(dtype);
  }
  return has_function(node, result) ? NULL : "no SIMD kernel has this function";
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
      if (!refusal(c->graph, user) && lw_same_dims(shape, lw_type_of(c->graph, user->outputs[0])))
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

static bool touches_floats(const lw_graph *graph, const lw_node *node) {
  return lw_is_float(lw_dtype_of(graph, node->inputs[0])) ||
         lw_is_float(lw_dtype_of(graph, node->outputs[0]));
}

const char *lw_simd_claim_elementwise(const lw_offer *offer, lw_claim *claim) {
  const lw_graph *graph = offer->graph;
  const char *reason = refusal(graph, offer->node);
  if (reason) return reason;
  if (!touches_floats(graph, offer->node)) return "bytes are faster left as bytes";
  chain c = {graph, {offer->node}, 1};
  while (c.count < LW_MAX_CHAIN_NODES) {
    const lw_node *link = next_link(offer, &c);
    if (!link) break;
    c.nodes[c.count++] = link;
  }
  while (!is_valid(&c)) c.count--;

  for (int32_t i = 0; i < c.count; i++) {
    if (i > 0) lw_claim_cover(claim, c.nodes[i]);
    if (escapes(&c, c.nodes[i]->outputs[0])) lw_claim_write(claim, c.nodes[i]->outputs[0]);
  }
  lw_value reads[3 * LW_MAX_CHAIN_NODES];
  const int32_t read_count = list_reads(&c, reads);
  for (int32_t i = 0; i < read_count; i++) lw_claim_read(claim, reads[i], need_of(graph, reads[i]));
  const lw_type *first = lw_type_of(graph, claim->reads[0]),
                *result = lw_type_of(graph, claim->writes[0]);
  claim->in_place =
      claim->write_count == 1 && first->dtype == result->dtype && lw_fills(first, result);
  claim->runner = &lw_elementwise_runner;
  claim->tier = lw_binary_tier(&offer->target->cpu);
  claim->kernel = c.count > 1 ? "elementwise_chain" : "elementwise";
  return NULL;
}
