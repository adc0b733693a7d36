#include "simd/gemm/float.h"
#include "base/assert.h"

#include "base/tensor.h"
#include "simd/vec/tile.h"

// A tile of few rows takes several panels at once: that gives it enough independent sums, and
// memory delivers several streams faster than one.
typedef struct tile_shape {
  lw_dtype dtype;
  bool bf16_dot;
  int rows, panels, vectors;
} tile_shape;

typedef struct tile {
  const float *rows[ROWS];
  const char *weights;
  size_t panel_stride;
  vf32 acc[ROWS][VECTORS]; // the rows of each panel in turn
} tile;

LW_INLINE vf32 load_weights(tile_shape shape, const tile *t, int panel, int step, int vector) {
  return vf32_load_as(shape.dtype, t->weights + panel * t->panel_stride,
                      step * COLUMNS + vector * LW_LANES);
}

LW_INLINE void add_step(tile_shape shape, tile *t, ptrdiff_t k, int step) {
  LW_UNROLL
  for (int p = 0; p < shape.panels; p++) {
    vf32 w[VECTORS];
    LW_UNROLL
    for (int v = 0; v < shape.vectors; v++) w[v] = load_weights(shape, t, p, step, v);
    LW_UNROLL
    for (int r = 0; r < shape.rows; r++) {
      const float *input = t->rows[r] + k + step;
      const vf32 x = shape.bf16_dot ? vf32_set_pair(input) : vf32_set(*input);
      vf32 *acc = t->acc[p * shape.rows + r];
      LW_UNROLL
      for (int v = 0; v < shape.vectors; v++)
        acc[v] = shape.bf16_dot ? vf32_dot_bf16(acc[v], x, w[v]) : add_product(acc[v], x, w[v]);
    }
  }
  fence();
}

// LW_PREFETCH_K steps. NEON loads them together, and multiplies by one lane at a time.
LW_INLINE void add_steps(tile_shape shape, tile *t, ptrdiff_t k) {
#ifdef LW_ISA_NEON
  vf32 x[ROWS];
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++) x[r] = vf32_load(t->rows[r] + k);
  LW_UNROLL
  for (int step = 0; step < LW_PREFETCH_K; step++) {
    LW_UNROLL
    for (int p = 0; p < shape.panels; p++) {
      vf32 w[VECTORS];
      LW_UNROLL
      for (int v = 0; v < shape.vectors; v++) w[v] = load_weights(shape, t, p, step, v);
      LW_UNROLL
      for (int i = 0; i < shape.vectors * shape.rows; i++) {
        const int v = i / shape.rows, r = i % shape.rows;
        vf32 *sum = &t->acc[p * shape.rows + r][v];
        *sum = vf32_fma_lane(w[v], x[r], step, *sum);
      }
      fence();
    }
  }
#else
  LW_UNROLL
  for (int step = 0; step < LW_PREFETCH_K; step++) add_step(shape, t, k, step);
#endif
}

// A tile with rows to spare is waiting for memory, and has the time to ask for every line.
LW_INLINE void prefetch_weights(tile_shape shape, uintptr_t prefetch, size_t panel_stride) {
  const size_t bytes = LW_PREFETCH_K * COLUMNS * lw_float_size(shape.dtype);
  const int lines = shape.rows < ROWS - 1 ? (int)(bytes / 64) : 1;
  LW_UNROLL
  for (int i = 0; i < shape.panels * lines; i++)
    __builtin_prefetch((const void *)(prefetch + i / lines * panel_stride + i % lines * 64), 0, 2);
}

LW_INLINE void prefetch_targets(tile_shape shape, const lw_float_tile *strip, size_t panel) {
  if (!strip->target_offsets) return;
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++) {
    const size_t at = (strip->target_offsets[r] + panel * COLUMNS) * strip->target_size;
    LW_UNROLL
    for (size_t line = 0; line < shape.vectors * sizeof(vf32); line += 64) {
      __builtin_prefetch((const void *)(strip->targets[0] + at + line), 1);
      __builtin_prefetch((const void *)(strip->targets[1] + at + line), 0);
    }
  }
}

LW_INLINE void store_tile(tile_shape shape, const tile *t, float *to, size_t stride, bool add) {
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++, to += stride) {
    LW_UNROLL
    for (int i = 0; i < shape.panels * shape.vectors; i++) {
      const vf32 sum = t->acc[i / shape.vectors * shape.rows + r][i % shape.vectors];
      float *at = to + i * LW_LANES;
      vf32_store(at, add ? vf32_add(sum, vf32_load(at)) : sum);
    }
    __asm__("" : "+r"(to)); // or every address is computed before the loop, and spilled
  }
}

LW_INLINE void multiply_tile(tile_shape shape, const lw_float_tile *strip, size_t panel) {
  const size_t step_bytes = COLUMNS * lw_float_size(shape.dtype);
  uintptr_t prefetch = strip->prefetch + panel * strip->prefetch_stride;
  prefetch_targets(shape, strip, panel);
  tile t;
  t.panel_stride = strip->panel_stride;
  t.weights = (const char *)strip->panels + panel * t.panel_stride;
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++) t.rows[r] = strip->input + strip->offsets[r];
  LW_UNROLL
  for (int i = 0; i < ROWS * VECTORS; i++) t.acc[i / VECTORS][i % VECTORS] = vf32_zero();
  for (size_t run = 0; run < strip->run_count; run++) {
    ptrdiff_t k = strip->runs[run];
    for (const ptrdiff_t end = k + (ptrdiff_t)(strip->run_length / LW_PREFETCH_K * LW_PREFETCH_K);
         k != end; k += LW_PREFETCH_K) {
      prefetch_weights(shape, prefetch, t.panel_stride);
      prefetch += strip->prefetch_step;
      add_steps(shape, &t, k);
      t.weights += LW_PREFETCH_K * step_bytes;
    }
    for (size_t left = strip->run_length % LW_PREFETCH_K; left; left--) {
      add_step(shape, &t, k++, 0);
      t.weights += step_bytes;
    }
  }
  float *to = strip->acc + panel * COLUMNS;
  if (strip->accumulate)
    store_tile(shape, &t, to, strip->acc_stride, true);
  else
    store_tile(shape, &t, to, strip->acc_stride, false);
}

// A last panel that is at most half full gets a narrower tile, in the shapes that many rows use.
LW_INLINE void multiply_rows(const lw_float_tile *strip, lw_dtype dtype, bool bf16_dot, int rows) {
  const size_t narrow = dtype == LW_F32 || (dtype == LW_F16 && rows >= ROWS - 1) ? COLUMNS / 2 : 0;
  size_t panel = 0;
  for (; 4 * rows <= ROWS && (panel + 3) * COLUMNS < strip->columns; panel += 4)
    multiply_tile((tile_shape){dtype, bf16_dot, rows, 4, VECTORS}, strip, panel);
  for (; 2 * rows <= ROWS && (panel + 1) * COLUMNS < strip->columns; panel += 2)
    multiply_tile((tile_shape){dtype, bf16_dot, rows, 2, VECTORS}, strip, panel);
  for (; panel * COLUMNS + narrow < strip->columns; panel++)
    multiply_tile((tile_shape){dtype, bf16_dot, rows, 1, VECTORS}, strip, panel);
  if (narrow && panel * COLUMNS < strip->columns)
    multiply_tile((tile_shape){dtype, bf16_dot, rows, 1, VECTORS / 2}, strip, panel);
}

// A function for each shape, so that each has the registers to itself.
#define DEFINE_SHAPE(name, dtype, bf16_dot, rows)                                                  \
  static void multiply_##name##_##rows(const lw_float_tile *s) {                                   \
    multiply_rows(s, dtype, bf16_dot, rows);                                                       \
  }
#define DEFINE_ROWS(rows)                                                                          \
  DEFINE_SHAPE(f32, LW_F32, false, rows)                                                           \
  DEFINE_SHAPE(f16, LW_F16, false, rows)                                                           \
  DEFINE_SHAPE(bf16, LW_BF16, false, rows)
#define LIST_ROWS(rows) {multiply_f32_##rows, multiply_f16_##rows, multiply_bf16_##rows},
#define DEFINE_BF16_DOT(rows) DEFINE_SHAPE(bf16_dot, LW_F32, true, rows)
#define LIST_BF16_DOT(rows) multiply_bf16_dot_##rows,

#if defined(LW_ISA_AVX2)
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#elif defined(LW_ISA_AVX512)
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#else
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5)
#endif

EACH_ROW_COUNT(DEFINE_ROWS)
#ifdef LW_ISA_AVX512
EACH_ROW_COUNT(DEFINE_BF16_DOT)
#endif

static void multiply(const lw_float_tile *strip) {
  LW_ASSERT(strip->rows >= 1 && strip->rows <= ROWS);
  LW_ASSERT(lw_computes_in_f32(strip->dtype));
#ifdef LW_ISA_AVX512
  static void (*const bf16_dot[ROWS])(const lw_float_tile *) = {EACH_ROW_COUNT(LIST_BF16_DOT)};
  if (strip->bf16_dot) {
    bf16_dot[strip->rows - 1](strip);
    return;
  }
#endif
  static void (*const shapes[ROWS][3])(const lw_float_tile *) = {EACH_ROW_COUNT(LIST_ROWS)};
  shapes[strip->rows - 1][strip->dtype](strip);
}

LW_INLINE const void *element(const lw_matrix *matrix, size_t column, size_t k) {
  const ptrdiff_t index =
      (ptrdiff_t)column * matrix->column_stride + (ptrdiff_t)k * matrix->depth_stride;
  return (const char *)matrix->data + index * (ptrdiff_t)lw_float_size(matrix->dtype);
}

// For a matrix whose columns lie side by side already.
static void pack_by_copying(const lw_matrix *matrix, lw_dtype dtype, void *panel) {
  for (size_t k = 0; k < matrix->depth; k++) {
    for (size_t column = 0; column < COLUMNS; column += LW_LANES) {
      vf32 x = vf32_zero();
      if (column < matrix->columns)
        x = vf32_load_upto(matrix->dtype, element(matrix, column, k), 0, matrix->columns - column);
      vf32_store_as(dtype, panel, k * COLUMNS + column, x);
    }
  }
}

// Packs a square of LW_LANES columns and steps, of a matrix whose depth is contiguous.
LW_INLINE void pack_square(const lw_matrix *matrix, lw_dtype from, size_t column, size_t k,
                           lw_dtype dtype, void *panel) {
  vf32 square[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) {
    const bool inside = column + i < matrix->columns;
    square[i] = inside ? vf32_load_as(from, element(matrix, column + i, k), 0) : vf32_zero();
  }
  vf32_transpose(square);
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++)
    vf32_store_as(dtype, panel, (k + i) * COLUMNS + column, square[i]);
}

static void pack_elements(const lw_matrix *matrix, size_t column, size_t k, lw_dtype dtype,
                          void *panel) {
  const size_t end = LW_MIN(column + LW_LANES, matrix->columns);
  for (; k < matrix->depth; k++) {
    float x[LW_LANES] = {0};
    for (size_t i = column; i < end; i++) {
      if (matrix->dtype == LW_F32) // perhaps a pair of bf16, and aligned as one
        memcpy(&x[i - column], element(matrix, i, k), sizeof *x);
      else
        x[i - column] = lw_load_f32(element(matrix, i, k), matrix->dtype, 0);
    }
    vf32_store_as(dtype, panel, k * COLUMNS + column, vf32_load(x));
  }
}

static void pack(const lw_matrix *shared, lw_dtype dtype, void *panel) {
  LW_ASSERT(shared->columns <= COLUMNS);
  LW_ASSERT(lw_computes_in_f32(shared->dtype) && (dtype == LW_F32 || dtype == shared->dtype));
  const lw_matrix matrix = *shared;
  if (matrix.column_stride == 1 && matrix.depth_stride != 1) {
    pack_by_copying(&matrix, dtype, panel);
    return;
  }
  for (size_t column = 0; column < COLUMNS; column += LW_LANES) {
    size_t k = 0;
    for (; matrix.depth_stride == 1 && k + LW_LANES <= matrix.depth; k += LW_LANES) {
      if (matrix.dtype == LW_F32)
        pack_square(&matrix, LW_F32, column, k, LW_F32, panel);
      else
        pack_square(&matrix, matrix.dtype, column, k, dtype, panel);
    }
    pack_elements(&matrix, column, k, dtype, panel);
  }
}

LW_INLINE void upcast_row(const void *from, lw_dtype dtype, float *to, size_t count) {
  size_t i = 0;
  for (; i + 2 * LW_LANES <= count; i += 2 * LW_LANES) {
    vf32_store(to + i, vf32_load_as(dtype, from, i));
    vf32_store(to + i + LW_LANES, vf32_load_as(dtype, from, i + LW_LANES));
  }
  for (; i < count; i += LW_LANES)
    vf32_store_upto(LW_F32, to, i, vf32_load_upto(dtype, from, i, count - i), count - i);
}

static void upcast(const void *from, lw_dtype dtype, ptrdiff_t from_stride, float *to,
                   size_t to_stride, size_t rows, size_t count) {
  for (size_t r = 0; r < rows; r++) {
    const char *row = (const char *)from + (ptrdiff_t)(r * lw_float_size(dtype)) * from_stride;
    if (dtype == LW_F32)
      upcast_row(row, LW_F32, to + r * to_stride, count);
    else if (dtype == LW_F16)
      upcast_row(row, LW_F16, to + r * to_stride, count);
    else
      upcast_row(row, LW_BF16, to + r * to_stride, count);
  }
}

const lw_float_kernels LW_TIER_SYMBOL(lw_float_kernels) = {.name = "tiles_" LW_TIER_NAME,
                                                           .mr = ROWS,
                                                           .nr = COLUMNS,
                                                           .multiply = multiply,
                                                           .pack = pack,
                                                           .upcast = upcast};
