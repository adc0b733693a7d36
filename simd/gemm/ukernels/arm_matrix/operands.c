#include "simd/gemm/ukernels/arm_matrix/operands.h"

LW_INLINE void store_slices(vi32 rows[ROW_GROUP], uint8_t *to) {
  interleave(rows);
  LW_UNROLL
  for (size_t slice = 0; slice < ROW_GROUP; slice++)
    bytes_store(to + slice * BAND * SLICE, rows[slice]);
}

void lw_interleave_rows(const int8_t *const *rows, size_t height, ptrdiff_t offset, size_t qblocks,
                        void *packed) {
  LW_ASSERT(height % ROW_GROUP == 0);
  const size_t step = banded_height(height) * LW_QBLOCK;
  for (size_t row = 0; row < height; row += ROW_GROUP) {
    const int8_t *from[ROW_GROUP];
    for (size_t i = 0; i < ROW_GROUP; i++) from[i] = rows[row + i] + offset;
    uint8_t *to = (uint8_t *)packed + row_offset(row);
    for (size_t k = 0; k < qblocks * LW_QBLOCK; k += LW_QBLOCK, to += step) {
      vi32 x[ROW_GROUP];
      for (size_t i = 0; i < ROW_GROUP; i++) x[i] = bytes_load(from[i] + k);
      store_slices(x, to);
    }
  }
}

// `count` rows of a qblock, from the start of a band. All are read before any is written.
LW_INLINE void move_band(const uint8_t *from, uint8_t *to, size_t first, size_t count) {
  vi32 x[BAND];
  LW_UNROLL
  for (size_t i = 0; i < BAND; i++)
    x[i] = bytes_load(from + (first + LW_MIN(i, count - 1)) * LW_QBLOCK);
  LW_UNROLL
  for (size_t i = 0; i < BAND; i += ROW_GROUP)
    store_slices(x + i, to + row_offset(first) + i * SLICE);
}

void lw_quantize_interleaved(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  LW_ASSERT(m >= 1 && m <= MR && lw_loops_count(&gemm->batches) == 1);
  const lw_weights *b = &gemm->parts[0].b;
  const size_t height = padded_height(m);
  ptrdiff_t padded[MR];
  for (size_t row = 0; row < height; row++) padded[row] = rows[LW_MIN(row, m - 1)];
  uint8_t *from = quantized_tile(gemm, packed, m).values, *to = packed;
  b->kernel->quantize_a(gemm, padded, height, from);
  // Each band moves down, or stays, so it overwrites none that is yet to be read.
  for (size_t left = lw_qpanel_qblocks(b); left > 0; left--) {
    size_t row = 0;
    for (; row + BAND <= height; row += BAND) move_band(from, to, row, BAND);
    if (row < height) move_band(from, to, row, height - row);
    from += height * LW_QBLOCK;
    to += banded_height(m) * LW_QBLOCK;
  }
}

LW_INLINE void unpack_qblock(lw_dtype format, const uint8_t *qblock, uint8_t *to) {
  const vi32 unbias = bytes_set((uint8_t)-dot_bias(format));
  vi32 quads[LW_QUADS][VECTORS];
  LW_UNROLL
  for (size_t at = 0; at < lw_qblock_bytes(format, NR); at += CPU_LINE)
    prefetch_after(qblock + at, 1);
  LW_UNROLL
  for (int i = 0; i < LW_QUADS * VECTORS; i++) {
    const int quad = i / VECTORS, v = i % VECTORS;
    quads[quad][v] = bytes_add(load_quad(format, qblock, quad, v), unbias);
  }
  store_quads(to, quads);
}

// Where the panels run out, the last is repeated.
LW_INLINE void unpack_strip(lw_dtype format, const lw_gemm_tile *tile, size_t column) {
  const lw_weights b = *tile->weights;
  const uint8_t *groups[STRIP_PANELS];
  for (size_t i = 0; i < STRIP_PANELS; i++)
    groups[i] = lw_panel_group(&b, panel_at(tile, LW_MIN(column + i * NR, tile->n - 1)), 0);
  const size_t qblock_bytes = lw_qblock_bytes(format, NR), first = tile->k / LW_QBLOCK;
  const size_t group_qblocks = b.group_spans * b.span_qblocks;
  size_t group_end = (first / group_qblocks + 1) * b.group_bytes;
  size_t at = group_end - (group_qblocks - first % group_qblocks) * qblock_bytes;
  uint8_t *to = strip_at(tile, column);
  for (size_t left = tile->run_length / LW_QBLOCK; left > 0; left--, to += STRIP * LW_QBLOCK) {
    LW_UNROLL
    for (size_t i = 0; i < STRIP_PANELS; i++)
      unpack_qblock(format, groups[i] + at, to + i * NR * SLICE);
    if ((at += qblock_bytes) < group_end) continue;
    at += b.header_bytes;
    group_end += b.group_bytes;
  }
}

void lw_unpack_strips(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  LW_ASSERT(b->nr == NR && b->bias == dot_bias(b->dtype) && b->dtype != LW_FP6_E3M2);
  LW_ASSERT(tile->k % LW_QBLOCK == 0 && tile->k + tile->run_length <= b->padded_k);
  for (size_t column = 0; column < tile->n; column += STRIP)
    WITH_DOT_FORMAT(b->dtype, unpack_strip, tile, column);
}
