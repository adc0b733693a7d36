// The packed form of a quantized matrix, which GEMMs multiply by and embeddings read.
//
// A panel holds NR columns, two vectors' worth. It is each column's sum of dequantized weights as a
// float, unless A has a scale for each span and so no zero point. Then come for each group of K:
// the columns' scales, their zero points if there are any, and the values, in qblocks of 16 along
// K.
//
// A qblock is four quads. A quad gives each column's 32-bit lane four successive values, a byte
// each, so KR is four. Stored, an int4 qblock is two planes: quads 0 and 2 in the low nibbles, 1
// and 3 in the high ones. int5 adds half a plane of fifth bits: bit 4v + q is that of quad q in
// vector v. An int6 qblock is three planes: each byte has its own quad's value in bits 0 to 5, and
// above them two bits of the fourth quad's, lowest first. FP6 is alike, but with its own quad's
// magnitude in bits 0 to 4 and sign in bit 7.
//
// fp8 lies as int8 does. Its columns have no sums, but NaN there if any weight is, and else zero.
//
// A group is a whole number of spans, padded if need be. A span is the qblocks that a microkernel
// accumulates before it applies the scale.
#ifndef LW_SIMD_GEMM_QPANELS_H
#define LW_SIMD_GEMM_QPANELS_H

#include "simd/gemm/families.h"

enum { LW_QBLOCK = 16, LW_QUADS = 4, LW_QUAD = LW_QBLOCK / LW_QUADS };

// Whether scales of E4M3 stay so in a panel, or become bf16. Narrow vectors pay more for upcasting
// each, and Arm has not been measured.
#ifdef __x86_64__
enum { LW_PANELS_HOLD_FP8_SCALES = true };
#else
enum { LW_PANELS_HOLD_FP8_SCALES = false };
#endif

// For a kernel's `lay_out`. b->dtype is int4 to int8, or FP6; the source may also be uint8 with
// uint8 zero points, or int4 for int8. FP6 is stored without the bias.
void lw_lay_out_qpanels(lw_weights *b, size_t longest_span, int32_t bias, bool has_sums);
// A kernel's `pack_b`. Missing scales are one.
void lw_pack_qpanel(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                    size_t first, size_t count, void *panel);
// For a kernel's `block`, if the GEMM has at most LW_GEMV_ROWS rows. It leaves out what concerns A.
lw_blocking lw_block_qpanel_gemv(const lw_gemm *gemm, lw_ukernel *gemv, bool in_one_stream);

// Writes one column's K weights as fp32, fp16 or bf16.
void lw_dequantize_column(const lw_weights *b, size_t column, lw_dtype dtype, void *output);

static inline size_t lw_qpanel_spans(const lw_weights *b) { return b->groups * b->group_spans; }
static inline size_t lw_qpanel_qblocks(const lw_weights *b) { return b->padded_k / LW_QBLOCK; }

// Of an integer format. Adding it makes the values unsigned.
static inline int32_t lw_sign_weight(lw_dtype format) { return 1 << (lw_dtype_bits(format) - 1); }

static inline size_t lw_qblock_bytes(lw_dtype format, size_t nr) {
  return nr * LW_QBLOCK * lw_dtype_bits(format) / 8;
}

static inline const uint8_t *lw_panel_group(const lw_weights *b, const void *panel, size_t group) {
  return (const uint8_t *)panel + b->sums_bytes + group * b->group_bytes;
}

#endif
