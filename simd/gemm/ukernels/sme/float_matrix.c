// Float outer products on SME. A row of a NEON panel is one streaming vector, so fp32 weights are
// read in place. NEON prepares all others, since vector arithmetic is slow in streaming mode.
//
// A packed tile of A is two slabs of 16 rows, each laid out like a panel: [k][row]. Every result is
// one chain of fused multiply-adds over all of K, which each piece takes up where the last left it.
//
// With the panels of f16_pairs, neighbours in K stay together as a pair, which moves like one fp32.
// That halves the loads, at the same peak. The chain then adds the dot product of each pair.
#include "base/assert.h"
#include "base/subnormals.h"
#include "simd/gemm/float.h"
#include "simd/gemm/sharing.h"
#include "simd/gemm/ukernels/sme/transpose_a.h"
#include "simd/vec/sme.h"
#include "simd/vec/tile.h"

enum {
  SLAB = LW_SME_LANES,
  MR = 2 * SLAB,
  NR = LW_SME_LANES,
  KC = 1024,
  MAX_NC = 256,
  STEP = 4, // the elements of K that move together
};
_Static_assert((int)NR == COLUMNS, "the panels are NEON's");

// Packing writes whole steps, and so up to three elements past the end of a run.
static size_t packed_row_floats(size_t k) { return lw_round_up(k, STEP) + STEP; }

static bool takes_pairs(const lw_gemm *gemm) {
  const lw_gemm_kernel *packer = gemm->parts[0].b.kernel;
  return packer && packer->family == LW_GEMM_f16_pairs;
}

// Packing A. A word is an fp32 or a pair.

LW_INLINE void pack_square(lw_dtype dtype, const void *const *rows, size_t k, size_t count,
                           float *to) {
  vf32 square[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) square[i] = vf32_load_upto(dtype, rows[i], k, count);
  vf32_transpose(square);
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) vf32_store(to + (k + i) * SLAB, square[i]);
}

// Reads `dtype`, which is fp32 for pairs.
LW_INLINE void pack_slab_in_vectors(lw_dtype dtype, const lw_gemm *gemm, const ptrdiff_t *rows,
                                    size_t m, float *slab) {
  const size_t length = gemm->run_length >> takes_pairs(gemm);
  lw_cursor at;
  lw_cursor_seek(&at, &gemm->runs, 0);
  for (size_t left = lw_loops_count(&gemm->runs); left; left--, slab += length * SLAB) {
    for (size_t row = 0; row < m; row += LW_LANES) {
      const void *from[LW_LANES];
      for (size_t i = 0; i < LW_LANES; i++)
        from[i] = lw_float_at(gemm->a_dtype, gemm->a,
                              rows[LW_MIN(row + i, m - 1)] + at.offsets[LW_A_STRIDE]);
      size_t k = 0;
      for (; k + LW_LANES <= length; k += LW_LANES)
        pack_square(dtype, from, k, LW_LANES, slab + row);
      if (k < length) pack_square(dtype, from, k, length - k, slab + row);
    }
    lw_cursor_next(&at, &gemm->runs);
  }
}

static void pack_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  LW_ASSERT(m >= 1 && m <= MR && lw_computes_in_f32(gemm->a_dtype));
  if (!gemm->plan.k) return;
  const bool pairs = takes_pairs(gemm);
  const lw_dtype dtype = pairs ? LW_F32 : gemm->a_dtype;
  const bool has_unit = dtype == LW_F32 && lw_take_unit(gemm, false);
  for (size_t row = 0; row < m; row += SLAB) {
    float *slab = (float *)packed + row * packed_row_floats(gemm->plan.k >> pairs);
    const size_t count = LW_MIN(m - row, SLAB);
    if (has_unit)
      lw_sme_transpose(gemm, rows + row, count, slab, STEP * LW_SME_BYTES);
    else
      LW_WITH_DTYPE(dtype, pack_slab_in_vectors, gemm, rows + row, count, slab);
  }
  if (has_unit) lw_release_unit(gemm);
}

// Multiplying.

static const float *slab_of(const lw_gemm_tile *tile, bool pairs, size_t row) {
  return (const float *)tile->a + tile->a_rows[row] + (tile->a_runs[0] >> pairs) * SLAB;
}

// clang-format off

// The four ZA tiles take two slabs by two panels, or one slab by four. The registers hold:
//   x0 to x3    the panels          z0, z4, z8, z12  a step of each
//   x4, x5      the slabs           z16, z20         a step of each
//   x6          16 times the place in K
//   x7          a row of accumulators, and x8 to x11 each tile's offset from it
#define WHEN(condition, code) ".if " LW_SME_TEXT(condition) "\n" code ".endif\n"
#define EACH_TILE(slabs, panels, X, i)                                                             \
  X(0, 0, 0, i)                                                                                    \
  WHEN(panels > 1, X(1, 0, 1, i))                                                                  \
  WHEN(panels > 2, X(2, 0, 2, i))                                                                  \
  WHEN(panels > 3, X(3, 0, 3, i))                                                                  \
  WHEN(slabs > 1, X(2, 1, 0, i) WHEN(panels > 1, X(3, 1, 1, i)))
#define LOAD_ROW(tile, slab, panel, i) LW_LD1W_SLICE(tile, LW_ROW, 12, 0, 0, 7, 8 + (tile))
#define STORE_ROW(tile, slab, panel, i) LW_ST1W_SLICE(tile, LW_ROW, 12, 0, 0, 7, 8 + (tile))
#define ADD_PRODUCT(tile, slab, panel, i) LW_FMOPA(tile, 16 + 4 * (slab) + (i), 4 * (panel) + (i))
#define ADD_PAIR(tile, slab, panel, i) LW_FMOPA_F16(tile, 16 + 4 * (slab) + (i), 4 * (panel) + (i))

#define EACH_ROW(slabs, panels, X)                                                                 \
  "mov x7, %[acc]\n"                                                                               \
  "mov x12, #0\n"                                                                                  \
  "9:\n"                                                                                           \
  EACH_TILE(slabs, panels, X, 0)                                                                   \
  "add x7, x7, %[stride], lsl #2\n"                                                                \
  "add x12, x12, #1\n"                                                                             \
  "cmp x12, %[rows]\n"                                                                             \
  "b.ne 9b\n"

#define LOAD_OPERANDS(slabs, panels, LOAD, predicate)                                              \
  LOAD(16, predicate, 4, 6)                                                                        \
  LOAD(0, predicate, 0, 6)                                                                         \
  WHEN(panels > 1, LOAD(4, predicate, 1, 6))                                                       \
  WHEN(panels > 2, LOAD(8, predicate, 2, 6))                                                       \
  WHEN(panels > 3, LOAD(12, predicate, 3, 6))                                                      \
  WHEN(slabs > 1, LOAD(20, predicate, 5, 6))

// Defines a function that multiplies `count` times so many panels, from panel `first` on.
#define DEFINE_SHAPE(name, pairs, ADD, slabs, panels)                                              \
  static void name##_##slabs##_by_##panels(const lw_gemm_tile *tile, size_t first,                 \
                                             size_t count) {                                       \
    const char *b = (const char *)tile->b + first * tile->panel_stride;                            \
    float *acc = tile->acc + first * NR;                                                           \
    __asm__ volatile(                                                                              \
        LW_SME_ENTER                                                                               \
        "mov x4, %[upper]\n"                                                                       \
        "mov x5, %[lower]\n"                                                                       \
        "mov x8, #0\n"                                                                             \
        "mov x9, #16\n"                                                                            \
        "mov x10, #32\n"                                                                           \
        WHEN(slabs > 1, "lsl x10, %[stride], #4\n")                                                \
        "add x11, x10, #16\n"                                                                      \
        "and x15, %[end], #-64\n"                                                                  \
        "1: mov x0, %[b]\n"                                                                        \
        "add x1, x0, %[panel]\n"                                                                   \
        "add x2, x1, %[panel]\n"                                                                   \
        "add x3, x2, %[panel]\n"                                                                   \
        LW_ZERO_ZA                                                                                 \
        "cbz %[k], 2f\n"                                                                           \
        EACH_ROW(slabs, panels, LOAD_ROW)                                                          \
        "2: mov x6, #0\n"                                                                          \
        "cbz x15, 5f\n"                                                                            \
        "3:\n"                                                                                     \
        LOAD_OPERANDS(slabs, panels, LW_LD1W_X4_AT, 8)                                             \
        EACH_TILE(slabs, panels, ADD, 0)                                                           \
        EACH_TILE(slabs, panels, ADD, 1)                                                           \
        EACH_TILE(slabs, panels, ADD, 2)                                                           \
        EACH_TILE(slabs, panels, ADD, 3)                                                           \
        "add x6, x6, #64\n"                                                                        \
        "cmp x6, x15\n"                                                                            \
        "b.ne 3b\n"                                                                                \
        "b 5f\n"                                                                                   \
        "4:\n"                                                                                     \
        LOAD_OPERANDS(slabs, panels, LW_LD1W_AT, 0)                                                \
        EACH_TILE(slabs, panels, ADD, 0)                                                           \
        "add x6, x6, #16\n"                                                                        \
        "5: cmp x6, %[end]\n"                                                                      \
        "b.ne 4b\n"                                                                                \
        EACH_ROW(slabs, panels, STORE_ROW)                                                         \
        "add %[acc], %[acc], #64 * " #panels "\n"                                                  \
        ".rept " #panels "\n add %[b], %[b], %[panel]\n .endr\n"                                   \
        "subs %[count], %[count], #1\n"                                                            \
        "b.ne 1b\n"                                                                                \
        LW_SME_LEAVE                                                                               \
        : [b] "+&r"(b), [acc] "+&r"(acc), [count] "+&r"(count)                                     \
        : [upper] "r"(slab_of(tile, pairs, 0)),                                                    \
          [lower] "r"(slab_of(tile, pairs, ((slabs) - 1) * SLAB)),                                 \
          [panel] "r"(tile->panel_stride), [stride] "r"(tile->acc_stride), [k] "r"(tile->k),       \
          [rows] "r"(LW_MIN(tile->m, (size_t)SLAB)),                                               \
          [end] "r"((tile->run_length >> (pairs)) * SLAB)                                          \
        : "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12",         \
          LW_SME_CLOBBERS);                                                                        \
  }

#define DEFINE_SHAPES(slabs, panels)                                                               \
  DEFINE_SHAPE(floats, false, ADD_PRODUCT, slabs, panels)                                          \
  DEFINE_SHAPE(pairs, true, ADD_PAIR, slabs, panels)
#define LIST_SHAPES(slabs, panels)                                                                 \
  [slabs][panels] = {floats_##slabs##_by_##panels, pairs_##slabs##_by_##panels},
#define EACH_SHAPE(X) X(1, 1) X(1, 2) X(1, 3) X(1, 4) X(2, 1) X(2, 2)

EACH_SHAPE(DEFINE_SHAPES)

// clang-format on

// With more than 16 rows, it writes the accumulators of 32.
static void multiply(const lw_gemm_tile *tile, bool pairs) {
  LW_ASSERT(tile->m >= 1 && tile->m <= MR && tile->run_count <= 1);
  LW_ASSERT(!pairs || (tile->run_length % 2 == 0 && tile->a_runs[0] % 2 == 0));
  static __typeof__(floats_1_by_1) *const shapes[3][5][2] = {EACH_SHAPE(LIST_SHAPES)};
  const size_t slabs = lw_divide_up(tile->m, SLAB), panels = lw_divide_up(tile->n, NR);
  const size_t most = 4 / slabs, rest = panels % most;
  if (panels >= most) shapes[slabs][most][pairs](tile, 0, panels / most);
  if (rest) shapes[slabs][rest][pairs](tile, panels - rest, 1);
}

static void multiply_floats(const lw_gemm_tile *tile) { multiply(tile, false); }
static void multiply_pairs(const lw_gemm_tile *tile) { multiply(tile, true); }

LW_INLINE void add_products(const float *a, const float *b, vf32 sums[LW_LANES][VECTORS]) {
  const vf32 x = vf32_load(a);
  LW_UNROLL
  for (int i = 0; i < LW_LANES * VECTORS; i++) {
    const int v = i / LW_LANES, r = i % LW_LANES;
    sums[r][v] = vf32_fma_lane(vf32_load(b + v * LW_LANES), x, r, sums[r][v]);
  }
}

// The first product is exact, so the pair's sum is rounded once, as on the matrix unit.
LW_INLINE void add_pairs(const float *a, const float *b, vf32 sums[LW_LANES][VECTORS]) {
  const uint16x4x2_t x = vld2_u16((const uint16_t *)a);
  const vf32 first = vf32_from_f16(x.val[0]), second = vf32_from_f16(x.val[1]);
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++) {
    const uint16x4x2_t w = vld2_u16((const uint16_t *)(b + v * LW_LANES));
    LW_UNROLL
    for (int r = 0; r < LW_LANES; r++) {
      const vf32 product = vmulq_n_f32(vf32_from_f16(w.val[0]), first[r]);
      sums[r][v] = vf32_add(sums[r][v], vf32_fma_lane(vf32_from_f16(w.val[1]), second, r, product));
    }
  }
}

// Four rows from `row` on.
LW_INLINE void multiply_strip(const lw_gemm_tile *tile, bool pairs, size_t row) {
  const float *a = slab_of(tile, pairs, row - row % SLAB) + row % SLAB, *b = tile->b;
  float *acc = tile->acc + row * tile->acc_stride;
  const size_t stride = tile->acc_stride;
  vf32 sums[LW_LANES][VECTORS];
  LW_UNROLL
  for (int i = 0; i < LW_LANES * VECTORS; i++) {
    const int r = i / VECTORS, v = i % VECTORS;
    sums[r][v] = tile->k ? vf32_load(acc + r * stride + v * LW_LANES) : vf32_zero();
  }
  for (size_t left = tile->run_length >> pairs; left; left--, a += SLAB, b += NR) {
    if (pairs)
      add_pairs(a, b, sums);
    else
      add_products(a, b, sums);
  }
  LW_UNROLL
  for (int i = 0; i < LW_LANES * VECTORS; i++)
    vf32_store(acc + i / VECTORS * stride + i % VECTORS * LW_LANES, sums[i / VECTORS][i % VECTORS]);
}

LW_INLINE void multiply_in_vectors(const lw_gemm_tile *tile, bool pairs) {
  LW_ASSERT(tile->m >= 1 && tile->m <= MR && tile->n <= NR && tile->run_count <= 1);
  const uint64_t mode = lw_float_mode(), default_nan = 1 << 25; // which is all that SME gives
  lw_set_float_mode(mode | default_nan);
  for (size_t row = 0; row < tile->m; row += LW_LANES) multiply_strip(tile, pairs, row);
  lw_set_float_mode(mode);
}

static void floats_in_vectors(const lw_gemm_tile *tile) { multiply_in_vectors(tile, false); }
static void pairs_in_vectors(const lw_gemm_tile *tile) { multiply_in_vectors(tile, true); }

// The unit reads from the second-level cache, so nothing is cut to fit the first.
static lw_blocking block(const lw_gemm *gemm) {
  const lw_gemm_plan *plan = &gemm->plan;
  const bool pairs = takes_pairs(gemm);
  lw_blocking blocking =
      lw_block_float_matrix(gemm, KC, packed_row_floats(plan->k >> pairs) * sizeof(float));
  blocking.pack_a = pack_a;
  blocking.vector_ukernel = floats_in_vectors;
  blocking.vector_slowdown = 16; // 256 multiply-adds a cycle against 16
  if (pairs) {
    blocking.ukernel = multiply_pairs;
    blocking.vector_ukernel = pairs_in_vectors;
    blocking.vector_slowdown = 30;
    blocking.unpack_b = NULL;
  }
  const size_t last_rows = (plan->m - 1) % MR + 1;
  blocking.n_unit = last_rows > SLAB || plan->m > 4 * MR ? 2 * NR : 4 * NR;
  const size_t fitting = plan->cpu->l2_bytes / 4 / (LW_MIN(plan->k + 1, KC) * sizeof(float));
  blocking.nc = lw_round_up(LW_MAX(LW_MIN(LW_MIN(fitting, MAX_NC), plan->n), 1), blocking.n_unit);
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_float_matrix_kernels) = {
    .name = "float_matrix_" LW_TIER_NAME,
    .a = LW_F32,
    .mr = MR,
    .nr = NR,
    .kr = 1,
    .block = block,
    .ukernel = multiply_floats,
};
