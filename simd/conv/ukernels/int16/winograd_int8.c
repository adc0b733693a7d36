// A quad of four channels becomes two 32-bit pairs of words: its even bytes, and its odd ones. A
// tile's slab of the input has the even pairs of all its quads, and then the odd pairs.
#include "simd/conv/winograd_int8.h"

#include "simd/gemm/ukernels/int8/integer.h"

enum {
  TILE = LW_INT8_TILE,
  PATCH = LW_INT8_PATCH,
  SLAB = LW_INT8_SLAB,
  SLAB_QUADS = SLAB / LW_QUAD,
  QUAD_BYTES = VECTORS * VECTOR_BYTES,
  BIAS = 128,
};

// Unsigned, since the transforms may wrap.
typedef uint16_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t lanes __attribute__((vector_size(VECTOR_BYTES)));

// Input.

LW_INLINE void transform_six(const words *x, size_t from, words *y, size_t to) {
  const words a = x[4 * from] - (x[2 * from] << 2), b = x[3 * from] - (x[from] << 2);
  const words c = x[4 * from] - x[2 * from], d = x[3 * from] - x[from];
  y[0] = ((x[0] - x[2 * from]) << 2) + c;
  y[to] = a + b;
  y[2 * to] = a - b;
  y[3 * to] = c + d + d;
  y[4 * to] = c - d - d;
  y[5 * to] = x[5 * from] - x[3 * from] - (d << 2);
}

LW_INLINE void transform_half(const int8_t *const *pixels, size_t first, size_t quads, bool odd,
                              int16_t *to, size_t stride) {
  words x[PATCH], rows[PATCH * PATCH];
  LW_UNROLL
  for (int i = 0; i < PATCH; i++) {
    LW_UNROLL
    for (int j = 0; j < PATCH; j++) {
      const vi32 bytes = vf32_bits(vf32_load_upto(LW_F32, pixels[i * PATCH + j] + first, 0, quads));
      x[j] = (words)LW_MM(srai_epi16)(odd ? bytes : (vi32)((words)bytes << 8), 8);
    }
    transform_six(x, 1, rows + i * PATCH, 1);
  }
  LW_UNROLL
  for (int j = 0; j < PATCH; j++) {
    transform_six(rows + j, PATCH, x, 1);
    LW_UNROLL
    for (int i = 0; i < PATCH; i++) bytes_store(to + (i * PATCH + j) * stride, (vi32)x[i]);
  }
}

LW_INLINE void transform_vector(const int8_t *const *pixels, size_t first, size_t quads,
                                int16_t *to, size_t stride) {
  transform_half(pixels, first, quads, false, to, stride);
  forget_loads();
  transform_half(pixels, first, quads, true, to + SLAB / 2, stride);
}

static void transform_input(const int8_t *const *pixels, size_t first, size_t channels, int16_t *to,
                            size_t stride) {
  LW_ASSERT(channels % LW_QUAD == 0 && channels <= SLAB);
  size_t i = 0;
  for (; i + VECTOR_BYTES <= channels; i += VECTOR_BYTES)
    transform_vector(pixels, first + i, LW_LANES, to + i / 2, stride);
  if (i < channels)
    transform_vector(pixels, first + i, (channels - i) / LW_QUAD % LW_LANES, to + i / 2, stride);
}

// Weights.

// The polynomial with these coefficients, at 0, 1, -1, 2, -2 or infinity.
LW_INLINE words evaluate(int point, words a, words b, words c) {
  if (point == 0 || point == 5) return point ? c : a;
  if (point <= 2) return point == 1 ? a + c + b : a + c - b;
  return point == 3 ? a + (c << 2) + (b + b) : a + (c << 2) - (b + b);
}

// [point of a row][quad][even or odd][vector]. A spare quad keeps the points in different sets of
// the cache.
typedef vi32 row_of_weights[PATCH][SLAB_QUADS + 1][2][VECTORS];

LW_INLINE void transform_weights(int row, const lw_int8_slab *slab, row_of_weights to) {
  const words one = (words){0} + BIAS, bias = evaluate(row, one, one, one);
  const size_t stride = slab->tap_stride, vectors = slab->channels / LW_QUAD * VECTORS;
  const uint8_t *taps = slab->taps;
  for (size_t i = 0; i < vectors; i++, taps += VECTOR_BYTES) {
    words halves[2][3];
    LW_UNROLL
    for (size_t x = 0; x < 3; x++) {
      const words a = (words)bytes_load(taps + x * stride),
                  b = (words)bytes_load(taps + (3 + x) * stride),
                  c = (words)bytes_load(taps + (6 + x) * stride);
      halves[0][x] = evaluate(row, a & 0xFF, b & 0xFF, c & 0xFF) - bias;
      halves[1][x] = evaluate(row, a >> 8, b >> 8, c >> 8) - bias;
    }
    LW_UNROLL
    for (int j = 0; j < 2 * PATCH; j++) {
      const words *h = halves[j / PATCH];
      to[j % PATCH][i / VECTORS][j / PATCH][i % VECTORS] =
          (vi32)evaluate(j % PATCH, h[0], h[1], h[2]);
    }
  }
}

// Products.

LW_INLINE void multiply_rows(int rows, const int16_t *input, const vi32 *weights, size_t quads,
                             int32_t *products, bool adds) {
  if (rows > DOT_MR) return;
  vi32 acc[DOT_MR][VECTORS];
  LW_UNROLL
  for (int i = 0; i < rows * VECTORS; i++) acc[i / VECTORS][i % VECTORS] = vi32_set(0);
  do {
    LW_UNROLL
    for (int half = 0; half < 2; half++) {
      const vi32 w[VECTORS] = {weights[half * VECTORS], weights[half * VECTORS + 1]};
      LW_UNROLL
      for (int row = 0; row < rows; row++) {
        const vi32 pair = vf32_bits(
            vf32_set_pair((const float *)(const void *)(input + row * SLAB + half * SLAB / 2)));
        LW_UNROLL
        for (int v = 0; v < VECTORS; v++) acc[row][v] = words_dot(acc[row][v], w[v], pair);
      }
    }
    input += 2;
    weights += 2 * VECTORS;
  } while (--quads);
  LW_UNROLL
  for (int i = 0; i < rows * VECTORS; i++) {
    const vi32 sum = acc[i / VECTORS][i % VECTORS];
    int32_t *to = products + i * LW_LANES;
    vi32_store(to, adds ? vi32_add(sum, vi32_load(to)) : sum);
  }
}

#define DEFINE_MULTIPLY(rows)                                                                      \
  static void multiply_##rows(const int16_t *input, const vi32 *weights, size_t quads,             \
                              int32_t *products, bool adds) {                                      \
    multiply_rows(rows, input, weights, quads, products, adds);                                    \
  }
#define LIST_MULTIPLY(rows) multiply_##rows,
EACH_TILE_COUNT(DEFINE_MULTIPLY)

static void multiply(const lw_int8_slab *slab) {
  LW_ASSERT(slab->tiles && slab->channels && slab->channels % LW_QUAD == 0);
  LW_ASSERT(slab->channels <= SLAB && dot_bias(LW_I8) == BIAS);
  enum { POINTS_PER_TAP = 4, SHARE = SLAB_QUADS * QUAD_BYTES / POINTS_PER_TAP };
  static __typeof__(multiply_1) *const by_rows[] = {EACH_TILE_COUNT(LIST_MULTIPLY)};
  const size_t calls = lw_divide_up(slab->tiles, DOT_MR), quads = slab->channels / LW_QUAD;
  const size_t height = slab->tiles / calls, taller = slab->tiles % calls;
  row_of_weights weights;
  for (size_t row = 0; row < PATCH; row++) {
    LW_UNROLL
    for (int i = 0; i < PATCH; i++)
      if (row == (size_t)i) transform_weights(i, slab, weights);
    for (size_t j = 0, point = row * PATCH; j < PATCH; j++, point++) {
      const uintptr_t next = slab->next_taps + point / POINTS_PER_TAP * slab->tap_stride +
                             point % POINTS_PER_TAP * SHARE;
      LW_UNROLL
      for (size_t i = 0; i < SHARE; i += LINE) __builtin_prefetch((const void *)(next + i), 0, 2);
      const int16_t *input = slab->input + point * slab->input_stride;
      int32_t *products = slab->products + point * slab->product_stride;
      for (size_t i = 0; i < calls; i++) {
        const size_t rows = height + (i < taller);
        by_rows[rows - 1](input, weights[j][0][0], quads, products, slab->adds);
        input += rows * SLAB;
        products += rows * NR;
      }
    }
  }
}

// Output.

LW_INLINE void reduce_six(const lanes *m, size_t from, lanes *y, size_t to) {
  const lanes a = (m[from] + m[2 * from]) << 2, b = (m[from] - m[2 * from]) << 2;
  const lanes c = m[3 * from] + m[4 * from], d = m[3 * from] - m[4 * from];
  const lanes first = m[0] + m[0] + m[0], last = m[5 * from] + m[5 * from] + m[5 * from];
  y[0] = first + first + c - a;
  y[to] = d + d - b;
  y[2 * to] = (c << 2) - a;
  y[3 * to] = ((d + last) << 3) - b;
#ifndef LW_SIMDE
  // Or GCC regroups the two passes into one, and spills.
  __asm__ volatile("" : "+v"(y[0]), "+v"(y[to]), "+v"(y[2 * to]), "+v"(y[3 * to]));
#endif
}

LW_INLINE void transform_columns(bool is_last, const lw_int8_sums *tile, size_t column) {
  const uint32_t ninth = 0x38E38E39;
  lanes m[PATCH], rows[TILE * PATCH];
  const int32_t *products = tile->products + column, *starts = tile->starts + column;
  const size_t down = PATCH * tile->product_stride;
  LW_UNROLL
  for (size_t x = 0; x < PATCH; x++, products += tile->product_stride) {
    __asm__("" : "+r"(products)); // or every address is computed ahead, and spilled
    LW_UNROLL
    for (size_t y = 0; y < PATCH; y++) m[y] = (lanes)vi32_load(products + y * down);
    reduce_six(m, 1, rows + x, PATCH);
  }
  LW_UNROLL
  for (size_t y = 0; y < TILE; y++) {
    reduce_six(rows + y * PATCH, 1, m, 1);
    LW_UNROLL
    for (size_t x = 0; x < TILE; x++, starts += tile->start_stride) {
      __asm__("" : "+r"(starts));
      const vi32 start = vi32_load(starts);
      const vi32 sum = vi32_add(vi32_shift_right(vi32_mul((vi32)m[x], vi32_set(ninth)), 6), start);
      // The next row overwrites the pixels that are not wanted.
      if (is_last)
        vf32_store(tile->results + (y * tile->across + x) * NR + column, vf32_from_i32(sum));
      else
        vi32_store(tile->sums + (y * TILE + x) * NR + column, sum);
    }
  }
}

static void transform_output(const lw_int8_sums *shared) {
  const lw_int8_sums tile = *shared;
  for (size_t column = 0; column < NR; column += LW_LANES) {
    if (tile.results)
      transform_columns(true, &tile, column);
    else
      transform_columns(false, &tile, column);
  }
}

const lw_winograd_int8_kernels LW_TIER_SYMBOL(lw_winograd_int8_kernels) = {
    "winograd_int8_" LW_TIER_NAME, transform_input, multiply, transform_output};
