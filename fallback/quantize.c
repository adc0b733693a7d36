// quantize, dequantize and choose_scale. Each operation rounds as it does in PyTorch: to the type
// that its operands promote to.
#include "base/scales.h"
#include "fallback/fallback.h"
#include "fallback/wide.h"

// Loads elements of any dtype as reals.
static void load_reals(const lw_tensor *tensor, ptrdiff_t offset, ptrdiff_t stride, size_t count,
                       lw_wide *to) {
  if (!lw_dtype_in(LW_PLAIN, tensor->dtype)) {
    for (size_t i = 0; i < count; i++, offset += stride)
      to[i].real = lw_load_number(tensor->data, tensor->dtype, offset);
    return;
  }
  lw_wide_load(tensor, offset, stride, count, to);
  if (lw_is_float(tensor->dtype)) return;
  for (size_t i = 0; i < count; i++) to[i].real = (double)to[i].whole;
}

static size_t block_extent(const lw_call *call, int32_t axis) {
  const int64_t extent = call->attrs->quantize.block.at[axis];
  return (size_t)(extent ? extent : call->inputs[0]->dims[axis]);
}

// The scale or zero point of the block that holds the element at `position`, counted row-major.
static double block_value(const lw_call *call, const lw_tensor *blocks, size_t position) {
  if (!blocks) return 0;
  ptrdiff_t offset = 0;
  for (int32_t axis = blocks->rank - 1; axis >= 0; axis--) {
    const size_t dim = (size_t)call->inputs[0]->dims[axis];
    if (blocks->dims[axis] != 1)
      offset += (ptrdiff_t)(position % dim / block_extent(call, axis)) * blocks->strides[axis];
    position /= dim;
  }
  return lw_load_number(blocks->data, blocks->dtype, offset);
}

// Converts, in place, elements that share a scale and a zero point.
typedef void conversion(const lw_call *call, double scale, double zero, size_t count, lw_wide *x);

static void quantize_elements(const lw_call *call, double scale, double zero, size_t count,
                              lw_wide *x) {
  const lw_quantize_attrs *attrs = &call->attrs->quantize;
  const lw_dtype dtype = lw_promoted(call->inputs[0]->dtype, call->inputs[1]->dtype);
  const double inverse = lw_rounded_as(dtype, attrs->levels * lw_rounded_as(dtype, 1 / scale));
  const double min = (double)attrs->min, max = (double)attrs->max;
  for (size_t i = 0; i < count; i++) {
    const double scaled = lw_rounded_as(dtype, x[i].real * inverse);
    double quantized = attrs->ties_away ? round(scaled) : rint(scaled);
    if (zero != 0) quantized = lw_rounded_as(dtype, quantized + zero);
    x[i].real = quantized < min ? min : quantized > max ? max : quantized;
  }
  if (lw_is_float(call->outputs[0]->dtype)) return;
  for (size_t i = 0; i < count; i++) x[i].whole = isnan(x[i].real) ? 0 : (int64_t)x[i].real;
}

static void dequantize_elements(const lw_call *call, double scale, double zero, size_t count,
                                lw_wide *x) {
  const lw_dtype result = call->outputs[0]->dtype;
  const lw_dtype dtype = lw_promoted(result, call->inputs[1]->dtype);
  const double levels = call->attrs->quantize.levels;
  // Every type holds the difference of two 8-bit values.
  const bool wide = lw_dtype_bits(call->inputs[0]->dtype) > 8;
  const lw_dtype difference = wide ? lw_promoted(result, LW_F32) : LW_F64;
  for (size_t i = 0; i < count; i++)
    x[i].real = lw_rounded_as(difference, x[i].real - zero) * scale;
  for (size_t i = 0; levels != 1 && i < count; i++)
    x[i].real = lw_rounded_as(dtype, x[i].real) / levels;
}

// An item is a chunk of one row.
static lw_work plan_conversion(const lw_call *call) {
  const size_t count = lw_tensor_count(call->outputs[0]), length = lw_row_width(call->outputs[0]);
  return (lw_work){.items = count / length * lw_divide_up(length, LW_CHUNK), .cycles = 6 * count};
}

static void convert(const lw_call *call, size_t begin, size_t end, conversion *function) {
  const lw_tensor *x = call->inputs[0];
  const size_t length = lw_row_width(x), chunks = lw_divide_up(length, LW_CHUNK);
  const size_t extent = x->rank ? block_extent(call, x->rank - 1) : 1;
  const ptrdiff_t stride = x->rank ? x->strides[x->rank - 1] : 0;
  for (size_t item = begin; item < end; item++) {
    const size_t column = item % chunks * LW_CHUNK, first = item / chunks * length + column;
    const size_t count = LW_MIN(length - column, LW_CHUNK);
    lw_wide chunk[LW_CHUNK];
    load_reals(x, lw_tensor_offset(x, x->rank, first), stride, count, chunk);
    for (size_t done = 0, run; done < count; done += run) {
      run = LW_MIN(extent - (column + done) % extent, count - done);
      function(call, block_value(call, call->inputs[1], first + done),
               block_value(call, lw_optional_input(call, 2), first + done), run, chunk + done);
    }
    lw_wide_store(call->outputs[0], (ptrdiff_t)first, count, chunk);
  }
}

static void quantize(const lw_call *call, size_t begin, size_t end) {
  convert(call, begin, end, quantize_elements);
}

static void dequantize(const lw_call *call, size_t begin, size_t end) {
  convert(call, begin, end, dequantize_elements);
}

// An item is a block.
static lw_work plan_scales(const lw_call *call) {
  return (lw_work){.items = lw_tensor_count(call->outputs[0]),
                   .cycles = 3 * lw_tensor_count(call->inputs[0])};
}

static lw_tensor block_of(const lw_call *call, size_t index) {
  lw_tensor block = *call->inputs[0];
  int64_t offset = 0;
  for (int32_t axis = block.rank - 1; axis >= 0; axis--) {
    const size_t blocks = (size_t)call->outputs[0]->dims[axis], extent = block_extent(call, axis);
    const int64_t start = (int64_t)(index % blocks * extent);
    offset += start * block.strides[axis];
    block.dims[axis] = LW_MIN(block.dims[axis] - start, (int64_t)extent);
    index /= blocks;
  }
  if (lw_tensor_count(&block)) block.data = lw_tensor_at(&block, offset);
  return block;
}

static lw_scale scale_of(const lw_attrs *attrs, const lw_tensor *block) {
  const size_t total = lw_tensor_count(block);
  double low = 0, high = 0;
  lw_walk walk;
  if (total) lw_walk_start(&walk, block, LW_ALL_AXES, 0);
  for (size_t done = 0; done < total; done += LW_CHUNK) {
    const size_t count = LW_MIN(total - done, LW_CHUNK);
    lw_wide x[LW_CHUNK];
    lw_wide_read(&walk, block, 0, count, x);
    for (size_t i = 0; i < count; i++) {
      if (x[i].real < low || isnan(x[i].real)) low = x[i].real;
      if (x[i].real > high) high = x[i].real;
    }
  }
  return lw_choose_scale(attrs, block->dtype, low, high);
}

static void choose_scales(const lw_call *call, size_t begin, size_t end) {
  for (size_t index = begin; index < end; index++) {
    const lw_tensor block = block_of(call, index);
    const lw_scale chosen = scale_of(call->attrs, &block);
    lw_wide_store(call->outputs[0], (ptrdiff_t)index, 1, &(lw_wide){.real = chosen.scale});
    lw_wide_store(call->outputs[1], (ptrdiff_t)index, 1, &(lw_wide){.whole = chosen.zero});
  }
}

const lw_fallback lw_fallback_quantize = {.plan = plan_conversion, .run = quantize};
const lw_fallback lw_fallback_dequantize = {.plan = plan_conversion, .run = dequantize};
const lw_fallback lw_fallback_choose_scale = {.plan = plan_scales, .run = choose_scales};
