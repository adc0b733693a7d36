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

const lw_depthwise_kernels LW_TIER_SYMBOL(lw_depthwise_kernels) = {"depthwise_" LW_TIER_NAME,
                                                                   multiply, spread};
