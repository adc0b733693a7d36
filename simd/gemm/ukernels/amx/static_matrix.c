// Static int8 on AMX, from the `static_int8` family's panels.
#include "simd/gemm/ukernels/amx/tiles.h"
#include "simd/gemm/ukernels/int8/panel.h"

// A row ends with the sum of its values, by which the weights' bias counts.
static int32_t *sum_of(const void *row, size_t stride) {
  return (int32_t *)((char *)row + stride) - 1;
}

static void pack_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const size_t stride = gemm->plan.blocking.a_row_bytes, k = gemm->plan.k;
  lw_amx_gather(gemm, rows, m, packed);
  for (const char *row = packed; m > 0; m--, row += stride) {
    vi32 sum = vi32_set(0);
    for (size_t i = 0; i < k; i += VECTOR_BYTES)
      sum = bytes_dot(sum, bytes_set(1), bytes_load(row + i));
    *sum_of(row, stride) = vi32_reduce_add(sum);
  }
}

// Takes off what the weights' bias and A's zero point have added, and converts to fp32.
static void finish(const lw_gemm_tile *tile, const char *a) {
  const lw_weights *b = tile->weights;
  const size_t m = tile->m, stride = tile->gemm->plan.blocking.a_row_bytes;
  const size_t acc_stride = tile->acc_stride;
  int32_t by_row[SIDE];
  for (size_t row = 0; row < m; row++) by_row[row] = *sum_of(a + row * stride, stride) * b->bias;
  for (size_t column = 0; column < tile->n; column += LW_LANES) {
    const float *column_sums = (const float *)(tile->panels + column / NR * b->panel_bytes);
    const vi32 by_column = vi32_mul(vi32_round(vf32_load(column_sums + column % NR)),
                                    vi32_set(tile->gemm->a_quant.zero));
    float *acc = tile->acc + column;
    for (size_t row = 0; row < m; row++, acc += acc_stride) {
      const vi32 unbiased = vi32_sub(vf32_bits(vf32_load(acc)), vi32_set(by_row[row]));
      vf32_store(acc, vf32_from_i32(vi32_sub(unbiased, by_column)));
    }
  }
}

static void multiply(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  LW_ASSERT(b->dtype == LW_I8 && b->groups == 1 && b->bias == 128 && !tile->gemm->scattered);
  const char *a = (const char *)tile->a + tile->a_rows[0];
  lw_amx_multiply(tile, a + tile->k,
                  lw_panel_group(b, tile->panels, 0) + b->header_bytes + tile->k * NR);
  if (tile->last) finish(tile, a);
}

static lw_blocking block(const lw_gemm *gemm) {
  lw_blocking blocking = lw_amx_block(gemm);
  blocking.ukernel = multiply;
  blocking.pack_a = pack_a;
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_static_matrix_kernels) = {
    .name = "static_matrix_" LW_TIER_NAME,
    .a = LW_I8,
    .mr = SIDE,
    .nr = SIDE,
    .kr = LW_QUAD,
    .block = block,
};
