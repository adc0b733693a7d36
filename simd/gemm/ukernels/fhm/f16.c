// fp16 operands with fp32 accumulators, through Arm's FMLAL. It has the rate of the fp32 multiply,
// and saves upcasting both operands.
#include "simd/gemm/ukernels/float_tile.h"

#define DEFINE_ROWS(m)                                                                             \
  static void multiply_##m(const lw_gemm_tile *t) { multiply_rows(t, LW_F16, LW_F16, m); }
#define LIST_ROWS(m) multiply_##m,
EACH_ROW_COUNT(DEFINE_ROWS)

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= ROWS && tile->b_dtype == LW_F16);
  static lw_ukernel *const by_rows[ROWS] = {EACH_ROW_COUNT(LIST_ROWS)};
  by_rows[tile->m - 1](tile);
}

enum { HALVES = 8 }; // in a vector

LW_INLINE void transpose_square(const uint16_t *from, ptrdiff_t stride, uint16_t *to) {
  uint16x8_t x[HALVES], next[HALVES];
  LW_UNROLL
  for (int i = 0; i < HALVES; i++) x[i] = vld1q_u16(from + i * stride);
  LW_UNROLL
  for (int round = 0; round < 3; round++) {
    LW_UNROLL
    for (int i = 0; i < HALVES / 2; i++) {
      next[2 * i] = vzip1q_u16(x[i], x[i + HALVES / 2]);
      next[2 * i + 1] = vzip2q_u16(x[i], x[i + HALVES / 2]);
    }
    LW_UNROLL
    for (int i = 0; i < HALVES; i++) x[i] = next[i];
  }
  LW_UNROLL
  for (int i = 0; i < HALVES; i++) vst1q_u16(to + i * COLUMNS, x[i]);
}

// Packs as much of a full panel as it can without converting, and returns how much of K that is.
static size_t move_halves(const lw_weights matrix, uint16_t *panel) {
  const uint16_t *from = matrix.data;
  size_t k = 0;
  if (matrix.n_stride == 1) {
    for (; k < matrix.k; k++)
      memcpy(panel + k * COLUMNS, from + (ptrdiff_t)k * matrix.k_stride, COLUMNS * sizeof *from);
  }
  for (; matrix.k_stride == 1 && k + HALVES <= matrix.k; k += HALVES) {
    for (int column = 0; column < COLUMNS; column += HALVES)
      transpose_square(from + column * matrix.n_stride + k, matrix.n_stride,
                       panel + k * COLUMNS + column);
  }
  return k;
}

static void pack_strided_b(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  for (size_t i = 0; i < tile->n; i += COLUMNS) {
    uint16_t *panel = (uint16_t *)((char *)tile->b + i / COLUMNS * tile->panel_stride);
    const ptrdiff_t first =
        (ptrdiff_t)(tile->column + i) * b->n_stride + (ptrdiff_t)tile->k * b->k_stride;
    lw_weights piece = {.data = (const uint16_t *)tile->panels + first,
                        LW_F16,
                        LW_MIN(b->n - tile->column - i, COLUMNS),
                        tile->run_count * tile->run_length,
                        b->n_stride,
                        b->k_stride};
    const size_t done = piece.n == COLUMNS ? move_halves(piece, panel) : 0;
    if (done == piece.k) continue;
    piece.data = (const uint16_t *)piece.data + (ptrdiff_t)done * b->k_stride;
    piece.k -= done;
    lw_pack_kernels_for(tile->gemm->plan.cpu)->pack(&piece, LW_F16, panel + done * COLUMNS);
  }
}

// K is cut as the float kernel would cut it, so that the two agree in every bit.
static lw_blocking block(const lw_gemm *gemm) {
  lw_gemm upcast = *gemm;
  upcast.plan.kernel = lw_float_kernels_for(gemm->plan.cpu);
  lw_blocking blocking = lw_block_floats(&upcast);
  blocking.ukernel = multiply;
  blocking.pack_a = NULL;
  blocking.unpack_b = gemm->parts[0].b.kernel ? NULL : pack_strided_b;
  blocking.unpacked_size = sizeof(uint16_t);
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_f16_kernels) = {
    .name = "f16_" LW_TIER_NAME,
    .a = LW_F16,
    .mr = ROWS,
    .nr = COLUMNS,
    .kr = 1,
    .block = block,
};
