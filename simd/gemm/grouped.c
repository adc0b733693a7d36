// Cuts each group into bands of rows, and each band into shares of its columns, so that all shares
// cost about the same. One loop runs them all. A thread plans each band that it meets as a GEMM of
// its own, so a band gets the kernel that suits its height, whoever runs it.
#include "simd/gemm/grouped.h"

#include "base/row_groups.h"
#include "simd/gemm/sharing.h"

enum { LINE = 64, SHARES_PER_THREAD = 32, LEAST_SHARE_WORK = 1 << 17 };

typedef struct band {
  size_t group, first_row, m;
  size_t first_share, shares;
} band;

typedef struct job {
  const lw_grouped_gemm *grouped;
  band *bands;
  size_t band_count;
  char *scratch;       // of the threads
  lw_sharing *sharing; // as in lw_gemm
} job;

static void plan_band(const lw_grouped_gemm *grouped, size_t m, lw_gemm *gemm) {
  gemm->rows.depth = 0;
  gemm->rows.operands = 2;
  lw_loops_add(&gemm->rows, &(lw_loop){m, {grouped->a_stride, 1}});
  lw_plan_gemm(gemm, grouped->cpu, 1);
}

void lw_plan_grouped_gemm(lw_grouped_gemm *grouped, const lw_cpu *cpu, size_t threads) {
  grouped->cpu = cpu;
  lw_gemm gemm = grouped->gemm;
  size_t most = 0;
  for (size_t m = 1; m <= LW_MIN(grouped->m, LW_MAX_MC); m++) {
    plan_band(grouped, m, &gemm);
    most = LW_MAX(most, gemm.plan.scratch_bytes);
  }
  const size_t bands = LW_MIN(grouped->groups, grouped->m) + grouped->m / LW_MAX_MC;
  grouped->band_bytes = lw_round_up(bands * sizeof(band), LINE);
  grouped->thread_bytes = lw_round_up(most, LINE) + lw_scratch_gap(threads);
  grouped->scratch_bytes = grouped->band_bytes + lw_scratch_of_all(threads, grouped->thread_bytes);
}

// Returns how many groups have rows.
static size_t cut_groups(job *j, const lw_tensor *ends) {
  size_t active = 0;
  for (size_t group = 0, begin = 0; group < j->grouped->groups; group++) {
    const size_t rows = (size_t)lw_group_end(ends, group) - begin;
    const size_t count = lw_divide_up(rows, LW_MAX_MC);
    for (size_t i = 0; i < count; i++) {
      const size_t first = lw_task_begin(rows, count, i);
      j->bands[j->band_count++] = (band){
          .group = group, .first_row = begin + first, lw_task_begin(rows, count, i + 1) - first};
    }
    active += rows > 0;
    begin += rows;
  }
  return active;
}

static double work_of(const lw_weights *b, size_t m) {
  return (double)(m + LW_ROWS_PER_LOAD) * (double)b->n * (double)b->k;
}

// Returns the number of shares, and gives the work of them all.
static size_t cut_bands(job *j, size_t threads, double *work) {
  const lw_weights *b = &j->grouped->gemm.parts[0].b;
  *work = 0;
  for (size_t i = 0; i < j->band_count; i++) *work += work_of(b, j->bands[i].m);
  const double each = LW_MAX(*work / (double)(SHARES_PER_THREAD * threads), LEAST_SHARE_WORK);
  size_t shares = 0;
  for (band *at = j->bands; at < j->bands + j->band_count; shares += at++->shares) {
    at->first_share = shares;
    at->shares = LW_MAX((size_t)(work_of(b, at->m) / each + 0.5), 1);
  }
  return shares;
}

static const band *band_of(const job *j, size_t share) {
  size_t low = 0, high = j->band_count - 1;
  while (low < high) {
    const size_t middle = (low + high + 1) / 2;
    if (j->bands[middle].first_share <= share)
      low = middle;
    else
      high = middle - 1;
  }
  return &j->bands[low];
}

static void run_shares(void *user, size_t thread, size_t begin, size_t end) {
  const job *j = user;
  const lw_grouped_gemm *grouped = j->grouped;
  lw_gemm gemm = grouped->gemm;
  for (const band *at = band_of(j, begin); begin < end; at++) {
    const size_t last = LW_MIN(end, at->first_share + at->shares);
    gemm.first_row = (ptrdiff_t)at->first_row;
    gemm.first_a = gemm.first_row * grouped->a_stride;
    gemm.parts[0].b.data =
        (const char *)grouped->gemm.parts[0].b.data + (ptrdiff_t)at->group * grouped->b_stride;
    plan_band(grouped, at->m, &gemm);
    gemm.sharing = gemm.plan.blocking.vector_ukernel ? j->sharing : NULL;
    lw_run_gemm_shares(&gemm, begin - at->first_share, last - at->first_share, at->shares,
                       j->scratch + thread * grouped->thread_bytes);
    begin = last;
  }
}

static void finish_ungrouped_rows(const lw_grouped_gemm *grouped, size_t first) {
  static const _Alignas(LINE) float zeros[8 * LW_MAX_NR];
  const lw_gemm_part *part = &grouped->gemm.parts[0];
  const lw_epilogue_kernels *kernels = lw_epilogue_kernels_for(grouped->cpu);
  for (size_t row = first; row < grouped->m; row++) {
    const ptrdiff_t offset = (ptrdiff_t)(row * part->output_stride);
    for (size_t column = 0; column < part->b.n; column += LW_COUNT_OF(zeros)) {
      const size_t n = LW_MIN(part->b.n - column, LW_COUNT_OF(zeros));
      kernels->finish(&part->epilogue, &(lw_accumulators){zeros, 0, &offset, 1, column, n});
    }
  }
}

size_t lw_run_grouped_gemm(const lw_grouped_gemm *grouped, const lw_tensor *ends, lw_pool *pool,
                           void *scratch) {
  const lw_weights *b = &grouped->gemm.parts[0].b;
  const size_t threads = lw_pool_threads(pool), units = lw_matrix_units(grouped->cpu);
  job j = {.grouped = grouped, .bands = scratch, .scratch = (char *)scratch + grouped->band_bytes};
  const size_t active = cut_groups(&j, ends);
  double work;
  const size_t shares = cut_bands(&j, threads, &work);
  size_t matrix_rows = 0;
  for (size_t i = 0; i < j.band_count; i++)
    matrix_rows += j.bands[i].m > LW_GEMV_ROWS ? j.bands[i].m : 0;
  lw_sharing sharing = {(ptrdiff_t)units, (int64_t)(matrix_rows * b->n * b->k)};
  j.sharing = threads > units ? &sharing : NULL;
  lw_parallel_guided(work < 2 * LEAST_SHARE_WORK ? NULL : pool, shares, run_shares, &j);
  finish_ungrouped_rows(grouped, (size_t)lw_group_end(ends, grouped->groups - 1));
  return active;
}
