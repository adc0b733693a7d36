// The inner kernels for statically quantized activations, which simd/conv/static_conv.h drives.
#ifndef LW_SIMD_GEMM_STATIC_INT8_H
#define LW_SIMD_GEMM_STATIC_INT8_H

#include "simd/dispatch.h"
#include "simd/gemm/qpanels.h"

enum {
  LW_SUM_STRIP = 64,       // the int32s from one row of sums to the next
  LW_MAX_STATIC_ROWS = 12, // in a tile
};

// How sums become results. All bounds are numbers, and hold an int8 result within its range.
//
//   y = clamp((sum + offsets[c]) * gains[c] + shifts[c], low, high), rounded if `rounds`
// and then, with a residual,
//   y = (y - zero) * gain + (residual - residual_zero) * residual_gain + shift
//   y = clamp(y, last_low, last_high)
typedef struct lw_requantization {
  float low, high;
  float zero, residual_zero; // these cost time, unless both are zero
  float gain, residual_gain, shift, last_low, last_high;
  bool rounds;
  lw_dtype residual_dtype, dtype; // int8 or fp32
} lw_requantization;

// A rectangle of results. Its per-channel arrays are readable up to a whole LW_QBLOCK.
typedef struct lw_static_patch {
  size_t rows, columns;
  size_t stride; // of the residual and the output, in elements
  const int32_t *acc, *offsets;
  const float *gains, *shifts;
  const void *residual; // or NULL
  void *output;
} lw_static_patch;

typedef struct lw_static_tile {
  size_t rows, steps;    // neither is zero
  const void *input;     // [step][row][LW_QBLOCK] operands
  const int32_t *starts; // by row
  const uint8_t *panel;  // [step][LW_QUADS][width][4] biased weights
  uintptr_t prefetch;    // a line to fetch for each step; the addresses need not be valid
  int32_t *acc;
} lw_static_tile;

// code = clamp(round(x * factor) + zero, min, max), and zero for NaN
// x = (code - zero) * factor / divisor
typedef struct lw_conversion {
  float factor, divisor;
  int32_t zero, min, max;
  bool ties_away;
} lw_conversion;

typedef void lw_convert(const lw_conversion *conversion, const void *from, void *to, size_t count);

typedef struct lw_static_shape {
  size_t mr, width, operand_size;
  int32_t weight_bias;
} lw_static_shape;

typedef struct lw_static_int8_kernels {
  const char *name;
  lw_static_shape (*shape)(void);
  // Stores whole steps of codes as one row of a tile, and returns that row's start.
  int32_t (*store_row)(const int8_t *codes, size_t steps, void *row, size_t step_bytes);
  void (*multiply)(const lw_static_tile *tile);
  // sums[c] = the sum over t of taps[t][first + c] * weights[t * stride + first + c], for c <
  // count.
  void (*multiply_depthwise)(const int8_t *const *taps, size_t tap_count, const int8_t *weights,
                             size_t stride, size_t first, size_t count, int32_t *acc);
  void (*finish)(const lw_requantization *requantization, const lw_static_patch *patch);
  lw_convert *quantize, *dequantize;
} lw_static_int8_kernels;

LW_KERNEL_FAMILY(lw_static_int8_kernels, static_int8)

#endif
