#include "simd/gemm/qpanels.h"

#include <float.h>
#include <math.h>

#include "base/assert.h"
#include "base/quantized_values.h"

enum { SIX_BIT_PLANES = 3 };

// Padding is wasted work, and so is ending a span, at about a third of a qblock.
static size_t cheapest_span(size_t qblocks, size_t longest) {
  size_t best = 1;
  for (size_t span = 2; span <= longest; span++) {
    if (lw_divide_up(qblocks, span) * (3 * span + 1) < lw_divide_up(qblocks, best) * (3 * best + 1))
      best = span;
  }
  return best;
}

// A panel's scales include the levels, unless they are of fp8.
static lw_dtype packed_scale_dtype(const lw_quant *quant) {
  int exponent;
  if (quant->scale_dtype == LW_FP8_E4M3FN && frexp(quant->levels, &exponent) == 0.5)
    return LW_PANELS_HOLD_FP8_SCALES ? LW_FP8_E4M3FN : LW_BF16;
  return quant->scale_dtype == LW_F64 || quant->levels != 1 ? LW_F32 : quant->scale_dtype;
}

void lw_lay_out_qpanels(lw_weights *b, size_t longest_span, int32_t bias, bool has_sums) {
  lw_quant *quant = &b->quant;
  if (!quant->group) quant->group = b->k;
  quant->scale_dtype = packed_scale_dtype(quant);
  b->scale_unit = lw_is_fp8(quant->scale_dtype) ? (float)(1 / quant->levels) : 1;
  const size_t qblocks = lw_divide_up(quant->group, LW_QBLOCK);
  b->bias = bias;
  b->groups = lw_divide_up(b->k, quant->group);
  b->span_qblocks = cheapest_span(qblocks, LW_MIN(longest_span, qblocks));
  b->group_spans = lw_divide_up(qblocks, b->span_qblocks);
  b->padded_k = lw_qpanel_spans(b) * b->span_qblocks * LW_QBLOCK;
  b->scale_bytes = b->nr * lw_dtype_size(quant->scale_dtype);
  b->header_bytes = b->scale_bytes + (quant->has_zero ? b->nr : 0);
  b->span_bytes = b->span_qblocks * lw_qblock_bytes(b->dtype, b->nr);
  b->group_bytes = b->header_bytes + b->group_spans * b->span_bytes;
  b->sums_bytes = has_sums ? b->nr * sizeof(float) : 0;
  b->panel_bytes = b->sums_bytes + b->groups * b->group_bytes;
}

lw_blocking lw_block_qpanel_gemv(const lw_gemm *gemm, lw_ukernel *gemv, bool in_one_stream) {
  // Bytes that are worth a thread, and that keep the start of a stream from mattering.
  enum { LEAST_SHARE = 16 << 10, LONG_STREAM = 192 << 10, TASKS_PER_THREAD = 16 };
  const lw_weights *b = &gemm->parts[0].b;
  const size_t threads = gemm->plan.threads, bytes = gemm->plan.n * (b->panel_bytes / b->nr);
  const size_t each = LW_MIN(LW_MAX(bytes / LONG_STREAM / threads, 1), TASKS_PER_THREAD);
  // A lone stream goes on into the next task, so a thread that is ahead may steal short ones.
  const size_t tasks = in_one_stream && threads > 1 ? SIZE_MAX : threads * each;
  return (lw_blocking){.ukernel = gemv,
                       .kc = b->padded_k,
                       .k_unit = LW_QBLOCK,
                       .mc = LW_MAX_MC,
                       .least_m = LW_GEMV_ROWS,
                       .nc = 1024,
                       .n_unit = b->nr,
                       .prefetch_k = LW_QBLOCK,
                       .task_work = 1,
                       .most_tasks = LW_MIN(LW_MAX(bytes / LEAST_SHARE, 1), tasks),
                       .whole_tiles = true};
}

// Packing.

// This file is built for the baseline CPU, whose vectors the compiler finds by itself.
typedef uint32_t quads __attribute__((vector_size(LW_QBLOCK)));
#define SPECIALIZED static inline __attribute__((always_inline))
#define EACH_BYTE(byte) (0x01010101U * (byte))

// Moves four fields of `bits` each into the bytes of a lane, and drops what lies above them.
SPECIALIZED quads spread(quads x, int bits) {
  const uint32_t pair = (1U << 2 * bits) - 1, one = ((1U << bits) - 1) * 0x10001;
  x = (x & pair) | (x >> 2 * bits & pair) << 16;
  return (x & one) | (x >> bits & one) << 8;
}

// Up to a qblock of values, then zeros. Each has a byte, with its sign not extended.
SPECIALIZED quads read_values(int bits, const void *data, size_t first, size_t count) {
  quads x = {0};
  const uint8_t *at = (const uint8_t *)data + first * bits / 8;
  if (count < LW_QBLOCK || first * bits % 8) {
    for (size_t i = 0; i < count; i++)
      x[i / LW_QUAD] |= lw_load_field(data, bits, first + i) << i % LW_QUAD * 8;
    return x;
  }
  if (bits == 8) return memcpy(&x, at, sizeof x), x;
  uint64_t low, high; // which overlap
  memcpy(&low, at, sizeof low);
  memcpy(&high, at + LW_QBLOCK * bits / 8 - sizeof high, sizeof high);
  high >>= 64 - 2 * LW_QUAD * bits;
  return spread((quads){(uint32_t)low, (uint32_t)(low >> LW_QUAD * bits), (uint32_t)high,
                        (uint32_t)(high >> LW_QUAD * bits)},
                bits);
}

// `units` has the value of each FP6 code.
SPECIALIZED int32_t sum_values(lw_dtype format, int bits, const int16_t *units, quads x) {
  if (lw_is_fp6(format)) {
    int32_t sum = 0;
    uint8_t values[LW_QBLOCK];
    memcpy(values, &x, sizeof x);
#pragma GCC unroll 16
    for (int i = 0; i < LW_QBLOCK; i++) sum += units[values[i]];
    return sum;
  }
  const int32_t sign = 1 << (bits - 1);
  x ^= EACH_BYTE(sign);
  x = (x & 0xFF00FF) + (x >> 8 & 0xFF00FF);
  const uint32_t halves = x[0] + x[1] + x[2] + x[3];
  return (int32_t)(halves * 0x10001 >> 16) - LW_QBLOCK * sign;
}

// From a column's place in an int5 qblock's first plane to its place among the fifth bits.
static inline size_t to_fifth_bits(size_t plane_bytes, bool second_vector) {
  return 2 * plane_bytes - second_vector * plane_bytes / 2;
}

// `lane` is the column's place in the qblock's first plane.
SPECIALIZED void write_qblock(lw_dtype format, int bits, int32_t bias, quads x, uint8_t *lane,
                              size_t plane_bytes, bool second_vector) {
  // The bias is zero or the sign bit's weight, so adding it flips that bit.
  if (!lw_is_fp6(format)) x ^= EACH_BYTE(bias);
  if (bits == 5) {
    const quads top = x >> 4 & EACH_BYTE(1);
    uint8_t *shared = lane + to_fifth_bits(plane_bytes, second_vector);
    uint32_t fifths;
    memcpy(&fifths, shared, LW_QUAD);
    fifths |= (top[0] | top[1] << 1 | top[2] << 2 | top[3] << 3) << 4 * second_vector;
    memcpy(shared, &fifths, LW_QUAD);
    x &= EACH_BYTE(15);
  }
  if (bits <= 5) x = (quads){x[0] | x[1] << 4, x[2] | x[3] << 4};
  if (bits == 6) {
    const uint32_t fourth = x[SIX_BIT_PLANES];
    const quads pairs = (quads){fourth, fourth >> 2, fourth >> 4} & EACH_BYTE(3);
    x = format == LW_I6 ? x | pairs << 6
                        : (x & EACH_BYTE(31)) | (x & EACH_BYTE(32)) << 2 | pairs << 5;
  }
#pragma GCC unroll 4
  for (int i = 0; i < bits / 2; i++) memcpy(lane + i * plane_bytes, &(uint32_t){x[i]}, LW_QUAD);
}

// One column's values in one group.
typedef struct run {
  const lw_tensor *values;
  size_t first, count;
  const int16_t *fp6_values;
  uint8_t *lane;
  bool second_vector;
} run;

SPECIALIZED int64_t pack_run_as(lw_dtype format, int bits, const lw_weights *b, run r) {
  static const uint32_t signs[LW_QUADS] = {EACH_BYTE(128), EACH_BYTE(128), EACH_BYTE(128),
                                           EACH_BYTE(128)};
  const size_t plane_bytes = b->nr * LW_QUAD;
  const int32_t bias = b->bias;
  const void *data = r.values->data;
  const bool is_unsigned = r.values->dtype == LW_U8;
  int64_t sum = 0;
  for (size_t done = 0; done < r.count; done += LW_QBLOCK, r.lane += bits * plane_bytes / 2) {
    const size_t count = LW_MIN(r.count - done, LW_QBLOCK);
    const bool upcasts = bits == 8 && r.values->dtype == LW_I4;
    quads x = upcasts ? read_values(4, data, r.first + done, count)
                      : read_values(bits, data, r.first + done, count);
    if (upcasts) x |= (x & EACH_BYTE(8)) * 0x1E;
    if (bits == 8 && is_unsigned) x ^= read_values(8, signs, 0, count);
    sum += sum_values(format, bits, r.fp6_values, x);
    write_qblock(format, bits, bias, x, r.lane, plane_bytes, r.second_vector);
  }
  return sum;
}

// Returns the sum of the values.
static int64_t pack_run(const lw_weights *b, const run *r) {
  if (b->dtype == LW_I4) return pack_run_as(LW_I4, 4, b, *r);
  if (b->dtype == LW_I5) return pack_run_as(LW_I5, 5, b, *r);
  if (b->dtype == LW_I6) return pack_run_as(LW_I6, 6, b, *r);
  return lw_is_fp6(b->dtype) ? pack_run_as(LW_FP6_E2M3, 6, b, *r) : pack_run_as(LW_I8, 8, b, *r);
}

// A column's sum must count a scale as the microkernels do, which flush a subnormal one.
static double flushed(float scale) { return fabsf(scale) < FLT_MIN ? 0 : scale; }

static float scale_at(const lw_weights *b, const uint8_t *header, size_t lane) {
  return (float)lw_load_number(header, b->quant.scale_dtype, (ptrdiff_t)lane) * b->scale_unit;
}

static double pack_scale(const lw_weights *b, const lw_tensor *scales, size_t block,
                         uint8_t *header, size_t lane) {
  if (lw_dtype_size(b->quant.scale_dtype) == 1) {
    header[lane] = ((const uint8_t *)scales->data)[block];
    return flushed(scale_at(b, header, lane));
  }
  const float scale =
      scales
          ? (float)(lw_load_number(scales->data, scales->dtype, (ptrdiff_t)block) / b->quant.levels)
          : 1;
  lw_store_f32(header, b->quant.scale_dtype, (ptrdiff_t)lane, scale);
  return flushed(scale);
}

static bool has_nan_code(const lw_weights *b, const uint8_t *codes) {
  const bool is_fnuz = lw_fp8_is_fnuz(b->dtype);
  return is_fnuz ? memchr(codes, 0x80, b->k) != NULL
                 : memchr(codes, 0x7F, b->k) || memchr(codes, 0xFF, b->k);
}

void lw_pack_qpanel(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                    size_t first, size_t count, void *panel) {
  (void)cpu;
  const lw_tensor *zeros = sources[2];
  LW_ASSERT(count <= b->nr && (zeros || !b->quant.has_zero));
  memset(panel, 0, b->panel_bytes);
  int16_t fp6_values[64];
  for (uint32_t code = 0; lw_is_fp6(b->dtype) && code < LW_COUNT_OF(fp6_values); code++)
    fp6_values[code] = (int16_t)(lw_fp6_units(b->dtype, code) * (code & 32 ? -1 : 1));
  for (size_t lane = 0, column = first; lane < count; lane++, column++) {
    size_t block = b->quant.row_group ? column / b->quant.row_group * b->groups : 0;
    double total = 0;
    for (size_t group = 0, k = 0; group < b->groups; group++, block++, k += b->quant.group) {
      uint8_t *header = (uint8_t *)lw_panel_group(b, panel, group);
      int8_t zero = 0;
      if (b->quant.has_zero) {
        zero = (int8_t)(lw_load_number(zeros->data, zeros->dtype, (ptrdiff_t)block) +
                        (zeros->dtype == LW_U8 ? INT8_MIN : 0));
        header[b->scale_bytes + lane] = (uint8_t)zero;
      }
      const size_t length = LW_MIN(b->k - k, b->quant.group);
      const int64_t sum =
          pack_run(b, &(run){sources[0], column * b->k + k, length, fp6_values,
                             header + b->header_bytes + lane * LW_QUAD, lane >= b->nr / 2});
      total +=
          (double)(sum - zero * (int64_t)length) * pack_scale(b, sources[1], block, header, lane);
    }
    if (lw_is_fp8(b->dtype))
      total = has_nan_code(b, (const uint8_t *)sources[0]->data + column * b->k) ? NAN : 0;
    if (b->sums_bytes) ((float *)panel)[lane] = (float)total;
  }
}

// Unpacking.

static void read_qblock(const lw_weights *b, const uint8_t *lane, bool second_vector,
                        float *values) {
  const size_t plane = b->nr * LW_QUAD;
  for (size_t k = 0; k < LW_QBLOCK; k++) {
    const size_t quad = k / LW_QUAD;
    const uint8_t *at = lane + k % LW_QUAD;
    if (b->dtype == LW_I8) {
      values[k] = (int8_t)(at[quad * plane] ^ b->bias);
    } else if (lw_is_fp8(b->dtype)) {
      values[k] = lw_fp8_to_f32(b->dtype, at[quad * plane]);
    } else if (b->dtype == LW_I4) {
      values[k] = (float)(((at[quad / 2 * plane] >> quad % 2 * 4 & 15) ^ b->bias ^ 8) - 8);
    } else if (b->dtype == LW_I5) {
      const int32_t fifth =
          at[to_fifth_bits(plane, second_vector)] >> (4 * second_vector + quad) & 1;
      const int32_t field = (at[quad / 2 * plane] >> quad % 2 * 4 & 15) | fifth << 4;
      values[k] = (float)((field ^ b->bias ^ 16) - 16);
    } else if (b->dtype == LW_I6) {
      const int32_t field = quad < SIX_BIT_PLANES
                                ? at[quad * plane] & 63
                                : at[0] >> 6 | (at[plane] >> 4 & 12) | (at[2 * plane] >> 2 & 48);
      values[k] = (float)((field ^ b->bias ^ 32) - 32);
    } else if (quad < SIX_BIT_PLANES) {
      const uint32_t byte = at[quad * plane];
      values[k] = lw_fp6_to_f32(b->dtype, (byte & 31) | (byte >> 2 & 32));
    } else {
      const uint32_t value = (at[0] >> 5 & 3) | (at[plane] >> 3 & 12) | (at[2 * plane] >> 1 & 48);
      values[k] = lw_fp6_to_f32(b->dtype, value);
    }
  }
}

void lw_dequantize_column(const lw_weights *b, size_t column, lw_dtype dtype, void *output) {
  LW_ASSERT(column < b->n && lw_computes_in_f32(dtype));
  const uint8_t *panel = (const uint8_t *)b->data + column / b->nr * b->panel_bytes;
  const size_t lane = column % b->nr;
  for (size_t group = 0; group < b->groups; group++) {
    const uint8_t *header = lw_panel_group(b, panel, group);
    const float scale = scale_at(b, header, lane);
    const float zero = b->quant.has_zero ? (float)(int8_t)header[b->scale_bytes + lane] : 0;
    const uint8_t *qblock = header + b->header_bytes + lane * LW_QUAD;
    const size_t end = LW_MIN((group + 1) * b->quant.group, b->k);
    for (size_t k = group * b->quant.group; k < end; k += LW_QBLOCK) {
      float values[LW_QBLOCK];
      read_qblock(b, qblock, lane >= b->nr / 2, values);
      for (size_t i = 0; i < LW_MIN(end - k, LW_QBLOCK); i++)
        lw_store_f32(output, dtype, (ptrdiff_t)(k + i), (values[i] - zero) * scale);
      qblock += lw_qblock_bytes(b->dtype, b->nr);
    }
  }
}
