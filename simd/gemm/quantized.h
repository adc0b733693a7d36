// The inner kernels of products with quantized weights, which simd/gemm/quantized_gemm.h drives.
#ifndef LW_SIMD_GEMM_QUANTIZED_H
#define LW_SIMD_GEMM_QUANTIZED_H

#include "simd/dispatch.h"
#include "simd/gemm/qpanels.h"

enum {
  LW_STRIP = 64,    // the floats from one row of a piece's sums to the next
  LW_GEMV_ROWS = 4, // up to this many rows, weights are unpacked in registers as they are read
};

// A few rows of the input, made ready for a layout: cut into its steps, with zeros for padding.
typedef struct lw_input_tile {
  size_t rows;
  void *steps; // [step][row][LW_QBLOCK]
  // The rest is for integers. These three are [span][row].
  int32_t *starts; // what the span's sum must start from, to undo the layout's bias
  float *acc;      // of the span's codes
  float *scales;   // NULL unless each span has its own
  float *row_scales, *row_zeros;
} lw_input_tile;

typedef struct lw_input_row {
  const void *data;
  lw_dtype dtype;
  size_t index; // in the tile
} lw_input_row;

// code = clamp(round(x * inverse) + zero, min, max), where the product is first rounded to `dtype`.
typedef struct lw_quantizer {
  float inverse;
  lw_dtype dtype;
  int32_t zero, min, max;
} lw_quantizer;

typedef struct lw_range {
  float low, high;
} lw_range;

typedef struct lw_quantize_kernels {
  const char *name;
  // Widened to hold zero. Both ends are NaN if any element is not finite.
  lw_range (*range)(const void *data, lw_dtype dtype, size_t count);
  // Fills in all but the row's scale and zero. With a NULL quantizer, it scales each span itself.
  void (*quantize)(const lw_qpanel_layout *layout, const lw_input_row *row,
                   const lw_quantizer *quantizer, const lw_input_tile *tile);
} lw_quantize_kernels;

// A tile of one, two or four rows times `count` successive panels.
typedef struct lw_gemv_job {
  const lw_qpanel_layout *layout;
  const lw_input_tile *tile;
  const uint8_t *panels;
  size_t count;
  float *acc; // [row][count * width]
} lw_gemv_job;

typedef void lw_gemv(const lw_gemv_job *job);

// Some spans of one panel, unpacked once for many rows.
typedef struct lw_piece {
  const void *panel;
  size_t first, count;
  void *unpacked; // aligned
  // A line to fetch for each step, from here on; the addresses need not be valid.
  uintptr_t prefetch;
} lw_piece;

// What an instruction set's exact product asks of a format.
typedef struct lw_dot_style {
  lw_qpanel_style codes;
  size_t element_size; // of an input code, and of an unpacked weight
} lw_dot_style;

// For int4, int8 and FP6 E2M3 weights, the last counted in units, and an input of int8 codes.
typedef struct lw_integer_kernels {
  const char *name;
  size_t mr;
  lw_dot_style (*style)(lw_dtype format);
  lw_gemv *stream[3]; // by half the tile's rows
  void (*unpack)(const lw_qpanel_layout *layout, const lw_piece *piece);
  // Adds a piece's products to one panel's sums. The first piece starts them; the last ends them.
  void (*multiply)(const lw_qpanel_layout *layout, const lw_input_tile *tile, const lw_piece *piece,
                   float *acc);
  // The same for a piece that is the whole panel, read where it lies. See lw_accumulates_whole_k.
  void (*multiply_whole)(const lw_qpanel_layout *layout, const lw_input_tile *tile,
                         const lw_piece *piece, float *acc);
} lw_integer_kernels;

// With one scale for each row of the input, int8 weights that need no unpacking and have one scale
// for each column can be summed to the end in 32 bits.
static inline bool lw_accumulates_whole_k(const lw_qpanel_layout *layout, size_t element_size) {
  return layout->format == LW_I8 && element_size == 1 && layout->groups == 1 &&
         !layout->asymmetric && layout->depth <= 1 << 16;
}

// An unpacked span is its scales and zero points as floats, and then its weights.
static inline size_t lw_unpacked_span_bytes(const lw_qpanel_layout *layout, size_t element_size) {
  return layout->width * (2 * sizeof(float) + layout->span_qblocks * LW_QBLOCK * element_size);
}

// For weights of any format and an input of floats.
typedef struct lw_weight_only_kernels {
  const char *name;
  lw_qpanel_style style;
  void (*prepare)(const lw_qpanel_layout *layout, const lw_input_row *row,
                  const lw_input_tile *tile);
  lw_gemv *stream[3]; // by half the tile's rows
  // Writes a panel's weights for `depth` positions from `k` on, `stride` floats apart. `k` must be
  // a whole number of steps into its group.
  void (*dequantize)(const lw_qpanel_layout *layout, const void *panel, size_t k, size_t depth,
                     float *weights, size_t stride);
} lw_weight_only_kernels;

LW_KERNEL_FAMILY(lw_quantize_kernels, quantize)
LW_KERNEL_FAMILY(lw_integer_kernels, integer)
LW_KERNEL_FAMILY(lw_weight_only_kernels, weight_only)

#endif
