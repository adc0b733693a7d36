// Adding to a graph. Loading a stored graph comes through here too, so nothing is taken on trust.
#include <inttypes.h>
#include <stdlib.h>

#include "graph/lower/composite.h"
#include "graph/ops/infer.h"

const char *lw_graph_name(lw_graph *graph, const char *name) {
  if (!name || !*name) return "";
  size_t length = strnlen(name, LW_MAX_NAME);
  while (length > 0 && (name[length] & 0xC0) == 0x80) length--; // not inside a UTF-8 character
  return lw_arena_copy(&graph->arena, name, length);
}

static bool is_value(const lw_graph *graph, lw_value value) {
  return value >= 0 && (size_t)value < graph->values.count;
}

static lw_status check_value(const lw_graph *graph, lw_value value, lw_error *error) {
  if (!graph) return lw_null_argument(error);
  if (is_value(graph, value)) return LW_OK;
  return lw_fail(error, LW_INVALID, "%d is not a value of this graph", value);
}

static lw_status check_plain(lw_dtype dtype, lw_error *error) {
  if (!lw_is_storage_only(dtype)) return LW_OK;
  return lw_fail(error, LW_INVALID, "%s is only for a constant that is dequantized",
                 lw_dtype_name(dtype));
}

lw_status lw_graph_add_symbol(lw_graph *graph, int64_t min, int64_t max, lw_size *size,
                              lw_error *error) {
  if (!graph || !size) return lw_null_argument(error);
  max = LW_MIN(max, LW_MAX_ELEMENTS);
  if (min < 0 || min > max)
    return lw_fail(error, LW_INVALID, "no size lies in [%" PRId64 ", %" PRId64 "]", min, max);
  *size = lw_size_symbol(&graph->sizes, min, max);
  return lw_sizes_take_status(&graph->sizes, error);
}

lw_status lw_graph_add_size(lw_graph *graph, const char *op, lw_size a, lw_size b, lw_size *size,
                            lw_error *error) {
  if (!graph || !op || !size) return lw_null_argument(error);
  if (!lw_size_is_operand(&graph->sizes, a) || !lw_size_is_operand(&graph->sizes, b))
    return lw_fail(error, LW_INVALID, "an operand is not a size of this graph");
  for (int known = LW_SIZE_ADD; known < LW_SIZE_OP_COUNT; known++) {
    if (strcmp(op, lw_size_op_names[known]) != 0) continue;
    if ((known == LW_SIZE_AND || known == LW_SIZE_DATA) &&
        !(lw_size_is_valid(&graph->sizes, a) && lw_size_is_valid(&graph->sizes, b)))
      return lw_fail(error, LW_INVALID, "'%s' takes whole numbers", op);
    if (known == LW_SIZE_DATA && lw_size_min(&graph->sizes, a) > lw_size_max(&graph->sizes, b))
      return lw_fail(error, LW_INVALID, "no size lies between those bounds");
    *size = lw_size_apply(&graph->sizes, (lw_size_op)known, a, b);
    return lw_sizes_take_status(&graph->sizes, error);
  }
  return lw_fail(error, LW_UNSUPPORTED, "'%s' is not an operation on sizes", op);
}

lw_status lw_graph_add_value(lw_graph *graph, lw_value_info info, lw_value *value,
                             lw_error *error) {
  if (graph->values.count == LW_MAX_VALUES)
    return lw_fail(error, LW_UNSUPPORTED, "a graph may have at most %d values", LW_MAX_VALUES);
  lw_value_info *held = lw_arena_allocate(&graph->arena, 1, sizeof *held);
  if (!held || !LW_APPEND(graph->values, held)) return lw_no_memory(error);
  *held = info;
  held->update = LW_NO_VALUE;
  *value = (lw_value)graph->values.count - 1;
  return LW_OK;
}

static lw_status make_type(lw_dtype dtype, int32_t rank, const lw_size *dims, lw_type *type,
                           lw_error *error) {
  if (rank < 0 || rank > LW_MAX_RANK)
    return lw_fail(error, LW_UNSUPPORTED, "a rank must be from 0 to %d, not %d", LW_MAX_RANK, rank);
  if (rank && !dims) return lw_null_argument(error);
  *type = (lw_type){.dtype = dtype, .rank = rank};
  for (int32_t axis = 0; axis < rank; axis++) type->dims[axis] = dims[axis];
  return LW_OK;
}

lw_status lw_graph_add_input(lw_graph *graph, const char *name, lw_dtype dtype, int32_t rank,
                             const lw_size *dims, lw_value *value, lw_error *error) {
  if (!graph || !value) return lw_null_argument(error);
  lw_value_info info = {.kind = LW_INPUT, .name = lw_graph_name(graph, name)};
  if (!info.name || !LW_RESERVE(graph->inputs, 1)) return lw_no_memory(error);
  lw_inference inference = {.sizes = &graph->sizes, .name = info.name, .error = error};
  LW_TRY(make_type(dtype, rank, dims, &info.type, error));
  LW_TRY(lw_require_sound(&inference, &info.type));
  LW_TRY(check_plain(dtype, error));
  LW_TRY(lw_graph_add_value(graph, info, value, error));
  graph->inputs.at[graph->inputs.count++] = *value;
  return LW_OK;
}

lw_constant *lw_graph_hold(lw_graph *graph, lw_constant constant) {
  lw_constant *held = lw_arena_allocate(&graph->arena, 1, sizeof *held);
  if (held && LW_APPEND(graph->constants, held)) {
    *held = constant;
    return held;
  }
  free(constant.owned);
  return NULL;
}

static lw_status check_constant(const lw_type *type, size_t bytes, lw_error *error) {
  lw_sizes none = {0}; // so that no handle is valid
  lw_inference inference = {.sizes = &none, .error = error};
  LW_TRY(lw_require_sound(&inference, type));
  const int64_t count = lw_type_count(type);
  const size_t needed = lw_dtype_bytes(type->dtype, (size_t)count);
  if (bytes == needed) return LW_OK;
  return lw_fail(error, LW_INVALID, "%" PRId64 " elements of %s take %zu bytes, not %zu", count,
                 lw_dtype_name(type->dtype), needed, bytes);
}

lw_status lw_graph_add_held(lw_graph *graph, const lw_type *type, lw_constant *constant,
                            lw_value *value, lw_error *error) {
  if (!constant) return lw_no_memory(error);
  LW_TRY(check_constant(type, constant->bytes, error));
  const lw_value_info info = {.type = *type, .kind = LW_CONSTANT, .name = "", .constant = constant};
  return lw_graph_add_value(graph, info, value, error);
}

lw_status lw_graph_add_constant(lw_graph *graph, lw_dtype dtype, int32_t rank, const int64_t *dims,
                                const void *data, size_t bytes, lw_value *value, lw_error *error) {
  if (!graph || !value) return lw_null_argument(error);
  lw_type type;
  LW_TRY(make_type(dtype, rank, dims, &type, error));
  LW_TRY(check_constant(&type, bytes, error));
  void *aligned = NULL;
  if (bytes && (uintptr_t)data % LW_MAX(lw_dtype_size(dtype), 1) != 0) {
    aligned = lw_buffer_allocate(bytes);
    if (!aligned) return lw_no_memory(error);
    data = memcpy(aligned, data, bytes);
  }
  lw_constant constant = lw_constant_at(data, bytes);
  constant.owned = aligned;
  graph->given_bytes += (double)bytes;
  return lw_graph_add_held(graph, &type, lw_graph_hold(graph, constant), value, error);
}

lw_status lw_graph_add_state(lw_graph *graph, const char *name, lw_value initial, lw_value *state,
                             lw_error *error) {
  if (!state) return lw_null_argument(error);
  LW_TRY(check_value(graph, initial, error));
  if (!lw_is_constant(graph, initial))
    return lw_fail(error, LW_INVALID, "a state must start as a constant");
  lw_value_info info = *lw_info(graph, initial);
  LW_TRY(check_plain(info.type.dtype, error));
  info.kind = LW_STATE;
  info.name = lw_graph_name(graph, name);
  if (!info.name || !LW_RESERVE(graph->states, 1)) return lw_no_memory(error);
  LW_TRY(lw_graph_add_value(graph, info, state, error));
  graph->states.at[graph->states.count++] = *state;
  return LW_OK;
}

lw_status lw_graph_update_state(lw_graph *graph, lw_value state, lw_value value, lw_error *error) {
  LW_TRY(check_value(graph, state, error));
  LW_TRY(check_value(graph, value, error));
  lw_value_info *info = lw_info(graph, state);
  const lw_type *next = lw_type_of(graph, value);
  if (info->kind != LW_STATE) return lw_fail(error, LW_INVALID, "value %d is not a state", state);
  if (next->dtype != info->type.dtype || next->rank != info->type.rank)
    return lw_fail(error, LW_INVALID, "state '%s' must keep its dtype and rank", info->name);
  lw_inference inference = {.sizes = &graph->sizes, .name = info->name, .error = error};
  for (int32_t axis = 0; axis < next->rank; axis++)
    LW_TRY(lw_require_equal(&inference, next->dims[axis], info->type.dims[axis],
                            "a state must keep its shape"));
  info->update = value;
  return LW_OK;
}

lw_status lw_gather_inputs(const lw_graph *graph, const lw_op_spec *spec, const lw_value *inputs,
                           size_t count, lw_inference *inference) {
  const int32_t most =
      spec->variadic ? LW_MAX_INPUTS : spec->required_inputs + spec->optional_inputs;
  if (count < (size_t)spec->required_inputs || count > (size_t)most)
    return lw_refuse(inference, "it takes from %d to %d inputs, not %zu", spec->required_inputs,
                     most, count);
  inference->input_count = spec->variadic ? (int32_t)count : most;
  for (int32_t i = 0; i < (int32_t)count; i++) {
    if (inputs[i] == LW_NO_VALUE && i >= spec->required_inputs && !spec->variadic) continue;
    if (!is_value(graph, inputs[i])) return lw_refuse(inference, "input %d is not a value", i);
    inference->in[i] = lw_type_of(graph, inputs[i]);
  }
  return LW_OK;
}

static lw_status finish_node(lw_graph *graph, lw_op op, const lw_value *inputs,
                             const lw_inference *inference, lw_node **made) {
  lw_node *node = lw_arena_allocate(&graph->arena, 1, sizeof *node);
  lw_value *held = lw_arena_allocate(&graph->arena, (size_t)inference->input_count, sizeof *held);
  if (!node || !held) return lw_no_memory(inference->error);
  *node = (lw_node){.op = op,
                    .name = inference->name,
                    .merged = "",
                    .input_count = inference->input_count,
                    .output_count = inference->output_count,
                    .inputs = held,
                    .attrs = *inference->attrs,
                    .body_count = lw_ops[op]->body_count};
  for (int32_t i = 0; i < node->body_count; i++) node->bodies[i] = inference->bodies[i];
  for (int32_t i = 0; i < inference->input_count; i++)
    held[i] = inference->in[i] ? inputs[i] : LW_NO_VALUE;
  for (int32_t i = 0; i < inference->output_count; i++) {
    const lw_value_info info = {
        .type = inference->out[i], .kind = LW_COMPUTED, .name = "", .producer = node};
    LW_TRY(lw_graph_add_value(graph, info, &node->outputs[i], inference->error));
  }
  *made = node;
  return LW_OK;
}

typedef struct checkpoint {
  size_t values, nodes, constants, expressions, guards;
  double given_bytes;
} checkpoint;

static checkpoint checkpoint_of(const lw_graph *graph) {
  return (checkpoint){graph->values.count,       graph->nodes.count,
                      graph->constants.count,    graph->sizes.expressions.count,
                      graph->sizes.guards.count, graph->given_bytes};
}

static void roll_back(lw_graph *graph, checkpoint before) {
  graph->values.count = before.values;
  graph->nodes.count = before.nodes;
  graph->constants.count = before.constants; // a composite's own, which are all in the arena
  graph->given_bytes = before.given_bytes;
  graph->sizes.expressions.count = before.expressions;
  graph->sizes.guards.count = before.guards;
  graph->sizes.status = LW_OK;
}

lw_status lw_graph_make_node(lw_graph *graph, lw_op op, const char *name, const lw_value *inputs,
                             size_t input_count, const lw_attrs *attrs, lw_node **node,
                             lw_error *error) {
  return lw_graph_make_node_with(graph, op, name, NULL, inputs, input_count, attrs, node, error);
}

lw_status lw_graph_make_node_with(lw_graph *graph, lw_op op, const char *name,
                                  lw_graph *const *bodies, const lw_value *inputs,
                                  size_t input_count, const lw_attrs *attrs, lw_node **node,
                                  lw_error *error) {
  LW_TRY(lw_sizes_take_status(&graph->sizes, error));
  const checkpoint before = checkpoint_of(graph);
  lw_attrs completed = *attrs;
  lw_inference inference = {
      .sizes = &graph->sizes, .name = name, .attrs = &completed, .bodies = bodies, .error = error};
  lw_status status = lw_gather_inputs(graph, lw_ops[op], inputs, input_count, &inference);
  if (status == LW_OK) status = lw_infer(lw_ops[op], &inference);
  if (status == LW_OK) status = finish_node(graph, op, inputs, &inference, node);
  if (status != LW_OK) roll_back(graph, before);
  return status;
}

lw_status lw_graph_append(lw_graph *graph, lw_node *node, lw_error *error) {
  if (graph->nodes.count == LW_MAX_NODES)
    return lw_fail(error, LW_UNSUPPORTED, "a graph may have at most %d nodes", LW_MAX_NODES);
  node->index = (int32_t)graph->nodes.count;
  return LW_APPEND(graph->nodes, node) ? LW_OK : lw_no_memory(error);
}

static lw_status add_node(lw_graph *graph, const char *op, const char *name,
                          lw_graph *const *bodies, const lw_value *inputs, size_t input_count,
                          const lw_attr *attrs, size_t attr_count, lw_node **node,
                          lw_error *error) {
  for (int known = 0; known < LW_OP_COUNT; known++) {
    if (lw_ops[known]->is_private || strcmp(lw_ops[known]->name, op) != 0) continue;
    lw_attrs parsed;
    LW_TRY(lw_attrs_parse(&graph->sizes, lw_ops[known], attrs, attr_count, &parsed, error));
    LW_TRY(lw_graph_make_node_with(graph, (lw_op)known, name, bodies, inputs, input_count, &parsed,
                                   node, error));
    return lw_graph_append(graph, *node, error);
  }
  return lw_fail(error, LW_UNSUPPORTED, "there is no such op");
}

lw_status lw_graph_add_node(lw_graph *graph, const char *op, const char *name,
                            const lw_value *inputs, size_t input_count, const lw_attr *attrs,
                            size_t attr_count, lw_value *outputs, size_t output_count,
                            lw_error *error) {
  return lw_graph_add_node_with(graph, op, name, NULL, inputs, input_count, attrs, attr_count,
                                outputs, output_count, error);
}

lw_status lw_graph_add_node_with(lw_graph *graph, const char *op, const char *name,
                                 lw_graph *const *bodies, const lw_value *inputs,
                                 size_t input_count, const lw_attr *attrs, size_t attr_count,
                                 lw_value *outputs, size_t output_count, lw_error *error) {
  if (!graph || !op || !outputs || (input_count && !inputs) || (attr_count && !attrs))
    return lw_null_argument(error);
  name = lw_graph_name(graph, name);
  if (!name) return lw_no_memory(error);
  const checkpoint before = checkpoint_of(graph);
  const lw_composite *composite = lw_find_composite(op, attrs, attr_count);
  lw_node expanded = {.output_count = 1};
  lw_node *node = &expanded;
  lw_status status = composite ? lw_expand(graph, composite, name, inputs, input_count, attrs,
                                           attr_count, expanded.outputs, error)
                               : add_node(graph, op, name, bodies, inputs, input_count, attrs,
                                          attr_count, &node, error);
  if (status == LW_OK && output_count != (size_t)node->output_count)
    status =
        lw_fail(error, LW_INVALID, "it has %d outputs, not %zu", node->output_count, output_count);
  if (status == LW_OK) {
    memcpy(outputs, node->outputs, output_count * sizeof *outputs);
    return LW_OK;
  }
  roll_back(graph, before);
  lw_error_prefix(error, "%s '%s'", op, name);
  return status;
}

lw_status lw_graph_add_output(lw_graph *graph, lw_value value, lw_error *error) {
  LW_TRY(check_value(graph, value, error));
  LW_TRY(check_plain(lw_dtype_of(graph, value), error));
  return LW_APPEND(graph->outputs, value) ? LW_OK : lw_no_memory(error);
}

lw_status lw_graph_describe(const lw_graph *graph, lw_value value, lw_tensor *description,
                            lw_error *error) {
  if (!description) return lw_null_argument(error);
  LW_TRY(check_value(graph, value, error));
  const lw_type *type = lw_type_of(graph, value);
  *description = (lw_tensor){.dtype = type->dtype, .rank = type->rank};
  memcpy(description->dims, type->dims, (size_t)type->rank * sizeof(lw_size));
  return LW_OK;
}
