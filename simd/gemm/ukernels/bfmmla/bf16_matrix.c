// Many rows of bf16 through Arm's BFMMLA, which multiplies two rows by two columns over four
// elements of K. A is read in place, and a piece of B is rearranged from the bf16 family's pairs.
//
// A run that ends in a lone pair is padded with zeros in both operands, so the padding never meets
// an infinity or a NaN.
#include "base/assert.h"
#include "simd/gemm/float.h"
#include "simd/vec/tile.h"

enum {
  STEP = 4, // of K
  ROW_PAIRS = 3,
  COLUMN_PAIRS = COLUMNS / 2,
  PAIR_BYTES = COLUMNS * 2 * sizeof(uint16_t), // two elements of K, in a panel
  STEP_BYTES = 2 * PAIR_BYTES,
  KC = 1024,
};

LW_INLINE uint32x4_t load_pairs(const uint8_t *at) { return vreinterpretq_u32_u8(vld1q_u8(at)); }

LW_INLINE void interleave_step(const uint8_t *from, bool whole, uint8_t *to) {
  LW_UNROLL
  for (size_t at = 0; at < PAIR_BYTES; at += sizeof(vf32)) {
    const uint32x4_t first = load_pairs(from + at);
    const uint32x4_t second = whole ? load_pairs(from + PAIR_BYTES + at) : vdupq_n_u32(0);
    vst1q_u8(to + 2 * at, vreinterpretq_u8_u32(vzip1q_u32(first, second)));
    vst1q_u8(to + 2 * at + sizeof(vf32), vreinterpretq_u8_u32(vzip2q_u32(first, second)));
  }
}

// Element (k, column) of a run goes to [k / STEP][column][k % STEP].
static void unpack_b(const lw_gemm_tile *tile) {
  const size_t length = tile->run_length, runs = tile->run_count;
  for (size_t panel = 0; panel * COLUMNS < tile->n; panel++) {
    const uint8_t *from = (const uint8_t *)tile->panels + panel * tile->weights->panel_bytes +
                          tile->k / 2 * PAIR_BYTES;
    uint8_t *to = (uint8_t *)tile->b + panel * tile->panel_stride;
    for (size_t run = 0; run < runs; run++) {
      for (size_t left = length / STEP; left; left--, from += STEP_BYTES, to += STEP_BYTES)
        interleave_step(from, true, to);
      if (length % STEP == 0) continue;
      interleave_step(from, false, to);
      from += PAIR_BYTES;
      to += STEP_BYTES;
    }
  }
}

// An accumulator holds two columns of one row, and then of the next.
typedef struct tile {
  const uint16_t *rows[2 * ROW_PAIRS];
  const uint8_t *weights;
  vf32 acc[ROW_PAIRS][COLUMN_PAIRS];
} tile;

LW_INLINE uint64x2_t load_row(const uint16_t *at, int count) {
  return vreinterpretq_u64_u16(load_low_u16(at, count));
}

LW_INLINE void multiply_step(int pairs, tile *t, ptrdiff_t k, int count) {
  uint64x2_t x[ROW_PAIRS];
  LW_UNROLL
  for (int p = 0; p < pairs; p++)
    x[p] = vzip1q_u64(load_row(t->rows[2 * p] + k, count), load_row(t->rows[2 * p + 1] + k, count));
  LW_UNROLL
  for (int c = 0; c < COLUMN_PAIRS; c += 2) {
    const uint32x4_t w[2] = {load_pairs(t->weights + c * sizeof(vf32)),
                             load_pairs(t->weights + (c + 1) * sizeof(vf32))};
    LW_UNROLL
    for (int i = 0; i < 2 * pairs; i++)
      __asm__ volatile("bfmmla %0.4s, %1.8h, %2.8h"
                       : "+w"(t->acc[i % pairs][c + i / pairs])
                       : "w"(x[i % pairs]), "w"(w[i / pairs]));
    fence();
  }
  t->weights += STEP_BYTES;
}

LW_INLINE void store_tile(int pairs, const tile *t, const lw_gemm_tile *job, float *to, bool add) {
  const size_t stride = job->acc_stride, m = job->m;
  LW_UNROLL
  for (int r = 0; r < 2 * pairs; r++, to += stride) {
    if (r == 2 * pairs - 1 && m % 2) break;
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++) {
      const float64x2_t left = vreinterpretq_f64_f32(t->acc[r / 2][2 * v]);
      const float64x2_t right = vreinterpretq_f64_f32(t->acc[r / 2][2 * v + 1]);
      const vf32 sum =
          vreinterpretq_f32_f64(r % 2 ? vzip2q_f64(left, right) : vzip1q_f64(left, right));
      float *at = to + v * LW_LANES;
      vf32_store(at, add ? vf32_add(sum, vf32_load(at)) : sum);
    }
    fence();
  }
}

// An odd row is paired with itself.
LW_INLINE void multiply_pairs(int pairs, const lw_gemm_tile *job) {
  tile t;
  LW_UNROLL
  for (int r = 0; r < 2 * pairs; r++)
    t.rows[r] = (const uint16_t *)job->a + job->a_rows[LW_MIN((size_t)r, job->m - 1)];
  const size_t length = job->run_length, prefetch_step = job->prefetch_step;
  for (size_t panel = 0; panel * COLUMNS < job->n; panel++) {
    uintptr_t prefetch = job->prefetch + panel * job->prefetch_stride;
    t.weights = (const uint8_t *)job->b + panel * job->panel_stride;
    LW_UNROLL
    for (int i = 0; i < pairs * COLUMN_PAIRS; i++)
      t.acc[i / COLUMN_PAIRS][i % COLUMN_PAIRS] = vf32_zero();
    for (size_t run = 0; run < job->run_count; run++) {
      ptrdiff_t k = job->a_runs[run];
      for (const ptrdiff_t end = k + (ptrdiff_t)(length / STEP * STEP); k != end; k += STEP) {
        __builtin_prefetch((const void *)prefetch, 0, 2);
        prefetch += prefetch_step;
        multiply_step(pairs, &t, k, STEP);
      }
      if (length % STEP) multiply_step(pairs, &t, k, 2);
    }
    if (job->k)
      store_tile(pairs, &t, job, job->acc + panel * COLUMNS, true);
    else
      store_tile(pairs, &t, job, job->acc + panel * COLUMNS, false);
  }
}

static void multiply_2(const lw_gemm_tile *tile) { multiply_pairs(1, tile); }
static void multiply_4(const lw_gemm_tile *tile) { multiply_pairs(2, tile); }
static void multiply_6(const lw_gemm_tile *tile) { multiply_pairs(3, tile); }

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= 2 * ROW_PAIRS && tile->run_length % 2 == 0);
  static lw_ukernel *const by_pairs[ROW_PAIRS] = {multiply_2, multiply_4, multiply_6};
  by_pairs[(tile->m - 1) / 2](tile);
}

// A piece of B takes an eighth of the second-level cache, twice over: as packed, and unpacked.
static lw_blocking block(const lw_gemm *gemm) {
  const lw_gemm_plan *plan = &gemm->plan;
  const size_t kc = LW_MIN(plan->cpu->l1_bytes / 4 / sizeof(uint16_t) / (2 * ROW_PAIRS), KC);
  const size_t piece = LW_MAX(lw_even_piece(LW_MAX(plan->k, 1), kc, 1), 256);
  const size_t panels = plan->cpu->l2_bytes / 8 / (piece * COLUMNS * sizeof(uint16_t));
  return (lw_blocking){.ukernel = multiply,
                       .kc = kc,
                       .k_unit = 32,
                       .mc = LW_MAX_MC,
                       .least_m = 8 * ROW_PAIRS,
                       .nc = LW_MIN(LW_MAX(panels, 1) * COLUMNS, lw_round_up(plan->n, COLUMNS)),
                       .n_unit = COLUMNS,
                       .prefetch_k = STEP,
                       .task_work = 1 << 18,
                       .unpack_b = unpack_b,
                       // Padding at most doubles a run.
                       .unpacked_size = (gemm->run_length % STEP ? 2 : 1) * sizeof(uint16_t)};
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_bf16_matrix_kernels) = {
    .name = "bf16_matrix_" LW_TIER_NAME,
    .a = LW_BF16,
    .mr = 2 * ROW_PAIRS,
    .nr = COLUMNS,
    .kr = 2,
    .block = block,
};
