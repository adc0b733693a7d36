// Exact GEMMs of int8 weights and int8 activations, with all of K in one 32-bit accumulator.
#include "simd/gemm/ukernels/int8/integer.h"

// Upcasting weights in the loop takes a register, which the tiers that do it cannot spare.
enum { MR = DOT_MR - (DOT_INT8_SIZE > 1), ROW_BYTES = LW_QBLOCK * DOT_INT8_SIZE };

// Stores whole qblocks as one row of a tile, and returns what they add to that row's start.
static int32_t store_row(const int8_t *values, size_t qblocks, void *row, size_t qblock_bytes) {
  vi32 total = vi32_set(0);
  size_t qblock = 0;
#ifdef DOT_IS_VNNI
  for (; qblock + VECTOR_BYTES / LW_QBLOCK <= qblocks; qblock += VECTOR_BYTES / LW_QBLOCK) {
    total = bytes_dot(total, bytes_set(1), bytes_load(values + qblock * LW_QBLOCK));
    LW_UNROLL
    for (size_t i = 0; i < VECTOR_BYTES / LW_QBLOCK; i++)
      memcpy((char *)row + (qblock + i) * qblock_bytes, values + (qblock + i) * LW_QBLOCK,
             LW_QBLOCK);
  }
#endif
  for (; qblock < qblocks; qblock++) {
    vi32 wide[QBLOCK_VECTORS];
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
      wide[i] = vi32_load_i8(values + qblock * LW_QBLOCK + i * LW_LANES);
      total = vi32_add(total, wide[i]);
    }
    dot_store_input(LW_I8, (char *)row + qblock * qblock_bytes, wide);
  }
  return dot_start(LW_I8, -dot_bias(LW_I8) * vi32_reduce_add(total));
}

// After its rows, a tile has their starts, and then room to gather them.
static void pack_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const size_t k = gemm->parts[0].b.padded_k, length = gemm->run_length, stride = m * ROW_BYTES;
  char *to = packed;
  int32_t *starts = memset(to + m * k * DOT_INT8_SIZE, 0, m * sizeof *starts);
  int8_t *gathered = (int8_t *)(starts + m);
  const bool gathers = length % LW_QBLOCK;
  for (size_t row = 0; gathers && row < m; row++)
    memset(gathered + (row + 1) * k - LW_QBLOCK, 0, LW_QBLOCK);
  lw_cursor run;
  lw_cursor_seek(&run, &gemm->runs, 0);
  for (size_t done = 0; done < gemm->plan.k; done += length, lw_cursor_next(&run, &gemm->runs)) {
    for (size_t row = 0; row < m; row++) {
      const int8_t *from = (const int8_t *)gemm->a + rows[row] + run.offsets[LW_A_STRIDE];
      if (gathers)
        memcpy(gathered + row * k + done, from, length);
      else
        starts[row] += store_row(from, length / LW_QBLOCK,
                                 to + done / LW_QBLOCK * stride + row * ROW_BYTES, stride);
    }
  }
  // Only now, since reading a row straight after gathering it would wait for its small stores.
  for (size_t row = 0; gathers && row < m; row++)
    starts[row] = store_row(gathered + row * k, k / LW_QBLOCK, to + row * ROW_BYTES, stride);
}

LW_INLINE void multiply_rows(int rows, const lw_gemm_tile *tile, size_t index,
                             const int32_t *starts, int32_t zero) {
  if (rows > MR) return;
  const float *column_sums = (const float *)(tile->panels + index * tile->weights->panel_bytes);
  const uint8_t *input = (const uint8_t *)tile->a + tile->a_rows[0];
  const uint8_t *panel =
      lw_panel_group(tile->weights, column_sums, 0) + tile->weights->header_bytes;
  uintptr_t prefetch = tile->prefetch + index * tile->prefetch_stride;
  const size_t prefetch_step = tile->prefetch_step;
  dot_sum acc[DOT_MR][VECTORS];
  LW_UNROLL
  for (int row = 0; row < rows; row++) acc[row][0] = acc[row][1] = dot_begin(starts[row]);
  for (size_t qblocks = lw_qpanel_qblocks(tile->weights); qblocks > 0; qblocks--) {
    __builtin_prefetch((const void *)prefetch, 0, 2);
    LW_UNROLL
    for (int slice = 0; slice < LW_QUADS * DOT_INT8_SIZE; slice++) {
      vi32 weights[VECTORS];
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++) weights[v] = load_slice(LW_I8, panel, slice, v);
      LW_UNROLL
      for (int i = 0; i < rows * VECTORS; i++) {
        const int row = i / VECTORS, v = i % VECTORS;
        acc[row][v] = dot_add(LW_I8, acc[row][v], weights[v], input + row * ROW_BYTES, slice);
      }
      // Loading a quad again for its second part is cheaper than the register to keep it in.
      if (DOT_INT8_SIZE > 1) __asm__("" : "+r"(panel));
    }
    panel += NR * LW_QBLOCK;
    input += rows * ROW_BYTES;
    prefetch += prefetch_step;
  }
  forget_loads();
  float *to = tile->acc + index * NR;
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++) {
    const vi32 offset = vi32_round(zero ? vf32_load(column_sums + v * LW_LANES) : vf32_zero());
    const vi32 correction = vi32_mul(offset, vi32_set(-zero));
    LW_UNROLL
    for (int row = 0; row < rows; row++)
      vf32_store(to + row * NC + v * LW_LANES,
                 vf32_from_i32(vi32_add(dot_end(LW_I8, acc[row][v]), correction)));
  }
}

#define DEFINE_MULTIPLY(rows)                                                                      \
  static void multiply_##rows(const lw_gemm_tile *tile, size_t index, const int32_t *starts,       \
                              int32_t zero) {                                                      \
    multiply_rows(rows, tile, index, starts, zero);                                                \
  }
#define LIST_MULTIPLY(rows) multiply_##rows,
EACH_TILE_COUNT(DEFINE_MULTIPLY)

void lw_multiply_whole_k(const lw_gemm_tile *tile, const int32_t *starts, int32_t zero) {
  LW_ASSERT(tile->m >= 1 && tile->m <= MR && tile->acc_stride == NC && tile->k == 0 && tile->last);
  LW_ASSERT(tile->weights->dtype == LW_I8 && tile->weights->groups == 1);
  static __typeof__(multiply_1) *const by_rows[] = {EACH_TILE_COUNT(LIST_MULTIPLY)};
  for (size_t i = 0; i * NR < tile->n; i++) by_rows[tile->m - 1](tile, i, starts, zero);
}

static void multiply(const lw_gemm_tile *tile) {
  const char *end =
      (const char *)tile->a + tile->a_rows[0] + tile->m * tile->run_length * DOT_INT8_SIZE;
  lw_multiply_whole_k(tile, (const int32_t *)end, tile->gemm->a_quant.zero);
}

// The scales are left to the epilogue.
static void lay_out(lw_weights *b, const lw_quant *a) {
  (void)a;
  LW_ASSERT(b->k <= LW_MAX_STATIC_K && !b->quant.has_zero);
  b->quant = (lw_quant){LW_QUANT_STATIC, b->quant.storage, LW_F32, .levels = 1};
  lw_lay_out_qpanels(b, SIZE_MAX, dot_bias(LW_I8));
}

// A block's rows stay in the second-level cache, and are enough to pay for reading B once more.
static lw_blocking block(const lw_gemm *gemm) {
  const size_t k = gemm->parts[0].b.padded_k,
               fit = gemm->plan.cpu->l2_bytes / 2 / (MR * k * DOT_INT8_SIZE);
  return (lw_blocking){.ukernel = multiply,
                       .kc = k,
                       .k_unit = LW_QBLOCK,
                       .mc = LW_MAX(LW_MIN(fit, 10), 4) * MR,
                       .least_m = 4 * MR,
                       .nc = NC,
                       .n_unit = NC,
                       .prefetch_k = LW_QBLOCK,
                       .task_work = 1 << 18,
                       .most_tasks = 4 * gemm->plan.threads,
                       .pack_a = pack_a,
                       .a_row_bytes =
                           k * DOT_INT8_SIZE + LW_QBLOCK + (gemm->run_length % LW_QBLOCK ? k : 0),
                       .whole_tiles = true,
                       .packs_by_block = true,
                       .late_epilogue = true};
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_static_int8_kernels) = {
    .name = "static_int8_" LW_TIER_NAME,
    .family = LW_GEMM_static_int8,
    .a = LW_I8,
    .mr = MR,
    .nr = NR,
    .kr = LW_QUAD,
    .lay_out = lay_out,
    .pack_b = lw_pack_qpanel,
    .block = block,
};
