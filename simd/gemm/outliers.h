// A faster exact product of int8 weights and int8 activations, for x86-64 without VNNI.
//
// There the quick way to multiply bytes keeps its sums in 16 bits, which arbitrary codes overflow.
// Real activations mostly lie near their zero point. So the few that could cause an overflow, the
// outliers, are trimmed from the input, and multiplied one by one in 32 bits.
#ifndef LW_SIMD_GEMM_OUTLIERS_H
#define LW_SIMD_GEMM_OUTLIERS_H

#include "simd/gemm/quantized.h"

// Up to this depth, a whole row's sum fits 32 bits.
enum { LW_MAX_SPLIT_K = 1 << 16 };

typedef struct lw_outlier {
  uint16_t k, row;
  int32_t value; // the code, less its zero point
} lw_outlier;

typedef struct lw_outliers {
  bool trimmed; // or else the tile is as lw_quantize_kernels left it
  uint32_t count;
  lw_outlier at[];
} lw_outliers;

// A trimmed tile times `count` successive panels, over the whole depth.
typedef struct lw_split_tile {
  const lw_qpanel_layout *layout;
  const lw_input_tile *tile;
  const lw_outliers *outliers;
  const uint8_t *panels;
  size_t count;
  float *acc; // [row][LW_STRIP]
  // A line to fetch for each step of each panel, from here on; the addresses need not be valid.
  uintptr_t prefetch;
} lw_split_tile;

// For symmetric int8 weights with one scale for each column, laid out for lw_integer_kernels.
typedef struct lw_outliers_kernels {
  const char *name;
  // The largest sum of squares among the sets of weights that share a 16-bit sum; at least one.
  int32_t (*squared_norm)(const lw_qpanel_layout *layout, const uint8_t *panels);
  // Rewrites a quantized tile for weights of up to that energy. With more than `most` outliers it
  // gives up, and the tile must be quantized again.
  bool (*trim)(const lw_qpanel_layout *layout, const lw_input_tile *tile, int32_t squared_norm,
               size_t most, lw_outliers *outliers);
  void (*multiply)(const lw_split_tile *strip);
} lw_outliers_kernels;

LW_KERNEL_FAMILY(lw_outliers_kernels, outliers)

#endif
