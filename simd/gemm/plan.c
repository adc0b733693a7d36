// Lays out and packs B, and cuts a GEMM into pieces of K, blocks of the output, and tasks.
#include "base/assert.h"
#include "simd/gemm/gemm.h"

enum { LINE = 64 };

lw_weights lw_lay_out_weights(const lw_gemm_kernel *kernel, const lw_quant *a, const lw_quant *b,
                              lw_dtype dtype, size_t n, size_t k) {
  lw_weights weights = {.kernel = kernel,
                        .dtype = dtype,
                        .n = n,
                        .k = k,
                        .quant = *b,
                        .nr = kernel->nr,
                        .panels = lw_divide_up(n, kernel->nr)};
  kernel->lay_out(&weights, a);
  return weights;
}

typedef struct packer {
  const lw_weights *b;
  const lw_cpu *cpu;
  const lw_tensor *const *sources;
  char *packed;
} packer;

static void pack_panel(void *user, size_t thread, size_t index) {
  (void)thread;
  const packer *p = user;
  const lw_weights *b = p->b;
  const size_t column = index % b->panels * b->nr;
  b->kernel->pack_b(b, p->cpu, p->sources, index / b->panels * b->n + column,
                    LW_MIN(b->n - column, b->nr), p->packed + index * b->panel_bytes);
}

void lw_pack_weights(const lw_weights *b, const lw_cpu *cpu, lw_pool *pool,
                     const lw_tensor *const *sources, size_t groups, void *packed) {
  if (b->k)
    lw_parallel_exact(pool, groups * b->panels, pack_panel, &(packer){b, cpu, sources, packed});
}

void lw_measure_weights(lw_weights *b, const lw_quant *a, size_t groups) {
  lw_weights one = *b;
  for (size_t i = 0; b->kernel->measure_b && i < groups; i++) {
    one.data = (const char *)b->data + i * b->panels * b->panel_bytes;
    const int32_t norm = b->kernel->measure_b(&one, a);
    b->squared_norm = LW_MAX(b->squared_norm, norm);
  }
}

static void cut_k(lw_gemm *gemm) {
  lw_gemm_plan *plan = &gemm->plan;
  const lw_blocking *wish = &plan->blocking;
  // Packing joins the runs, unless they meet B's K out of order.
  const bool joined = wish->pack_a && !gemm->scattered;
  plan->runs = joined ? 1 : lw_loops_count(&gemm->runs);
  plan->run_length = joined ? plan->k : gemm->run_length;
  if (joined && wish->whole_tiles && plan->kernel->kr > 1)
    plan->run_length = gemm->parts[0].b.padded_k;
  const size_t length = LW_MAX(plan->run_length, 1), runs = LW_MAX(plan->runs, 1);
  plan->piece_length = LW_MIN(lw_even_piece(length, wish->kc, wish->k_unit), length);
  const size_t most_runs = LW_MIN(LW_MAX(wish->kc / length, 1), LW_MAX_PIECE_RUNS);
  plan->piece_runs = gemm->scattered ? 1 : lw_even_piece(runs, most_runs, 1);
  plan->keeps_block = wish->late_epilogue || plan->piece_runs < runs || plan->piece_length < length;
}

// Enough tasks that a slow core, or an odd one out, delays the rest but little.
static size_t wanted_tasks(const lw_gemm_plan *plan, size_t batches) {
  if (plan->threads == 1) return 1;
  const lw_blocking *wish = &plan->blocking;
  const double work = (double)batches * (double)plan->n * (double)(plan->m + LW_ROWS_PER_LOAD) *
                      (double)(plan->k + 8);
  const size_t tiles = batches * plan->row_blocks * lw_divide_up(plan->n, wish->nc);
  const size_t most = wish->most_tasks ? wish->most_tasks : LW_MAX(4 * plan->threads + 8, tiles);
  return (size_t)LW_MIN(work / (double)wish->task_work + 1, (double)most);
}

// Narrower blocks read A more often, and shorter ones B.
static void cut_output(lw_gemm *gemm) {
  lw_gemm_plan *plan = &gemm->plan;
  const lw_blocking *wish = &plan->blocking;
  const size_t batches = lw_loops_count(&gemm->batches);
  plan->row_unit = wish->whole_tiles ? plan->kernel->mr : 1;
  plan->row_units = lw_divide_up(plan->m, plan->row_unit);
  plan->row_blocks = lw_divide_up(plan->row_units, wish->mc / plan->row_unit);
  for (size_t i = 0; i < (gemm->gated ? 1 : gemm->part_count); i++)
    plan->column_units += lw_divide_up(gemm->parts[i].b.n, wish->n_unit);
  plan->column_blocks = 1;
  const size_t wanted = wanted_tasks(plan, batches);
  while ((plan->blocks = batches * plan->row_blocks * plan->column_blocks) < wanted) {
    const bool can_narrow = plan->column_blocks < plan->column_units;
    const size_t columns = plan->column_units * wish->n_unit / plan->column_blocks;
    const bool is_tall = wish->packs_by_block || plan->m > 4 * columns * plan->row_blocks;
    if (plan->row_blocks * wish->least_m < plan->m && (is_tall || !can_narrow))
      plan->row_blocks++;
    else if (can_narrow)
      plan->column_blocks++;
    else
      break;
  }
  // A thread joins the blocks that it takes together, so narrow ones cost little, and let the
  // threads end at the same time.
  if (wanted >= 4 * plan->threads && !wish->most_tasks && !wish->packs_by_block) {
    plan->column_blocks = plan->column_units;
    plan->blocks = batches * plan->row_blocks * plan->column_blocks;
  }
  plan->tasks = LW_MIN(plan->blocks, wanted);
}

// The scratch holds the packed A that all threads share, and then each thread's own: the unpacked
// piece of B, the accumulators, and its block's packed A.
static void count_bytes(lw_gemm *gemm) {
  lw_gemm_plan *plan = &gemm->plan;
  const lw_blocking *wish = &plan->blocking;
  const size_t mc = lw_divide_up(plan->row_units, plan->row_blocks) * plan->row_unit;
  const size_t kc = plan->piece_runs * plan->piece_length;
  const size_t acc_rows = LW_MAX(plan->keeps_block ? mc : 0, plan->kernel->mr);
  plan->packed_m = lw_round_up(plan->m, wish->pads_rows ? plan->kernel->mr : 1);
  // A GEMV packs three rows as four.
  const size_t a_rows =
      wish->packs_by_block ? mc : lw_loops_count(&gemm->batches) * plan->packed_m + 1;
  const size_t a_bytes = wish->pack_a ? lw_round_up(a_rows * wish->a_row_bytes, LINE) : 0;
  plan->unpacked_bytes =
      wish->unpack_b ? lw_round_up(kc * wish->nc * wish->unpacked_size, LINE) : 0;
  plan->acc_bytes = lw_round_up(acc_rows * wish->nc * sizeof(float), LINE);
  plan->packed_bytes = wish->packs_by_block ? 0 : a_bytes;
  plan->thread_bytes = plan->unpacked_bytes + plan->acc_bytes + a_bytes - plan->packed_bytes +
                       lw_scratch_gap(plan->threads);
  plan->scratch_bytes = plan->packed_bytes + lw_scratch_of_all(plan->threads, plan->thread_bytes);
}

static lw_gemm_family family_of(const lw_gemm *gemm, const lw_cpu *cpu) {
  const lw_weights *b = &gemm->parts[0].b;
  const bool is_one_run = gemm->runs.depth == 0 && !gemm->scattered;
  if (!b->kernel && is_one_run &&
      lw_pairs_unpacked_b(cpu, gemm->a_dtype, b->dtype, gemm->run_length))
    return LW_GEMM_bf16;
  return lw_gemm_family_for(b->kernel ? (lw_gemm_family)b->kernel->family : LW_GEMM_float, cpu,
                            gemm->a_dtype, b->dtype);
}

void lw_plan_gemm(lw_gemm *gemm, const lw_cpu *cpu, size_t threads) {
  LW_ASSERT(gemm->part_count >= 1 && gemm->part_count <= LW_MAX_PARTS);
  LW_ASSERT(lw_loops_count(&gemm->rows) >= 1 && lw_loops_count(&gemm->batches) >= 1);
  lw_gemm_plan *plan = &gemm->plan;
  *plan = (lw_gemm_plan){.cpu = cpu,
                         .threads = threads,
                         .m = lw_loops_count(&gemm->rows),
                         .k = lw_loops_count(&gemm->runs) * gemm->run_length};
  for (size_t i = 0; i < gemm->part_count; i++) plan->n += gemm->parts[i].b.n;
  const lw_gemm_family family = family_of(gemm, cpu);
  plan->kernel = lw_gemm_kernel_for(
      lw_gemm_runner(family, cpu, plan->m, &gemm->parts[0].b, lw_gemm_has_one_sum(gemm)), cpu);
  plan->blocking = plan->kernel->block(gemm);
  LW_ASSERT(plan->blocking.mc <= LW_MAX_MC && plan->kernel->mr <= LW_MAX_MC);
  LW_ASSERT(plan->blocking.pack_a || gemm->a_dtype == plan->kernel->a);
  cut_k(gemm);
  cut_output(gemm);
  count_bytes(gemm);
}
