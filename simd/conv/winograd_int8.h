// Winograd's F(4x4, 3x3) in integers, which gives the direct method's sums exactly.
//
// The transforms of the input and of the weights have whole coefficients, and gains of at most 100
// and 49, so both fit 16 bits. The fractions move to the output's transform, times 24 on each axis.
// Everything after the products wraps at 32 bits, and ends as 576 times the sum. Nine has an
// inverse modulo 2^32, and 64 costs six bits, so a sum is recovered if it is under 2^25.
#ifndef LW_SIMD_CONV_WINOGRAD_INT8_H
#define LW_SIMD_CONV_WINOGRAD_INT8_H

#include "simd/gemm/qpanels.h"

enum {
  LW_INT8_TILE = 4,
  LW_INT8_PATCH = 6,
  LW_INT8_POINTS = LW_INT8_PATCH * LW_INT8_PATCH,
  LW_INT8_SLAB = 64,  // the channels that are transformed and multiplied at a time
  LW_EXACT_SLABS = 3, // whose sum can be recovered, whatever the values
};
_Static_assert(9 * LW_EXACT_SLABS * LW_INT8_SLAB * 128 * 128 < 1 << 25, "a sum could be lost");

// One slab of channels, for some tiles and one panel of the `static_int8` family's weights.
typedef struct lw_int8_slab {
  size_t tiles, channels; // the latter in whole quads
  const int16_t *input;   // [point][tile][LW_INT8_SLAB]
  const uint8_t *taps;    // the first quad of the first tap
  uintptr_t next_taps;    // to prefetch; they need not be valid
  int32_t *products;      // [point][tile][column]
  bool adds;              // to those products
  // From one point or tap to the next, in elements.
  size_t input_stride, tap_stride, product_stride;
} lw_int8_slab;

// One tile's sums, which are [pixel][column].
typedef struct lw_int8_sums {
  const int32_t *products;
  size_t product_stride;
  // What the sums start from: those of earlier slabs, or with a stride of zero, one row for all.
  const int32_t *starts;
  size_t start_stride;
  int32_t *sums;  // unless `results` is given
  float *results; // only the first `across` pixels of each row, one row after another
  size_t across;
} lw_int8_sums;

typedef struct lw_winograd_int8_kernels {
  const char *name;
  // From a slab's `channels` channels of 36 pixels, `first` bytes on, to to[point * stride].
  void (*transform_input)(const int8_t *const *pixels, size_t first, size_t channels, int16_t *to,
                          size_t stride);
  // It transforms the weights on its way.
  void (*multiply)(const lw_int8_slab *slab);
  void (*transform_output)(const lw_int8_sums *tile);
} lw_winograd_int8_kernels;

LW_KERNEL_FAMILY(lw_winograd_int8_kernels, winograd_int8)

#endif
