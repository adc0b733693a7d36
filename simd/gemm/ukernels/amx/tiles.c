#include "simd/gemm/ukernels/amx/tiles.h"

enum {
  STEP_BYTES = AMX_ROW_BYTES, // of a row of A
  PANEL_STEP = AMX_ROWS * PANEL_ROW_BYTES,
  MOST_COLUMNS = 9 * SIDE, // an odd number of panels spreads the accumulators over the cache's sets
};

void lw_amx_configure(size_t step_bytes) {
  amx_config config = {.palette = 1};
  for (int t = 0; t < AMX_TILES; t++) {
    config.rows[t] = t == B_LEFT || t == B_RIGHT ? (uint8_t)(step_bytes / 4) : AMX_ROWS;
    config.row_bytes[t] = t == A_TOP || t == A_LOW ? (uint16_t)step_bytes : AMX_ROW_BYTES;
  }
  amx_configure(&config);
}

static void enter(const lw_gemm *gemm) {
  (void)gemm;
  lw_amx_configure(STEP_BYTES);
}

// Until then, every context switch saves the tiles, and the core cannot sleep deeply.
static void leave(void) { amx_release(); }

static size_t gathered_run_bytes(const lw_gemm *gemm) {
  const size_t bytes = gemm->run_length * lw_dtype_size(gemm->plan.kernel->a);
  return gemm->scattered ? lw_round_up(bytes, STEP_BYTES) : bytes;
}

// A tile's piece of A takes half of the first-level cache, and the panels stream past it from the
// second. Each block of rows reads all of B, which memory delivers more slowly than AMX uses it.
lw_blocking lw_amx_block(const lw_gemm *gemm) {
  const lw_gemm_plan *plan = &gemm->plan;
  const size_t size = lw_dtype_size(plan->kernel->a), runs = lw_loops_count(&gemm->runs);
  const size_t steps = LW_MAX(plan->cpu->l1_bytes / 2 / SIDE / STEP_BYTES, 1);
  const size_t used = lw_round_up(runs * gathered_run_bytes(gemm), STEP_BYTES);
  return (lw_blocking){.kc = steps * STEP_BYTES / size,
                       .k_unit = STEP_BYTES / size,
                       .mc = LW_MAX_MC,
                       .least_m = 2 * SIDE,
                       .nc = LW_MIN(lw_round_up(plan->n, SIDE), MOST_COLUMNS),
                       .n_unit = SIDE,
                       .prefetch_k = AMX_ROW_BYTES / SIDE / size,
                       .task_work = (1 << 21) / size,
                       .most_tasks = 4 * plan->threads,
                       .a_row_bytes = odd_lines(used + AMX_ROW_BYTES),
                       .whole_tiles = true,
                       .pads_rows = true,
                       .packs_by_block = runs > 1 || plan->m > 4 * plan->n,
                       .enter = enter,
                       .leave = leave};
}

void lw_amx_gather(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(gemm->a_dtype);
  const size_t bytes = gemm->run_length * (size_t)size, whole = bytes / STEP_BYTES * STEP_BYTES;
  const size_t runs = lw_loops_count(&gemm->runs), pitch = gathered_run_bytes(gemm);
  const size_t stride = gemm->plan.blocking.a_row_bytes;
  const __mmask64 rest = ((uint64_t)1 << (bytes - whole)) - 1;
  LW_ASSERT(gemm->a_dtype == gemm->plan.kernel->a);
  if (!runs) return;
  for (size_t row = 0, last = runs * pitch / STEP_BYTES * STEP_BYTES; row < m; row++)
    _mm512_storeu_si512((char *)packed + row * stride + last, vi32_set(0));
  lw_cursor at;
  lw_cursor_seek(&at, &gemm->runs, 0);
  for (size_t run = 0; run < runs; run++, lw_cursor_next(&at, &gemm->runs)) {
    for (size_t row = 0; row < m; row++) {
      const char *from = (const char *)gemm->a + (rows[row] + at.offsets[LW_A_STRIDE]) * size;
      char *to = (char *)packed + row * stride + run * pitch;
      for (size_t i = 0; i < whole; i += STEP_BYTES)
        _mm512_storeu_si512(to + i, _mm512_loadu_si512(from + i));
      // The next run overwrites the zeros.
      if (rest) _mm512_storeu_si512(to + whole, _mm512_maskz_loadu_epi8(rest, from + whole));
    }
  }
}

// A last, partial step takes B from a copy that ends in zeros. What follows in the panel may be
// unreadable, or infinite, which A's zeros would turn into NaN.
LW_INLINE void multiply_panels(products kind, const lw_gemm_tile *tile, const uint8_t *a,
                               const uint8_t *b) {
  const size_t bytes = tile->run_count * tile->run_length * (kind == BF16_BY_BF16 ? 2 : 1);
  const size_t steps = bytes / STEP_BYTES, rest = bytes % STEP_BYTES * SIDE;
  const size_t a_stride = tile->gemm->plan.blocking.a_row_bytes, acc_stride = tile->acc_stride;
  _Alignas(AMX_ROW_BYTES) uint8_t last_step[PANEL_STEP];
  if (rest) memset(last_step + rest, 0, PANEL_STEP - rest);
  for (size_t panel = 0; panel * SIDE < tile->n; panel++, b += tile->panel_stride) {
    const extent e = extent_at(tile, panel * SIDE);
    float *acc = tile->acc + panel * SIDE;
    prefetcher ahead = prefetcher_at(tile, panel);
    if (tile->k)
      MOVE_ACCUMULATORS(amx_load, e, acc, acc_stride);
    else
      zero_accumulators();
    if (rest) memcpy(last_step, b + steps * PANEL_STEP, rest);
    for (size_t step = 0; step < steps; step++) {
      multiply_step(kind, e, a + step * STEP_BYTES, a_stride, b + step * PANEL_STEP);
      prefetch_for(&ahead, PANEL_STEP / AMX_ROW_BYTES);
    }
    if (rest) multiply_step(kind, e, a + steps * STEP_BYTES, a_stride, last_step);
    MOVE_ACCUMULATORS(amx_store, e, acc, acc_stride);
  }
}

void lw_amx_multiply(const lw_gemm_tile *tile, const void *a, const void *b) {
  LW_ASSERT(tile->m >= 1 && tile->m <= SIDE && tile->run_count <= 1 && tile->weights->nr == SIDE);
  LW_ASSERT(tile->run_length % tile->gemm->plan.kernel->kr == 0);
  if (tile->weights->dtype == LW_BF16)
    multiply_panels(BF16_BY_BF16, tile, a, b);
  else
    multiply_panels(S8_BY_U8, tile, a, b);
}
