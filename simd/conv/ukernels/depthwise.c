#include "simd/conv/depthwise.h"
#include "base/assert.h"

#include "base/tensor.h"
#include "simd/vec/tile.h"

LW_INLINE void multiply_tile(const lw_gemm_tile *job, size_t row, size_t column, int vectors) {
  const float *weights = (const float *)job->b + column * job->run_count;
  const float *rows[ROWS];
  vf32 acc[ROWS][VECTORS];
  LW_UNROLL
  for (int r = 0; r < ROWS; r++) {
    rows[r] = (const float *)job->a + job->a_rows[row + r] + column;
    LW_UNROLL
    for (int v = 0; v < vectors; v++) acc[r][v] = vf32_zero();
  }
  for (size_t tap = 0; tap < job->run_count; tap++) {
    const ptrdiff_t at = job->a_runs[tap];
    LW_UNROLL
    for (int v = 0; v < vectors; v++) {
      const vf32 w = vf32_load(weights + tap * COLUMNS + v * LW_LANES);
      LW_UNROLL
      for (int r = 0; r < ROWS; r++)
        acc[r][v] = vf32_fma(vf32_load(rows[r] + at + v * LW_LANES), w, acc[r][v]);
      fence();
    }
  }
  const size_t stride = job->acc_stride;
  float *to = job->acc + row * stride + column;
  LW_UNROLL
  for (int r = 0; r < ROWS; r++) {
    LW_UNROLL
    for (int v = 0; v < vectors; v++) vf32_store(to + r * stride + v * LW_LANES, acc[r][v]);
  }
}

static void multiply(const lw_gemm_tile *shared) {
  const lw_gemm_tile job = *shared;
  for (size_t column = 0; column < job.n; column += COLUMNS) {
    for (size_t row = 0; row < job.m; row += ROWS) {
      if (column + COLUMNS / 2 < job.n)
        multiply_tile(&job, row, column, VECTORS);
      else
        multiply_tile(&job, row, column, VECTORS / 2);
    }
  }
}

LW_INLINE vf32 pick_lanes(vf32 x, vi32 lanes) {
#if defined(LW_ISA_AVX2)
  return _mm256_permutevar8x32_ps(x, lanes);
#elif defined(LW_ISA_AVX512)
  return _mm512_permutexvar_ps(lanes, x);
#else
  const vi32 bytes = vmlaq_n_s32(vi32_set(0x03020100), lanes, 0x04040404);
  return (vf32)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)bytes);
#endif
}

static void spread(const lw_spreading *shared) {
  const lw_spreading job = *shared;
  size_t channel = 0, within = job.skipped;
  for (size_t column = 0; column < job.columns; column += LW_LANES) {
    const size_t first = channel;
    int32_t indices[LW_LANES];
    for (int i = 0; i < LW_LANES; i++) {
      indices[i] = (int32_t)(channel - first);
      if (++within == job.group_columns) within = 0, channel += job.group_channels;
    }
    const vi32 lanes = vi32_load(indices);
    for (size_t j = 0; j < job.group_channels; j++) {
      const float *from = job.from + first + j;
      float *to = job.to + j * job.plane_stride + column;
      for (size_t i = 0; i < job.pixels; i++)
        vf32_store(to + i * job.to_stride,
                   pick_lanes(vf32_load(from + i * job.from_stride), lanes));
    }
  }
}

typedef struct window {
  lw_dtype dtype;
  int taps, stride;
} window;

// The positions under one tile of outputs that hold input, as a bit for each.
static uint32_t positions_inside(const lw_direct_depthwise *job, size_t pixel) {
  const ptrdiff_t first = job->first + (ptrdiff_t)pixel * job->stride;
  const ptrdiff_t pixels = (ptrdiff_t)LW_MIN(job->pixels - pixel, LW_DIRECT_PIXELS);
  const ptrdiff_t end = LW_MIN((pixels - 1) * job->stride + job->taps, job->length - first);
  const ptrdiff_t begin = LW_MAX(-first, 0);
  return begin < end ? (1U << end) - (1U << begin) : 0;
}

LW_INLINE void direct_tile(window w, const lw_direct_depthwise *job, size_t pixel, uint32_t inside,
                           size_t column, size_t count) {
  const ptrdiff_t size = (ptrdiff_t)lw_float_size(w.dtype), step = job->pixel_stride * size;
  // A number, because it may point into the padding.
  const uintptr_t first = (uintptr_t)job->input + column * size +
                          (uintptr_t)(job->first + (ptrdiff_t)pixel * w.stride) * step;
  const size_t panel = column / COLUMNS * COLUMNS * job->depth + column % COLUMNS;
  vf32 acc[LW_DIRECT_PIXELS];
  LW_UNROLL
  for (int p = 0; p < LW_DIRECT_PIXELS; p++) acc[p] = vf32_zero();
  for (const lw_line *line = job->lines; line < job->lines + job->line_count; line++) {
    const void *weights =
        lw_float_at(w.dtype, job->panels, (ptrdiff_t)(panel + line->step * COLUMNS));
    vf32 taps[7];
    LW_UNROLL
    for (int t = 0; t < w.taps; t++) taps[t] = vf32_load_as(w.dtype, weights, t * COLUMNS);
    uintptr_t at = first + line->offset * size;
    __asm__("" : "+r"(inside)); // or each test is made once, before the loop, and spilled
    LW_UNROLL
    for (int i = 0; i < (LW_DIRECT_PIXELS - 1) * w.stride + w.taps; i++, at += step) {
      __asm__("" : "+r"(at));
      if (__builtin_expect(!(inside >> i & 1), 0)) continue;
      const vf32 x = vf32_load_upto(w.dtype, (const void *)at, 0, count);
      LW_UNROLL
      for (int p = 0; p < LW_DIRECT_PIXELS; p++) {
        const int t = i - p * w.stride;
        if (t >= 0 && t < w.taps) acc[p] = add_product(acc[p], x, taps[t]);
      }
    }
  }
  float *to = job->acc + pixel * job->acc_stride + column;
  LW_UNROLL
  for (int p = 0; p < LW_DIRECT_PIXELS; p++) vf32_store(to + p * job->acc_stride, acc[p]);
}

LW_INLINE void direct_as(lw_dtype dtype, int taps, int stride, const lw_direct_depthwise *shared) {
  const lw_direct_depthwise job = *shared;
  const window w = {dtype, taps, stride};
  for (size_t pixel = 0; pixel < job.pixels; pixel += LW_DIRECT_PIXELS) {
    const uint32_t inside = positions_inside(&job, pixel);
    size_t column = 0;
    for (; column + LW_LANES <= job.columns; column += LW_LANES)
      direct_tile(w, &job, pixel, inside, column, LW_LANES);
    if (column < job.columns) direct_tile(w, &job, pixel, inside, column, job.columns % LW_LANES);
  }
}

#define EACH_WINDOW(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2)
#define DEFINE_DIRECT(taps, stride)                                                                \
  static void direct_##taps##_##stride(const lw_direct_depthwise *job) {                           \
    LW_WITH_DTYPE(job->dtype, direct_as, taps, stride, job);                                       \
  }
#define NAME_DIRECT(taps, stride) direct_##taps##_##stride,
EACH_WINDOW(DEFINE_DIRECT)

static void direct(const lw_direct_depthwise *job) {
  LW_ASSERT(job->taps == 3 || job->taps == 5 || job->taps == 7);
  LW_ASSERT(job->stride == 1 || job->stride == 2);
  static __typeof__(direct) *const by_window[] = {EACH_WINDOW(NAME_DIRECT)};
  by_window[job->taps - 3 + job->stride - 1](job);
}

const lw_depthwise_kernels LW_TIER_SYMBOL(lw_depthwise_kernels) = {"depthwise_" LW_TIER_NAME,
                                                                   multiply, spread, direct};
