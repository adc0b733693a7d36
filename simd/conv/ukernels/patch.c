#include "simd/conv/patch.h"

#include "base/assert.h"
#include "base/tensor.h"
#include "simd/vec/math.h"
#include "simd/vec/tile.h"

// What a tile does to its accumulators. If `staged` is set, that is only to store them there, a
// panel's width apart, for the general epilogue.
typedef struct ending {
  vf32 bias[VECTORS];
  const lw_activation *activation;
  const float *operand;
  float *output, *staged;
} ending;

// Without masks, a partial vector takes too many instructions to have in every tile.
enum { HAS_MASKS = LW_LANES == 16 };

static bool is_common(const lw_epilogue *e) {
  const lw_unary fn = e->activation.fn;
  return e->dtype == LW_F32 && !e->scale.data && !e->shift.data && !e->bias.uniform &&
         (!e->bias.data || e->bias.dtype == LW_F32) &&
         (e->combine == LW_NO_OPERAND || e->combine == LW_ADD_BEFORE) &&
         (fn == LW_UNARY_CLAMP || fn == LW_UNARY_HARDSWISH || fn == LW_UNARY_SILU);
}

LW_INLINE void set_ending(ending *end, const lw_epilogue *e, size_t columns, float *staged) {
  end->activation = &e->activation;
  end->operand = e->combine ? e->operand : NULL;
  end->output = e->output;
  end->staged = is_common(e) && (HAS_MASKS || columns % LW_LANES == 0) ? NULL : staged;
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++) {
    end->bias[v] = e->bias.data && !end->staged && v * LW_LANES < columns
                       ? vf32_load_upto(LW_F32, e->bias.data, v * LW_LANES, columns - v * LW_LANES)
                       : vf32_set(-0.0f);
  }
}

static void finish_staged(const lw_epilogue *epilogue, const float *staged,
                          const ptrdiff_t *outputs, size_t pixels, size_t columns) {
  extern const lw_epilogue_kernels LW_TIER_SYMBOL(lw_epilogue_kernels);
  LW_TIER_SYMBOL(lw_epilogue_kernels)
      .finish(epilogue, &(lw_accumulators){staged, COLUMNS, outputs, pixels, 0, columns});
}

// In a function of its own, where its constants have the registers.
static __attribute__((noinline)) void silu_in_place(vf32 *x, int count) {
#pragma GCC unroll 2
  for (int i = 0; i < count; i++) x[i] = vf32_silu(x[i]);
}

LW_INLINE void activate(const lw_activation *activation, vf32 *x, int count) {
  if (activation->fn == LW_UNARY_CLAMP) {
    const vf32 low = vf32_set(activation->alpha), high = vf32_set(activation->beta);
    if (activation->alpha > -INFINITY) {
      LW_UNROLL
      for (int i = 0; i < count; i++) x[i] = vf32_max_fast(low, x[i]);
    }
    if (activation->beta < INFINITY) {
      LW_UNROLL
      for (int i = 0; i < count; i++) x[i] = vf32_min_fast(high, x[i]);
    }
  } else if (activation->fn == LW_UNARY_HARDSWISH) {
    LW_UNROLL
    for (int i = 0; i < count; i++) x[i] = vf32_hardswish(x[i]);
  } else {
    vf32 waiting[VECTORS * ROWS];
    LW_UNROLL
    for (int i = 0; i < count; i++) waiting[i] = x[i];
    silu_in_place(waiting, count);
    LW_UNROLL
    for (int i = 0; i < count; i++) x[i] = waiting[i];
  }
}

// The direct method.

// Vector v of row r is at [v * rows + r].
typedef struct tile {
  const float *rows[ROWS];
  const float *weights;
  vf32 acc[VECTORS * ROWS];
} tile;

typedef struct shape {
  int rows, vectors;
} shape;

typedef enum layout { ADJACENT, SCATTERED, PAIRS, LAYOUTS } layout;

LW_INLINE void multiply_k(shape s, layout as, tile *t, const ptrdiff_t *taps, size_t k) {
  const ptrdiff_t at = as == SCATTERED ? taps[k] : (ptrdiff_t)k;
  vf32 w[VECTORS];
  LW_UNROLL
  for (int v = 0; v < s.vectors; v++) w[v] = vf32_load(t->weights + v * LW_LANES);
  t->weights += COLUMNS;
  LW_UNROLL
  for (int r = 0; r < s.rows; r++) {
    const vf32 x = as == PAIRS ? vf32_set_pair(t->rows[r] + at) : vf32_set(t->rows[r][at]);
    LW_UNROLL
    for (int v = 0; v < s.vectors; v++) {
      vf32 *acc = &t->acc[v * s.rows + r];
      *acc = as == PAIRS ? vf32_dot_bf16(*acc, x, w[v]) : add_product(*acc, x, w[v]);
    }
  }
  fence();
}

// The elements of K in which each of two streams prefetches a line.
enum { PREFETCH_K = LW_LANES == 16 ? 2 : 4 };

typedef struct prefetcher {
  uintptr_t at[2];
  size_t step[2];
} prefetcher;

LW_INLINE void multiply_all(shape s, layout as, tile *t, const lw_direct_job *job,
                            prefetcher *next) {
  const size_t depth = job->depth >> (as == PAIRS);
  const ptrdiff_t *taps = job->taps;
  uintptr_t first = next->at[0], second = next->at[1];
  size_t k = 0;
  for (const size_t end = depth - depth % PREFETCH_K; k != end; k += PREFETCH_K) {
    __builtin_prefetch((const void *)first, 0, 2);
    __builtin_prefetch((const void *)second, 0, 2);
    first += next->step[0];
    second += next->step[1];
    __asm__("" : "+r"(first)); // or GCC keeps the two in a vector register, and spills accumulators
    LW_UNROLL
    for (int i = 0; i < PREFETCH_K; i++) multiply_k(s, as, t, taps, k + i);
  }
  for (; k < depth; k++) multiply_k(s, as, t, taps, k);
  next->at[0] = first, next->at[1] = second;
}

// All operands are read first, since they may be the output, and rows may be repeated.
LW_INLINE void finish_tile(shape s, vf32 *acc, const ending *end, const ptrdiff_t *outputs,
                           size_t columns) {
  const bool is_whole = !HAS_MASKS || columns >= (size_t)s.vectors * LW_LANES;
  LW_UNROLL
  for (int i = 0; i < s.vectors * s.rows; i++) acc[i] = vf32_add(acc[i], end->bias[i / s.rows]);
  if (end->operand) {
    LW_UNROLL
    for (int i = 0; i < s.vectors * s.rows; i++) {
      const size_t column = (size_t)(i / s.rows) * LW_LANES;
      const float *from = end->operand + outputs[i % s.rows] + column;
      if (i / s.rows < s.vectors - 1 || is_whole)
        acc[i] = vf32_add(acc[i], vf32_load(from));
      else
        acc[i] = vf32_add(acc[i], vf32_load_part(from, columns - column));
    }
  }
  activate(end->activation, acc, s.vectors * s.rows);
  float *output = end->output;
  LW_UNROLL
  for (int r = 0; r < s.rows; r++) {
    float *to = output + outputs[r];
    LW_UNROLL
    for (int v = 0; v < s.vectors; v++) {
      if (v < s.vectors - 1 || is_whole)
        vf32_store(to + v * LW_LANES, acc[v * s.rows + r]);
      else
        vf32_store_part(to + v * LW_LANES, acc[v * s.rows + r], columns % LW_LANES);
    }
  }
}

// A tile's share of the job's lists, and of the room for staged results.
typedef struct place {
  const ptrdiff_t *inputs, *outputs;
  float *staged;
} place;

LW_INLINE void multiply_tile(shape s, layout as, const lw_direct_job *job, const ending *end,
                             place at, prefetcher *next) {
  tile t;
  t.weights = job->panel;
  LW_UNROLL
  for (int r = 0; r < s.rows; r++)
    t.rows[r] = (const void *)((const char *)job->input + at.inputs[r]);
  LW_UNROLL
  for (int i = 0; i < s.vectors * s.rows; i++) t.acc[i] = vf32_zero();
  multiply_all(s, as, &t, job, next);
  if (!end->staged) {
    finish_tile(s, t.acc, end, at.outputs, job->columns);
    return;
  }
  LW_UNROLL
  for (int i = 0; i < s.vectors * s.rows; i++)
    vf32_store(at.staged + i % s.rows * COLUMNS + i / s.rows * LW_LANES, t.acc[i]);
}

// A function for each shape and layout, so that each has the registers to itself.
typedef void tile_function(const lw_direct_job *job, const ending *end, const ptrdiff_t *inputs,
                           const ptrdiff_t *outputs, float *staged, prefetcher *next);
#define DEFINE_TILE(name, rows, vectors, as)                                                       \
  static void name##_##vectors##_##as(const lw_direct_job *job, const ending *end,                 \
                                      const ptrdiff_t *inputs, const ptrdiff_t *outputs,           \
                                      float *staged, prefetcher *next) {                           \
    multiply_tile((shape){rows, vectors}, as, job, end, (place){inputs, outputs, staged}, next);   \
  }
#define DEFINE_TILES(vectors, as)                                                                  \
  DEFINE_TILE(whole_tile, ROWS, vectors, as) DEFINE_TILE(short_tile, ROWS - 1, vectors, as)
#define LIST_TILES(vectors, as)                                                                    \
  [as][(vectors) - 1] = {whole_tile_##vectors##_##as, short_tile_##vectors##_##as},
#ifdef LW_ISA_NEON
#define EACH_WIDTH(X, as) X(1, as) X(2, as) X(3, as) X(4, as)
#else
#define EACH_WIDTH(X, as) X(1, as) X(2, as)
#endif
#ifdef LW_ISA_AVX512
#define EACH_TILE(X) EACH_WIDTH(X, ADJACENT) EACH_WIDTH(X, SCATTERED) EACH_WIDTH(X, PAIRS)
#else
#define EACH_TILE(X) EACH_WIDTH(X, ADJACENT) EACH_WIDTH(X, SCATTERED)
#endif
EACH_TILE(DEFINE_TILES)

// Tiles are a row short until whole ones fit what is left. A last one repeats its last pixel.
static void multiply_panel(const lw_direct_job *job, const ending *end, float *staged) {
  static tile_function *const tiles[LAYOUTS][VECTORS][2] = {EACH_TILE(LIST_TILES)};
  const layout as = job->taps ? SCATTERED : job->dtype == LW_F32 ? ADJACENT : PAIRS;
  const size_t turns = (job->depth >> (as == PAIRS)) / PREFETCH_K;
  const size_t steps = LW_MAX(lw_divide_up(job->pixels, ROWS) * turns, 1);
  prefetcher next;
  for (int i = 0; i < 2; i++) {
    const lw_span span = job->prefetch[i];
    next.at[i] = span.bytes ? span.at : (uintptr_t)end;
    next.step[i] = span.bytes ? LW_MIN(lw_divide_up(span.bytes, steps), 64) : 0;
  }
  tile_function *const *by_height = tiles[as][(job->columns - 1) / LW_LANES];
  size_t pixel = 0;
  for (size_t left = job->pixels; left >= ROWS - 1; left = job->pixels - pixel) {
    const bool is_short = left % ROWS;
    by_height[is_short](job, end, job->inputs + pixel, job->outputs + pixel,
                        staged + pixel * COLUMNS, &next);
    pixel += ROWS - is_short;
  }
  if (pixel == job->pixels) return;
  ptrdiff_t inputs[ROWS], outputs[ROWS];
  for (size_t r = 0; r < ROWS; r++) {
    inputs[r] = job->inputs[LW_MIN(pixel + r, job->pixels - 1)];
    outputs[r] = job->outputs[LW_MIN(pixel + r, job->pixels - 1)];
  }
  by_height[1](job, end, inputs, outputs, staged + pixel * COLUMNS, &next);
}

static void multiply(const lw_direct_job *job) {
  LW_ASSERT(job->pixels >= 1 && job->pixels <= LW_PATCH_PIXELS);
  LW_ASSERT(job->columns >= 1 && job->columns <= COLUMNS);
  LW_ASSERT(job->dtype == LW_F32 || (LW_LANES == 16 && !job->taps && job->depth % 2 == 0));
  _Alignas(64) float staged[(LW_PATCH_PIXELS + ROWS) * COLUMNS];
  ending end;
  set_ending(&end, job->epilogue, job->columns, staged);
  multiply_panel(job, &end, staged);
  if (end.staged) finish_staged(job->epilogue, staged, job->outputs, job->pixels, job->columns);
}

// The sliding method.

typedef struct window {
  int taps, stride, pixels;
  bool is_unpadded;
} window;

typedef enum source { RING, INSIDE, EDGE } source;

// Each load serves all the results that it reaches.
LW_INLINE void slide_tile(window w, source kind, const lw_sliding_job *job, size_t pixel,
                          size_t column, vf32 *acc) {
  LW_UNROLL
  for (int p = 0; p < w.pixels; p++) acc[p] = vf32_zero();
  const ptrdiff_t step = job->unpadded.step, width = job->unpadded.width;
  const ptrdiff_t left = job->unpadded.left + (ptrdiff_t)pixel * w.stride;
  for (const lw_line *line = job->lines, *end = line + job->line_count; line < end; line++) {
    const float *from = line->pixels + column;
    if (kind != EDGE) from += kind == RING ? (ptrdiff_t)pixel * w.stride * COLUMNS : left * step;
    const float *weights = line->taps + column;
    __asm__("" : "+r"(from), "+r"(weights)); // or each load's offset is given a register
    vf32 taps[7];
    LW_UNROLL
    for (int t = 0; t < w.taps; t++) taps[t] = vf32_load(weights + t * COLUMNS);
    LW_UNROLL
    for (int i = 0; i < (w.pixels - 1) * w.stride + w.taps; i++) {
      vf32 x = vf32_zero();
      if (kind == RING) x = vf32_load(from + i * COLUMNS);
      if (kind == EDGE && (size_t)(left + i) < (size_t)width)
        x = vf32_load(from + (left + i) * step);
      if (kind == INSIDE) {
        if (i) from += step;
        __asm__("" : "+r"(from));
        x = vf32_load(from);
      }
      LW_UNROLL
      for (int p = 0; p < w.pixels; p++) {
        const int t = i - p * w.stride;
        if (t >= 0 && t < w.taps) acc[p] = add_product(acc[p], x, taps[t]);
      }
      fence();
    }
  }
}

// Gives the sum of the results, of which there are `count` or a whole tile.
LW_INLINE vf32 store_results(int pixels, const vf32 *x, size_t count, float *to, size_t step,
                             size_t columns) {
  vf32 sum = x[0];
  LW_UNROLL
  for (int p = 0; p < pixels; p++, to += step) {
    if ((size_t)p >= count) break;
    if (p) sum = vf32_add(sum, x[p]);
    if (!HAS_MASKS || columns >= LW_LANES)
      vf32_store(to, x[p]);
    else
      vf32_store_part(to, x[p], columns);
  }
  return sum;
}

LW_INLINE void slide_row(window w, const lw_sliding_job *job, const ending *end) {
  const size_t pixels = job->pixels, columns = job->columns, step = job->output_step;
  vf32 sums[VECTORS];
  for (size_t v = 0; v < VECTORS; v++) sums[v] = vf32_zero();
  for (size_t pixel = 0; pixel < pixels; pixel += w.pixels) {
#pragma GCC unroll 1
    for (size_t v = 0, column = 0; column < columns; v++, column += LW_LANES) {
      vf32 acc[LW_SLIDING_PIXELS];
      const ptrdiff_t left = job->unpadded.left + (ptrdiff_t)pixel * w.stride;
      if (!w.is_unpadded)
        slide_tile(w, RING, job, pixel, column, acc);
      else if (left >= 0 && left + (w.pixels - 1) * w.stride + w.taps <= job->unpadded.width)
        slide_tile(w, INSIDE, job, pixel, column, acc);
      else
        slide_tile(w, EDGE, job, pixel, column, acc);
      if (end->staged) {
        LW_UNROLL
        for (int p = 0; p < w.pixels; p++)
          vf32_store(end->staged + (pixel + p) * COLUMNS + column, acc[p]);
        continue;
      }
      LW_UNROLL
      for (int p = 0; p < w.pixels; p++) acc[p] = vf32_add(acc[p], end->bias[v]);
      activate(end->activation, acc, w.pixels);
      float *to = end->output + job->output + pixel * step + column;
      const bool is_whole = pixel + w.pixels <= pixels && column + LW_LANES <= columns;
      const vf32 sum =
          is_whole ? store_results(w.pixels, acc, w.pixels, to, step, LW_LANES)
                   : store_results(w.pixels, acc, pixels - pixel, to, step, columns - column);
      sums[v] = vf32_add(sums[v], sum);
    }
  }
  for (size_t v = 0; job->sums && v < VECTORS; v++) vf32_store(job->sums + v * LW_LANES, sums[v]);
}

LW_INLINE void sum_stored(lw_dtype dtype, const lw_sliding_job *job) {
  for (size_t column = 0; column < job->columns; column += LW_LANES) {
    vf32 sum = vf32_zero();
    for (size_t p = 0, at = job->output + column; p < job->pixels; p++, at += job->output_step)
      sum = vf32_add(sum, vf32_load_upto(dtype, job->epilogue->output, at, job->columns - column));
    vf32_store(job->sums + column, sum);
  }
}

static void finish_row(const lw_sliding_job *job, const float *staged) {
  ptrdiff_t outputs[LW_PATCH_PIXELS];
  for (size_t p = 0; p < job->pixels; p++)
    outputs[p] = (ptrdiff_t)(job->output + p * job->output_step);
  finish_staged(job->epilogue, staged, outputs, job->pixels, job->columns);
  if (job->sums) LW_WITH_DTYPE(job->epilogue->dtype, sum_stored, job);
}

// Images are mostly a multiple of seven or of eight pixels wide.
LW_INLINE void slide_as(int taps, int stride, bool is_unpadded, const lw_sliding_job *job) {
  enum { LONG = LW_SLIDING_PIXELS, SHORT = LONG - 1 };
  _Alignas(64) float staged[(LW_PATCH_PIXELS + LONG) * COLUMNS];
  ending end;
  set_ending(&end, job->epilogue, job->columns, staged);
  if (end.operand) end.staged = staged;
  if (lw_round_up(job->pixels, SHORT) < lw_round_up(job->pixels, LONG))
    slide_row((window){taps, stride, SHORT, is_unpadded}, job, &end);
  else
    slide_row((window){taps, stride, LONG, is_unpadded}, job, &end);
  if (end.staged) finish_row(job, staged);
}

#define EACH_WINDOW(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2)
#define DEFINE_SLIDE(taps, stride)                                                                 \
  static void slide_##taps##_##stride(const lw_sliding_job *job) {                                 \
    slide_as(taps, stride, false, job);                                                            \
  }
#define NAME_SLIDE(taps, stride) slide_##taps##_##stride,
EACH_WINDOW(DEFINE_SLIDE)

static void slide_unpadded(const lw_sliding_job *job) {
  LW_ASSERT(job->taps == 3 && job->columns % LW_LANES == 0);
  if (job->stride == 1)
    slide_as(3, 1, true, job);
  else
    slide_as(3, 2, true, job);
}

static void slide(const lw_sliding_job *job) {
  LW_ASSERT(job->taps == 3 || job->taps == 5 || job->taps == 7);
  LW_ASSERT(job->stride == 1 || job->stride == 2);
  LW_ASSERT(job->pixels <= LW_PATCH_PIXELS && job->columns <= COLUMNS);
  static __typeof__(slide) *const by_window[] = {EACH_WINDOW(NAME_SLIDE)};
  (job->unpadded.is_used ? slide_unpadded : by_window[job->taps - 3 + job->stride - 1])(job);
}

// Squeeze and excitation.

LW_INLINE void scale_vector(lw_dtype dtype, const lw_scaling *job, const void *from, size_t at,
                            size_t channel, size_t count) {
  const vf32 x = vf32_mul(vf32_load_upto(dtype, from, channel, count),
                          vf32_load_upto(dtype, job->scales, channel, count));
  if (dtype == LW_BF16 && job->to_dtype == LW_BF16)
    vf32_store_upto(LW_BF16, job->to, at + channel, x, count);
  else
    vf32_store_upto(LW_F32, job->to, at + channel, x, count);
}

LW_INLINE void scale_as(lw_dtype dtype, const lw_scaling *shared) {
  const lw_scaling job = *shared;
  for (size_t p = 0; p < job.pixels; p++) {
    const void *from = lw_float_at(dtype, job.from, (ptrdiff_t)p * job.stride);
    size_t c = 0;
    for (; c + LW_LANES <= job.channels; c += LW_LANES)
      scale_vector(dtype, &job, from, p * job.channels, c, LW_LANES);
    if (c < job.channels) scale_vector(dtype, &job, from, p * job.channels, c, job.channels - c);
  }
}

static void scale(const lw_scaling *job) {
  LW_ASSERT(job->to_dtype == LW_F32 || (job->to_dtype == LW_BF16 && job->dtype == LW_BF16));
  LW_WITH_DTYPE(job->dtype, scale_as, job);
}

static void average(const float *sums, size_t count, double divisor, lw_dtype dtype, void *means,
                    size_t columns) {
  double totals[COLUMNS] = {0};
  for (size_t i = 0; i < count; i++)
    for (size_t c = 0; c < COLUMNS; c++) totals[c] += sums[i * COLUMNS + c];
  float quotients[COLUMNS];
  for (size_t c = 0; c < COLUMNS; c++) quotients[c] = (float)(totals[c] / divisor);
  for (size_t c = 0; c < columns; c += LW_LANES)
    vf32_store_upto(dtype, means, c, vf32_load(quotients + c), columns - c);
}

const lw_patch_kernels LW_TIER_SYMBOL(lw_patch_kernels) = {"patch_" LW_TIER_NAME, multiply, slide,
                                                           scale, average};
