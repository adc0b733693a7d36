// SMOPA where scales change along K. A tile is one band, so that two ZA tiles sum a span while the
// other two hold the float totals.
//
// In streaming mode, arithmetic on vector registers is dozens of times slower than arithmetic into
// ZA. So the sums become floats where they lie: they start from the bits of 1.5 * 2^23, a float
// whose last place is one, and an outer product then subtracts that number. Each later step is
// add_scaled's, as a multiply-add into ZA.
#include "simd/gemm/ukernels/arm_matrix/operands.h"

enum { STRIP_VECTORS = STRIP / LW_LANES, STORED_SPANS = 8 };

// One for each span follows a strip's values.
typedef struct span_header {
  vf32 scales[STRIP_VECTORS], zeros[STRIP_VECTORS];
} span_header;

LW_INLINE span_header *headers_at(const lw_gemm_tile *tile, size_t column) {
  return (span_header *)(strip_at(tile, column) + tile->run_length * STRIP);
}

static void unpack(const lw_gemm_tile *tile) {
  lw_unpack_strips(tile);
  const lw_weights b = *tile->weights;
  for (size_t column = 0; column < lw_round_up(tile->n, STRIP); column += NR) {
    const uint8_t *panel = panel_at(tile, LW_MIN(column, tile->n - 1));
    const size_t first = column % STRIP / LW_LANES;
    span_header *to = headers_at(tile, column);
    for (size_t group = 0; group < b.groups; group++) {
      const group_header header = load_header(&b, lw_panel_group(&b, panel, group));
      for (const span_header *end = to + b.group_spans; to < end; to++) {
        for (size_t v = 0; v < VECTORS; v++) to->scales[first + v] = header.scales[v];
        for (size_t v = 0; b.quant.has_zero && v < VECTORS; v++)
          to->zeros[first + v] = header.zeros[v];
      }
    }
  }
}

// Scaling in ZA.

// Rows 4 * i to 4 * i + 3 of the totals lie in slices i, i + 4, i + 8 and i + 12, which are one
// group of ZA's vectors. These name that group of a tile, given that w8 is 0 and w9 is 8.
#define READ_GROUP(z, tile, i) LW_READ_GROUP(z, 8 + (i) / 2, ((i) & 1) * 4 + (tile))
#define FMLA_GROUP(tile, i, z, factor) LW_FMLA_GROUP(8 + (i) / 2, ((i) & 1) * 4 + (tile), z, factor)

// The registers that hold the constants, a span's header, and its numbers for each row.
#define MAGIC 0
#define ONES 1
#define ROW_SUMS 2
#define ROW_SCALES 3
#define SCALES 4
#define ZEROS 6

// clang-format off

// With a scale for each row, the sums are transposed, so that those too lie along a vector.
#define MULTIPLY_TRANSPOSED(quad)                                                                  \
  LW_SMOPA(0, 24 + 2 * (quad), 16 + (quad)) LW_SMOPA(1, 25 + 2 * (quad), 16 + (quad))
#define SUBTRACT_ZEROS LW_FMOPS(0, ROW_SUMS, ZEROS) LW_FMOPS(1, ROW_SUMS, ZEROS + 1)
#define SUBTRACT_ZEROS_TRANSPOSED LW_FMOPS(0, ZEROS, ROW_SUMS) LW_FMOPS(1, ZEROS + 1, ROW_SUMS)

#define READ_SUMS(tile)                                                                            \
  READ_GROUP(16, tile, 0) READ_GROUP(20, tile, 1) READ_GROUP(24, tile, 2) READ_GROUP(28, tile, 3)
#define ADD_PRODUCTS(tile, factor)                                                                 \
  FMLA_GROUP(tile, 0, 16, factor) FMLA_GROUP(tile, 1, 20, factor)                                  \
  FMLA_GROUP(tile, 2, 24, factor) FMLA_GROUP(tile, 3, 28, factor)
#define SCALE_ROWS(tile) READ_SUMS(tile) LW_ZERO_TILE(tile) ADD_PRODUCTS(tile, ROW_SCALES)
// w12 to w15 are 0, 4, 8 and 12.
#define ADD_TO_TOTALS(tile, direction)                                                             \
  LW_READ_SLICES(16, tile, direction, 12) LW_READ_SLICES(20, tile, direction, 13)                  \
  LW_READ_SLICES(24, tile, direction, 14) LW_READ_SLICES(28, tile, direction, 15)                  \
  ADD_PRODUCTS((tile) + 2, SCALES + (tile))

#define ADD_SPAN ADD_TO_TOTALS(0, LW_ROW) ADD_TO_TOTALS(1, LW_ROW)
#define ADD_SPAN_TRANSPOSED                                                                        \
  LW_LD1W_AT(ROW_SCALES, 1, 7, 10) SCALE_ROWS(0) SCALE_ROWS(1)                                     \
  ADD_TO_TOTALS(0, LW_COLUMN) ADD_TO_TOTALS(1, LW_COLUMN)

#define STORE_ROW(j)                                                                               \
  LW_ST1W(16 + (j), 0, 4, 0) LW_ST1W(20 + (j), 0, 4, 1) "add x4, x4, %[stride]\n"

// x4 and x5 walk the values of A and B, x6 the headers, and x7 the rows' sums, whose scales lie x10
// floats further on.
#define MULTIPLY_STRIPS(multiply_quad, subtract_zeros, add_span)                                   \
  __asm__ volatile(                                                                                \
      LW_SME_ENTER                                                                                 \
      "mov w16, #0x4B400000\n" LW_DUP(MAGIC, 16)                                                   \
      "mov w16, #0x3F800000\n" LW_DUP(ONES, 16)                                                    \
      "mov x16, %[height]\n" LW_WHILELT(1, 31, 16)                                                 \
      "mul x10, %[height], %[spans]\n"                                                             \
      "mov w9, #8\n" "mov w12, #0\n" "mov w13, #4\n" "mov w14, #8\n" "mov w15, #12\n"              \
                                                                                                   \
      "1:\n" LW_ZERO_ZA                                                                            \
      "mov x4, %[a]\n"                                                                             \
      "mov x5, %[b]\n"                                                                             \
      "add x6, x5, %[value_bytes]\n"                                                               \
      "mov x7, %[row_sums]\n"                                                                      \
      "mov w8, #0\n"                                                                               \
      "mov x11, %[spans]\n"                                                                        \
                                                                                                   \
      "2:\n" LW_FMOPA(0, MAGIC, ONES) LW_FMOPA(1, MAGIC, ONES)                                     \
      LW_LD1W_X2(SCALES, 8, 6, 0)                                                                  \
      "mov x16, %[qblocks]\n"                                                                      \
      "3:\n" LOAD_QBLOCK EACH_OF_FOUR(multiply_quad)                                               \
      "add x4, x4, #256\n"                                                                         \
      "add x5, x5, #512\n"                                                                         \
      "subs x16, x16, #1\n"                                                                        \
      "b.ne 3b\n"                                                                                  \
      LW_FMOPS(0, MAGIC, ONES) LW_FMOPS(1, MAGIC, ONES)                                            \
      "cbz %w[has_zero], 4f\n"                                                                     \
      LW_LD1W_X2(ZEROS, 8, 6, 2) LW_LD1W(ROW_SUMS, 1, 7, 0) subtract_zeros                         \
      "4:\n" add_span LW_ZERO_TILE(0) LW_ZERO_TILE(1)                                              \
      "add x6, x6, #256\n"                                                                         \
      "add x7, x7, %[height], lsl #2\n"                                                            \
      "subs x11, x11, #1\n"                                                                        \
      "b.ne 2b\n"                                                                                  \
                                                                                                   \
      "mov x4, %[acc]\n"                                                                           \
      "5:\n" READ_GROUP(16, 2, 0) READ_GROUP(20, 3, 0) EACH_OF_FOUR(STORE_ROW)                     \
      "add w8, w8, #4\n"                                                                           \
      "cmp w8, %w[height]\n"                                                                       \
      "b.ne 5b\n"                                                                                  \
                                                                                                   \
      "add %[b], %[b], %[value_bytes], lsl #1\n"                                                   \
      "add %[acc], %[acc], #128\n"                                                                 \
      "subs %[strips], %[strips], #1\n"                                                            \
      "b.ne 1b\n"                                                                                  \
      LW_SME_LEAVE                                                                                 \
      : [b] "+&r"(strip), [acc] "+&r"(acc), [strips] "+&r"(strips)                                 \
      : [a] "r"(packed_a(tile)), [height] "r"(a.rows), [row_sums] "r"(a.sums),                     \
        [spans] "r"(lw_qpanel_spans(b)), [qblocks] "r"(b->span_qblocks),                           \
        [has_zero] "r"((int)b->quant.has_zero), [value_bytes] "r"(tile->run_length * STRIP),       \
        [stride] "r"(tile->acc_stride * sizeof(float))                                             \
      : "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", LW_SME_CLOBBERS)

// clang-format on

static void multiply_in_za(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= BAND && tile->k == 0 && tile->last);
  LW_ASSERT(tile->panel_stride == 2 * tile->run_length * STRIP);
  const lw_weights *b = tile->weights;
  const a_tile a = quantized_tile_of(tile);
  const void *strip = tile->b;
  float *acc = tile->acc;
  size_t strips = lw_divide_up(tile->n, STRIP);
  if (a.scales)
    MULTIPLY_STRIPS(MULTIPLY_TRANSPOSED, SUBTRACT_ZEROS_TRANSPOSED, ADD_SPAN_TRANSPOSED);
  else
    MULTIPLY_STRIPS(MULTIPLY_ONE_BAND, SUBTRACT_ZEROS, ADD_SPAN);
}

// Scaling in NEON.

// Adds one row's sums of some spans, from span `first` on, to its totals.
LW_INLINE void add_spans(int extras, const a_tile *a, size_t row, size_t first, size_t count,
                         const span_header *headers, const int32_t *sums, float *to) {
  vf32 totals[STRIP_VECTORS];
  LW_UNROLL
  for (size_t v = 0; v < STRIP_VECTORS; v++)
    totals[v] = first ? vf32_load(to + v * LW_LANES) : vf32_zero();
  for (size_t span = first; span < first + count; span++, sums += STRIP) {
    LW_UNROLL
    for (size_t v = 0; v < STRIP_VECTORS; v++)
      totals[v] = add_scaled(extras, a, span * a->rows + row, vi32_load(sums + v * LW_LANES),
                             headers[span].scales[v], headers[span].zeros[v], totals[v]);
  }
  LW_UNROLL
  for (size_t v = 0; v < STRIP_VECTORS; v++) vf32_store(to + v * LW_LANES, totals[v]);
}

static void multiply_through_memory(const lw_gemm_tile *tile, void (*sum)(const products *p)) {
  LW_ASSERT(tile->m >= 1 && tile->m <= BAND && tile->k == 0 && tile->last);
  const a_tile a = quantized_tile_of(tile);
  const int extras = extras_of(tile->weights, &a);
  const size_t qblocks = tile->weights->span_qblocks, spans = lw_qpanel_spans(tile->weights);
  _Alignas(LW_SME_BYTES) int32_t sums[BAND][STORED_SPANS * STRIP];
  for (size_t column = 0; column < tile->n; column += STRIP) {
    const span_header *headers = headers_at(tile, column);
    for (size_t first = 0; first < spans; first += STORED_SPANS) {
      const size_t count = LW_MIN(spans - first, STORED_SPANS);
      sum(&(products){packed_a(tile) + first * qblocks * BAND_BYTES,
                      strip_at(tile, column) + first * qblocks * STRIP * LW_QBLOCK, tile->m,
                      qblocks, count, qblocks * BAND_BYTES, sums, .stride = STORED_SPANS * STRIP});
      for (size_t row = 0; row < a.rows; row++) {
        float *to = tile->acc + row * tile->acc_stride + column;
        if (extras == PLAIN)
          add_spans(PLAIN, &a, row, first, count, headers, sums[row], to);
        else if (extras == SPAN_SCALES)
          add_spans(SPAN_SCALES, &a, row, first, count, headers, sums[row], to);
        else
          add_spans(extras, &a, row, first, count, headers, sums[row], to);
      }
    }
  }
}

static void multiply_large_sums(const lw_gemm_tile *tile) {
  multiply_through_memory(tile, lw_smopa_products);
}

static void multiply_in_neon(const lw_gemm_tile *tile) {
  multiply_through_memory(tile, lw_sdot_products);
}

static void finish(const lw_gemm_tile *tile) {
  const a_tile a = quantized_tile_of(tile);
  for (size_t column = 0; column < tile->n; column += NR)
    finish_panel(TOTALS, tile->weights, a, panel_at(tile, column), tile->acc + column,
                 tile->acc_stride);
}

static lw_blocking block(const lw_gemm *gemm) {
  _Static_assert(sizeof(span_header) <= STRIP * LW_QBLOCK, "a header is no larger than a span");
  const lw_weights *b = &gemm->parts[0].b;
  const size_t largest_weight = b->dtype == LW_FP6_E2M3 ? 60 : (size_t)lw_sign_weight(b->dtype);
  // A larger sum would change the exponent of the float that it starts from.
  const bool fits = b->span_qblocks * LW_QBLOCK * largest_weight * 128 < 1 << 22;
  lw_blocking blocking =
      block_whole_k(gemm, (lw_blocking){.ukernel = fits ? multiply_in_za : multiply_large_sums,
                                        .vector_ukernel = multiply_in_neon,
                                        .vector_slowdown = 6,
                                        .finish = finish});
  blocking.unpack_b = unpack;
  blocking.unpacked_size = 2;
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_grouped_matrix_kernels) = MATRIX_KERNEL(grouped_matrix,
                                                                               BAND);
