#include "simd/gemm/float64.h"

#include <math.h>

#include "base/assert.h"
#include "simd/vec/doubles.h"

enum {
  ROWS = 6,
  VECTORS = LW_VECTOR_REGISTERS / 8,
  COLUMNS = VECTORS * LW_DOUBLE_LANES,
  DEPTH = 128, // of a panel, which fits the first-level cache
  DOTS = 4,
};

// Columns past the last are zeros.
static void pack(lw_f64_matrix b, size_t depth, size_t columns, double *restrict panel) {
  if (columns < COLUMNS) memset(panel, 0, depth * COLUMNS * sizeof *panel);
  if (b.column_stride == 1 && columns == COLUMNS) {
    for (ptrdiff_t k = 0; k < (ptrdiff_t)depth; k++) {
      LW_UNROLL
      for (int j = 0; j < COLUMNS; j += LW_DOUBLE_LANES)
        vf64_store(panel + k * COLUMNS + j, vf64_load(b.data + k * b.row_stride + j));
    }
    return;
  }
  for (ptrdiff_t j = 0; j < (ptrdiff_t)columns; j++) {
    const double *column = b.data + j * b.column_stride;
#pragma GCC unroll 4
    for (ptrdiff_t k = 0; k < (ptrdiff_t)depth; k++)
      panel[k * COLUMNS + j] = column[k * b.row_stride];
  }
}

LW_INLINE void add_tile(int rows, lw_f64_matrix a, const double *panel, size_t depth, double *out,
                        size_t out_stride) {
  vf64 acc[ROWS][VECTORS];
  LW_UNROLL
  for (int i = 0; i < rows; i++) {
    LW_UNROLL
    for (int j = 0; j < VECTORS; j++)
      acc[i][j] = vf64_load(out + i * out_stride + j * LW_DOUBLE_LANES);
  }
  for (ptrdiff_t k = 0; k < (ptrdiff_t)depth; k++) {
    vf64 b[VECTORS];
    LW_UNROLL
    for (int j = 0; j < VECTORS; j++) b[j] = vf64_load(panel + k * COLUMNS + j * LW_DOUBLE_LANES);
    LW_UNROLL
    for (int i = 0; i < rows; i++) {
      const vf64 x = vf64_set(a.data[i * a.row_stride + k * a.column_stride]);
      LW_UNROLL
      for (int j = 0; j < VECTORS; j++) acc[i][j] = vf64_fma(x, b[j], acc[i][j]);
    }
  }
  LW_UNROLL
  for (int i = 0; i < rows; i++) {
    LW_UNROLL
    for (int j = 0; j < VECTORS; j++)
      vf64_store(out + i * out_stride + j * LW_DOUBLE_LANES, acc[i][j]);
  }
}

// A narrow tile goes through a copy.
static void add_rows(size_t rows, size_t columns, lw_f64_matrix a, const double *panel,
                     size_t depth, double *out, size_t out_stride) {
  double copy[ROWS][COLUMNS];
  const bool is_narrow = columns < COLUMNS;
  for (size_t i = 0; is_narrow && i < rows; i++) {
    memset(copy[i], 0, sizeof copy[i]);
    memcpy(copy[i], out + i * out_stride, columns * sizeof *out);
  }
  double *to = is_narrow ? (double *)copy : out;
  const size_t stride = is_narrow ? COLUMNS : out_stride;
  if (rows == ROWS) add_tile(ROWS, a, panel, depth, to, stride);
  if (rows == 2) add_tile(2, a, panel, depth, to, stride);
  if (rows == 1) add_tile(1, a, panel, depth, to, stride);
  for (size_t i = 0; is_narrow && i < rows; i++)
    memcpy(out + i * out_stride, copy[i], columns * sizeof *out);
}

static lw_f64_matrix from(lw_f64_matrix m, size_t row, size_t column) {
  m.data += (ptrdiff_t)row * m.row_stride + (ptrdiff_t)column * m.column_stride;
  return m;
}

static void multiply(const lw_f64_product *job) {
  _Alignas(64) double panel[DEPTH * COLUMNS];
  for (size_t k = 0; k < job->k; k += DEPTH) {
    const size_t depth = LW_MIN(job->k - k, DEPTH);
    for (size_t j = 0; j < job->n; j += COLUMNS) {
      const size_t columns = LW_MIN(job->n - j, COLUMNS);
      pack(from(job->b, k, j), depth, columns, panel);
      for (size_t i = 0, rows; i < job->m; i += rows) {
        rows = job->m - i >= ROWS ? ROWS : LW_MIN(job->m - i, 2);
        add_rows(rows, columns, from(job->a, i, k), panel, depth,
                 job->out + i * job->out_stride + j, job->out_stride);
      }
    }
  }
}

// Adds the products of x with `count` lines, `spacing` apart, to results that are `step` apart.
LW_INLINE void add_dots(int count, const double *x, const double *lines, ptrdiff_t spacing,
                        size_t depth, double *out, size_t step) {
  const size_t whole = depth - depth % LW_DOUBLE_LANES;
  vf64 acc[DOTS];
  LW_UNROLL
  for (int j = 0; j < count; j++) acc[j] = vf64_set(0);
  for (size_t k = 0; k < whole; k += LW_DOUBLE_LANES) {
    LW_UNROLL
    for (int j = 0; j < count; j++)
      acc[j] = vf64_fma(vf64_load(x + k), vf64_load(lines + j * spacing + k), acc[j]);
  }
  LW_UNROLL
  for (int j = 0; j < count; j++) {
    double lanes[LW_DOUBLE_LANES], sum = 0;
    vf64_store(lanes, acc[j]);
    for (int lane = 0; lane < LW_DOUBLE_LANES; lane++) sum += lanes[lane];
    for (size_t k = whole; k < depth; k++) sum = fma(x[k], (lines + j * spacing)[k], sum);
    out[j * step] += sum;
  }
}

// Goes once through the operand that has more lines.
static void dot(const lw_f64_product *job) {
  LW_ASSERT(job->a.column_stride == 1 && job->b.row_stride == 1);
  const bool by_columns = job->n > job->m;
  const double *many = by_columns ? job->b.data : job->a.data;
  const double *few = by_columns ? job->a.data : job->b.data;
  const ptrdiff_t spacing = by_columns ? job->b.column_stride : job->a.row_stride;
  const ptrdiff_t few_spacing = by_columns ? job->a.row_stride : job->b.column_stride;
  const size_t step = by_columns ? 1 : job->out_stride, few_step = by_columns ? job->out_stride : 1;
  const size_t lines = LW_MAX(job->m, job->n);
  for (size_t j = 0, count; j < lines; j += count) {
    count = lines - j >= DOTS ? DOTS : 1;
    for (size_t i = 0; i < LW_MIN(job->m, job->n); i++) {
      const double *x = few + (ptrdiff_t)i * few_spacing, *first = many + (ptrdiff_t)j * spacing;
      double *out = job->out + i * few_step + j * step;
      if (count == DOTS)
        add_dots(DOTS, x, first, spacing, job->k, out, step);
      else
        add_dots(1, x, first, spacing, job->k, out, step);
    }
  }
}

const lw_float64_kernels LW_TIER_SYMBOL(lw_float64_kernels) = {"float64_" LW_TIER_NAME, ROWS,
                                                               COLUMNS, multiply, dot};
