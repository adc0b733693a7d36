// The body of the float microkernels.
#ifndef LW_SIMD_GEMM_UKERNELS_FLOAT_TILE_H
#define LW_SIMD_GEMM_UKERNELS_FLOAT_TILE_H

#include "base/assert.h"
#include "simd/gemm/float.h"
#include "simd/vec/tile.h"

// A tile of few rows takes several panels at once: that gives it enough independent accumulators,
// and memory delivers several streams faster than one.
typedef struct tile_shape {
  // With bf16, A and B are pairs that move as fp32. With fp16, B is fp16 too.
  lw_dtype a;
  lw_dtype dtype; // of B
  int rows, panels, vectors;
} tile_shape;

typedef struct tile {
  const void *rows[ROWS];
  const char *weights;
  size_t panel_stride;
  vf32 acc[ROWS][VECTORS]; // the rows of each panel in turn
} tile;

#ifdef LW_ISA_FHM

// Multiplies a lane of `x` by eight weights. FMLAL has the result of upcasting and then FMLA, and
// takes its lane from one of the first 16 registers.
#define FMLAL(lane)                                                                                \
  do {                                                                                             \
    __asm__ volatile("fmlal %0.4s, %1.4h, %2.h[" #lane "]" : "+w"(acc[0]) : "w"(w), "x"(x));       \
    __asm__ volatile("fmlal2 %0.4s, %1.4h, %2.h[" #lane "]" : "+w"(acc[1]) : "w"(w), "x"(x));      \
  } while (0)

LW_INLINE void multiply_halves(tile_shape shape, tile *t, const uint16x8_t *inputs, int i_k) {
  LW_UNROLL
  for (int i = 0; i < shape.panels * shape.vectors; i += 2) {
    const int p = i / shape.vectors, v = i % shape.vectors;
    const uint16x8_t w = vld1q_u16((const uint16_t *)(t->weights + p * t->panel_stride) +
                                   i_k * COLUMNS + v * LW_LANES);
    LW_UNROLL
    for (int r = 0; r < shape.rows; r++) {
      vf32 *acc = &t->acc[p * shape.rows + r][v];
      const uint16x8_t x = inputs[r];
      if (i_k == 0) FMLAL(0);
      if (i_k == 1) FMLAL(1);
      if (i_k == 2) FMLAL(2);
      if (i_k == 3) FMLAL(3);
    }
  }
  fence();
}

LW_INLINE void multiply_k(tile_shape shape, tile *t, ptrdiff_t k, int i_k) {
  (void)i_k; // which is zero, in the tail of a run
  uint16x8_t x[ROWS];
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++) x[r] = load_low_u16((const uint16_t *)t->rows[r] + k, 1);
  multiply_halves(shape, t, x, 0);
}

LW_INLINE void multiply_four_k(tile_shape shape, tile *t, ptrdiff_t k) {
  uint16x8_t x[ROWS];
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++)
    x[r] = load_low_u16((const uint16_t *)t->rows[r] + k, LW_PREFETCH_K);
  LW_UNROLL
  for (int i_k = 0; i_k < LW_PREFETCH_K; i_k++) multiply_halves(shape, t, x, i_k);
}

#else

LW_INLINE void load_weights(tile_shape shape, const tile *t, int panel, int i_k, vf32 *w) {
  LW_UNROLL
  for (int v = 0; v < shape.vectors; v++)
    w[v] = vf32_load_as(shape.dtype, t->weights + panel * t->panel_stride,
                        i_k * COLUMNS + v * LW_LANES);
}

LW_INLINE void multiply_k(tile_shape shape, tile *t, ptrdiff_t k, int i_k) {
  LW_UNROLL
  for (int p = 0; p < shape.panels; p++) {
    vf32 w[VECTORS];
    load_weights(shape, t, p, i_k, w);
    LW_UNROLL
    for (int r = 0; r < shape.rows; r++) {
      const float *input = (const float *)t->rows[r] + k + i_k;
      const vf32 x = shape.a == LW_BF16 ? vf32_set_pair(input) : vf32_set(*input);
      vf32 *acc = t->acc[p * shape.rows + r];
      LW_UNROLL
      for (int v = 0; v < shape.vectors; v++)
        acc[v] = shape.a == LW_BF16 ? vf32_dot_bf16(acc[v], x, w[v]) : add_product(acc[v], x, w[v]);
    }
  }
  fence();
}

// LW_PREFETCH_K elements. NEON loads them together, and multiplies by one lane at a time.
LW_INLINE void multiply_four_k(tile_shape shape, tile *t, ptrdiff_t k) {
#ifdef LW_ISA_NEON
  vf32 x[ROWS];
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++)
    x[r] =
        vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)t->rows[r] + k * (ptrdiff_t)sizeof(float)));
  LW_UNROLL
  for (int i_k = 0; i_k < LW_PREFETCH_K; i_k++) {
    LW_UNROLL
    for (int p = 0; p < shape.panels; p++) {
      vf32 w[VECTORS];
      load_weights(shape, t, p, i_k, w);
      LW_UNROLL
      for (int i = 0; i < shape.vectors * shape.rows; i++) {
        const int v = i / shape.rows, r = i % shape.rows;
        vf32 *sum = &t->acc[p * shape.rows + r][v];
#ifdef LW_ISA_BF16
        *sum = vf32_dot_bf16_lane(w[v], x[r], i_k, *sum);
#else
        *sum = vf32_fma_lane(w[v], x[r], i_k, *sum);
#endif
      }
      fence();
    }
  }
#else
  LW_UNROLL
  for (int i_k = 0; i_k < LW_PREFETCH_K; i_k++) multiply_k(shape, t, k, i_k);
#endif
}

#endif

// A tile with rows to spare is waiting for memory, and has the time to ask for every line.
LW_INLINE void prefetch_weights(tile_shape shape, uintptr_t prefetch, size_t panel_stride) {
  const size_t bytes = LW_PREFETCH_K * COLUMNS * lw_float_size(shape.dtype);
  const int lines = shape.rows < ROWS - 1 ? (int)(bytes / 64) : 1;
  LW_UNROLL
  for (int i = 0; i < shape.panels * lines; i++)
    __builtin_prefetch((const void *)(prefetch + i / lines * panel_stride + i % lines * 64), 0, 2);
}

LW_INLINE void prefetch_targets(tile_shape shape, const lw_gemm_tile *job, size_t panel) {
  if (!job->target_rows) return;
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++) {
    const size_t at = (job->target_rows[r] + panel * COLUMNS) * job->target_size;
    LW_UNROLL
    for (size_t line = 0; line < shape.vectors * sizeof(vf32); line += 64) {
      __builtin_prefetch((const void *)(job->targets[0] + at + line), 1);
      __builtin_prefetch((const void *)(job->targets[1] + at + line), 0);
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

LW_INLINE void multiply_tile(tile_shape shape, const lw_gemm_tile *job, size_t panel) {
  const size_t k_bytes = COLUMNS * lw_float_size(shape.dtype);
  uintptr_t prefetch = job->prefetch + panel * job->prefetch_stride;
  prefetch_targets(shape, job, panel);
  tile t;
  t.panel_stride = job->panel_stride;
  t.weights = (const char *)job->b + panel * t.panel_stride;
  LW_UNROLL
  for (int r = 0; r < shape.rows; r++) t.rows[r] = lw_float_at(shape.a, job->a, job->a_rows[r]);
  LW_UNROLL
  for (int i = 0; i < ROWS * VECTORS; i++) t.acc[i / VECTORS][i % VECTORS] = vf32_zero();
  const bool pairs = shape.a == LW_BF16;
  const size_t length = job->run_length >> pairs;
  for (size_t run = 0; run < job->run_count; run++) {
    ptrdiff_t k = job->a_runs[run] >> pairs;
    for (const ptrdiff_t end = k + (ptrdiff_t)(length / LW_PREFETCH_K * LW_PREFETCH_K); k != end;
         k += LW_PREFETCH_K) {
      prefetch_weights(shape, prefetch, t.panel_stride);
      prefetch += job->prefetch_step;
      multiply_four_k(shape, &t, k);
      t.weights += LW_PREFETCH_K * k_bytes;
    }
    for (size_t left = length % LW_PREFETCH_K; left; left--) {
      multiply_k(shape, &t, k++, 0);
      t.weights += k_bytes;
    }
  }
  float *to = job->acc + panel * COLUMNS;
  if (job->k)
    store_tile(shape, &t, to, job->acc_stride, true);
  else
    store_tile(shape, &t, to, job->acc_stride, false);
}

// A last panel that is at most half full gets a narrower tile, in the shapes that many rows use.
LW_INLINE void multiply_rows(const lw_gemm_tile *job, lw_dtype a, lw_dtype dtype, int rows) {
  const size_t narrow = dtype == LW_F32 || (dtype == LW_F16 && rows >= ROWS - 1) ? COLUMNS / 2 : 0;
  size_t panel = 0;
  for (; 4 * rows <= ROWS && (panel + 3) * COLUMNS < job->n; panel += 4)
    multiply_tile((tile_shape){a, dtype, rows, 4, VECTORS}, job, panel);
  for (; 2 * rows <= ROWS && (panel + 1) * COLUMNS < job->n; panel += 2)
    multiply_tile((tile_shape){a, dtype, rows, 2, VECTORS}, job, panel);
  for (; panel * COLUMNS + narrow < job->n; panel++)
    multiply_tile((tile_shape){a, dtype, rows, 1, VECTORS}, job, panel);
  if (narrow && panel * COLUMNS < job->n)
    multiply_tile((tile_shape){a, dtype, rows, 1, VECTORS / 2}, job, panel);
}

// A function for each shape, so that each has the registers to itself.
#if defined(LW_ISA_AVX2)
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#elif defined(LW_ISA_AVX512)
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#else
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5)
#endif

#endif
