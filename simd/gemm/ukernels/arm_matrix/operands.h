// The operands of Arm's integer matrix instructions, SMMLA and SMOPA. Both take signed bytes, and a
// slice of K for several rows or columns at once. The sums are those of the dot product kernels,
// and are scaled in the same order, so the results have the same bits.
//
// A packed tile of A is [qblock][band][slice][BAND rows][SLICE]. Its last row is repeated up to a
// multiple of ROW_GROUP, and the rest of the last band may hold anything. A piece of B is unpacked
// into strips, each [slice][STRIP columns][SLICE].
//
// A unit's header supplies those constants, and:
//   MR, MOST_NC            the most rows and columns of a tile
//   CPU_LINE               the bytes in a cache line, on the CPUs that have the unit
//   strip_budget(cpu)      the bytes that a tile's strips should not exceed
//   whole_k_ukernels()     the start of a blocking, whose microkernels sum all of K, and leave
//                          int32 sums in the accumulators
//   interleave(x)          turns a qblock of ROW_GROUP rows, in place, into its slices
//   store_quads(to, quads) writes a panel's qblock into a strip
#ifndef LW_SIMD_GEMM_UKERNELS_ARM_MATRIX_OPERANDS_H
#define LW_SIMD_GEMM_UKERNELS_ARM_MATRIX_OPERANDS_H

#include "simd/gemm/ukernels/int8/integer.h"

#ifdef LW_ISA_I8MM
#include "simd/gemm/ukernels/i8mm/smmla.h"
#else
#include "simd/gemm/ukernels/sme/smopa.h"
#endif

enum { STRIP_PANELS = STRIP / NR, BAND_BYTES = BAND * LW_QBLOCK };

#define lw_interleave_rows LW_TIER_SYMBOL(lw_interleave_rows)
#define lw_quantize_interleaved LW_TIER_SYMBOL(lw_quantize_interleaved)
#define lw_unpack_strips LW_TIER_SYMBOL(lw_unpack_strips)

// Packs `qblocks` of each row, from byte `offset` on. `height` is a padded_height.
void lw_interleave_rows(const int8_t *const *rows, size_t height, ptrdiff_t offset, size_t qblocks,
                        void *packed);
// A `pack_a`. The values are followed by the rest of an a_tile.
void lw_quantize_interleaved(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
// An `unpack_b`. It writes the values, at the start of each strip's room.
lw_ukernel lw_unpack_strips;

LW_INLINE size_t padded_height(size_t m) { return lw_round_up(m, ROW_GROUP); }
LW_INLINE size_t banded_height(size_t m) { return lw_round_up(m, BAND); }

// In a qblock's first slice.
LW_INLINE size_t row_offset(size_t row) { return row / BAND * BAND_BYTES + row % BAND * SLICE; }

LW_INLINE const uint8_t *packed_a(const lw_gemm_tile *tile) {
  return (const uint8_t *)tile->a + tile->a_rows[0];
}

// Its values lie so far in that they end where the bands do. Only their packer may read them.
LW_INLINE a_tile quantized_tile(const lw_gemm *gemm, const void *packed, size_t m) {
  const size_t unwritten = (banded_height(m) - padded_height(m)) * gemm->parts[0].b.padded_k;
  return a_tile_at(gemm, (const char *)packed + unwritten, padded_height(m), 1);
}

LW_INLINE a_tile quantized_tile_of(const lw_gemm_tile *tile) {
  return quantized_tile(tile->gemm, packed_a(tile), tile->m);
}

// The strip, or the panel, that has a column of the tile.
LW_INLINE uint8_t *strip_at(const lw_gemm_tile *tile, size_t column) {
  return (uint8_t *)tile->b + column / STRIP * tile->panel_stride;
}

LW_INLINE const uint8_t *panel_at(const lw_gemm_tile *tile, size_t column) {
  return (const uint8_t *)tile->panels + column / NR * tile->weights->panel_bytes;
}

// Completes the blocking of microkernels that take all of K at once, for an A that is quantized.
LW_INLINE lw_blocking block_whole_k(const lw_gemm *gemm, lw_blocking blocking) {
  const lw_weights *b = &gemm->parts[0].b;
  const size_t strips = strip_budget(gemm->plan.cpu) / (b->padded_k * STRIP);
  blocking.kc = b->padded_k;
  blocking.k_unit = blocking.prefetch_k = LW_QBLOCK;
  blocking.mc = LW_MAX_MC / MR * MR;
  blocking.least_m = lw_round_up(48, MR);
  blocking.nc = LW_MIN(LW_MAX(strips, 1) * STRIP, MOST_NC);
  blocking.n_unit = STRIP;
  blocking.task_work = TASK_WORK;
  blocking.pack_a = lw_quantize_interleaved;
  blocking.a_row_bytes = a_row_bytes(b, 1);
  blocking.whole_tiles = blocking.pads_rows = true;
  blocking.unpack_b = lw_unpack_strips;
  blocking.unpacked_size = 1;
  return blocking;
}

#define MATRIX_KERNEL(family, rows)                                                                \
  {.name = #family "_" LW_TIER_NAME,                                                               \
   .a = LW_I8,                                                                                     \
   .mr = (rows),                                                                                   \
   .nr = STRIP,                                                                                    \
   .kr = SLICE,                                                                                    \
   .block = block}

#endif
