// Rewrites for mixtures of experts. Their weights are stacked into one matrix, which is then packed
// and quantized as any layer's. A product with matrices that are picked from a table sorts its rows
// instead, and so copies no weights.
#include "graph/ops/infer.h"
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

// Smaller matrices are copied sooner than rows are sorted, and each call counts every expert's
// rows.
enum { LEAST_SIDE = 8, MOST_EXPERTS = 1 << 14, MOST_VIEWS = 8 };

static lw_value behind_views(const lw_graph *graph, lw_value value) {
  for (int i = 0; i < MOST_VIEWS; i++) {
    const lw_node *node = lw_info(graph, value)->producer;
    if (!node || !lw_op_is_view(node->op)) break;
    value = node->inputs[0];
  }
  return value;
}

static bool is_weight(const lw_graph *graph, lw_value value) {
  lw_quantized quantized;
  return lw_is_constant(graph, value) || lw_match_quant_constant(graph, value, &quantized);
}

static lw_value stack_weight(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_type *type = lw_type_of(graph, node->inputs[1]);
  if (type->rank != 3 || lw_type_count(type) < 0 ||
      !is_weight(graph, lw_behind(graph, node->inputs[1], LW_OP_RESHAPE)))
    return LW_NO_VALUE;
  const lw_size dims[] = {type->dims[0] * type->dims[1], type->dims[2]};
  const lw_value weight = lw_emit_reshape(rewriter, node->inputs[1], 2, dims);
  const lw_value ends = lw_emit_reshape(rewriter, node->inputs[2], 1, type->dims);
  return lw_emit_like(rewriter, node, (lw_value[]){node->inputs[0], weight, ends});
}

// Matrices that are table[experts], or their transposes.
typedef struct picked {
  const lw_node *index;
  lw_value table, experts; // the second has the matrices' leading dims
  bool transposed;
} picked;

static const lw_node *picks_matrices(const lw_graph *graph, lw_value value) {
  const lw_node *index = lw_made_by(graph, value, LW_OP_INDEX);
  const bool fits = index && index->input_count == 2 && index->attrs.axis == 0 &&
                    lw_type_of(graph, index->inputs[0])->rank == 3;
  return fits ? index : NULL;
}

static bool suits(const lw_graph *graph, const lw_node *index) {
  const lw_type *type = lw_type_of(graph, index->inputs[0]);
  const lw_value source = behind_views(graph, index->inputs[0]);
  return lw_type_count(type) > 0 && type->dims[0] <= MOST_EXPERTS && type->dims[1] >= LEAST_SIDE &&
         type->dims[2] >= LEAST_SIDE &&
         (is_weight(graph, source) || lw_info(graph, source)->kind == LW_INPUT);
}

// Where the codes, scales and zero points are each picked first, dequantizes their tables instead.
static bool find_quantized(lw_rewriter *rewriter, const lw_node *dequantize, picked *found) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *index = picks_matrices(graph, dequantize->inputs[0]);
  if (!index || !suits(graph, index)) return false;
  const lw_size count = lw_type_of(graph, index->inputs[0])->dims[0];
  lw_value tables[] = {LW_NO_VALUE, LW_NO_VALUE, LW_NO_VALUE};
  for (size_t i = 0; i < LW_COUNT_OF(tables) && dequantize->inputs[i] != LW_NO_VALUE; i++) {
    const lw_node *own = picks_matrices(graph, dequantize->inputs[i]);
    if (!own || own->inputs[1] != index->inputs[1] || !lw_is_constant(graph, own->inputs[0]) ||
        own->attrs.index.wrap != index->attrs.index.wrap ||
        lw_type_of(graph, own->inputs[0])->dims[0] != count)
      return false;
    tables[i] = own->inputs[0];
  }
  const lw_list *block = &dequantize->attrs.quantize.block;
  const lw_type *type = lw_type_of(graph, dequantize->outputs[0]);
  for (int32_t axis = 0; axis < type->rank - 2; axis++)
    if (block->at[axis] != 1 && type->dims[axis] != 1) return false;
  lw_attrs attrs = dequantize->attrs;
  attrs.quantize.block = (lw_list){3, {1, block->at[type->rank - 2], block->at[type->rank - 1]}};
  *found = (picked){index, lw_emit(rewriter, LW_OP_DEQUANTIZE, tables, 3, &attrs), index->inputs[1],
                    false};
  return found->table >= 0;
}

// Looks through views that keep each matrix whole, and applies them to the experts' numbers.
static bool find_picked(lw_rewriter *rewriter, lw_value value, int views, picked *found) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *node = lw_info(graph, value)->producer;
  if (!node || views == MOST_VIEWS) return false;
  if (node->op == LW_OP_DEQUANTIZE) return find_quantized(rewriter, node, found);
  if (picks_matrices(graph, value)) {
    *found = (picked){node, node->inputs[0], node->inputs[1], false};
    return suits(graph, node);
  }
  if (node->op != LW_OP_PERMUTE && node->op != LW_OP_RESHAPE && node->op != LW_OP_BROADCAST)
    return false;
  const lw_type *from = lw_type_of(graph, node->inputs[0]), *to = lw_type_of(graph, value);
  const int32_t leading = to->rank - 2;
  if (leading < 0) return false;
  lw_attrs attrs = node->attrs;
  bool transposes = false;
  if (node->op == LW_OP_PERMUTE) {
    if (attrs.order.at[leading] < leading || attrs.order.at[leading + 1] < leading) return false;
    transposes = attrs.order.at[leading] != leading;
    attrs.order.count = leading;
  } else {
    for (int32_t position = 1; position <= 2; position++)
      if (lw_dim_from_end(from, position) != lw_dim_from_end(to, position)) return false;
    attrs.shape.count = leading;
  }
  if (!find_picked(rewriter, node->inputs[0], views + 1, found)) return false;
  found->transposed ^= transposes;
  found->experts = lw_emit(rewriter, node->op, &found->experts, 1, &attrs);
  return found->experts >= 0;
}

static lw_value emit_size(lw_rewriter *rewriter, lw_op op, lw_size size) {
  return lw_emit(rewriter, op, NULL, 0, &(lw_attrs){.size = size});
}

static lw_value emit_rows(lw_rewriter *rewriter, lw_value x, lw_value places) {
  return lw_emit(rewriter, LW_OP_INDEX, (lw_value[]){x, places}, 2, NULL);
}

// The places of a vector's elements in ascending order.
static lw_value emit_order(lw_rewriter *rewriter, lw_value keys, lw_size count) {
  const lw_value sorted = lw_emit(rewriter, LW_OP_SORT, &keys, 1, &(lw_attrs){.sort.count = count});
  const lw_node *sort = lw_made_by(rewriter->graph, sorted, LW_OP_SORT);
  return sort ? sort->outputs[1] : LW_FAILED;
}

// Where each expert's rows end once they are sorted, if each choice stands for `rows` of them.
static lw_value emit_ends(lw_rewriter *rewriter, lw_value experts, lw_size count, lw_size rows) {
  const lw_value zeros = lw_emit_broadcast(rewriter, emit_size(rewriter, LW_OP_SIZE, 0),
                                           &(lw_type){.rank = 1, .dims = {count}});
  const lw_value inputs[] = {zeros, emit_size(rewriter, LW_OP_SIZE, rows), experts};
  const lw_value counts =
      lw_emit(rewriter, LW_OP_INDEX_PUT, inputs, 3, &(lw_attrs){.fn = LW_PUT_SUM});
  return lw_emit(rewriter, LW_OP_SCAN, &counts, 1, &(lw_attrs){.fn = LW_REDUCE_SUM});
}

// x [..., rows, K] times the transposes of the matrices, with a result of that type.
static lw_value multiply_in_groups(lw_rewriter *rewriter, lw_value x, const picked *matrices,
                                   const lw_type *result) {
  lw_graph *graph = rewriter->graph;
  const lw_value table =
      matrices->transposed ? lw_emit_transpose(rewriter, matrices->table) : matrices->table;
  if (table < 0) return LW_FAILED;
  const lw_size *dims = lw_type_of(graph, table)->dims, rows = lw_dim_from_end(result, 2);
  lw_type leading = *result, whole = *result;
  leading.rank -= 2;
  whole.dims[whole.rank - 1] = dims[2];
  const lw_size count = lw_element_count(&(lw_inference){.sizes = &graph->sizes}, &leading);
  const lw_size all_rows = lw_size_apply(&graph->sizes, LW_SIZE_MUL, count, rows);

  // Picking from the experts' own numbers wraps and checks them as picking matrices did.
  lw_value experts = lw_emit_reshape(
      rewriter, lw_emit_broadcast(rewriter, matrices->experts, &leading), 1, &count);
  experts = lw_emit_like(rewriter, matrices->index,
                         (lw_value[]){emit_size(rewriter, LW_OP_IOTA, dims[0]), experts});
  const lw_value order = emit_order(rewriter, experts, count);
  const lw_value ends = emit_ends(rewriter, experts, dims[0], rows);

  x = lw_emit_broadcast(rewriter, x, &whole);
  x = emit_rows(rewriter, lw_emit_reshape(rewriter, x, 3, (lw_size[]){count, rows, dims[2]}),
                order);
  x = lw_emit_reshape(rewriter, x, 2, (lw_size[]){all_rows, dims[2]});
  x = lw_emit(rewriter, LW_OP_GROUPED_LINEAR, (lw_value[]){x, table, ends}, 3, NULL);
  x = lw_emit_reshape(rewriter, x, 3, (lw_size[]){count, rows, dims[1]});
  x = emit_rows(rewriter, x, emit_order(rewriter, order, count));
  return lw_emit_reshape(rewriter, x, result->rank, result->dims);
}

static lw_value group_matmul(lw_rewriter *rewriter, const lw_node *node) {
  lw_type result = *lw_type_of(rewriter->graph, node->outputs[0]);
  picked matrices;
  if (find_picked(rewriter, node->inputs[1], 0, &matrices)) {
    matrices.transposed ^= true;
    return multiply_in_groups(rewriter, node->inputs[0], &matrices, &result);
  }
  if (!find_picked(rewriter, node->inputs[0], 0, &matrices)) return LW_NO_VALUE;
  const lw_size columns = result.dims[result.rank - 1];
  result.dims[result.rank - 1] = result.dims[result.rank - 2];
  result.dims[result.rank - 2] = columns;
  const lw_value x = lw_emit_transpose(rewriter, node->inputs[1]);
  return lw_emit_transpose(rewriter, multiply_in_groups(rewriter, x, &matrices, &result));
}

// One expert's layer, as a loop over the experts has it. A bias would be added after rounding.
static lw_value group_linear(lw_rewriter *rewriter, const lw_node *node) {
  const lw_type *result = lw_type_of(rewriter->graph, node->outputs[0]);
  picked matrix;
  if (node->inputs[2] != LW_NO_VALUE || result->rank < 2 ||
      !find_picked(rewriter, node->inputs[1], 0, &matrix))
    return LW_NO_VALUE;
  return multiply_in_groups(rewriter, node->inputs[0], &matrix, result);
}

lw_value lw_rewrite_experts(lw_rewriter *rewriter, const lw_node *node) {
  if (node->op == LW_OP_GROUPED_LINEAR) return stack_weight(rewriter, node);
  if (!lw_is_float(lw_dtype_of(rewriter->graph, node->outputs[0]))) return LW_NO_VALUE;
  if (node->op == LW_OP_MATMUL) return group_matmul(rewriter, node);
  return node->op == LW_OP_LINEAR ? group_linear(rewriter, node) : LW_NO_VALUE;
}
