// Large tiles through Accelerate's sgemm. B stays in the vector kernel's panels, and is copied into
// rows a piece at a time.
//
// The bits of a BLAS may depend on the shape of a call. So tiles lie on a fixed grid, which threads
// share out but never cut, and no vector microkernel takes a part of them.
#include <limits.h>

#include "base/accelerate.h"
#include "base/assert.h"
#include "simd/gemm/float.h"
#include "simd/vec/tile.h"

enum { MR = 128, NR = LW_MAX_NR, NC = 256, KC = 512, STRIDED_K = 64 };

// The columns of the unpacked B, and the distance between its rows.
static size_t width_of(const lw_gemm_tile *tile) { return lw_round_up(tile->n, NR); }

LW_INLINE void copy_panel(lw_dtype dtype, const void *panel, size_t nr, size_t kc, float *to,
                          size_t stride) {
  for (size_t column = 0; column < nr; column += COLUMNS) {
    for (size_t k = 0; k < kc; k++) {
      vf32 row[VECTORS];
      const void *from = lw_float_at(dtype, panel, (ptrdiff_t)(k * nr + column));
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++) row[v] = vf32_load_as(dtype, from, v * LW_LANES);
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++) vf32_store(to + k * stride + column + v * LW_LANES, row[v]);
    }
  }
}

static void unpack_strided(const lw_gemm_tile *tile, size_t column, size_t nr, size_t kc,
                           float *to) {
  lw_weights b = *tile->weights;
  b.data = tile->panels;
  for (size_t k = 0; k < kc; k += STRIDED_K) {
    float panel[STRIDED_K * NR];
    const size_t count = LW_MIN(kc - k, STRIDED_K), stride = width_of(tile);
    lw_upcast_panels(&b, tile->gemm->plan.cpu, tile->column + column, 1, tile->k + k, count, panel);
    copy_panel(LW_F32, panel, nr, count, to + k * stride, stride);
  }
}

static void unpack_b(const lw_gemm_tile *tile) {
  if (!lw_has_accelerate()) {
    lw_upcast_b(tile);
    return;
  }
  const lw_weights *b = tile->weights;
  const size_t nr = b->kernel ? b->nr : lw_float_kernels_for(tile->gemm->plan.cpu)->nr;
  const size_t kc = tile->run_length, stride = width_of(tile);
  for (size_t column = 0; column < stride; column += nr) {
    float *to = (float *)tile->b + column;
    if (column >= tile->n) {
      for (size_t k = 0; k < kc; k++) memset(to + k * stride, 0, nr * sizeof *to);
      continue;
    }
    const char *panel = tile->panels + column / nr * b->panel_bytes;
    if (!b->kernel)
      unpack_strided(tile, column, nr, kc, to);
    else if (b->kernel->dequantize)
      b->kernel->dequantize(b, panel, tile->k, kc, to, stride);
    else
      LW_WITH_DTYPE(b->dtype, copy_panel, panel + lw_dtype_bytes(b->dtype, tile->k * nr), nr, kc,
                    to, stride);
  }
}

// For a plan that a child of fork() has inherited.
static void multiply_in_vectors(const lw_gemm_tile *whole) {
  const lw_gemm_kernel *kernel = lw_float_kernels_for(whole->gemm->plan.cpu);
  lw_gemm_tile tile = *whole;
  tile.panel_stride = tile.run_length * kernel->nr * sizeof(float);
  tile.target_rows = NULL;
  for (size_t row = 0; row < whole->m; row += kernel->mr) {
    tile.m = LW_MIN(whole->m - row, kernel->mr);
    tile.a_rows = whole->a_rows + row;
    tile.acc = whole->acc + row * tile.acc_stride;
    kernel->ukernel(&tile);
  }
}

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= MR && tile->run_count <= 1);
  if (!lw_has_accelerate()) {
    multiply_in_vectors(tile);
    return;
  }
  const size_t width = width_of(tile), kc = tile->run_length;
  // With a beta of zero, a BLAS might still multiply what is there, and that could be NaN.
  for (size_t row = 0; !tile->k && row < tile->m; row++)
    memset(tile->acc + row * tile->acc_stride, 0, width * sizeof(float));
  if (!kc) return;
  const size_t a_stride = tile->m > 1 ? (size_t)(tile->a_rows[1] - tile->a_rows[0]) : kc;
  lw_accelerate_sgemm(tile->m, width, kc,
                      (const float *)tile->a + tile->a_rows[0] + tile->a_runs[0], a_stride, tile->b,
                      width, tile->acc, tile->acc_stride);
}

// Whether A is a matrix that a BLAS can read in place.
static bool is_plain(const lw_gemm *gemm) {
  const ptrdiff_t stride = gemm->rows.at[0].strides[LW_A_STRIDE];
  return gemm->a_dtype == LW_F32 && gemm->runs.depth == 0 && gemm->rows.depth == 1 &&
         stride >= (ptrdiff_t)gemm->run_length && stride <= INT_MAX;
}

static lw_blocking block(const lw_gemm *gemm) {
  const size_t row_bytes = lw_round_up(LW_MAX(gemm->plan.k, 1) * sizeof(float), 64);
  lw_blocking blocking = lw_block_float_matrix(gemm, KC, row_bytes);
  blocking.nc = blocking.n_unit = lw_even_piece(gemm->parts[0].b.n, NC, NR);
  blocking.pack_a = is_plain(gemm) ? NULL : lw_upcast_a;
  blocking.unpack_b = unpack_b;
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_float_matrix_kernels) = {
    .name = "float_matrix_" LW_TIER_NAME,
    .a = LW_F32,
    .mr = MR,
    .nr = NR,
    .kr = 1,
    .block = block,
    .ukernel = multiply,
};
