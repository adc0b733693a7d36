#include "graph/passes/stream.h"

#include "graph/ops/ops.h"

static bool masks_each_key(const lw_graph *graph, const lw_node *node) {
  const lw_value mask = node->inputs[LW_MASK];
  const lw_size keys = lw_type_of(graph, node->inputs[LW_KEY])->dims[1];
  return mask != LW_NO_VALUE && lw_dim_from_end(lw_type_of(graph, mask), 1) == keys;
}

bool lw_may_hide_padding(const lw_graph *graph, const lw_node *node) {
  if (node->op != LW_OP_ATTENTION) return false;
  const lw_size *q = lw_type_of(graph, node->inputs[LW_QUERY])->dims;
  const lw_size *k = lw_type_of(graph, node->inputs[LW_KEY])->dims;
  return q[0] == k[0] && q[1] == k[1] && q[0] != 0 && q[1] != 0 && q[1] != 1 &&
         masks_each_key(graph, node);
}

void lw_trace_sources(const lw_stream *s) {
  const lw_graph *graph = s->graph;
  for (size_t i = 0; i < graph->values.count; i++)
    s->values[i] = (lw_stream_value){.set = (lw_value)i,
                                     .varies = graph->values.at[i]->kind == LW_INPUT ||
                                               graph->values.at[i]->kind == LW_STATE};
  for (size_t i = 0; i < graph->nodes.count; i++) {
    const lw_node *node = graph->nodes.at[i];
    for (int32_t out = 0; out < node->output_count; out++) {
      lw_stream_value *result = &s->values[node->outputs[out]];
      result->attended = node->op == LW_OP_ATTENTION;
      for (int32_t k = 0; k < node->input_count; k++) {
        if (node->inputs[k] == LW_NO_VALUE) continue;
        result->varies |= s->values[node->inputs[k]].varies;
        result->attended |= s->values[node->inputs[k]].attended;
      }
    }
  }
}

// Which nodes treat rows apart.

static int32_t count_row_axes(const lw_stream *s, const lw_type *type) {
  if (type->rank >= 2 && type->dims[0] == s->batch && type->dims[1] == s->length) return 2;
  return type->rank >= 1 && type->dims[0] == s->rows;
}

bool lw_is_same_for_rows(const lw_type *type, int32_t rank, int32_t row_axes) {
  return lw_dim_from_end(type, rank) == 1 && lw_dim_from_end(type, rank - row_axes + 1) == 1;
}

bool lw_follows_rows(const lw_node *node, int32_t input) {
  switch (node->op) {
  case LW_OP_NORM:
  case LW_OP_LINEAR:
  case LW_OP_MATMUL:
    return input == 0;
  case LW_OP_INDEX:
    return input == 1;
  case LW_OP_ATTENTION:
    return input != LW_MASK;
  default:
    return node->inputs[input] != LW_NO_VALUE;
  }
}

// Whether the input's rows are the result's, with no broadcasting among them.
static bool lines_up(const lw_stream *s, const lw_node *node, int32_t input) {
  const lw_value x = node->inputs[input], y = node->outputs[0];
  if (node->op == LW_OP_RESHAPE) return s->values[x].row_axes;
  return s->values[x].row_axes == s->values[y].row_axes &&
         (node->op == LW_OP_INDEX ||
          lw_type_of(s->graph, x)->rank == lw_type_of(s->graph, y)->rank);
}

static lw_value set_of(const lw_stream *s, lw_value value) {
  while (s->values[value].set != value)
    value = s->values[value].set = s->values[s->values[value].set].set;
  return value;
}

bool lw_is_in_stream(const lw_stream *s, lw_value value) {
  return set_of(s, value) == set_of(s, s->anchor->inputs[LW_KEY]);
}

// Equal shapes do not tell: a decoder's queries may be as many as its encoder's keys.
static bool is_self_attention(const lw_stream *s, const lw_node *node) {
  const lw_value set = set_of(s, node->inputs[LW_QUERY]);
  return lw_may_hide_padding(s->graph, node) && set_of(s, node->inputs[LW_KEY]) == set &&
         set_of(s, node->inputs[LW_VALUE]) == set && lines_up(s, node, LW_VALUE);
}

static bool treats_rows_apart(const lw_stream *s, const lw_node *node) {
  const lw_attrs *attrs = &node->attrs;
  const int32_t axes = s->values[node->outputs[0]].row_axes;
  const int32_t rank = lw_type_of(s->graph, node->outputs[0])->rank;
  if (!axes || !node->input_count) return false;
  if (lw_op_is_elementwise(node->op)) return true;
  if (node->op == LW_OP_INDEX)
    return node->input_count == 2 && attrs->axis == 0 && lines_up(s, node, 1);
  if (!lines_up(s, node, 0)) return false;
  switch (node->op) {
  case LW_OP_RESHAPE:
  case LW_OP_BROADCAST:
  case LW_OP_BITCAST:
  case LW_OP_CHOOSE_SCALE: // which has a result for each row
    return true;
  case LW_OP_NORM:
  case LW_OP_SOFTMAX:
  case LW_OP_LINEAR:
  case LW_OP_ROPE:
  case LW_OP_HADAMARD:
    return rank > axes;
  case LW_OP_MATMUL:
    return rank > axes && lw_type_of(s->graph, node->inputs[1])->rank == 2;
  case LW_OP_SLICE:
  case LW_OP_CONCAT:
  case LW_OP_SCAN:
  case LW_OP_SORT:
    return attrs->axis >= axes;
  case LW_OP_REDUCE:
    return attrs->reduce.axes.count == 0 || attrs->reduce.axes.at[0] >= axes;
  case LW_OP_PERMUTE:
    return attrs->order.at[0] == 0 && attrs->order.at[axes - 1] == axes - 1;
  case LW_OP_QUANTIZE:
  case LW_OP_DEQUANTIZE: // but rows cannot be gathered from a type that is only stored
    if (lw_is_storage_only(lw_dtype_of(s->graph, node->inputs[0]))) return false;
    return lines_up(s, node, 1) ||
           lw_is_same_for_rows(lw_type_of(s->graph, node->inputs[1]), rank, axes);
  case LW_OP_ATTENTION:
    return axes == 2 && is_self_attention(s, node);
  default:
    return false;
  }
}

// Joins values into streams, and gives the role of packing to each node that could have it.
static void join_streams(const lw_stream *s) {
  const lw_graph *graph = s->graph;
  for (size_t i = 0; i < graph->values.count; i++) {
    const lw_type *type = &graph->values.at[i]->type;
    s->values[i].row_axes = count_row_axes(s, type);
    s->values[i].carries =
        s->values[i].varies && !((LW_INDICES | 1U << LW_BOOL) >> type->dtype & 1);
  }
  for (size_t i = 0; i < graph->nodes.count; i++) {
    const lw_node *node = graph->nodes.at[i];
    s->roles[i] = treats_rows_apart(s, node) ? LW_ROLE_PACKED : LW_ROLE_PLAIN;
    for (int32_t k = 0; k < node->input_count && s->roles[i] == LW_ROLE_PACKED; k++) {
      if (!lw_follows_rows(node, k) || !lines_up(s, node, k) || !s->values[node->inputs[k]].carries)
        continue;
      for (int32_t out = 0; out < node->output_count; out++) {
        s->values[node->outputs[out]].carries = true;
        s->values[set_of(s, node->outputs[out])].set = set_of(s, node->inputs[k]);
      }
    }
  }
}

// Which nodes read only some rows.

// Whether the axes from `first` on are never empty.
static bool has_columns(const lw_stream *s, lw_value value, int32_t first) {
  const lw_type *type = lw_type_of(s->graph, value);
  for (int32_t axis = first; axis < type->rank; axis++)
    if (lw_size_min(&s->graph->sizes, type->dims[axis]) < 1) return false;
  return true;
}

// Whether the operand may hold a mask for the positions of a result of that rank.
static bool is_mask(const lw_stream *s, lw_value operand, int32_t from_end) {
  return s->values[operand].varies && !s->values[operand].attended &&
         lw_dim_from_end(lw_type_of(s->graph, operand), from_end) == s->length;
}

// Whether the node reads only rows of that input which its other operands tell.
static bool selects_from(const lw_stream *s, const lw_node *node, int32_t input) {
  const lw_value x = node->inputs[input];
  if (x == LW_NO_VALUE || !s->values[x].attended || !lw_is_in_stream(s, x) ||
      !has_columns(s, x, s->values[x].row_axes))
    return false;
  const int32_t axes = s->values[x].row_axes, rank = lw_type_of(s->graph, x)->rank;
  const bool masks = axes == 2 && lines_up(s, node, input) && has_columns(s, node->outputs[0], 2);
  switch (node->op) {
  case LW_OP_SLICE:
    return axes == 2 && node->attrs.axis == 1 && node->attrs.slice.length == 1;
  case LW_OP_INDEX:
    for (int32_t k = 1; k < node->input_count; k++)
      if (s->values[node->inputs[k]].attended) return false;
    return input == 0 && node->attrs.axis + node->input_count - 1 == axes;
  case LW_OP_GATHER:
    return input == 0 && axes == 2 && node->attrs.axis == 1 &&
           !s->values[node->inputs[1]].attended && has_columns(s, node->inputs[1], 2);
  case LW_OP_BINARY:
    return masks && node->attrs.fn == LW_BINARY_MUL && is_mask(s, node->inputs[!input], rank - 1);
  case LW_OP_WHERE:
    return masks && input > 0 && is_mask(s, node->inputs[0], rank - 1);
  case LW_OP_MATMUL: // weights [B, n, S] over x [B, S, C]
    return input == 1 && axes == 2 && rank == 3 &&
           lw_type_of(s->graph, node->inputs[0])->rank == 3 &&
           lw_type_of(s->graph, node->inputs[0])->dims[0] == s->batch &&
           lw_type_of(s->graph, node->inputs[0])->dims[1] == 1 && is_mask(s, node->inputs[0], 1);
  default:
    return false;
  }
}

static bool has_stream_rows(const lw_stream *s, lw_value value) {
  return s->values[value].row_axes && lw_is_in_stream(s, value);
}

bool lw_measures_range(const lw_graph *graph, const lw_node *node) {
  const bool finds_infinity = node->op == LW_OP_REDUCE && node->attrs.fn == LW_REDUCE_SUM &&
                              lw_made_by_fn(graph, node->inputs[0], LW_OP_UNARY, LW_UNARY_ISINF);
  return (finds_infinity || node->op == LW_OP_CHOOSE_SCALE) &&
         lw_type_count(lw_type_of(graph, node->outputs[0])) == 1;
}

static lw_role role_of(const lw_stream *s, const lw_node *node) {
  const lw_stream_value *first = &s->values[node->outputs[0]];
  bool early = false, whole = false;
  for (int32_t out = 0; out < node->output_count; out++) {
    early |= s->values[node->outputs[out]].early;
    whole |= s->values[node->outputs[out]].whole;
  }
  if (early || node->op == LW_OP_SET_SIZE) return LW_ROLE_EARLY;
  // What is the same in every call, such as an embedding of token types, may serve any stream.
  if (s->roles[node->index] == LW_ROLE_PACKED && !whole &&
      (!first->varies || lw_is_in_stream(s, node->outputs[0])))
    return LW_ROLE_PACKED;
  if (s->zeroes_outputs && lw_measures_range(s->graph, node) && has_stream_rows(s, node->inputs[0]))
    return LW_ROLE_MEASURES;
  if (node->op == LW_OP_ATTENTION && !node->attrs.attention.causal &&
      masks_each_key(s->graph, node) && s->values[node->inputs[LW_KEY]].row_axes == 2 &&
      lw_is_in_stream(s, node->inputs[LW_KEY]) && s->values[node->inputs[LW_VALUE]].row_axes == 2 &&
      lw_is_in_stream(s, node->inputs[LW_VALUE]))
    return LW_ROLE_QUERIES;
  for (int32_t k = 0; k < node->input_count; k++)
    if (selects_from(s, node, k)) return LW_ROLE_SELECTS;
  return s->zeroes_outputs && lw_op_is_view(node->op) && !whole && !first->read ? LW_ROLE_SHOWS
                                                                                : LW_ROLE_PLAIN;
}

// Whether the node can take that input packed, or with zeros in the rows that are left out.
static bool spares_rows(const lw_stream *s, const lw_node *node, int32_t input) {
  switch (s->roles[node->index]) {
  case LW_ROLE_PACKED:
    return lw_follows_rows(node, input) && lines_up(s, node, input);
  case LW_ROLE_SELECTS:
    return selects_from(s, node, input);
  case LW_ROLE_QUERIES:
    return input == LW_KEY || input == LW_VALUE;
  case LW_ROLE_MEASURES:
    return true;
  case LW_ROLE_SHOWS:
    return s->values[node->inputs[0]].varies;
  default:
    return false;
  }
}

// Whether an input that is read whole also tells which rows are needed.
static bool chooses_rows(const lw_stream *s, const lw_node *node, int32_t input) {
  const lw_role role = s->roles[node->index];
  if (role == LW_ROLE_SELECTS) return node->op != LW_OP_WHERE || input == 0;
  return role == LW_ROLE_EARLY ||
         (role != LW_ROLE_PLAIN && node->op == LW_OP_ATTENTION && input == LW_MASK);
}

// From the outputs back.
static void find_readers(const lw_stream *s) {
  const lw_graph *graph = s->graph;
  for (size_t i = 0; i < graph->outputs.count; i++) {
    lw_stream_value *output = &s->values[graph->outputs.at[i]];
    output->whole = !s->zeroes_outputs || !output->varies;
  }
  for (size_t i = 0; i < graph->states.count; i++) {
    const lw_value update = lw_info(graph, graph->states.at[i])->update;
    if (update != LW_NO_VALUE) s->values[update].whole = true;
  }
  for (size_t i = graph->nodes.count; i-- > 0;) {
    const lw_node *node = graph->nodes.at[i];
    const lw_stream_value *result = &s->values[node->outputs[0]];
    const bool passes_on = result->whole && (s->roles[i] == LW_ROLE_PACKED ||
                                             (lw_op_is_view(node->op) && !result->reader));
    s->roles[i] = role_of(s, node);
    for (int32_t k = 0; k < node->input_count; k++) {
      if (node->inputs[k] == LW_NO_VALUE) continue;
      lw_stream_value *input = &s->values[node->inputs[k]];
      input->read |= s->roles[i] != LW_ROLE_SHOWS;
      if (spares_rows(s, node, k)) continue;
      if (!input->reader) input->reader = passes_on ? result->reader : node;
      input->whole = true;
      input->early |= chooses_rows(s, node, k);
    }
  }
}

// Packing starts at the first real work. A view, or arithmetic on ids, is not worth a copy. Nor may
// it start among the nodes that quantize a layer's input, since engines see through them as one.
static bool may_start_packing(const lw_graph *graph, const lw_node *node) {
  switch (node->op) {
  case LW_OP_QUANTIZE:
    return !lw_made_by(graph, node->inputs[1], LW_OP_CHOOSE_SCALE);
  case LW_OP_DEQUANTIZE:
    return !lw_made_by(graph, node->inputs[0], LW_OP_QUANTIZE);
  case LW_OP_LINEAR:
    return !lw_made_by(graph, node->inputs[0], LW_OP_DEQUANTIZE);
  default:
    return !lw_op_is_view(node->op) && lw_is_float(lw_dtype_of(graph, node->outputs[0]));
  }
}

static void settle_roles(const lw_stream *s) {
  for (size_t i = 0; i < s->graph->nodes.count; i++) {
    const lw_node *node = s->graph->nodes.at[i];
    bool reads_packed = false;
    for (int32_t k = 0; k < node->input_count; k++)
      reads_packed |= node->inputs[k] != LW_NO_VALUE && s->values[node->inputs[k]].packed;
    const bool starts = s->roles[i] == LW_ROLE_PACKED && may_start_packing(s->graph, node);
    if (!reads_packed && !starts && s->roles[i] != LW_ROLE_EARLY && s->roles[i] != LW_ROLE_SHOWS)
      s->roles[i] = LW_ROLE_PLAIN;
    for (int32_t out = 0; out < node->output_count; out++)
      s->values[node->outputs[out]].packed = s->roles[i] == LW_ROLE_PACKED;
  }
}

bool lw_find_stream(lw_stream *s) {
  const lw_size *dims = lw_type_of(s->graph, s->anchor->inputs[LW_KEY])->dims;
  s->batch = dims[0];
  s->length = dims[1];
  s->rows = lw_size_apply(&s->graph->sizes, LW_SIZE_MUL, s->batch, s->length);
  if (lw_sizes_take_status(&s->graph->sizes, NULL) != LW_OK) return false;
  join_streams(s);
  if (s->roles[s->anchor->index] != LW_ROLE_PACKED) return false;
  find_readers(s);
  settle_roles(s);
  return true;
}
