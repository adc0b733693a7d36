// Solves, determinants and Cholesky factors of small matrices, in float64. An item is a matrix.
#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { STRIP = 16, PANEL = 8 }; // columns that stay in registers, and that are eliminated together

// A square matrix, with any right-hand sides beside it.
typedef struct matrix {
  lw_wide *at;
  size_t n, width;
} matrix;

static matrix matrix_for(const lw_call *call) {
  const size_t n = lw_row_width(call->inputs[0]);
  const size_t sides = call->op == LW_OP_SOLVE ? lw_row_width(call->inputs[1]) : 0;
  return (matrix){call->scratch, n, n + sides};
}

static lw_wide *row_of(matrix m, size_t row) { return m.at + row * m.width; }

static lw_work plan(const lw_call *call) {
  const matrix m = matrix_for(call);
  const size_t items = lw_tensor_count(call->outputs[0]), terms = items * m.n * m.n * m.width;
  return (lw_work){.items = items,
                   .cycles = 200 * items + terms,
                   .scratch_bytes = (m.n * m.width + 1) * sizeof(lw_wide),
                   .flops = terms};
}

static void load(const lw_tensor *x, size_t item, matrix m, size_t column) {
  const ptrdiff_t offset = lw_tensor_offset(x, x->rank - 2, item);
  for (size_t i = 0; i < m.n; i++)
    lw_wide_load(x, offset + (ptrdiff_t)i * x->strides[x->rank - 2], x->strides[x->rank - 1],
                 lw_row_width(x), row_of(m, i) + column);
}

static void store(const lw_tensor *out, size_t item, matrix m, size_t column) {
  const size_t width = m.width - column;
  for (size_t i = 0; i < m.n; i++)
    lw_wide_store(out, (ptrdiff_t)((item * m.n + i) * width), width, row_of(m, i) + column);
}

static void store_one(const lw_tensor *out, size_t item, lw_wide value) {
  lw_wide_store(out, (ptrdiff_t)item, 1, &value);
}

// Compilers do not find these vectors by themselves.
typedef double pair __attribute__((vector_size(2 * sizeof(double))));

static pair load_pair(const lw_wide *from) {
  pair x;
  memcpy(&x, from, sizeof x);
  return x;
}

static void store_pair(lw_wide *to, pair x) { memcpy(to, &x, sizeof x); }

static inline void subtract(lw_wide *row, const lw_wide *other, double factor, size_t begin,
                            size_t end) {
  // Pairs count back from the end, so that each is loaded as it was last stored.
  if ((end - begin) % 2) row[begin].real -= factor * other[begin].real, begin++;
  for (size_t j = begin; j < end; j += 2)
    store_pair(row + j, load_pair(row + j) - factor * load_pair(other + j));
}

static inline __attribute__((always_inline)) void
subtract_strip(matrix m, lw_wide *row, size_t first, size_t last, size_t column, size_t pairs) {
  pair rest[STRIP / 2];
  for (size_t j = 0; j < pairs; j++) rest[j] = load_pair(row + column + 2 * j);
  for (size_t k = first; k < last; k++) {
    const lw_wide *other = row_of(m, k) + column;
#pragma GCC unroll 8
    for (size_t j = 0; j < pairs; j++) rest[j] -= row[k].real * load_pair(other + 2 * j);
  }
  for (size_t j = 0; j < pairs; j++) store_pair(row + column + 2 * j, rest[j]);
}

// From `column` on, takes off each row k of [first, last) in turn, times the row's own element k.
static inline __attribute__((always_inline)) void
subtract_rows(matrix m, lw_wide *row, size_t first, size_t last, size_t column) {
  for (; column + STRIP <= m.width; column += STRIP)
    subtract_strip(m, row, first, last, column, STRIP / 2);
  for (; column + 4 <= m.width; column += 4) subtract_strip(m, row, first, last, column, 2);
  for (size_t k = first; column < m.width && k < last; k++)
    subtract(row, row_of(m, k), row[k].real, column, m.width);
}

// Eliminates columns [first, last), and leaves the factors in their places. Rows are swapped to
// their ends, but updated only before column `end`.
static inline __attribute__((always_inline)) double eliminate_panel(matrix m, size_t first,
                                                                    size_t last, size_t end) {
  double sign = 1;
  for (size_t k = first; k < last; k++) {
    lw_wide *top = row_of(m, k), *pivot = top;
    double largest = fabs(top[k].real);
    for (size_t i = k + 1; i < m.n; i++) {
      const double size = fabs(row_of(m, i)[k].real);
      if (size > largest) largest = size, pivot = row_of(m, i);
    }
    if (largest == 0) continue;
    if (pivot != top) sign = -sign;
    for (size_t j = first; pivot != top && j < m.width; j++) {
      const lw_wide held = top[j];
      top[j] = pivot[j];
      pivot[j] = held;
    }
    for (size_t i = k + 1; i < m.n; i++) {
      lw_wide *row = row_of(m, i);
      row[k].real /= top[k].real;
      subtract(row, top, row[k].real, k + 1, end);
    }
  }
  return sign;
}

// Gaussian elimination with partial pivoting, which leaves an upper triangle. It returns the
// permutation's sign.
static double eliminate(matrix m) {
  double sign = 1;
  size_t first = 0;
  for (size_t last = PANEL; last < m.n; first = last, last += PANEL) {
    sign *= eliminate_panel(m, first, last, last);
    for (size_t i = first + 1; i < m.n; i++)
      subtract_rows(m, row_of(m, i), first, LW_MIN(i, last), last);
  }
  return sign * eliminate_panel(m, first, m.n, m.width);
}

static void substitute(matrix m, bool lower, bool unit) {
  for (size_t done = 0; done < m.n; done++) {
    const size_t i = lower ? done : m.n - 1 - done, first = lower ? 0 : i + 1;
    lw_wide *row = row_of(m, i);
    subtract_rows(m, row, first, first + done, m.n);
    const double diagonal = row[i].real;
    if (unit) continue;
    for (size_t j = m.n; j + 1 < m.width; j += 2)
      store_pair(row + j, load_pair(row + j) / diagonal);
    if ((m.width - m.n) % 2) row[m.width - 1].real /= diagonal;
  }
}

static int64_t first_zero_on_diagonal(matrix m) {
  for (size_t i = 0; i < m.n; i++)
    if (row_of(m, i)[i].real == 0) return (int64_t)i + 1;
  return 0;
}

static void solve(const lw_call *call, size_t begin, size_t end) {
  const matrix m = matrix_for(call);
  const int32_t fn = call->attrs->fn;
  const bool unit = fn == LW_SOLVE_UNIT_LOWER || fn == LW_SOLVE_UNIT_UPPER;
  for (size_t item = begin; item < end; item++) {
    load(call->inputs[0], item, m, 0);
    load(call->inputs[1], item, m, m.n);
    if (fn == LW_SOLVE_GENERAL) eliminate(m);
    substitute(m, fn == LW_SOLVE_LOWER || fn == LW_SOLVE_UNIT_LOWER, unit);
    store_one(call->outputs[0], item, (lw_wide){.whole = unit ? 0 : first_zero_on_diagonal(m)});
    store(call->outputs[1], item, m, m.n);
  }
}

static void determinant(const lw_call *call, size_t begin, size_t end) {
  const matrix m = matrix_for(call);
  for (size_t item = begin; item < end; item++) {
    load(call->inputs[0], item, m, 0);
    double sign = eliminate(m), result = call->attrs->log ? 0 : sign;
    for (size_t i = 0; i < m.n; i++) {
      const double pivot = row_of(m, i)[i].real;
      sign *= (pivot > 0) - (pivot < 0);
      result = call->attrs->log ? result + log(fabs(pivot)) : result * pivot;
    }
    store_one(call->outputs[0], item, (lw_wide){.real = result});
    store_one(call->outputs[1], item, (lw_wide){.real = sign});
  }
}

// Leaves the lower factor. At a minor that is not positive definite it stops, and gives its order.
static int64_t factor(matrix m) {
  for (size_t j = 0; j < m.n; j++) {
    const lw_wide *top = row_of(m, j);
    for (size_t i = j; i < m.n; i++) {
      lw_wide *row = row_of(m, i);
      double rest = row[j].real;
      for (size_t k = 0; k < j; k++) rest -= row[k].real * top[k].real;
      row[j].real = rest;
      if (i == j && !(rest > 0)) return (int64_t)j + 1;
      row[j].real = i == j ? sqrt(rest) : rest / top[j].real;
    }
  }
  return 0;
}

static void cholesky(const lw_call *call, size_t begin, size_t end) {
  const matrix m = matrix_for(call);
  for (size_t item = begin; item < end; item++) {
    load(call->inputs[0], item, m, 0);
    for (size_t i = 0; i < m.n; i++)
      lw_wide_fill(row_of(m, i) + i + 1, m.n - i - 1, (lw_wide){.real = 0});
    store_one(call->outputs[0], item, (lw_wide){.whole = factor(m)});
    store(call->outputs[1], item, m, 0);
  }
}

const lw_fallback lw_fallback_solve = {.plan = plan, .run = solve};
const lw_fallback lw_fallback_determinant = {.plan = plan, .run = determinant};
const lw_fallback lw_fallback_cholesky = {.plan = plan, .run = cholesky};
