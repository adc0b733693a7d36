// Rotates and quantizes rows of A and columns of B, as simd/gemm/rotation.h describes.
#include "simd/gemm/rotation.h"

#include <math.h>

#include "simd/gemm/ukernels/int8/integer.h"
#include "simd/vec/hadamard.h"

#ifdef DOT_SPLITS_OUTLIERS
#include "simd/gemm/ukernels/avx2/bounded.h"
#endif

enum {
  RADIX = 8, // the vectors that are transformed in registers; a block takes two such passes
  LONGEST_BLOCK = RADIX * RADIX * LW_LANES,
  PIECE = 8192, // a longer row is rotated twice: to find its scale, and to quantize it
};
_Static_assert((int)LONGEST_BLOCK <= (int)LW_MOST_ROTATION_BLOCK, "an embedding must have room");

// Calls `body` with a count of 1, 2, 4 or 8 as a constant first argument.
#define WITH_COUNT(count, body, ...)                                                               \
  ((count) == 8   ? body(8, __VA_ARGS__)                                                           \
   : (count) == 4 ? body(4, __VA_ARGS__)                                                           \
   : (count) == 2 ? body(2, __VA_ARGS__)                                                           \
                  : body(1, __VA_ARGS__))

// Scales and transforms neighbouring vectors. Returns the dot product with the direction.
LW_INLINE float transform_near(int count, const float *from, const float *factors,
                               const float *direction, size_t length, uintptr_t next, float *to) {
  vf32 dots[2] = {vf32_zero(), vf32_zero()};
  for (size_t k = 0; k < length; k += (size_t)count * LW_LANES) {
    vf32 x[RADIX];
    LW_UNROLL
    for (int i = 0; i < count; i++) {
      const size_t at = k + (size_t)i * LW_LANES;
      if (i % (LINE / VECTOR_BYTES) == 0)
        __builtin_prefetch((const void *)(next + at * sizeof *from));
      x[i] = vf32_load(from + at);
      dots[i % 2] = vf32_fma(x[i], vf32_load(direction + at), dots[i % 2]);
      x[i] = hadamard_of_lanes(vf32_mul(x[i], vf32_load(factors + at)));
    }
    hadamard_of_vectors(count, x);
    LW_UNROLL
    for (int i = 0; i < count; i++) vf32_store(to + k + (size_t)i * LW_LANES, x[i]);
  }
  return vf32_reduce_add(vf32_add(dots[0], dots[1]));
}

// Completes the transform, with vectors that lie `stride` apart. Returns the largest magnitude.
LW_INLINE float transform_far(int count, size_t stride, size_t length, float *row) {
  vi32 largest = vi32_set(0); // magnitudes are ordered as their bits are, with NaN last
  for (float *block = row; block < row + length; block += count * stride) {
    for (float *at = block; at < block + stride; at += LW_LANES) {
      vf32 x[RADIX];
      LW_UNROLL
      for (int i = 0; i < count; i++) x[i] = vf32_load(at + i * stride);
      hadamard_of_vectors(count, x);
      vi32 own = vf32_bits(vf32_abs(x[0]));
      LW_UNROLL
      for (int i = 0; i < count; i++) {
        if (count > 1) vf32_store(at + i * stride, x[i]);
        if (i > 0) own = vi32_max(own, vf32_bits(vf32_abs(x[i])));
      }
      largest = vi32_max(largest, own);
    }
  }
  return vf32_reduce_max(vf32_of_bits(largest));
}

// A row of A, or a column of B.
typedef struct operand {
  const lw_rotation *rotation;
  const void *data;
  lw_dtype dtype;
  const lw_gemm *gemm; // NULL for B
  float component;     // B's along the direction; for A, the dot product with that
  float scale;         // NaN if any element is not finite
  float *piece;
  const void *next; // the row after this, which another core may hold; or NULL
} operand;

LW_INLINE void upcast_run(lw_dtype dtype, const void *from, size_t count, float *to) {
  for (size_t i = 0; i < count; i += LW_LANES)
    vf32_store(to + i, vf32_load_upto(dtype, from, i, count - i));
}

// Elements from `k` on in fp32, with zeros for padding: where they lie, or else in the piece.
static const float *gather(const operand *x, size_t k, size_t length) {
  const size_t end = LW_MIN(k + length, x->rotation->k);
  const size_t run_length = x->gemm ? x->gemm->run_length : x->rotation->k;
  const bool is_one_run = run_length == x->rotation->k;
  if (is_one_run && x->dtype == LW_F32 && end == k + length) return (const float *)x->data + k;
  const lw_loops *runs = x->gemm ? &x->gemm->runs : &(const lw_loops){0};
  lw_cursor run;
  lw_cursor_seek(&run, runs, k / run_length);
  for (size_t at = k, skipped = k % run_length; at < end; lw_cursor_next(&run, runs)) {
    const size_t count = LW_MIN(run_length - skipped, end - at);
    const ptrdiff_t offset = (is_one_run ? 0 : run.offsets[LW_A_STRIDE]) + (ptrdiff_t)skipped;
    LW_WITH_DTYPE(x->dtype, upcast_run, lw_float_at(x->dtype, x->data, offset), count,
                  x->piece + at - k);
    at += count;
    skipped = 0;
  }
  for (size_t at = end - k; at < length; at += LW_LANES) vf32_store(x->piece + at, vf32_zero());
  return x->piece;
}

// Leaves the rotated elements from `k` on in the piece, and returns their largest magnitude.
static float rotate_piece(const operand *x, size_t k, size_t length, float *dot) {
  const lw_rotation *rotation = x->rotation;
  const float *from = gather(x, k, length);
  const float *direction = lw_rotation_numbers(rotation, LW_DIRECTION) + k;
  const float *factors =
      lw_rotation_numbers(rotation, x->gemm ? LW_INPUT_FACTORS : LW_WEIGHT_FACTORS) + k;
  if (!x->gemm) {
    for (size_t i = 0; i < length; i += LW_LANES)
      vf32_store(x->piece + i,
                 vf32_fnma(vf32_set(x->component), vf32_load(direction + i), vf32_load(from + i)));
    from = x->piece;
  }
  const size_t near = LW_MIN(rotation->block, (size_t)RADIX * LW_LANES);
  const uintptr_t next =
      x->next && from != x->piece ? (uintptr_t)x->next + k * sizeof *from : (uintptr_t)from;
  *dot =
      WITH_COUNT(near / LW_LANES, transform_near, from, factors, direction, length, next, x->piece);
  return WITH_COUNT(rotation->block / near, transform_far, near, length, x->piece);
}

// Sets the scale, and A's component.
static void choose_scale(operand *x) {
  float scale = 0x1p-120f; // which keeps the inverse finite
  bool is_finite = true;
  for (size_t k = 0; k < x->rotation->padded_k; k += PIECE) {
    const size_t length = LW_MIN(x->rotation->padded_k - k, PIECE);
    float dot;
    const float largest = rotate_piece(x, k, length, &dot);
    if (x->gemm) x->component += dot;
    is_finite &= isfinite(largest) && isfinite(x->component);
    if (!is_finite) break;
    scale = LW_MAX(scale, largest * (1.0f / INT8_MAX));
#ifdef DOT_SPLITS_OUTLIERS
    scale *= lw_bounding_factor(x->piece, length, 1 / scale, x->gemm);
#endif
  }
  // The microkernels count A's component in units of its scale.
  if (x->gemm) scale = LW_MAX(scale, fabsf(x->component) * 0x1p-24f);
  x->scale = is_finite ? scale : NAN;
}

// After choose_scale, brings the elements from `k` on into the piece. Returns what quantizes them.
static float load_piece(const operand *x, size_t k, size_t length) {
  if (isnan(x->scale)) {
    memset(x->piece, 0, length * sizeof *x->piece);
    return 0;
  }
  if (x->rotation->padded_k > PIECE) (void)rotate_piece(x, k, length, &(float){0});
  return 1 / x->scale;
}

LW_INLINE void quantize_qblock(const float *x, float inverse, vi32 *values) {
  LW_UNROLL
  for (int i = 0; i < QBLOCK_VECTORS; i++)
    values[i] = vi32_round(vf32_mul(vf32_load(x + i * LW_LANES), vf32_set(inverse)));
}

// Inputs.

// Elements [k, end) of a row, where `end` may reach into the padding of the last span.
static void store_qblocks(const float *x, size_t k, size_t end, float inverse, const lw_weights *b,
                          const a_tile *tile, size_t row) {
  const size_t qblock_bytes = LW_QBLOCK * DOT_INT8_SIZE, stride = tile->rows * qblock_bytes;
  const size_t span_length = b->span_qblocks * LW_QBLOCK;
  char *to = (char *)tile->values + k / LW_QBLOCK * stride + row * qblock_bytes;
  for (size_t span = k / span_length; k < end; span++) {
    int32_t *start = &tile->starts[span * tile->rows + row];
    if (k == span * span_length) *start = 0;
    vi32 sum = vi32_set(0);
    for (const size_t stop = LW_MIN((span + 1) * span_length, end); k < stop;
         k += LW_QBLOCK, x += LW_QBLOCK, to += stride) {
      vi32 values[QBLOCK_VECTORS];
      quantize_qblock(x, inverse, values);
      LW_UNROLL
      for (int i = 0; i < QBLOCK_VECTORS; i++) sum = vi32_add(sum, values[i]);
      dot_store_input(LW_I8, to, values);
    }
    *start -= b->bias * vi32_reduce_add(sum);
  }
}

void lw_quantize_rotated(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  static const float zeros[LW_QBLOCK];
  const lw_weights *b = &gemm->parts[0].b;
  const lw_rotation *rotation = b->quant.rotation;
  LW_ASSERT(rotation->k == gemm->plan.k && rotation->padded_k == b->k && !gemm->scattered);
  a_tile tile = a_tile_at(gemm, packed, m, DOT_INT8_SIZE);
  bool bounded = false;
#ifdef DOT_SPLITS_OUTLIERS
  bounded = gemm->plan.blocking.ukernel == lw_multiply_bounded;
  if (bounded) tile = bounded_tile_at(packed, m);
#endif
  _Alignas(LINE) float piece[PIECE + LW_LANES];
  for (size_t row = 0; row < tile.rows; row++) {
    operand x = {rotation, a_row_at(gemm, rows[LW_MIN(row, m - 1)]), gemm->a_dtype, gemm,
                 .piece = piece};
    if (row + 1 < m) x.next = a_row_at(gemm, rows[row + 1]);
    choose_scale(&x);
    tile.row_scales[row] = x.scale;
    tile.row_zeros[row] = -x.component / x.scale;
    for (size_t k = 0; k < b->k; k += PIECE) {
      const size_t length = LW_MIN(b->k - k, PIECE);
      const float inverse = load_piece(&x, k, length);
#ifdef DOT_SPLITS_OUTLIERS
      if (bounded) lw_store_bounded(piece, k, length, inverse, &tile, row);
#endif
      if (!bounded) store_qblocks(piece, k, k + length, inverse, b, &tile, row);
    }
    for (size_t k = b->k; !bounded && k < b->padded_k; k += LW_QBLOCK)
      store_qblocks(zeros, k, k + LW_QBLOCK, 0, b, &tile, row);
  }
}

// Weights.

LW_INLINE float dot_product(lw_dtype dtype, const void *weights, const float *with, size_t count) {
  vf32 sums[2] = {vf32_zero(), vf32_zero()};
  for (size_t k = 0; k < count; k += LW_LANES) {
    const vf32 sum =
        vf32_fma(vf32_load_upto(dtype, weights, k, count - k), vf32_load(with + k), sums[0]);
    sums[0] = sums[1];
    sums[1] = sum;
  }
  return vf32_reduce_add(vf32_add(sums[0], sums[1]));
}

static float component_of(const lw_rotation *rotation, const void *weights, lw_dtype dtype) {
  return LW_WITH_DTYPE(dtype, dot_product, weights, lw_rotation_numbers(rotation, LW_COMPONENT),
                       rotation->k);
}

LW_INLINE void measure_as(lw_dtype dtype, const lw_rotation *rotation, const void *weights,
                          float *sums, float *squares) {
  const size_t count = rotation->k;
  const lw_range range = lw_range_of(weights, dtype, count);
  const float largest = LW_MAX(-range.low, range.high);
  if (!(largest >= 0x1p-100f)) return;
  vf32 energy[2] = {vf32_zero(), vf32_zero()};
  for (size_t k = 0; k < count; k += LW_LANES) {
    const vf32 x = vf32_mul(vf32_load_upto(dtype, weights, k, count - k), vf32_set(1 / largest));
    const vf32 sum = vf32_fma(x, x, energy[0]);
    energy[0] = energy[1];
    energy[1] = sum;
  }
  const vf32 inverse =
      vf32_set(1 / largest / sqrtf(vf32_reduce_add(vf32_add(energy[0], energy[1]))));
  const float component = component_of(rotation, weights, dtype);
  if (!isfinite(component)) return;
  const float *direction = lw_rotation_numbers(rotation, LW_DIRECTION);
  for (size_t k = 0; k < count; k += LW_LANES) {
    const vf32 rest = vf32_fnma(vf32_set(component), vf32_load(direction + k),
                                vf32_load_upto(dtype, weights, k, count - k));
    const vf32 x = vf32_mul(rest, inverse);
    vf32_store(sums + k, vf32_add(vf32_load(sums + k), x));
    vf32_store(squares + k, vf32_fma(x, x, vf32_load(squares + k)));
  }
}

static void measure(const lw_rotation *rotation, const void *weights, lw_dtype dtype, float *sums,
                    float *squares) {
  LW_WITH_DTYPE(dtype, measure_as, rotation, weights, sums, squares);
}

void lw_pack_rotated(const lw_weights *b, const lw_tensor *weights, size_t first, size_t count,
                     void *panel) {
  const lw_rotation *rotation = b->quant.rotation;
  LW_ASSERT(count <= NR && b->groups == 1 && b->quant.scale_dtype == LW_F32 && !b->quant.has_zero);
  memset(panel, 0, b->panel_bytes);
  float *components = panel, *scales = (float *)lw_panel_group(b, panel, 0);
  const uint32_t bias = (uint32_t)b->bias * 0x01010101U;
  _Alignas(LINE) float piece[PIECE + LW_LANES];
  for (size_t lane = 0; lane < count; lane++) {
    const void *data = lw_tensor_at(weights, (int64_t)((first + lane) * rotation->k));
    operand w = {rotation, data, weights->dtype,
                 .component = component_of(rotation, data, weights->dtype), .piece = piece};
    choose_scale(&w);
    components[lane] = w.component;
    scales[lane] = w.scale;
    uint32_t *to = (uint32_t *)(scales + NR) + lane;
    for (size_t k = 0; k < b->k; k += PIECE) {
      const size_t length = LW_MIN(b->k - k, PIECE);
      const float inverse = load_piece(&w, k, length);
      for (size_t i = 0; i < length; i += LW_QBLOCK) {
        vi32 values[QBLOCK_VECTORS];
        uint32_t quads[LW_QUADS];
        quantize_qblock(piece + i, inverse, values);
        bytes_store_narrowed(quads, values);
        for (int quad = 0; quad < LW_QUADS; quad++, to += NR) *to = quads[quad] ^ bias;
      }
    }
  }
}

const lw_rotation_kernels LW_TIER_SYMBOL(lw_rotation_kernels) = {"rotation_" LW_TIER_NAME,
                                                                 LONGEST_BLOCK, measure};
