// Exact products of bands and strips, on the SME unit or in NEON.
#include "simd/gemm/ukernels/arm_matrix/operands.h"

#define MULTIPLY_TWO_BANDS(quad) MULTIPLY_BAND(0, 16, quad) MULTIPLY_BAND(2, 20, quad)

// Tiles 0 and 1 sum the first band, and 2 and 3 the second if there is one.
void lw_smopa_products(const products *p) {
  LW_ASSERT(p->m >= 1 && p->m <= MR && p->qblocks && p->count);
  const uint8_t *a = p->a;
  const int32_t *starts = p->starts;
  void *sums = p->sums;
  size_t count = p->count;
  // clang-format off
  __asm__ volatile(
      LW_SME_ENTER
      "mov x5, %[b]\n"
      "1:\n"
      LW_ZERO_ZA
      "cbz %[starts], 7f\n"
      "mov x4, %[starts]\n"
      LW_LD1W_X2(0, 8, 4, 0)
      LW_ADDHA(0, 0) LW_ADDHA(1, 1) LW_ADDHA(2, 0) LW_ADDHA(3, 1)
      "add %[starts], x4, #128\n"
      "7: mov x4, %[a]\n"
      "mov x16, %[qblocks]\n"
      "cbz %[second_band], 3f\n"

      "2:\n"
      LOAD_QBLOCK
      LW_LD1W_X4(20, 8, 4, 4)
      EACH_OF_FOUR(MULTIPLY_TWO_BANDS)
      "add x4, x4, #512\n"
      "add x5, x5, #512\n"
      "subs x16, x16, #1\n"
      "b.ne 2b\n"
      "b 4f\n"

      "3:\n"
      LOAD_QBLOCK
      EACH_OF_FOUR(MULTIPLY_ONE_BAND)
      "add x4, x4, #256\n"
      "add x5, x5, #512\n"
      "subs x16, x16, #1\n"
      "b.ne 3b\n"

      "4: mov x4, %[sums]\n"
      "mov x12, #0\n"
      "5:\n"
      LW_READ_ROW_OF_TILES(0, 12, 0)
      "cbz %[starts], 8f\n"
      LW_SCVTF_X4(0)
      "8: add x16, x4, %[second_band]\n"
      LW_ST1W_X2(0, 8, 4, 0)
      "cbz %[second_band], 6f\n"
      LW_ST1W_X2(2, 8, 16, 0)
      "6: add x4, x4, %[stride]\n"
      "add x12, x12, #4\n"
      "cmp x12, %[rows], lsl #2\n"
      "b.ne 5b\n"

      "add %[a], %[a], %[a_step]\n"
      "add %[sums], %[sums], #128\n"
      "subs %[count], %[count], #1\n"
      "b.ne 1b\n"
      LW_SME_LEAVE
      : [a] "+&r"(a), [sums] "+&r"(sums), [count] "+&r"(count), [starts] "+&r"(starts)
      : [b] "r"(p->b), [qblocks] "r"(p->qblocks), [a_step] "r"(p->a_step),
        [rows] "r"(LW_MIN(padded_height(p->m), BAND)), [stride] "r"(p->stride * sizeof(int32_t)),
        [second_band] "r"(p->m > BAND ? BAND * p->stride * sizeof(int32_t) : 0)
      : "x4", "x5", "x12", LW_SME_CLOBBERS);
  // clang-format on
}

// Four rows by half a strip.
static void sdot_tile(const uint8_t *a, size_t a_step, const uint8_t *b, size_t qblocks,
                      int32_t *sums, size_t stride) {
  enum { WIDTH = STRIP / 2 / LW_LANES };
  vi32 acc[ROW_GROUP][WIDTH] = {0};
  do {
    LW_UNROLL
    for (int quad = 0; quad < LW_QUADS; quad++) {
      LW_UNROLL
      for (int i = 0; i < ROW_GROUP * WIDTH; i++) {
        const int row = i % ROW_GROUP, v = i / ROW_GROUP;
        const vi32 columns = bytes_load(b + quad * STRIP * SLICE + v * VECTOR_BYTES);
        acc[row][v] = dot_add(LW_I8, acc[row][v], columns, a + quad * BAND * SLICE, row);
      }
      forget_loads();
    }
    a += a_step;
    b += STRIP * LW_QBLOCK;
  } while (--qblocks);
  LW_UNROLL
  for (size_t i = 0; i < ROW_GROUP * WIDTH; i++)
    bytes_store(sums + i / WIDTH * stride + i % WIDTH * LW_LANES, acc[i / WIDTH][i % WIDTH]);
}

void lw_sdot_products(const products *shared) {
  const products p = *shared;
  LW_ASSERT(p.m >= 1 && p.m <= MR && p.qblocks && !p.starts);
  for (size_t i = 0; i < p.count; i++) {
    for (size_t row = 0; row < p.m; row += ROW_GROUP) {
      for (size_t column = 0; column < STRIP; column += STRIP / 2)
        sdot_tile(p.a + i * p.a_step + row_offset(row), banded_height(p.m) * LW_QBLOCK,
                  p.b + i * p.qblocks * STRIP * LW_QBLOCK + column * SLICE, p.qblocks,
                  (int32_t *)p.sums + row * p.stride + i * STRIP + column, p.stride);
    }
  }
}

static products strips_of(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->k == 0 && tile->last && tile->panel_stride == tile->run_length * STRIP);
  return (products){.a = packed_a(tile),
                    .b = tile->b,
                    .m = tile->m,
                    .qblocks = tile->run_length / LW_QBLOCK,
                    .count = lw_divide_up(tile->n, STRIP),
                    .sums = tile->acc,
                    .stride = tile->acc_stride};
}

void lw_smopa_whole_k(const lw_gemm_tile *tile) {
  const products p = strips_of(tile);
  lw_smopa_products(&p);
}

void lw_smopa_floats(const lw_gemm_tile *tile, const int32_t *starts) {
  products p = strips_of(tile);
  p.starts = starts;
  lw_smopa_products(&p);
}

void lw_sdot_whole_k(const lw_gemm_tile *tile) {
  const products p = strips_of(tile);
  lw_sdot_products(&p);
}
