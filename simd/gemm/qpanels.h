// The packed form of a quantized matrix, which linear layers multiply by and embeddings read.
//
// A panel holds `width` output columns, two vectors' worth. It is each column's sum of dequantized
// weights as a float, and then for each group of the depth: the columns' scales, their zero points
// if there are any, and the codes, in steps of 16 along the depth.
//
// A step is four quads. A quad gives each column's 32-bit lane four successive codes, a byte each.
// Stored, an int4 step is two planes: quads 0 and 2 in the low nibbles, 1 and 3 in the high ones.
// An FP6 step is three: each byte has its own quad's sign in bit 7 and magnitude in bits 0 to 4,
// and two bits of the fourth quad's code, lowest first, in bits 5 and 6.
//
// A group is a whole number of spans, padded if need be. A span is the steps that a kernel sums
// before it applies the scale.
#ifndef LW_SIMD_GEMM_QPANELS_H
#define LW_SIMD_GEMM_QPANELS_H

#include "base/tensor.h"

enum { LW_QBLOCK = 16, LW_QUADS = 4 };

// What a family of kernels asks of the packed form.
typedef struct lw_qpanel_style {
  size_t width;
  size_t longest_span; // in steps
  int32_t bias;        // added to each code, for instructions that want them unsigned
} lw_qpanel_style;

typedef struct lw_qpanel_layout {
  // These describe the matrix. The rest is filled in by lw_lay_out_qpanels.
  lw_dtype format;      // int4, int8 or either FP6
  lw_dtype scale_dtype; // fp32, fp16, bf16 or e8m0
  bool asymmetric;
  size_t columns, depth, group;

  size_t width, panels, groups, group_spans, span_qblocks;
  int32_t bias; // FP6 is stored without it
  size_t scale_bytes, header_bytes, span_bytes, group_bytes, panel_bytes;
} lw_qpanel_layout;

void lw_lay_out_qpanels(lw_qpanel_layout *layout, lw_qpanel_style style);

static inline size_t lw_layout_spans(const lw_qpanel_layout *layout) {
  return layout->groups * layout->group_spans;
}

static inline size_t lw_layout_qblocks(const lw_qpanel_layout *layout) {
  return lw_layout_spans(layout) * layout->span_qblocks;
}

static inline size_t lw_qblock_bytes(lw_dtype format, size_t width) {
  return width * LW_QBLOCK * lw_dtype_bits(format) / 8;
}

static inline const uint8_t *lw_panel_group(const lw_qpanel_layout *layout, const void *panel,
                                            size_t group) {
  return (const uint8_t *)panel + layout->width * sizeof(float) + group * layout->group_bytes;
}

// A matrix as a graph holds it. uint8 codes need uint8 zero points, and both are packed as int8.
typedef struct lw_code_source {
  const lw_tensor *codes, *scales, *zeros; // dense; `zeros` may be NULL
  size_t row_group;                        // the columns that share a scale
  double levels;
} lw_code_source;

void lw_pack_qpanel(const lw_qpanel_layout *layout, const lw_code_source *source, size_t index,
                    void *panel);

// Writes one column's `depth` weights as fp32, fp16 or bf16.
void lw_unpack_column(const lw_qpanel_layout *layout, const void *packed, size_t column,
                      lw_dtype dtype, void *output);

#endif
