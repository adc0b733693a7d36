#include "simd/gemm/ukernels/sme/transpose_a.h"

#include "base/assert.h"
#include "simd/vec/sme.h"

enum { WORD = 4 };

// clang-format off

// Stores the columns of a tile at x4, until none of the x6 words is left.
#define STORE_COLUMNS(tile)                                                                        \
  "mov w12, #0\n"                                                                                  \
  ".rept 4\n"                                                                                      \
  LW_READ_SLICES(4, tile, LW_COLUMN, 12)                                                           \
  LW_ST1W_X4(4, 8, 4, 0)                                                                           \
  "add x4, x4, %[step]\n"                                                                          \
  "add w12, w12, #4\n"                                                                             \
  "subs x6, x6, #4\n"                                                                              \
  "b.le 4f\n"                                                                                      \
  ".endr\n"

// Transposes 64 words of each row at a time, which enter ZA as rows and leave it as columns. The
// offsets of rows and runs are in elements of `size` bytes.
static void transpose_runs(const void *a, size_t size, const ptrdiff_t *rows, size_t m, const ptrdiff_t *runs,
                           size_t count, size_t length, char *to, size_t step) {
  __asm__ volatile(
      LW_SME_ENTER
      "mov x4, %[to]\n"
      "1: ldr x5, [%[runs]], #8\n"
      "madd x5, x5, %[size], %[a]\n"
      "mov x6, %[length]\n"
      "2:\n"
      LW_WHILELT_X4(9, 31, 6)
      "mov x12, #0\n"
      "mov x15, %[rows]\n"
      "3: ldr x7, [x15], #8\n"
      "madd x7, x7, %[size], x5\n"
      LW_LD1W_X4(0, 9, 7, 0)
      LW_WRITE_ROW_OF_TILES(12, 0, 0)
      "add x12, x12, #4\n"
      "cmp x15, %[end]\n"
      "b.ne 3b\n"
      STORE_COLUMNS(0) STORE_COLUMNS(1) STORE_COLUMNS(2) STORE_COLUMNS(3)
      "add x5, x5, #256\n"
      "b 2b\n"
      "4: add x4, x4, x6, lsl #6\n" // back to the end of the run
      "subs %[count], %[count], #1\n"
      "b.ne 1b\n"
      LW_SME_LEAVE
      : [runs] "+&r"(runs), [count] "+&r"(count)
      : [a] "r"(a), [size] "r"(size), [rows] "r"(rows), [end] "r"(rows + m), [length] "r"(length),
        [to] "r"(to), [step] "r"(step)
      : "x4", "x5", "x6", "x7", "x12", LW_SME_CLOBBERS);
}

// clang-format on

void lw_sme_transpose(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed,
                      size_t step) {
  const size_t size = lw_dtype_size(gemm->a_dtype), length = gemm->run_length * size / WORD;
  LW_ASSERT(m >= 1 && m <= LW_SME_LANES && length && gemm->run_length * size % WORD == 0);
  LW_ASSERT(length % 4 == 0 || step == 4 * LW_SME_BYTES);
  char *to = packed;
  lw_cursor at;
  lw_cursor_seek(&at, &gemm->runs, 0);
  for (size_t left = lw_loops_count(&gemm->runs), count; left; left -= count) {
    ptrdiff_t runs[LW_MAX_PIECE_RUNS];
    count = LW_MIN(left, LW_COUNT_OF(runs));
    for (size_t i = 0; i < count; i++, lw_cursor_next(&at, &gemm->runs))
      runs[i] = at.offsets[LW_A_STRIDE];
    transpose_runs(gemm->a, size, rows, m, runs, count, length, to, step);
    to += count * length * step / 4;
  }
}
