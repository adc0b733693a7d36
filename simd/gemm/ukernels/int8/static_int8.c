// Exact GEMMs of int8 weights and int8 activations, with all of K in one 32-bit accumulator.
#include "simd/gemm/ukernels/int8/integer.h"

#ifdef DOT_SPLITS_OUTLIERS
#include "simd/gemm/ukernels/avx2/outliers.h"
#endif

enum { MR = DOT_MR, ROW_BYTES = LW_QBLOCK * DOT_INT8_SIZE };

// Packing. After its rows, a tile has their starts, then room to gather them, and last any
// outliers.

LW_INLINE int32_t *starts_of(const lw_gemm *gemm, const void *packed, size_t m) {
  return (int32_t *)((char *)packed + m * gemm->parts[0].b.padded_k * DOT_INT8_SIZE);
}

LW_INLINE int8_t *gathered_of(const lw_gemm *gemm, const void *packed, size_t m) {
  return (int8_t *)starts_of(gemm, packed, m) + m * VECTOR_BYTES;
}

// Runs that are not whole qblocks are first joined.
LW_INLINE bool gathers(const lw_gemm *gemm) { return gemm->run_length % LW_QBLOCK; }

// A run's first and last `size` bytes may overlap, so that a short one needs no call.
LW_INLINE void gather_as(size_t size, const lw_gemm *gemm, const ptrdiff_t *rows, size_t m,
                         int8_t *to) {
  const size_t k = gemm->parts[0].b.padded_k, length = gemm->run_length, end = gemm->plan.k;
  const int8_t *a = gemm->a;
  const uint8_t zero = (uint8_t)gemm->a_quant.zero;
  for (size_t row = 0; row < m; row++) memset(to + (row + 1) * k - LW_QBLOCK, zero, LW_QBLOCK);
  lw_cursor run;
  lw_cursor_seek(&run, &gemm->runs, 0);
  for (size_t done = 0; done < end; done += length, lw_cursor_next(&run, &gemm->runs)) {
    const ptrdiff_t offset = run.offsets[LW_A_STRIDE];
    int8_t *own = to + done;
    for (size_t row = 0; row < m; row++, own += k) {
      const int8_t *from = a + (rows[row] + offset);
      memcpy(own, from, size);
      if (length > 2 * size) memcpy(own + size, from + size, length - 2 * size);
      memcpy(own + length - size, from + length - size, size);
    }
  }
}

static void gather(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, int8_t *to) {
  LW_UNROLL
  for (int power = 0; power <= 5; power++) {
    const size_t size = (size_t)1 << power;
    if (gemm->run_length >= size && (power == 5 || gemm->run_length < 2 * size))
      gather_as(size, gemm, rows, m, to);
  }
}

// The runs of whole qblocks that make up a tile's rows.
typedef struct run_walk {
  size_t first, qblocks; // among B's
  lw_cursor cursor;
  const int8_t *rows[MR]; // the last is repeated
} run_walk;

// It starts from a walk whose `qblocks` is zero, and returns false after the last run.
LW_INLINE bool next_run(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, const void *packed,
                        run_walk *walk) {
  const size_t k = gemm->parts[0].b.padded_k;
  const bool starts = !walk->qblocks, joined = gathers(gemm);
  walk->first = starts ? 0 : walk->first + walk->qblocks;
  if (walk->first * LW_QBLOCK == k) return false;
  walk->qblocks = (joined ? k : gemm->run_length) / LW_QBLOCK;
  if (joined) {
    for (size_t row = 0; row < MR; row++)
      walk->rows[row] = gathered_of(gemm, packed, m) + LW_MIN(row, m - 1) * k;
    return true;
  }
  if (starts)
    lw_cursor_seek(&walk->cursor, &gemm->runs, 0);
  else
    lw_cursor_next(&walk->cursor, &gemm->runs);
  const ptrdiff_t offset = walk->cursor.offsets[LW_A_STRIDE];
  for (size_t row = 0; row < MR; row++)
    walk->rows[row] = (const int8_t *)gemm->a + (rows[LW_MIN(row, m - 1)] + offset);
  return true;
}

// A vector holds one or more rows' qblocks. The last may run on into the next qblock's place, or
// into the spare bytes after the tile. The starts undo the weights' bias.
LW_INLINE void copy_rows(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  enum { SIDE_BY_SIDE = VECTOR_BYTES / ROW_BYTES, ROW_LANES = LW_LANES / SIDE_BY_SIDE };
  vi32 totals[MR / SIDE_BY_SIDE];
  LW_UNROLL
  for (size_t i = 0; i < MR / SIDE_BY_SIDE; i++) totals[i] = vi32_set(0);
  char *to = packed;
  run_walk walk;
  for (walk.qblocks = 0; next_run(gemm, rows, m, packed, &walk);) {
    for (size_t at = 0; at < walk.qblocks * LW_QBLOCK; at += LW_QBLOCK, to += m * ROW_BYTES) {
      LW_UNROLL
      for (size_t i = 0; i < MR / SIDE_BY_SIDE; i++) {
        if (i * SIDE_BY_SIDE >= m) continue;
        const vi32 inputs = dot_load_rows(walk.rows + i * SIDE_BY_SIDE, at);
        bytes_store(to + i * VECTOR_BYTES, inputs);
        totals[i] = dot_sum_inputs(totals[i], inputs);
      }
    }
  }
  int32_t lanes[MR * ROW_LANES], *starts = starts_of(gemm, packed, m);
  LW_UNROLL
  for (size_t i = 0; i < MR / SIDE_BY_SIDE; i++) vi32_store(lanes + i * LW_LANES, totals[i]);
  for (size_t row = 0; row < m; row++) {
    int32_t sum = 0;
    LW_UNROLL
    for (size_t i = 0; i < ROW_LANES; i++) sum += lanes[row * ROW_LANES + i];
    starts[row] = dot_start(LW_I8, -dot_bias(LW_I8) * sum);
  }
}

#ifdef DOT_SPLITS_OUTLIERS
static bool split_rows(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  lw_outliers *outliers = lw_outliers_of(gemm, packed, m);
  *outliers = (lw_outliers){.split = gemm->parts[0].b.squared_norm != 0};
  run_walk walk;
  for (walk.qblocks = 0; outliers->split && next_run(gemm, rows, m, packed, &walk);)
    outliers->split = lw_split_run(gemm, walk.rows, m, walk.first, walk.qblocks, packed);
  if (outliers->split) lw_start_from_outliers(outliers, m, starts_of(gemm, packed, m));
  return outliers->split;
}
#endif

static void pack_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  if (gathers(gemm)) gather(gemm, rows, m, gathered_of(gemm, packed, m));
#ifdef DOT_SPLITS_OUTLIERS
  if (split_rows(gemm, rows, m, packed)) return;
#endif
  if (m == MR)
    copy_rows(gemm, rows, MR, packed);
  else
    copy_rows(gemm, rows, m, packed);
}

// Multiplying.

LW_INLINE vi32 load_int8_slice(const uint8_t *qblock, int slice, int vector) {
#ifdef DOT_SPLITS_OUTLIERS
  if (slice % 2 == 0) return even_bytes_sparingly(load_plane(qblock, slice / 2, vector));
#endif
  return load_slice(LW_I8, qblock, slice, vector);
}

LW_INLINE void multiply_rows(int rows, const lw_gemm_tile *tile, size_t index,
                             const int32_t *starts, int32_t zero) {
  if (rows > MR) return;
  const float *column_sums = (const float *)(tile->panels + index * tile->weights->panel_bytes);
  const uint8_t *input = (const uint8_t *)tile->a + tile->a_rows[0];
  const uint8_t *panel =
      lw_panel_group(tile->weights, column_sums, 0) + tile->weights->header_bytes;
  uintptr_t prefetch = tile->prefetch + index * tile->prefetch_stride;
  // One line for each qblock, or two where few tiles must fetch a whole panel.
  const size_t prefetch_step = tile->prefetch_step
                               << (tile->gemm->plan.blocking.prefetch_k < LW_QBLOCK);
  // Very few rows would wait for their own sums, so their slices take turns among several.
  const int chains = rows * LW_QUADS <= DOT_MR ? LW_QUADS : 1;
  dot_sum acc[DOT_MR][VECTORS];
  LW_UNROLL
  for (int i = 0; i < rows * chains; i++)
    acc[i][0] = acc[i][1] = dot_begin(i < rows ? starts[i] : 0);
  for (size_t qblocks = lw_qpanel_qblocks(tile->weights); qblocks > 0; qblocks--) {
    __builtin_prefetch((const void *)prefetch, 0, 2);
    __builtin_prefetch((const void *)(prefetch + prefetch_step / 2), 0, 2);
    LW_UNROLL
    for (int slice = 0; slice < LW_QUADS * DOT_INT8_SIZE; slice++) {
      vi32 weights[VECTORS];
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++) weights[v] = load_int8_slice(panel, slice, v);
      LW_UNROLL
      for (int i = 0; i < rows * VECTORS; i++) {
        const int row = i / VECTORS, v = i % VECTORS;
        dot_sum *sum = &acc[slice % chains * rows + row][v];
        *sum = dot_add(LW_I8, *sum, weights[v], input + row * ROW_BYTES, slice);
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
    for (int row = 0; row < rows; row++) {
      vi32 total = correction;
      LW_UNROLL
      for (int i = 0; i < chains; i++)
        total = vi32_add(total, dot_end(LW_I8, acc[i * rows + row][v]));
      vf32_store(to + row * NC + v * LW_LANES, vf32_from_i32(total));
    }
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

// The epilogue comes only after the block's last tile, and would otherwise wait for each line.
LW_INLINE void prefetch_targets(const lw_gemm_tile *tile) {
  const ptrdiff_t *rows = tile->target_rows;
  for (int i = 0; rows && i < 1 + (tile->targets[0] != tile->targets[1]); i++) {
    for (size_t row = 0; row < tile->m; row++)
      __builtin_prefetch((const void *)(tile->targets[i] + (size_t)rows[row] * tile->target_size),
                         0, 2);
  }
}

static void multiply(const lw_gemm_tile *tile) {
  const char *packed = (const char *)tile->a + tile->a_rows[0];
  const int32_t *starts = starts_of(tile->gemm, packed, tile->m);
  prefetch_targets(tile);
#ifdef DOT_SPLITS_OUTLIERS
  if (lw_outliers_of(tile->gemm, packed, tile->m)->split) {
    lw_sum_split(tile, starts);
    for (float *row = tile->acc, *end = row + tile->m * NC; row < end; row += NC) {
      for (size_t i = 0, n = tile->n; i < n; i += NR) {
        LW_UNROLL
        for (size_t v = 0; v < NR; v += LW_LANES)
          vf32_store(row + i + v, vf32_from_i32(bytes_load(row + i + v)));
      }
    }
    return;
  }
#endif
  lw_multiply_whole_k(tile, starts, tile->gemm->a_quant.zero);
}

// The scales are left to the epilogue.
static void lay_out(lw_weights *b, const lw_quant *a) {
  (void)a;
  LW_ASSERT(b->k <= LW_MAX_STATIC_K && !b->quant.has_zero);
  b->quant = (lw_quant){LW_QUANT_STATIC, b->quant.storage, LW_F32, .levels = 1};
  lw_lay_out_qpanels(b, SIZE_MAX, dot_bias(LW_I8), true);
}

// Threads share whichever operand is smaller, so that only one of them reads each part of the
// other. A block's rows stay in the second-level cache, and are enough to pay for reading B once
// more.
static lw_blocking block(const lw_gemm *gemm) {
  const lw_gemm_plan *plan = &gemm->plan;
  const size_t k = gemm->parts[0].b.padded_k;
  const size_t fit = plan->cpu->l2_bytes / 2 / (MR * k * DOT_INT8_SIZE);
  const bool is_tall = plan->m * lw_loops_count(&gemm->batches) > plan->n;
  size_t row_bytes = k * DOT_INT8_SIZE + VECTOR_BYTES + (gathers(gemm) ? k : 0);
#ifdef DOT_SPLITS_OUTLIERS
  row_bytes += lw_outlier_row_bytes(plan->k);
#endif
  return (lw_blocking){.ukernel = multiply,
                       .kc = k,
                       .k_unit = LW_QBLOCK,
                       .mc = LW_MAX(LW_MIN(fit, is_tall ? 10 : LW_MAX_MC / MR), 4) * MR,
                       .least_m = 4 * MR,
                       .nc = NC,
                       .n_unit = NC,
                       .prefetch_k = LW_QBLOCK / 2,
                       .task_work = 1 << 18,
                       .most_tasks = 8 * plan->threads,
                       .pack_a = pack_a,
                       .a_row_bytes = row_bytes,
                       .whole_tiles = true,
                       .packs_by_block = is_tall,
                       .late_epilogue = true};
}

#ifdef DOT_SPLITS_OUTLIERS
static int32_t measure_b(const lw_weights *b, const lw_quant *a) {
  (void)a;
  return lw_largest_squared_norm(b);
}
#endif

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
#ifdef DOT_SPLITS_OUTLIERS
    .measure_b = measure_b,
#endif
};
