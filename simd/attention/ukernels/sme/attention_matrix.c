// Attention's two GEMMs as outer products, with the same sums as in NEON. The softmax between them
// stays in NEON, and takes longer than they do, so several threads can keep one unit busy.
#include "simd/attention/ukernels/parts.h"
#include "simd/vec/sme.h"

enum {
  STRIP = 2 * LW_SME_LANES,
  TILE_VECTORS = STRIP / LW_LANES,
  FEWER_VECTORS = TILE_VECTORS / 2,
  BLOCK_KEYS = 128,
  REDOES_NAN = false,
  SLOTS = BLOCK_KEYS + STRIP,
};

#include "simd/attention/ukernels/tiles.h"

static bool uses_bf16_dot(const lw_attention *job) { return (void)job, false; }

// K as [column][slot], and then a line for each column of V.
static size_t spare_floats(const lw_attention *job) {
  return padded_width(job->k) * SLOTS + padded_width(job->v) * TILE_ROWS;
}

// Each square goes into a tile by rows, and comes out by columns.
static void prepare_block(size_t slot, size_t count, workspace *w) {
  if (!w->key_width) return;
  const float *from = w->keys + slot * w->key_stride;
  float *to = w->spare + slot;
  ptrdiff_t keys = (ptrdiff_t)count;
  // clang-format off
  __asm__ volatile(
      LW_SME_ENTER
      "1: mov x11, #0\n" // the column
      "mov x10, %[to]\n"
      "2: mov x9, %[from]\n"
      "mov w12, #0\n"
      "3:\n"
      LW_LD1W_SLICE(0, LW_ROW, 12, 0, 0, 9, 11)
      "add x9, x9, %[stride]\n"
      "add w12, w12, #1\n"
      "tbz w12, #4, 3b\n"
      "4:\n" // slices count modulo 16
      LW_ST1W_SLICE(0, LW_COLUMN, 12, 0, 0, 10, 31)
      "add x10, x10, %[slot_bytes]\n"
      "add w12, w12, #1\n"
      "tbz w12, #5, 4b\n"
      "add x11, x11, #16\n"
      "cmp x11, %[width]\n"
      "b.lo 2b\n"
      "mov %[from], x9\n"
      "add %[to], %[to], #64\n"
      "subs %[keys], %[keys], #16\n"
      "b.gt 1b\n"
      LW_SME_LEAVE
      : [from] "+&r"(from), [to] "+&r"(to), [keys] "+&r"(keys)
      : [stride] "r"(w->key_stride * sizeof(float)), [width] "r"(w->key_width),
        [slot_bytes] "i"(SLOTS * sizeof(float))
      : "x9", "x10", "x11", "x12", LW_SME_CLOBBERS);
  // clang-format on
}

// to[i] = the sum over n < count of scalars[i / 16 * across + i % 16 + n * along] * lines[n], for i
// up to `width` in whole strips.
static void multiply(const float *scalars, size_t across, size_t along, const line *lines,
                     size_t count, ptrdiff_t width, line *to) {
  if (!width) return;
  // clang-format off
  __asm__ volatile(
      LW_SME_ENTER
      "mov x11, %[across]\n"
      "mov x13, %[to]\n"
      "mov x14, #16\n"
      "1:\n"
      LW_ZERO_ZA
      "mov x9, %[scalars]\n"
      "mov x10, %[lines]\n"
      "mov x12, %[count]\n"
      "cbz x12, 3f\n"
      "2:\n"
      LW_LD1W(0, 0, 9, 0)
      LW_LD1W_AT(1, 0, 9, 11)
      LW_LD1W_X2(2, 8, 10, 0)
      LW_FMOPA(0, 0, 2) LW_FMOPA(1, 0, 3) LW_FMOPA(2, 1, 2) LW_FMOPA(3, 1, 3)
      "add x9, x9, %[along], lsl #2\n"
      "add x10, x10, #128\n"
      "subs x12, x12, #1\n"
      "b.ne 2b\n"
      "3: add x15, x13, #2048\n" // sixteen lines on
      LW_ST1W_SLICE(0, LW_ROW, 12, 0, 0, 13, 31) LW_ST1W_SLICE(1, LW_ROW, 12, 0, 0, 13, 14)
      LW_ST1W_SLICE(2, LW_ROW, 12, 0, 0, 15, 31) LW_ST1W_SLICE(3, LW_ROW, 12, 0, 0, 15, 14)
      "add x13, x13, #128\n"
      "add w12, w12, #1\n"
      "tbz w12, #4, 3b\n"
      "add x13, x13, #2048\n"
      "add %[scalars], %[scalars], x11, lsl #3\n"
      "subs %[width], %[width], #32\n"
      "b.gt 1b\n"
      LW_SME_LEAVE
      : [scalars] "+&r"(scalars), [width] "+&r"(width)
      : [across] "r"(across), [along] "r"(along), [lines] "r"(lines), [count] "r"(count), [to] "r"(to)
      : "x9", "x10", "x11", "x12", "x13", "x14", LW_SME_CLOBBERS);
  // clang-format on
}

static void score_tile(const lw_attention *job, int vectors, const tile *t, size_t slot,
                       size_t count, workspace *w) {
  (void)job, (void)vectors;
  prefetch(&w->next_keys, count / 2);
  multiply(w->spare + slot, LW_SME_LANES, SLOTS, t->queries, w->key_width, (ptrdiff_t)count,
           w->scores);
}

static void add_tile_values(int vectors, tile *t, size_t slot, size_t count, const line *of_earlier,
                            workspace *w) {
  prefetch(&w->next_values, count / 2);
  line *sums = (line *)(w->spare + lw_round_up(w->key_width, STRIP) * SLOTS);
  multiply(w->values + slot * PANEL, PANEL_FLOATS, PANEL, w->scores, count,
           (ptrdiff_t)w->value_width, sums);
  WITH_VECTORS(vectors, add_sums, t, w->value_width, *of_earlier, sums);
}

const lw_attention_kernels LW_TIER_SYMBOL(lw_attention_matrix_kernels) =
    ATTENTION_KERNELS("attention_matrix", attend_tiles);
