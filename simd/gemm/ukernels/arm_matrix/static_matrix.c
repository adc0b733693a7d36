// Exact GEMMs of int8 weights and int8 activations.
#include "simd/gemm/sharing.h"
#include "simd/gemm/ukernels/arm_matrix/operands.h"
#include "simd/gemm/ukernels/sme/transpose_a.h"

// Runs that are not whole qblocks are first joined, behind the tile.
static bool gathers(const lw_gemm *gemm) { return gemm->run_length % LW_QBLOCK; }

static void pack_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const size_t k = gemm->parts[0].b.padded_k, length = gemm->run_length, height = padded_height(m);
  int8_t *to = packed, *gathered = to + banded_height(m) * k;
  const int8_t *from[MR];
  for (size_t row = 0; row < height; row++)
    from[row] = (const int8_t *)gemm->a + rows[LW_MIN(row, m - 1)];
  for (size_t row = 0; gathers(gemm) && row < m; row++)
    memset(gathered + (row + 1) * k - LW_QBLOCK, 0, LW_QBLOCK);
  lw_cursor run;
  lw_cursor_seek(&run, &gemm->runs, 0);
  for (size_t done = 0; done < gemm->plan.k; done += length, lw_cursor_next(&run, &gemm->runs)) {
    const ptrdiff_t offset = run.offsets[LW_A_STRIDE];
    if (gathers(gemm)) {
      for (size_t row = 0; row < m; row++)
        memcpy(gathered + row * k + done, from[row] + offset, length);
    } else {
      lw_interleave_rows(from, height, offset, length / LW_QBLOCK, to + done * banded_height(m));
    }
  }
  if (!gathers(gemm)) return;
  for (size_t row = 0; row < height; row++) from[row] = gathered + LW_MIN(row, m - 1) * k;
  lw_interleave_rows(from, height, 0, k / LW_QBLOCK, to);
}

// A's zero point counts by each column's sum, with which a panel starts.
LW_INLINE vi32 start_of(const lw_gemm_tile *tile, size_t column) {
  const float *sums = (const float *)panel_at(tile, column) + column % NR;
  return vi32_mul(vi32_round(vf32_load(sums)), vi32_set(-tile->gemm->a_quant.zero));
}

static void finish(const lw_gemm_tile *tile) {
  const size_t stride = tile->acc_stride;
  for (size_t column = 0; column < tile->n; column += NR) {
    vi32 starts[VECTORS];
    for (size_t v = 0; v < VECTORS; v++) starts[v] = start_of(tile, column + v * LW_LANES);
    float *acc = tile->acc + column;
    for (size_t left = tile->m; left > 0; left--, acc += stride) {
      for (size_t v = 0; v < VECTORS; v++) {
        const vi32 sum = bytes_load(acc + v * LW_LANES);
        vf32_store(acc + v * LW_LANES, vf32_from_i32(vi32_add(sum, starts[v])));
      }
    }
  }
}

#ifndef LW_ISA_I8MM

static void pack_in_unit(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  if (gathers(gemm) || !lw_take_unit(gemm, false)) {
    pack_a(gemm, rows, m, packed);
    return;
  }
  for (size_t row = 0; row < m; row += BAND)
    lw_sme_transpose(gemm, rows + row, LW_MIN(m - row, BAND), (char *)packed + row_offset(row),
                     banded_height(m) * LW_QBLOCK);
  lw_release_unit(gemm);
}

static void multiply_in_unit(const lw_gemm_tile *tile) {
  int32_t starts[MOST_NC];
  for (size_t column = 0; column < lw_round_up(tile->n, STRIP); column += LW_LANES)
    vi32_store(starts + column, column < tile->n ? start_of(tile, column) : vi32_set(0));
  lw_smopa_floats(tile, starts);
}

static void multiply_in_vectors(const lw_gemm_tile *tile) {
  lw_sdot_whole_k(tile);
  finish(tile);
}

#endif

// A block's rows stay in the second-level cache, and are enough to pay for unpacking B once more.
static lw_blocking block(const lw_gemm *gemm) {
  const size_t k = gemm->parts[0].b.padded_k, fit = gemm->plan.cpu->l2_bytes / 2 / (MR * k);
  lw_blocking blocking = block_whole_k(gemm, whole_k_ukernels());
  blocking.mc = LW_MIN(LW_MAX(fit * MR, blocking.least_m), blocking.mc);
  blocking.most_tasks = 4 * gemm->plan.threads;
  blocking.a_row_bytes = gathers(gemm) ? 2 * k : k;
  blocking.packs_by_block = blocking.shares_unpacked = true;
#ifdef LW_ISA_I8MM
  blocking.pack_a = pack_a;
  blocking.finish = finish;
#else
  blocking.pack_a = pack_in_unit;
  blocking.ukernel = multiply_in_unit;
  blocking.vector_ukernel = multiply_in_vectors;
#endif
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_static_matrix_kernels) = MATRIX_KERNEL(static_matrix, MR);
