// Follows a graph, and gives each node to the function that bounds it.
#include <stdlib.h>

#include "base/cache.h"
#include "base/quantized_values.h"
#include "fallback/fallback.h"
#include "graph/ops/ops.h"
#include "graph/views.h"
#include "tests/fuzz/judge/site.h"

static bounding *bounding_of(lw_op op, int32_t fn);

void *must_allocate(lw_arena *arena, size_t count, size_t item_size) {
  void *memory = lw_arena_allocate(arena, count + 1, item_size);
  if (!memory) abort();
  return memory;
}

lw_tensor tensor_like(lw_arena *arena, lw_tensor tensor, lw_dtype dtype) {
  tensor.dtype = dtype;
  tensor.data = must_allocate(arena, lw_tensor_bytes(&tensor), 1);
  return tensor;
}

static lw_status evaluate(const site *s, const lw_tensor *const *inputs, const lw_tensor *outputs) {
  const size_t count = lw_tensor_count(outputs);
  if (!lw_op_is_view(s->op)) {
    const lw_tensor *results[] = {outputs, outputs + 1, outputs + 2};
    const lw_call call = {s->op, &s->attrs, inputs, s->input_count, results, NULL};
    return lw_fallback_evaluate(&call, NULL);
  }
  if (!count || !inputs[0]) return LW_OK;
  lw_tensor view = *outputs;
  int64_t offset;
  if (!lw_view_of(s->op, &s->attrs, inputs[0], &view, &offset)) abort();
  view.data = lw_tensor_at(inputs[0], offset);
  lw_walk walk;
  lw_walk_start(&walk, &view, LW_ALL_AXES, 0);
  lw_walk_copy(&walk, &view, 0, count, outputs->data);
  return LW_OK;
}

double *evaluate_with(const site *s, int32_t result, choice *choose, const void *user) {
  // Resampling takes the precision of its coordinates from the type of its input.
  const bool narrow = (s->op == LW_OP_RESAMPLE || s->op == LW_OP_GRID_SAMPLE) && s->dtype != LW_F64;
  lw_tensor chosen[MAX_SITE_INPUTS], outputs[LW_MAX_OUTPUTS];
  const lw_tensor *inputs[MAX_SITE_INPUTS] = {0};
  for (size_t k = 0; k < s->input_count; k++) {
    if (!s->in[k]) continue;
    inputs[k] = k < s->data_count ? &chosen[k] : &s->in[k]->plain;
    if (k >= s->data_count) continue;
    chosen[k] = tensor_like(s->arena, s->in[k]->plain, narrow ? LW_F32 : LW_F64);
    for (size_t i = 0; i < s->in[k]->count; i++) {
      const double x = choose(s->in[k]->ranges[i], k, i, user);
      if (narrow)
        ((float *)chosen[k].data)[i] = (float)x;
      else
        ((double *)chosen[k].data)[i] = x;
    }
  }
  bounding *bounder = bounding_of(s->op, s->attrs.fn);
  const lw_dtype dtype = bounder == bound_positions            ? LW_I64
                         : narrow && bounder == bound_movement ? LW_F32
                                                               : LW_F64;
  outputs[0] = tensor_like(s->arena, s->out[0]->plain, dtype);
  if (s->out[1]) outputs[1] = tensor_like(s->arena, s->out[1]->plain, LW_I64);
  if (evaluate(s, inputs, outputs) != LW_OK) abort();
  const lw_tensor *wanted = &outputs[result];
  if (wanted->dtype == LW_F64) return wanted->data;
  double *reals = must_allocate(s->arena, s->out[result]->count, sizeof *reals);
  for (size_t i = 0; i < s->out[result]->count; i++)
    reals[i] = lw_load_number(wanted->data, wanted->dtype, (ptrdiff_t)i);
  return reals;
}

bool is_all_certain(const bounded *b) {
  for (size_t i = 0; b && i < b->count; i++)
    if (!is_certain(b->ranges[i])) return false;
  return true;
}

bool has_certain_inputs(const site *s) {
  for (size_t k = 0; k < s->input_count; k++)
    if (!is_all_certain(s->in[k])) return false;
  return true;
}

cause inherited_cause(const site *s) {
  cause why = BY_ROUNDING;
  double widest = -1;
  for (size_t k = 0; k < s->input_count; k++)
    for (size_t i = 0; s->in[k] && i < s->in[k]->count; i++) {
      const range r = s->in[k]->ranges[i];
      const double width = is_finite(r) ? r.high - r.low : INFINITY;
      if (!is_certain(r) && width > widest) widest = width, why = r.cause;
    }
  return why;
}

void take_plain(bounded *b) {
  for (size_t i = 0; i < b->count; i++) {
    const double x = lw_load_number(b->plain.data, b->plain.dtype, (ptrdiff_t)i);
    b->ranges[i] = settled(exactly(x), b->plain.dtype, BY_ROUNDING);
  }
}

void allow_everything(bounded *b, cause why) {
  for (size_t i = 0; i < b->count; i++) b->ranges[i] = every_value_of(b->plain.dtype, why);
}

// For what every engine computes exactly as the fallback does: integer arithmetic, and any op that
// only the fallback has. An uncertain operand could give anything.
static void bound_exact(const site *s) {
  for (size_t k = 0; k < LW_MAX_OUTPUTS && s->out[k]; k++) {
    if (has_certain_inputs(s))
      take_plain(s->out[k]);
    else
      allow_everything(s->out[k], inherited_cause(s));
  }
}

static bounding *reduction_bounding(lw_reduce fn) {
  static bounding *const boundings[LW_REDUCE_COUNT] = {[LW_REDUCE_SUM] = bound_sum,
                                                       [LW_REDUCE_PROD] = bound_product,
                                                       [LW_REDUCE_MAX] = bound_monotone,
                                                       [LW_REDUCE_MIN] = bound_monotone,
                                                       [LW_REDUCE_LOGSUMEXP] = bound_monotone,
                                                       [LW_REDUCE_MEAN] = bound_sum,
                                                       [LW_REDUCE_VARIANCE] = bound_variance,
                                                       [LW_REDUCE_ARGMAX] = bound_positions,
                                                       [LW_REDUCE_ARGMIN] = bound_positions};
  return boundings[fn];
}

static bounding *bounding_of(lw_op op, int32_t fn) {
  switch (op) {
  case LW_OP_IDENTITY:
  case LW_OP_RESHAPE:
  case LW_OP_PERMUTE:
  case LW_OP_SLICE:
  case LW_OP_BROADCAST:
  case LW_OP_RESTRIDE:
  case LW_OP_CONCAT:
  case LW_OP_PAD:
  case LW_OP_INDEX:
  case LW_OP_GATHER:
  case LW_OP_CACHE_WRITE:
    return bound_movement;
  case LW_OP_FFT:
    return bound_fft;
  case LW_OP_BITCAST:
  case LW_OP_REINTERPRET:
    return bound_bitcast;
  case LW_OP_CAST:
  case LW_OP_UNARY:
  case LW_OP_BINARY:
  case LW_OP_WHERE:
  case LW_OP_AFFINE:
    return bound_elementwise;
  case LW_OP_REDUCE:
  case LW_OP_SCAN:
    return reduction_bounding((lw_reduce)fn);
  case LW_OP_SORT:
    return bound_monotone;
  case LW_OP_SOFTMAX:
    return bound_softmax;
  case LW_OP_NORM:
    return bound_norm;
  case LW_OP_LINEAR:
  case LW_OP_GROUPED_LINEAR:
  case LW_OP_MATMUL:
  case LW_OP_CONV:
  case LW_OP_ROI_ALIGN:
    return bound_sum;
  case LW_OP_POOL:
  case LW_OP_ADAPTIVE_POOL:
    return fn == LW_POOL_MAX ? bound_monotone : fn == LW_POOL_AVERAGE ? bound_sum : bound_positions;
  case LW_OP_RESAMPLE:
    return lw_resample_is_nearest(fn) ? bound_movement : bound_sum;
  case LW_OP_GRID_SAMPLE:
    return fn == LW_GRID_NEAREST ? bound_movement : bound_sum;
  case LW_OP_ATTENTION:
    return bound_attention;
  case LW_OP_RECURRENT:
    return bound_recurrent;
  case LW_OP_CACHE_ATTENTION:
    return bound_cache_attention;
  case LW_OP_HADAMARD:
    return bound_hadamard;
  case LW_OP_ROPE:
    return bound_rope;
  case LW_OP_INDEX_PUT:
  case LW_OP_SCATTER:
    if (fn == LW_PUT_MAX || fn == LW_PUT_MIN) return bound_monotone;
    return fn == LW_PUT_SUM ? bound_sum : fn == LW_PUT_PROD ? bound_product : bound_movement;
  case LW_OP_QUANTIZE:
    return bound_quantize;
  case LW_OP_DEQUANTIZE:
    return bound_dequantize;
  case LW_OP_CHOOSE_SCALE:
    return bound_choose_scale;
  default:
    return bound_exact;
  }
}

static bool compares(const lw_node *node) {
  const int32_t fn = node->attrs.fn;
  if (node->op == LW_OP_BINARY) return lw_binary_is(fn, LW_GIVES_BOOL);
  return node->op == LW_OP_UNARY && lw_unary_is(fn, LW_ROUNDS);
}

static bool is_compared(const lw_graph *graph, lw_value value) {
  for (size_t i = 0; i < graph->nodes.count; i++)
    if (compares(graph->nodes.at[i]) && graph->nodes.at[i]->inputs[0] == value) return true;
  return false;
}

bounded start_value(lw_arena *arena, lw_tensor plain) {
  const size_t count = lw_tensor_count(&plain);
  return (bounded){
      .plain = plain, .count = count, .ranges = must_allocate(arena, count, sizeof(range))};
}

static void bound(judge *j, const site *s) {
  bounding *bounder = bounding_of(s->op, s->attrs.fn);
  for (size_t k = s->data_count; k < s->input_count; k++) {
    if (is_all_certain(s->in[k])) continue;
    j->may_fail = true;
    allow_everything(s->out[0], inherited_cause(s));
    return;
  }
  if (s->op == LW_OP_CACHE_ATTENTION) j->may_fail |= !is_all_certain(s->in[LW_ATTEND_POSITIONS]);
  if (bounder == bound_exact && lw_fallback_of(s->op)->check) j->may_fail |= !has_certain_inputs(s);
  const bool is_real = lw_is_float(s->dtype);
  if (s->op == LW_OP_BINARY && !is_real && lw_binary_is(s->attrs.fn, LW_ROUNDS))
    j->may_fail |= !is_all_certain(s->in[1]);
  if (!is_real && (bounder == bound_sum || bounder == bound_product)) bounder = bound_exact;
  bounder(s);
}

static lw_status judge_node(judge *j, const lw_node *node, const int64_t *numbers) {
  if (node->body_count) return judge_control(j, node, numbers);
  if (node->input_count > MAX_SITE_INPUTS) abort();
  site s = {.arena = &j->arena,
            .op = node->op,
            .attrs = lw_attrs_evaluate(node, numbers),
            .input_count = (size_t)node->input_count,
            .dtype = lw_dtype_of(j->graph, node->outputs[0]),
            .is_compared = is_compared(j->graph, node->outputs[0])};
  const bool selects = s.op == LW_OP_INDEX || s.op == LW_OP_GATHER || s.op == LW_OP_ROI_ALIGN ||
                       s.op == LW_OP_GRID_SAMPLE;
  s.data_count = selects                                               ? 1
                 : lw_op_updates(s.op) || s.op == LW_OP_GROUPED_LINEAR ? 2
                                                                       : s.input_count;
  const lw_tensor *inputs[MAX_SITE_INPUTS] = {0};
  for (size_t k = 0; k < s.input_count; k++) {
    if (node->inputs[k] == LW_NO_VALUE) continue;
    s.in[k] = &j->values[node->inputs[k]];
    inputs[k] = &s.in[k]->plain;
  }
  lw_tensor outputs[LW_MAX_OUTPUTS] = {0};
  for (int32_t k = 0; k < node->output_count; k++) {
    const lw_type *type = lw_type_of(j->graph, node->outputs[k]);
    outputs[k] = tensor_like(&j->arena, lw_tensor_of(type, numbers), type->dtype);
    s.out[k] = &j->values[node->outputs[k]];
    *s.out[k] = start_value(&j->arena, outputs[k]);
  }
  LW_TRY(evaluate(&s, inputs, outputs));
  if (!lw_tensor_count(outputs)) return LW_OK;
  bound(j, &s);
  for (int32_t k = 0; k < node->output_count; k++)
    for (size_t i = 0; i < s.out[k]->count && j->stray_value == LW_NO_VALUE; i++)
      if (!is_allowed(s.out[k], &outputs[k], i))
        j->stray_value = node->outputs[k], j->stray_element = i;
  return LW_OK;
}

lw_status judge_nodes(judge *j, const int64_t *numbers) {
  for (size_t i = 0; i < j->graph->nodes.count; i++)
    LW_TRY(judge_node(j, j->graph->nodes.at[i], numbers));
  return LW_OK;
}

judge judge_begin(const lw_graph *graph) {
  judge j = {.graph = graph, .stray_value = LW_NO_VALUE};
  // The outputs come after the values, since an update replaces a state that may be one.
  j.values = must_allocate(&j.arena, graph->values.count + graph->outputs.count, sizeof(bounded));
  for (size_t i = 0; i < graph->values.count; i++) {
    const lw_value_info *info = graph->values.at[i];
    if (info->kind != LW_CONSTANT && info->kind != LW_STATE) continue;
    lw_tensor plain = tensor_like(&j.arena, lw_tensor_of(&info->type, NULL), info->type.dtype);
    if (info->constant->data) memcpy(plain.data, info->constant->data, info->constant->bytes);
    j.values[i] = start_value(&j.arena, plain);
    take_plain(&j.values[i]);
  }
  return j;
}

void judge_end(judge *j) { lw_arena_free(&j->arena); }

lw_status judge_call(judge *j, const int64_t *numbers, const lw_tensor *inputs) {
  const lw_graph *graph = j->graph;
  j->may_fail = false;
  for (size_t i = 0; i < graph->inputs.count; i++) {
    j->values[graph->inputs.at[i]] = start_value(&j->arena, inputs[i]);
    take_plain(&j->values[graph->inputs.at[i]]);
  }
  LW_TRY(judge_nodes(j, numbers));
  for (size_t i = 0; i < graph->outputs.count; i++)
    j->values[graph->values.count + i] = j->values[graph->outputs.at[i]];
  bounded *updates = must_allocate(&j->arena, graph->states.count, sizeof *updates);
  for (size_t i = 0; i < graph->states.count; i++) {
    const lw_value state = graph->states.at[i], update = lw_info(graph, state)->update;
    updates[i] = j->values[update == LW_NO_VALUE ? state : update];
  }
  for (size_t i = 0; i < graph->states.count; i++) j->values[graph->states.at[i]] = updates[i];
  return LW_OK;
}

bool is_allowed(const bounded *wanted, const lw_tensor *answer, size_t index) {
  const range r = wanted->ranges[index];
  if (answer->dtype == LW_I64 && is_certain(r) &&
      ((const int64_t *)answer->data)[index] != ((const int64_t *)wanted->plain.data)[index])
    return false;
  const double x = lw_load_number(answer->data, answer->dtype, (ptrdiff_t)index);
  return holds(lw_is_float(answer->dtype) ? r : with_either_zero(r), x);
}
