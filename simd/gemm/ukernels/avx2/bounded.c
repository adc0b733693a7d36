#include "simd/gemm/ukernels/avx2/bounded.h"

#include <math.h>

#include "simd/vec/narrow.h"

// The lengths that the 16 values of a half may have. Rounding adds at most 2.
enum { INPUT_LENGTH = 168, WEIGHT_LENGTH = 195, ROUNDING = 2, SLOT_VECTORS = BOUNDED_K / LW_LANES };
_Static_assert(INPUT_LENGTH *WEIGHT_LENGTH <= INT16_MAX, "a half's sum must fit 16 bits");

float lw_bounding_factor(const float *x, size_t count, float inverse, bool is_input) {
  vf32 pairs = vf32_zero(), halves = vf32_zero();
  for (const float *end = x + count; x < end; x += BOUNDED_K) {
    vf32 v[SLOT_VECTORS], squares = vf32_zero();
    LW_UNROLL
    for (int i = 0; i < SLOT_VECTORS; i++) {
      v[i] = vf32_mul(vf32_load(x + i * LW_LANES), vf32_set(inverse));
      squares = vf32_fma(v[i], v[i], squares);
    }
    pairs = vf32_max_fast(pairs, vf32_max_fast(vf32_abs(_mm256_hadd_ps(v[0], v[1])),
                                               vf32_abs(_mm256_hadd_ps(v[2], v[3]))));
    squares = vf32_add(squares, _mm256_permute2f128_ps(squares, squares, 1));
    halves = vf32_max_fast(halves, vf32_add(squares, vf32_swap_neighbours(squares)));
  }
  const float length = sqrtf(vf32_reduce_max(halves)) * (1 + 0x1p-16f);
  if (!is_input) return LW_MAX(length / (WEIGHT_LENGTH - ROUNDING), 1);
  const float by_pairs = vf32_reduce_max(pairs) / INT8_MAX;
  return LW_MAX(LW_MAX(length / (INPUT_LENGTH - ROUNDING), by_pairs), 1);
}

void lw_store_bounded(const float *x, size_t k, size_t count, float inverse, const a_tile *tile,
                      size_t row) {
  const size_t bytes = slot_bytes(BOUNDED_QBLOCKS), stride = tile->rows * bytes;
  char *slot = (char *)tile->values + k / BOUNDED_K * stride + row * bytes;
  for (const float *end = x + count; x < end; x += BOUNDED_K, slot += stride) {
    vi32 wide[SLOT_VECTORS];
    LW_UNROLL
    for (int i = 0; i < SLOT_VECTORS; i++)
      wide[i] = vi32_round(vf32_mul(vf32_load(x + i * LW_LANES), vf32_set(inverse)));
    const vi32 values = vi32_narrow_four(wide);
    bytes_store(slot, values);
    const vi32 biased = _mm256_maddubs_epi16(bytes_set((uint8_t)dot_bias(LW_I8)), values);
    __m128i sum =
        _mm_add_epi16(_mm256_castsi256_si128(biased), _mm256_extracti128_si256(biased, 1));
    sum = _mm_add_epi16(sum, _mm_shuffle_epi32(sum, 0x4E));
    sum = _mm_add_epi16(sum, _mm_shuffle_epi32(sum, 0xB1));
    const int32_t start = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sum));
    memcpy(slot + BOUNDED_K, &start, sizeof start);
  }
}

LW_INLINE void multiply_rows(int rows, const lw_gemm_tile *tile, size_t index, const char *slots) {
  if (rows > DOT_MR) return;
  const lw_weights *b = tile->weights;
  const uint8_t *weights = first_qblock(b, tile->panels + index * b->panel_bytes);
  float *totals = tile->acc + index * NR;
  uintptr_t prefetch = tile->prefetch + index * tile->prefetch_stride;
  const size_t prefetch_step = tile->prefetch_step;
  for (int i = 0; i < rows * VECTORS; i++)
    bytes_store(totals + i / VECTORS * NC + i % VECTORS * LW_LANES, vi32_set(0));
  for (size_t left = b->k / BOUNDED_K; left > 0; left--, prefetch += prefetch_step) {
    __builtin_prefetch((const void *)prefetch, 0, 2);
    multiply_slots(rows, BOUNDED_QBLOCKS, weights, slots, totals);
    weights += NR * BOUNDED_K;
    slots += rows * slot_bytes(BOUNDED_QBLOCKS);
  }
}

#define DEFINE_MULTIPLY(rows)                                                                      \
  static void multiply_##rows(const lw_gemm_tile *tile, size_t index, const char *slots) {         \
    multiply_rows(rows, tile, index, slots);                                                       \
  }
#define LIST_MULTIPLY(rows) multiply_##rows,
EACH_TILE_COUNT(DEFINE_MULTIPLY)

void lw_multiply_bounded(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  LW_ASSERT(b->quant.rotation && b->k % BOUNDED_K == 0 && tile->k == 0 && tile->last);
  LW_ASSERT(tile->m >= 1 && tile->m <= DOT_MR && tile->acc_stride == NC);
  static __typeof__(multiply_1) *const by_rows[] = {EACH_TILE_COUNT(LIST_MULTIPLY)};
  const a_tile a = bounded_tile_at((const char *)tile->a + tile->a_rows[0], tile->m);
  for (size_t i = 0; i * NR < tile->n; i++) {
    prefetch_outputs(tile, i * NR, NR);
    by_rows[tile->m - 1](tile, i, a.values);
    finish_panel(INT32_SUMS, b, a, tile->panels + i * b->panel_bytes, tile->acc + i * NR, NC);
  }
}
