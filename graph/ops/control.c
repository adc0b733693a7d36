// Control flow. A body is a graph with sizes of its own, and checks its tensors' shapes each time
// it runs. So nothing here guards them, which would also hold a call to a body that it never runs.
#include <stdlib.h>

#include "graph/ops/define.h"

// A body's sizes in the terms of the graph around it.
typedef struct binding {
  lw_inference *inference;
  const lw_graph *body;
  struct outer_size {
    bool known, needed;
    lw_size size;
  } *sizes; // by expression
} binding;

static lw_status require_alike(const binding *b, const char *what, size_t index, lw_value inner,
                               const lw_type *outer) {
  const lw_type *type = lw_type_of(b->body, inner);
  bool alike = type->dtype == outer->dtype && type->rank == outer->rank;
  for (int32_t axis = 0; alike && axis < type->rank; axis++)
    alike = type->dims[axis] == outer->dims[axis] || !lw_size_is_fixed(type->dims[axis]) ||
            !lw_size_is_fixed(outer->dims[axis]);
  if (alike) return LW_OK;
  return lw_refuse(b->inference,
                   "a body's %s %zu differs in dtype or shape from what it stands for", what,
                   index);
}

static lw_type row_of(const lw_type *type) {
  lw_type row = {.dtype = type->dtype, .rank = type->rank - 1};
  memcpy(row.dims, type->dims + 1, (size_t)row.rank * sizeof(lw_size));
  return row;
}

// The body takes the node's inputs from `first` on. `sliced` of them, after the carried ones, lose
// their first axis.
static lw_status bind_inputs(const binding *b, size_t first, size_t carried, size_t sliced) {
  const size_t count = (size_t)b->inference->input_count - first;
  if (b->body->inputs.count != count)
    return lw_refuse(b->inference, "a body has %zu inputs, but is given %zu", b->body->inputs.count,
                     count);
  for (size_t i = 0; i < count; i++) {
    const lw_type *whole = b->inference->in[first + i];
    const lw_type given = i >= carried && i < carried + sliced ? row_of(whole) : *whole;
    LW_TRY(require_alike(b, "input", i, b->body->inputs.at[i], &given));
    for (int32_t axis = 0; axis < given.rank; axis++) {
      const lw_size dim = lw_type_of(b->body, b->body->inputs.at[i])->dims[axis];
      if (lw_size_is(&b->body->sizes, dim, LW_SIZE_SYMBOL) && !b->sizes[lw_size_index(dim)].known)
        b->sizes[lw_size_index(dim)] = (struct outer_size){true, false, given.dims[axis]};
    }
  }
  return LW_OK;
}

static void need(const binding *b, lw_size size) {
  if (!lw_size_is_fixed(size)) b->sizes[lw_size_index(size)].needed = true;
}

static lw_size outside(const binding *b, lw_size size) {
  return lw_size_is_fixed(size) ? size : b->sizes[lw_size_index(size)].size;
}

// Gives the types of the body's outputs from `first` on.
static lw_status translate_outputs(const binding *b, size_t first, lw_type *types) {
  const lw_graph *body = b->body;
  const lw_expression *expressions = body->sizes.expressions.at;
  for (size_t i = first; i < body->outputs.count; i++) {
    types[i] = *lw_type_of(body, body->outputs.at[i]);
    for (int32_t axis = 0; axis < types[i].rank; axis++) need(b, types[i].dims[axis]);
  }
  for (size_t i = body->sizes.expressions.count; i-- > 0;)
    if (b->sizes[i].needed) need(b, expressions[i].a), need(b, expressions[i].b);
  for (size_t i = 0; i < body->sizes.expressions.count; i++) {
    const lw_expression *e = &expressions[i];
    if (!b->sizes[i].needed || b->sizes[i].known) continue;
    if (e->op == LW_SIZE_SYMBOL || e->op == LW_SIZE_DATA)
      return lw_fail(b->inference->error, LW_UNSUPPORTED,
                     "the shapes of a body's results must follow from those of its inputs");
    b->sizes[i].size =
        lw_size_apply(b->inference->sizes, e->op, outside(b, e->a), outside(b, e->b));
  }
  for (size_t i = first; i < body->outputs.count; i++)
    for (int32_t axis = 0; axis < types[i].rank; axis++)
      types[i].dims[axis] = outside(b, types[i].dims[axis]);
  return LW_OK;
}

static lw_status check_body(const binding *b, size_t first, size_t carried, size_t sliced,
                            lw_type *results) {
  lw_inference *inference = b->inference;
  const size_t count = b->body->outputs.count;
  if (count == 0 || count > LW_MAX_OUTPUTS)
    return lw_refuse(inference, "a body has from 1 to %d outputs, not %zu", LW_MAX_OUTPUTS, count);
  if (carried > count || carried > (size_t)inference->input_count)
    return lw_refuse(inference, "each carried tensor must be an input, and an output of the body");
  LW_TRY(bind_inputs(b, first, carried, sliced));
  for (size_t i = 0; i < carried; i++) {
    LW_TRY(require_alike(b, "output", i, b->body->outputs.at[i], inference->in[i]));
    results[i] = *inference->in[i];
  }
  inference->output_count = (int32_t)count;
  return translate_outputs(b, carried, results);
}

// Gives the types of what one run of the body returns.
static lw_status infer_body(lw_inference *inference, size_t index, size_t first, size_t carried,
                            size_t sliced, lw_type *results) {
  for (int32_t i = 0; i < inference->input_count; i++)
    if (lw_is_storage_only(inference->in[i]->dtype))
      return lw_refuse(inference, "input %d must be a constant of the body itself", i);
  const lw_graph *body = inference->bodies[index];
  const binding b = {inference, body, calloc(body->sizes.expressions.count + 1, sizeof *b.sizes)};
  if (!b.sizes) return lw_no_memory(inference->error);
  const lw_status status = check_body(&b, first, carried, sliced, results);
  free(b.sizes);
  return status;
}

static lw_status infer_if(lw_inference *inference) {
  lw_type other[LW_MAX_OUTPUTS] = {0};
  LW_TRY(lw_require_rank(inference, 0, 0, 0));
  if (inference->bodies[0]->outputs.count != inference->bodies[1]->outputs.count)
    return lw_refuse(inference, "the branches must have equally many outputs");
  LW_TRY(infer_body(inference, 0, 1, 0, 0, inference->out));
  LW_TRY(infer_body(inference, 1, 1, 0, 0, other));
  for (int32_t i = 0; i < inference->output_count; i++) {
    lw_type *result = &inference->out[i];
    if (result->dtype != other[i].dtype || result->rank != other[i].rank)
      return lw_refuse(inference, "the branches' output %d differs in dtype or rank", i);
    for (int32_t axis = 0; axis < result->rank; axis++) {
      LW_TRY(lw_require_equal(inference, result->dims[axis], other[i].dims[axis],
                              "the branches' results must have one shape"));
      if (lw_size_is_fixed(other[i].dims[axis])) result->dims[axis] = other[i].dims[axis];
    }
  }
  return LW_OK;
}

static lw_status infer_while(lw_inference *inference) {
  LW_TRY(lw_require_rank(inference, 0, 0, 0));
  return infer_body(inference, 0, 0, inference->bodies[0]->outputs.count, 0, inference->out);
}

static lw_status infer_for(lw_inference *inference) {
  const int64_t carried = inference->attrs->loop.carried, sliced = inference->attrs->loop.sliced;
  if (carried < 0 || sliced < 1 || carried + sliced > inference->input_count)
    return lw_refuse(inference, "'carried' and 'sliced' must count inputs, and one must be sliced");
  for (int32_t i = (int32_t)carried; i < carried + sliced; i++) {
    LW_TRY(lw_require_rank(inference, i, 1, LW_MAX_RANK));
    LW_TRY(lw_require_equal(inference, inference->in[i]->dims[0], inference->in[carried]->dims[0],
                            "the sliced tensors must have one length"));
  }
  LW_TRY(infer_body(inference, 0, 0, (size_t)carried, (size_t)sliced, inference->out));
  for (int32_t i = (int32_t)carried; i < inference->output_count; i++) {
    lw_type *stack = &inference->out[i];
    if (stack->rank == LW_MAX_RANK) return lw_refuse(inference, "output %d has too many axes", i);
    memmove(stack->dims + 1, stack->dims, (size_t)stack->rank++ * sizeof(lw_size));
    stack->dims[0] = inference->in[carried]->dims[0];
  }
  return LW_OK;
}

// A body may hold assertions.
#define CONTROL(count) .variadic = true, .always_runs = true, .body_count = (count)

DEFINE_OP(if, 1, CONTROL(2), .dtypes = 1 << LW_BOOL, .infer = infer_if);
DEFINE_OP(while, 1, CONTROL(1), .dtypes = 1 << LW_BOOL, .infer = infer_while);
DEFINE_OP(for, 1, CONTROL(1), .dtypes = LW_MOVABLE, .infer = infer_for,
          .attrs = ATTRS(OPTIONAL("carried", INT, loop.carried, 0),
                         OPTIONAL("sliced", INT, loop.sliced, 1)));
