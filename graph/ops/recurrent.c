// The recurrent layer.
#include "base/recurrent.h"

#include "graph/ops/define.h"

static lw_status require_dims(lw_inference *inference, int32_t input, int32_t rank,
                              const lw_size *dims, const char *what) {
  if (!inference->in[input]) return LW_OK;
  LW_TRY(lw_require_dtypes(inference, input, lw_like_first(inference)));
  LW_TRY(lw_require_rank(inference, input, rank, rank));
  for (int32_t axis = 0; axis < rank; axis++)
    LW_TRY(lw_require_equal(inference, inference->in[input]->dims[axis], dims[axis], what));
  return LW_OK;
}

static lw_status infer_recurrent(lw_inference *inference) {
  const lw_type *x = inference->in[LW_RNN_X], *h = inference->in[LW_RNN_H];
  const lw_type *c = inference->in[LW_RNN_C], *projection = inference->in[LW_RNN_PROJECTION];
  const bool is_lstm = inference->attrs->fn == LW_CELL_LSTM;
  if (is_lstm ? !c : c || projection)
    return lw_refuse(inference, "an lstm needs a cell state, and no other cell takes one, or a "
                                "projection");
  LW_TRY(lw_require_rank(inference, LW_RNN_X, 3, 3));
  LW_TRY(lw_require_rank(inference, LW_RNN_H, 3, 3));
  LW_TRY(lw_require_rank(inference, LW_RNN_C, 3, 3));
  const lw_size directions = h->dims[0], batch = x->dims[1], width = h->dims[2];
  const lw_size units = projection ? c->dims[2] : width;
  if (directions != 1 && directions != 2)
    return lw_refuse(inference, "the state must have one direction or two");
  if (width < 1 || units < 1)
    return lw_refuse(inference, "the state's width must be fixed and positive");
  const lw_size columns = directions * lw_cell_gates(inference->attrs->fn) * units;
  LW_TRY(lw_require_at_most(inference, 1, x->dims[0], "a sequence must not be empty"));
  LW_TRY(lw_require_equal(inference, x->dims[2], columns,
                          "the input must have a column for each direction, gate and unit"));
  LW_TRY(require_dims(inference, LW_RNN_WEIGHT, 2, (lw_size[]){columns, width},
                      "the weight must map the state to the input's columns"));
  LW_TRY(require_dims(inference, LW_RNN_H, 3, (lw_size[]){directions, batch, width},
                      "the state must have the input's batch size"));
  LW_TRY(require_dims(inference, LW_RNN_C, 3, (lw_size[]){directions, batch, units},
                      "the cell state must match the hidden state"));
  LW_TRY(
      require_dims(inference, LW_RNN_BIAS, 1, &columns, "the bias must have the input's columns"));
  LW_TRY(require_dims(inference, LW_RNN_PROJECTION, 2, (lw_size[]){directions * width, units},
                      "the projection must map the cell state to the hidden state"));
  LW_TRY(lw_require_vector(inference, LW_RNN_LENGTHS, 1U << LW_I32 | 1U << LW_I64, batch));
  inference->output_count = 2 + is_lstm;
  inference->out[0].dims[2] = directions * width;
  inference->out[1] = (lw_type){x->dtype, 3, {directions, batch, width}};
  inference->out[2] = (lw_type){x->dtype, 3, {directions, batch, units}};
  return LW_OK;
}

static double recurrent_terms(const lw_sized_node *n) {
  const lw_value *inputs = n->node->inputs;
  return lw_work_span(n, inputs[LW_RNN_X], 0, 2) *
         (lw_work_count(n, inputs[LW_RNN_WEIGHT]) + lw_work_count(n, inputs[LW_RNN_PROJECTION]));
}

DEFINE_OP(recurrent, 3, 4, .functions = FUNCTIONS(LW_CELL_FUNCTIONS), .infer = infer_recurrent,
          .terms = recurrent_terms, .attrs = ATTRS(FN, OPTIONAL("reverse", FLAG, reverse, 0)));
