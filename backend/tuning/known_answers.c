// Operands stand for whole numbers and scales are powers of two, so no order of summing rounds.
#include "backend/tuning/known_answers.h"

#include <stdlib.h>

#include "backend/tuning/random.h"
#include "base/attrs.h"
#include "base/memory.h"
#include "base/quantized_values.h"

// A row of A spans LOW to HIGH, so that quantizing it gives a scale of one, and ZERO.
enum {
  LOW = -100,
  HIGH = LOW + UINT8_MAX,
  ZERO = INT8_MIN - LOW,
  GROUP = 32,
  TAPS = 9,
  CHUNK = 16
};

static const lw_attrs asymmetric = {.fn = LW_SCALE_ASYMMETRIC,
                                    .quantize = {.min = INT8_MIN, .max = INT8_MAX}};
static const lw_quant floats = {.kind = LW_QUANT_NONE};
static const lw_quant by_tensor = {LW_QUANT_STATIC, LW_I8, .zero = ZERO};
static const lw_quant by_row = {LW_QUANT_DYNAMIC, LW_I8,           .row_group = 1,
                                .min = INT8_MIN,  .max = INT8_MAX, .choose_scale = &asymmetric};
static const lw_quant by_block = {LW_QUANT_DYNAMIC, LW_I8, .row_group = 1, .group = GROUP};

typedef struct format {
  lw_gemm_family packer;
  lw_dtype a, b;
  const lw_quant *a_quant;
  size_t group;
  bool has_zero, strided; // the second: B is not packed, as in a matmul
} format;

static const format formats[] = {
    {LW_GEMM_float, LW_F32, LW_F32, .a_quant = &floats},
    {LW_GEMM_float, LW_F32, LW_F32, &floats, .strided = true},
    {LW_GEMM_float, LW_F16, LW_F16, .a_quant = &floats},
    {LW_GEMM_float, LW_BF16, LW_BF16, .a_quant = &floats},
    {LW_GEMM_bf16, LW_BF16, LW_BF16, .a_quant = &floats},
    {LW_GEMM_f16_pairs, LW_F16, LW_F16, .a_quant = &floats},
    {LW_GEMM_weight_only, LW_F32, LW_I8, .a_quant = &floats},
    {LW_GEMM_weight_only, LW_F32, LW_I4, &floats, GROUP, .has_zero = true},
    {LW_GEMM_weight_only, LW_F32, LW_FP6_E2M3, &floats, .group = GROUP},
    {LW_GEMM_weight_only, LW_F32, LW_FP6_E3M2, &floats, .group = GROUP},
    {LW_GEMM_integer, LW_F32, LW_I8, .a_quant = &by_row},
    {LW_GEMM_integer, LW_F32, LW_I4, &by_row, .group = GROUP},
    {LW_GEMM_integer, LW_F32, LW_I8, &by_block, GROUP, .has_zero = true},
    {LW_GEMM_integer, LW_F32, LW_FP6_E2M3, &by_block, .group = GROUP},
    {LW_GEMM_static_int8, LW_I8, LW_I8, .a_quant = &by_tensor},
    {LW_GEMM_depthwise_int8, LW_I8, LW_I8, .a_quant = &by_tensor},
};

typedef struct shape {
  size_t m, n, k;
  size_t row_step; // between the rows that are compared, from the last one up
} shape;

// Each size leaves a tail. The second shape is only for a kernel that is not given small GEMMs.
static const shape shapes[] = {{37, 35, 70, 1}, {53, 131, 134, 13}};

typedef struct problem {
  const format *format;
  const lw_cpu *cpu;
  shape shape;
  size_t a_width; // the elements in a row of A
  lw_weights weights;
  uint32_t random;

  // All in `memory`. The numbers that A and B stand for have rows of whole chunks.
  char *memory;
  int16_t *a_numbers, *b_numbers;
  void *a, *b, *panels;
  float *scales, *output;
  int8_t *zeros;
} problem;

static bool is_depthwise(const problem *p) { return p->format->packer == LW_GEMM_depthwise_int8; }
static bool has_scales(const format *f) { return !lw_is_float(f->b) && f->a != LW_I8; }
static size_t padded(size_t width) { return lw_round_up(width, CHUNK); }

// False if the CPU has no kernel that packs the format.
static bool lay_out(problem *p) {
  const format *f = p->format;
  const lw_gemm_kernel *packer = lw_gemm_kernel_for(f->packer, p->cpu);
  if (!packer) return false;
  if (is_depthwise(p)) p->shape.k = TAPS;
  const size_t n = p->shape.n, k = p->shape.k;
  p->a_width = is_depthwise(p) ? k * n : k;
  const lw_quant quant = {LW_QUANT_STATIC, f->b,           LW_F32,           f->has_zero,
                          .levels = 1,     .row_group = 1, .group = f->group};
  p->weights = f->strided
                   ? (lw_weights){.dtype = f->b, n, k, .n_stride = (ptrdiff_t)k, .k_stride = 1}
                   : lw_lay_out_weights(packer, f->a_quant, lw_is_float(f->b) ? &floats : &quant,
                                        f->b, n, k);
  return true;
}

static void plan(const problem *p, size_t m, lw_gemm *gemm) {
  const size_t n = p->shape.n;
  *gemm =
      (lw_gemm){p->a,
                p->format->a,
                *p->format->a_quant,
                .rows.operands = 2,
                .runs.operands = 2,
                .run_length = is_depthwise(p) ? 1 : p->shape.k,
                .part_count = 1,
                .parts = {{p->weights, n, {.activation = LW_NO_ACTIVATION, .output = p->output}}}};
  lw_loops_add(&gemm->rows, &(lw_loop){m, {(ptrdiff_t)p->a_width, 1}});
  if (is_depthwise(p)) lw_loops_add(&gemm->runs, &(lw_loop){TAPS, {(ptrdiff_t)n, 1}});
  lw_plan_gemm(gemm, p->cpu, 1);
}

// Each array gets a slot that would hold the largest.
static bool allocate(problem *p) {
  const shape *s = &p->shape;
  const size_t most = LW_MAX(s->m, s->n) * padded(LW_MAX(p->a_width, s->n)) * sizeof(float);
  const size_t slot = lw_round_up(most, LW_ALIGNMENT);
  char *at = p->memory = lw_buffer_allocate(7 * slot + p->weights.panels * p->weights.panel_bytes);
  if (!at) return false;
  p->a_numbers = memset(at, 0, s->m * padded(p->a_width) * sizeof(int16_t));
  p->b_numbers = memset(at += slot, 0, s->n * padded(s->k) * sizeof(int16_t));
  p->a = at += slot;
  p->b = at += slot;
  p->scales = (float *)(at += slot);
  p->zeros = (int8_t *)(at += slot);
  p->output = (float *)(at += slot);
  p->panels = at + slot;
  return true;
}

static void fill_a(problem *p) {
  const format *f = p->format;
  const int32_t low = f->a_quant->group ? -INT8_MAX : LOW,
                high = f->a_quant->group ? INT8_MAX : HIGH;
  for (size_t row = 0, at = 0; row < p->shape.m; row++) {
    for (size_t i = 0; i < p->a_width; i++, at++) {
      const size_t place = i % GROUP;
      const int32_t number = place > 1 ? lw_random_between(&p->random, low, high)
                             : place   ? low
                                       : high;
      p->a_numbers[row * padded(p->a_width) + i] = (int16_t)number;
      if (f->a == LW_I8)
        ((int8_t *)p->a)[at] = (int8_t)(number + ZERO);
      else
        lw_store_f32(p->a, f->a, (ptrdiff_t)at, (float)number);
    }
  }
}

static void fill_b(problem *p) {
  const format *f = p->format;
  const size_t n = p->shape.n, k = p->shape.k, group = f->group ? f->group : k;
  if (lw_is_float(f->b)) {
    for (size_t i = 0; i < n * k; i++)
      lw_store_f32(p->b, f->b, (ptrdiff_t)i, (float)lw_random_between(&p->random, -127, 127));
  } else {
    for (size_t i = 0; i < lw_dtype_bytes(f->b, n * k); i++)
      ((uint8_t *)p->b)[i] = (uint8_t)lw_random_between(&p->random, 0, UINT8_MAX);
  }
  const float unit = lw_is_fp6(f->b) ? lw_fp6_unit(f->b) : 1;
  for (size_t column = 0, at = 0; column < n; column++) {
    for (size_t first = 0; first < k; first += group, at++) {
      p->scales[at] = has_scales(f) ? (float)lw_random_between(&p->random, 1, 2) / unit : 1;
      p->zeros[at] = (int8_t)(f->has_zero ? lw_random_between(&p->random, -3, 3) : 0);
      for (size_t i = first; i < LW_MIN(first + group, k); i++) {
        const double value = lw_load_number(p->b, f->b, (ptrdiff_t)(column * k + i));
        p->b_numbers[column * padded(k) + i] = (int16_t)((value - p->zeros[at]) * p->scales[at]);
      }
    }
  }
}

static void pack_b(problem *p) {
  const format *f = p->format;
  lw_weights *weights = &p->weights;
  weights->data = f->strided ? p->b : p->panels;
  if (f->strided) return;
  const lw_tensor values = {.data = p->b, f->b}, scales = {.data = p->scales, LW_F32},
                  zeros = {.data = p->zeros, LW_I8};
  const lw_tensor *sources[] = {&values, has_scales(f) ? &scales : NULL,
                                f->has_zero ? &zeros : NULL};
  lw_pack_weights(weights, p->cpu, NULL, sources, 1, p->panels);
  lw_measure_weights(weights, f->a_quant, 1);
}

static int32_t answer(const problem *p, size_t row, size_t column) {
  const int16_t *a = p->a_numbers + row * padded(p->a_width);
  const int16_t *b = p->b_numbers + column * padded(p->shape.k);
  int32_t sum = 0;
  if (is_depthwise(p)) {
    for (size_t tap = 0; tap < TAPS; tap++) sum += a[tap * p->shape.n + column] * b[tap];
    return sum;
  }
  // Compilers vectorize a loop of fixed length.
  for (size_t first = 0; first < p->shape.k; first += CHUNK, a += CHUNK, b += CHUNK)
    for (size_t i = 0; i < CHUNK; i++) sum += a[i] * b[i];
  return sum;
}

static bool is_right(const problem *p, size_t m) {
  for (size_t row = (m - 1) % p->shape.row_step; row < m; row += p->shape.row_step)
    for (size_t column = 0; column < p->shape.n; column++)
      if (p->output[row * p->shape.n + column] != (float)answer(p, row, column)) return false;
  return true;
}

typedef struct check {
  const lw_gemm_kernel *kernel;
  lw_gemm_function *run;
  bool reached, right;
} check;

// False if out of memory. The operands are made only once some GEMM reaches the kernel.
static bool solve(problem *p, check *c) {
  const size_t rows[] = {1, LW_GEMV_ROWS - 1, p->shape.m};
  for (size_t i = 0; i < LW_COUNT_OF(rows); i++) {
    lw_gemm gemm;
    plan(p, rows[i], &gemm);
    if (gemm.plan.kernel != c->kernel && p->weights.kernel != c->kernel) continue;
    if (!p->memory) {
      if (!allocate(p)) return false;
      fill_a(p);
      fill_b(p);
      pack_b(p);
      plan(p, rows[i], &gemm);
    }
    void *scratch = lw_buffer_allocate(gemm.plan.scratch_bytes);
    if (!scratch) return false;
    memset(p->output, 0xFF, rows[i] * p->shape.n * sizeof(float));
    c->run(&gemm, NULL, scratch);
    free(scratch);
    c->reached = true;
    c->right &= is_right(p, rows[i]);
  }
  return true;
}

lw_status lw_check_known_answers(lw_gemm_family family, const lw_cpu *cpu, lw_gemm_function *run,
                                 bool *passed, lw_error *error) {
  check c = {lw_gemm_kernel_for(family, cpu), run, .right = true};
  for (size_t s = 0; s < LW_COUNT_OF(shapes) && !c.reached; s++) {
    for (size_t f = 0; f < LW_COUNT_OF(formats) && c.right; f++) {
      problem p = {&formats[f], cpu, shapes[s], .random = 1};
      const bool solved = !lay_out(&p) || solve(&p, &c);
      free(p.memory);
      if (!solved) return lw_no_memory(error);
    }
  }
  *passed = c.reached && c.right;
  return LW_OK;
}
