// The ops of attention caches.
#include "base/cache.h"
#include "graph/ops/define.h"

static lw_status require_indices(lw_inference *inference, int32_t input, lw_size count,
                                 const char *what) {
  if (!inference->in[input]) return LW_OK;
  LW_TRY(lw_require_dtypes(inference, input, 1 << LW_I64));
  LW_TRY(lw_require_rank(inference, input, 1, 1));
  return lw_require_equal(inference, inference->in[input]->dims[0], count, what);
}

static lw_status require_alike(lw_inference *inference, int32_t count) {
  for (int32_t i = 0; i < count; i++) {
    LW_TRY(lw_require_rank(inference, i, 4, 4));
    LW_TRY(lw_require_dtypes(inference, i, lw_like_first(inference)));
  }
  return LW_OK;
}

// The batch and the positions are checked as the op runs, since a cache is sized only at load.
static lw_status infer_cache_write(lw_inference *inference) {
  LW_TRY(require_alike(inference, 2));
  const lw_size *cache = inference->in[LW_WRITE_CACHE]->dims;
  const lw_size *rows = inference->in[LW_WRITE_ROWS]->dims;
  LW_TRY(lw_require_equal(inference, rows[2], cache[1], "the rows must have the cache's heads"));
  LW_TRY(lw_require_equal(inference, rows[3], cache[3], "the rows must have the cache's width"));
  LW_TRY(require_indices(inference, LW_WRITE_POSITIONS, rows[1], "each row needs one position"));
  return require_indices(inference, LW_WRITE_SOURCES, rows[0], "each sequence needs one source");
}

static lw_status infer_cache_attention(lw_inference *inference) {
  LW_TRY(require_alike(inference, 3));
  const lw_size *q = inference->in[0]->dims;
  const lw_size *k = inference->in[1]->dims;
  const lw_size *v = inference->in[2]->dims;
  LW_TRY(lw_require_equal(inference, k[3], q[3], "queries and keys must share a head size"));
  for (int32_t axis = 0; axis < 3; axis++)
    LW_TRY(lw_require_equal(inference, v[axis], k[axis], "there must be one value for each key"));
  LW_TRY(lw_require_at_most(inference, 1, k[1], "attention needs at least one head"));
  LW_TRY(lw_require_equal(inference, lw_size_apply(inference->sizes, LW_SIZE_MOD, q[2], k[1]), 0,
                          "the key heads must divide the query heads"));
  LW_TRY(require_indices(inference, LW_ATTEND_POSITIONS, q[1], "each query needs one position"));
  if (inference->attrs->attention.window < 0)
    return lw_refuse(inference, "a window must not be negative");
  const double softcap = inference->attrs->attention.softcap;
  if (softcap != 0 && !(softcap >= 0x1p-16 && softcap <= 0x1p16))
    return lw_refuse(inference, "a softcap must be zero for none, or from 2^-16 to 2^16");
  LW_TRY(lw_require_vector(inference, LW_ATTEND_SINKS, 1 << LW_F32, q[2]));
  inference->out[0].dims[3] = v[3];
  const lw_type *mask = inference->in[LW_ATTEND_MASK];
  if (!mask) return LW_OK;
  LW_TRY(lw_require_dtypes(inference, LW_ATTEND_MASK, LW_FLOATS | 1 << LW_BOOL));
  LW_TRY(lw_require_rank(inference, LW_ATTEND_MASK, 4, 4));
  const lw_type scores = {.rank = 4, .dims = {q[0], q[2], q[1], mask->dims[3]}};
  return lw_require_broadcast(inference, mask, &scores);
}

// The inputs of the private ops have been checked by the pass that makes them.
static lw_status infer_cache_rows(lw_inference *inference) {
  lw_type *out = &inference->out[0];
  out->dtype = inference->attrs->dtype;
  out->dims[out->rank - 1] = lw_cache_row_length(out->dtype, out->dims[out->rank - 1]);
  return LW_OK;
}

static lw_status infer_cache_check(lw_inference *inference) {
  inference->out[1] = *inference->in[1];
  return LW_OK;
}

static double cache_attention_terms(const lw_sized_node *n) {
  const lw_value *in = n->node->inputs;
  return (lw_work_count(n, in[0]) + lw_work_count(n, n->node->outputs[0])) *
         lw_work_dim(n, in[1], 2);
}

DEFINE_OP(cache_write, 3, 1, .dtypes = LW_FLOATS, .updates = true, .infer = infer_cache_write);
DEFINE_OP(cache_attention, 4, 2, .dtypes = LW_FLOATS, .terms = cache_attention_terms,
          .infer = infer_cache_attention,
          .attrs = ATTRS(REQUIRED("scale", REAL, attention.scale),
                         OPTIONAL("window", INT, attention.window, 0),
                         OPTIONAL("relative", FLAG, attention.relative, 0),
                         OPTIONAL("softcap", REAL, attention.softcap, 0)));
DEFINE_OP(cache_rows, 1, .dtypes = LW_FLOATS, .min_rank = 1, .is_private = true,
          .infer = infer_cache_rows, .attrs = ATTRS(DTYPE));
DEFINE_OP(cache_check, 2, .dtypes = 1 << LW_I64, .is_private = true, .updates = true,
          .two_outputs = true, .infer = infer_cache_check,
          .attrs = ATTRS(REQUIRED("context", SIZE, held.context),
                         REQUIRED("slots", SIZE, held.slots),
                         REQUIRED("window", INT, held.window)));
