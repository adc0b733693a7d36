// Recognizes a static cache as transformers exports it: index_put at some positions, and attention
// under a mask that compares every slot with those positions.
#include <stdlib.h>

#include "base/cache.h"
#include "graph/passes/cache.h"
#include "graph/passes/rewrite.h"

enum { QUERY, KEY, VALUE, MASK };
enum { SLOT_AXIS = 2 }; // of [B, G, C, D]

static const lw_list swap_heads_and_slots = {4, {0, 2, 1, 3}};

static bool swaps_heads_and_slots(const lw_node *permute) {
  return permute && permute->attrs.order.count == 4 &&
         memcmp(permute->attrs.order.at, swap_heads_and_slots.at, sizeof(int64_t[4])) == 0;
}

// The node that writes whole rows of a cache by position, if attention reads its result as `value`.
// It refuses any position that is not a slot.
static lw_node *put_behind(const lw_graph *graph, lw_value value, const lw_type *queries) {
  const lw_node *view = lw_made_by(graph, value, LW_OP_PERMUTE);
  if (!view) view = lw_made_by(graph, value, LW_OP_RESHAPE); // with one head
  lw_node *put = view ? lw_info(graph, view->inputs[0])->producer : NULL;
  if (!put || put->op != LW_OP_INDEX_PUT || put->attrs.fn != LW_PUT_REPLACE ||
      put->attrs.index.wrap || put->attrs.axis != SLOT_AXIS || put->input_count != 3 ||
      lw_info(graph, put->inputs[0])->kind != LW_STATE)
    return NULL;
  const lw_type *cache = lw_type_of(graph, put->inputs[0]), *read = lw_type_of(graph, value);
  const lw_type *positions = lw_type_of(graph, put->inputs[2]);
  const bool is_swapped =
      view->op == LW_OP_PERMUTE
          ? swaps_heads_and_slots(view)
          : cache->rank == 4 && cache->dims[1] == 1 &&
                lw_same_dims(read, &(lw_type){.rank = 4,
                                              .dims = {cache->dims[0], cache->dims[SLOT_AXIS], 1,
                                                       cache->dims[3]}});
  return is_swapped && cache->dims[0] == queries->dims[0] && cache->dims[1] > 0 &&
                 positions->dtype == LW_I64 && positions->rank == 1
             ? put
             : NULL;
}

// Whether the value is 0, 1, ... along its last axis, with one entry for each slot.
static bool counts_slots(const lw_graph *graph, lw_value value, int64_t slots) {
  const lw_type *type = lw_type_of(graph, value);
  if (type->dtype != LW_I64 || lw_type_count(type) != slots || lw_dim_from_end(type, 1) != slots)
    return false;
  if (lw_made_by(graph, lw_behind(graph, value, LW_OP_RESHAPE), LW_OP_IOTA)) return true;
  const int64_t *data;
  if (!lw_is_constant(graph, value) ||
      lw_graph_acquire(graph, value, (const void **)&data, NULL) != LW_OK)
    return false;
  int64_t slot = 0;
  while (slot < slots && data[slot] == slot) slot++;
  lw_graph_release(graph, value, data);
  return slot == slots;
}

typedef struct matcher {
  const lw_graph *graph;
  lw_value positions;
  int64_t slots;
  const lw_node *row; // the slice that keeps one row, as where only the last logits are wanted
} matcher;

// Simplification may have moved that slice to any depth of the mask.
static lw_value behind_row(matcher *m, lw_value value) {
  const lw_node *slice = m->row ? NULL : lw_made_by(m->graph, value, LW_OP_SLICE);
  if (!slice || slice->attrs.axis != lw_type_of(m->graph, value)->rank - 2 ||
      slice->attrs.slice.length != 1)
    return value;
  m->row = slice;
  return slice->inputs[0];
}

static const lw_node *made_by_binary(matcher *m, lw_value value, lw_binary fn) {
  return lw_made_by_fn(m->graph, behind_row(m, value), LW_OP_BINARY, (int32_t)fn);
}

// Whether the value holds just the positions, one for each row of a mask.
static bool is_column(matcher *m, lw_value value) {
  const lw_graph *graph = m->graph;
  value = behind_row(m, value);
  const lw_type *type = lw_type_of(graph, value);
  for (int32_t from_end = 1; from_end <= LW_MAX(type->rank, 2); from_end++)
    if (lw_dim_from_end(type, from_end) !=
        (from_end == 2 ? lw_type_of(graph, m->positions)->dims[0] : 1))
      return false;
  return lw_behind(graph, value, LW_OP_RESHAPE) == lw_behind(graph, m->positions, LW_OP_RESHAPE);
}

// slot <= position
static bool is_causal(matcher *m, lw_value mask) {
  const lw_node *le = made_by_binary(m, mask, LW_BINARY_LE);
  return le && is_column(m, le->inputs[1]) && counts_slots(m->graph, le->inputs[0], m->slots);
}

// The window of slot > position - window, or zero.
static int64_t window_of(matcher *m, lw_value mask) {
  const lw_node *gt = made_by_binary(m, mask, LW_BINARY_GT);
  if (!gt) return 0;
  double window = 0;
  const lw_value column =
      lw_beside_scalar(m->graph, behind_row(m, gt->inputs[1]), LW_BINARY_SUB, &window);
  const bool matches = column >= 0 && window >= 1 && window <= INT32_MAX && is_column(m, column) &&
                       counts_slots(m->graph, gt->inputs[0], m->slots);
  return matches ? (int64_t)window : 0;
}

static bool same_row(const lw_node *a, const lw_node *b) {
  return a && b ? a->attrs.slice.start == b->attrs.slice.start : a == b;
}

static bool match_mask(matcher *m, lw_value mask, int64_t *window) {
  mask = behind_row(m, mask);
  const lw_node *both = lw_made_by_fn(m->graph, mask, LW_OP_BINARY, LW_BINARY_AND);
  for (int side = 0; both && side < 2; side++) {
    matcher causal = *m;
    if (!is_causal(&causal, both->inputs[side])) continue;
    *window = window_of(m, both->inputs[!side]);
    return *window > 0 && same_row(causal.row, m->row);
  }
  return is_causal(m, mask);
}

// The node keeps its results, and becomes another op that gives the same.
static lw_status become(lw_graph *graph, lw_node *node, lw_op op, const lw_value *inputs,
                        size_t count, const lw_attrs *attrs, lw_error *error) {
  lw_node *made;
  LW_TRY(lw_graph_make_node(graph, op, node->name, inputs, count, attrs, &made, error));
  node->op = op;
  node->inputs = made->inputs;
  node->input_count = made->input_count;
  node->attrs = made->attrs;
  return LW_OK;
}

static lw_status adopt_reader(lw_graph *graph, lw_node *node, bool *adopted, lw_error *error) {
  const lw_type *queries = lw_type_of(graph, node->inputs[QUERY]);
  const lw_node *keys = put_behind(graph, node->inputs[KEY], queries);
  const lw_node *values = put_behind(graph, node->inputs[VALUE], queries);
  if (!keys || !values || node->attrs.attention.causal) return LW_OK;
  matcher m = {.graph = graph,
               .positions = keys->inputs[2],
               .slots = lw_type_of(graph, keys->inputs[0])->dims[SLOT_AXIS]};
  lw_attrs attrs = {.attention = node->attrs.attention};
  if (!match_mask(&m, node->inputs[MASK], &attrs.attention.window)) return LW_OK;
  const lw_node *row = m.row;
  if (queries->dims[1] != (row ? 1 : lw_type_of(graph, m.positions)->dims[0])) return LW_OK;
  lw_value inputs[] = {node->inputs[QUERY], keys->outputs[0], values->outputs[0], m.positions};
  if (row) {
    lw_node *slice;
    LW_TRY(lw_graph_make_node(graph, LW_OP_SLICE, row->name, &m.positions, 1,
                              &(lw_attrs){.slice = row->attrs.slice}, &slice, error));
    LW_TRY(lw_graph_append(graph, slice, error));
    inputs[LW_ATTEND_POSITIONS] = slice->outputs[0];
  }
  adopted[keys->outputs[0]] = adopted[values->outputs[0]] = true;
  return become(graph, node, LW_OP_CACHE_ATTENTION, inputs, 4, &attrs, error);
}

static lw_status adopt_write(lw_graph *graph, lw_node *put, lw_error *error) {
  lw_type whole = *lw_type_of(graph, put->inputs[0]);
  whole.dims[SLOT_AXIS] = lw_type_of(graph, put->inputs[2])->dims[0];
  if (!lw_same_dims(&whole, lw_type_of(graph, put->inputs[1]))) return LW_OK;
  lw_node *rows;
  LW_TRY(lw_graph_make_node(graph, LW_OP_PERMUTE, put->name, &put->inputs[1], 1,
                            &(lw_attrs){.order = swap_heads_and_slots}, &rows, error));
  LW_TRY(lw_graph_append(graph, rows, error));
  const lw_value inputs[] = {put->inputs[0], rows->outputs[0], put->inputs[2]};
  return become(graph, put, LW_OP_CACHE_WRITE, inputs, 3, &(lw_attrs){0}, error);
}

// One turn over the nodes, which may gain others before them. `adopted` is by value.
static lw_status adopt_all(lw_graph *graph, lw_op op, bool *adopted, lw_error *error) {
  lw_node **nodes = graph->nodes.at;
  const size_t count = graph->nodes.count;
  graph->nodes.at = NULL;
  graph->nodes.count = graph->nodes.capacity = 0;
  lw_status status = LW_OK;
  for (size_t i = 0; i < count && status == LW_OK; i++) {
    if (nodes[i]->op == op && op == LW_OP_ATTENTION)
      status = adopt_reader(graph, nodes[i], adopted, error);
    else if (nodes[i]->op == op && adopted[nodes[i]->outputs[0]])
      status = adopt_write(graph, nodes[i], error);
    if (status == LW_OK) status = lw_graph_append(graph, nodes[i], error);
  }
  free((void *)nodes);
  return status;
}

lw_status lw_adopt_caches(lw_graph *graph, bool writes, lw_error *error) {
  if (!graph->states.count) return LW_OK;
  bool *adopted = calloc(graph->values.count, sizeof *adopted);
  if (!adopted) return lw_no_memory(error);
  lw_status status = adopt_all(graph, LW_OP_ATTENTION, adopted, error);
  if (status == LW_OK && writes) status = adopt_all(graph, LW_OP_INDEX_PUT, adopted, error);
  free(adopted);
  return status == LW_OK ? lw_graph_prune(graph, error) : status;
}
