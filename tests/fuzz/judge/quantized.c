// Bounds for quantize, dequantize and choose_scale.
#include "base/scales.h"
#include "tests/fuzz/judge/site.h"

// Which block holds an element of the first input.
static size_t block_of(const site *s, const lw_tensor *blocks, size_t index) {
  size_t block = 0;
  for (int32_t axis = blocks->rank - 1; axis >= 0; axis--) {
    const size_t dim = (size_t)s->in[0]->plain.dims[axis];
    const size_t extent = (size_t)s->attrs.quantize.block.at[axis];
    if (extent) block += index % dim / extent * (size_t)blocks->strides[axis];
    index /= dim;
  }
  return block;
}

static range held_as(lw_dtype dtype, range r) { return settled(r, dtype, BY_ROUNDING); }

static double quantized_as(const lw_quantize_attrs *attrs, lw_dtype dtype, double scaled,
                           double zero) {
  const double code = lw_rounded_as(dtype, (attrs->ties_away ? round : rint)(scaled) + zero);
  return fmin(fmax(code, (double)attrs->min), (double)attrs->max) + 0.0;
}

void bound_quantize(const site *s) {
  const lw_quantize_attrs *attrs = &s->attrs.quantize;
  const lw_dtype dtype = lw_promoted(s->in[0]->plain.dtype, s->in[1]->plain.dtype);
  take_plain(s->out[0]);
  for (size_t i = 0; i < s->out[0]->count; i++) {
    const size_t block = block_of(s, &s->in[1]->plain, i);
    const range x = s->in[0]->ranges[i], scale = s->in[1]->ranges[block];
    const range zero = s->in[2] ? s->in[2]->ranges[block] : exactly(0);
    range inverse = held_as(dtype, range_binary(LW_BINARY_DIV, LW_F64, exactly(1), scale));
    inverse = held_as(dtype, range_binary(LW_BINARY_MUL, LW_F64, exactly(attrs->levels), inverse));
    range scaled = held_as(dtype, range_binary(LW_BINARY_MUL, LW_F64, x, inverse));
    if (scaled.nan || !is_finite(scale) || !is_finite(inverse)) {
      s->out[0]->ranges[i] = every_value_of(s->dtype, BY_NO_CODE);
    } else if (!is_certain(x) || !is_certain(scale) || !is_certain(zero)) {
      scaled = widened(scaled, 4 * arithmetic_of(dtype).unit, 0);
      range r = {quantized_as(attrs, dtype, scaled.low, zero.low),
                 quantized_as(attrs, dtype, scaled.high, zero.high), false,
                 scaled.high - scaled.low > 1 ? scaled.cause : zero.cause};
      s->out[0]->ranges[i] =
          settled(lw_is_float(s->dtype) ? with_either_zero(r) : r, s->dtype, BY_TIE);
    }
  }
}

static history history_of_quantized(const site *s) {
  const bounded *scales = s->in[1];
  history past = {.terms = 1, .is_quantized = true};
  past.has_one_scale = scales->count == 1;
  const bool is_grouped =
      s->in[0]->plain.dtype == LW_I4 && scales->plain.rank == 2 && scales->plain.dims[1] > 1;
  for (size_t i = 0; i < scales->count; i++) {
    const double quantum = most(scales->ranges[i]) / s->attrs.quantize.levels;
    past.quantum = fmax(past.quantum, quantum);
    past.has_fine_groups |= is_grouped && quantum != lw_rounded_as(LW_BF16, quantum);
  }
  return past;
}

void bound_dequantize(const site *s) {
  const lw_dtype wide = lw_promoted(s->dtype, LW_F32);
  const lw_dtype product = lw_promoted(s->dtype, s->in[1]->plain.dtype);
  const double levels = s->attrs.quantize.levels, unit = arithmetic_of(s->dtype).unit;
  s->out[0]->past = history_of_quantized(s);
  for (size_t i = 0; i < s->out[0]->count; i++) {
    const size_t block = block_of(s, &s->in[1]->plain, i);
    range r = s->in[0]->ranges[i];
    r.nan |= r.cause == BY_NO_CODE; // where quantization is fused away, NaN may stay NaN
    if (s->in[2]) r = range_binary(LW_BINARY_SUB, LW_F64, r, s->in[2]->ranges[block]);
    r = range_binary(LW_BINARY_MUL, LW_F64, held_as(wide, r),
                     held_as(wide, s->in[1]->ranges[block]));
    if (levels != 1) r = range_binary(LW_BINARY_DIV, LW_F64, held_as(product, r), exactly(levels));
    s->out[0]->ranges[i] = held_as(s->dtype, with_either_zero(widened(r, 2 * unit, 0)));
  }
}

typedef struct extremes {
  range low, high;
  bool undefined;
} extremes;

// With a rounded scale, the zero point rises and falls between the corners of its operands.
static range zero_point(const site *s, range low, range scale) {
  const double min = (double)s->attrs.quantize.min, max = (double)s->attrs.quantize.max;
  const lw_dtype dtype = s->in[0]->plain.dtype;
  const double unit = storage_of(dtype).unit + storage_of(s->dtype).unit;
  if (!is_finite(scale) || least(scale) < fmax(storage_of(dtype).tiny, storage_of(s->dtype).tiny))
    return (range){min, max, false, BY_UNDERFLOW};
  const range units = widened(range_binary(LW_BINARY_DIV, LW_F64, low, scale), 2 * unit, 0);
  const range zero =
      held_as(dtype, (range){min - rint(units.high), min - rint(units.low), false, BY_ROUNDING});
  return (range){fmin(fmax(zero.low, min), max), fmin(fmax(zero.high, min), max), false,
                 BY_ROUNDING};
}

void bound_choose_scale(const site *s) {
  const bounded *x = s->in[0];
  bounded *scales = s->out[0], *zeros = s->out[1];
  extremes *blocks = must_allocate(s->arena, scales->count, sizeof *blocks);
  for (size_t i = 0; i < x->count; i++) {
    extremes *e = &blocks[block_of(s, &scales->plain, i)];
    const range r = x->ranges[i];
    e->undefined |= !is_finite(r);
    e->low.low = fmin(e->low.low, r.low), e->low.high = fmin(e->low.high, r.high);
    e->high.low = fmax(e->high.low, r.low), e->high.high = fmax(e->high.high, r.high);
  }
  const cause inherited = inherited_cause(s);
  for (size_t i = 0; i < scales->count; i++) {
    const extremes *e = &blocks[i];
    range scale = no_value, zero = no_value;
    for (int corner = 0; corner < (x->plain.dtype == LW_F16 ? 8 : 4); corner++) {
      // A fused layer may widen fp16 before it chooses.
      lw_attrs attrs = s->attrs;
      if (corner & 4) attrs.dtype = LW_F32;
      const lw_scale chosen = lw_choose_scale(&attrs, corner & 4 ? LW_F32 : x->plain.dtype,
                                              corner & 1 ? e->low.low : e->low.high,
                                              corner & 2 ? e->high.low : e->high.high);
      include(&scale, chosen.scale);
      include(&zero, chosen.zero);
    }
    if (!is_certain(scale) && s->attrs.fn == LW_SCALE_ASYMMETRIC)
      zero = zero_point(s, e->low, scale);
    scale.cause = inherited;
    scales->ranges[i] =
        e->undefined ? any_value(BY_NO_CODE) : held_as(s->dtype, with_either_zero(scale));
    zeros->ranges[i] =
        e->undefined ? every_value_of(LW_I32, BY_NO_CODE) : settled(zero, LW_I32, BY_TIE);
  }
}
