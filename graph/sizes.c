#include "graph/sizes.h"

#include <inttypes.h>

#include "base/quantized_values.h"
#include "graph/graph.h"

const char *const lw_size_op_names[LW_SIZE_OP_COUNT] = {
    "symbol", "add", "sub",   "mul",   "div",      "mod", "min",   "max",
    "less",   "and", "floor", "round", "true_div", "pow", "ldexp", "data"};

const char *const lw_relation_names[LW_RELATION_COUNT] = {"eq", "ne", "le"};

static bool is_real(const lw_sizes *sizes, lw_size size) {
  return !lw_size_is_fixed(size) && sizes->expressions.at[lw_size_index(size)].real;
}

bool lw_size_is_operand(const lw_sizes *sizes, lw_size size) {
  return lw_size_is_fixed(size) ? size <= LW_MAX_SIZE
                                : lw_size_index(size) < sizes->expressions.count;
}

bool lw_size_is_valid(const lw_sizes *sizes, lw_size size) {
  return lw_size_is_operand(sizes, size) && !is_real(sizes, size);
}

int64_t lw_size_min(const lw_sizes *sizes, lw_size size) {
  return lw_size_is_fixed(size) ? size : sizes->expressions.at[lw_size_index(size)].min;
}

int64_t lw_size_max(const lw_sizes *sizes, lw_size size) {
  return lw_size_is_fixed(size) ? size : sizes->expressions.at[lw_size_index(size)].max;
}

// Saturates just past the limit, so that the caller can tell.
static int64_t multiply(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) product = (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
  return LW_MAX(-LW_MAX_SIZE - 1, LW_MIN(product, LW_MAX_SIZE + 1));
}

static int64_t divide_down(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// The operands are within the limit and a divisor is not zero; the result may be past the limit.
static int64_t calculate(lw_size_op op, int64_t a, int64_t b) {
  switch (op) {
  case LW_SIZE_ADD:
    return a + b;
  case LW_SIZE_SUB:
    return a - b;
  case LW_SIZE_MUL:
    return multiply(a, b);
  case LW_SIZE_DIV:
    return divide_down(a, b);
  case LW_SIZE_MOD:
    return a - divide_down(a, b) * b;
  case LW_SIZE_MIN:
    return LW_MIN(a, b);
  case LW_SIZE_MAX:
    return LW_MAX(a, b);
  case LW_SIZE_LESS:
    return a < b;
  case LW_SIZE_AND:
    return a & b;
  default: // a whole number is rounded already
    return a;
  }
}

static bool divides(lw_size_op op) { return op == LW_SIZE_DIV || op == LW_SIZE_MOD; }

static bool calculate_checked(lw_size_op op, int64_t a, int64_t b, int64_t *result) {
  if (divides(op) && b == 0) return false;
  *result = calculate(op, a, b);
  return *result >= -LW_MAX_SIZE && *result <= LW_MAX_SIZE;
}

typedef union real_bits {
  double real;
  int64_t bits;
} real_bits;

// `number` is a value or a bound of `size`.
static double as_real(const lw_sizes *sizes, lw_size size, int64_t number) {
  return is_real(sizes, size) ? (real_bits){.bits = number}.real : (double)number;
}

static double calculate_real(lw_size_op op, double a, double b) {
  switch (op) {
  case LW_SIZE_ADD:
    return a + b;
  case LW_SIZE_SUB:
    return a - b;
  case LW_SIZE_MUL:
    return a * b;
  case LW_SIZE_DIV: // 1 // 0.1 is 9, although 1 / 0.1 is 10
    return round((a - lw_real_remainder(a, b)) / b);
  case LW_SIZE_MOD:
    return lw_real_remainder(a, b);
  case LW_SIZE_MIN:
    return fmin(a, b);
  case LW_SIZE_MAX:
    return fmax(a, b);
  case LW_SIZE_LESS:
    return a < b;
  case LW_SIZE_FLOOR:
    return floor(a);
  case LW_SIZE_ROUND:
    return nearbyint(a);
  case LW_SIZE_TRUE_DIV:
    return a / b;
  case LW_SIZE_POW:
    return pow(a, b);
  default:
    return ldexp(a, (int)fmax(fmin(b, 0x1p16), -0x1p16));
  }
}

static bool always_gives_real(lw_size_op op) {
  return op == LW_SIZE_TRUE_DIV || op == LW_SIZE_POW || op == LW_SIZE_LDEXP;
}

static bool works_on_reals(const lw_sizes *sizes, const lw_expression *e) {
  return always_gives_real(e->op) || is_real(sizes, e->a) || is_real(sizes, e->b);
}

// How the expression keeps a result, which saturates if it is whole.
static int64_t kept(const lw_expression *e, double result) {
  if (e->real) return (real_bits){result}.bits;
  return (int64_t)fmax(fmin(result, (double)LW_MAX_SIZE), (double)-LW_MAX_SIZE);
}

static bool evaluate(const lw_sizes *sizes, const lw_expression *e, int64_t a, int64_t b,
                     int64_t *result) {
  if (!works_on_reals(sizes, e)) return calculate_checked(e->op, a, b, result);
  const double real = calculate_real(e->op, as_real(sizes, e->a, a), as_real(sizes, e->b, b));
  *result = kept(e, real);
  if (e->real) return isfinite(real);
  // Shape inference relies on the bounds, which may have been found under another rounding or
  // subnormal mode.
  return fabs(real) <= (double)LW_MAX_SIZE && *result >= e->min && *result <= e->max;
}

// Rounding keeps the order of reals, so these bounds are as exact as those of whole numbers.
static void find_real_bounds(const lw_sizes *sizes, lw_expression *e) {
  const double a[2] = {as_real(sizes, e->a, lw_size_min(sizes, e->a)),
                       as_real(sizes, e->a, lw_size_max(sizes, e->a))};
  const double b[2] = {as_real(sizes, e->b, lw_size_min(sizes, e->b)),
                       as_real(sizes, e->b, lw_size_max(sizes, e->b))};
  bool monotonic =
      !divides(e->op) && e->op != LW_SIZE_POW && (e->op != LW_SIZE_TRUE_DIV || b[0] > 0);
  double min = INFINITY, max = -INFINITY;
  for (int corner = 0; corner < 4; corner++) {
    const double result = calculate_real(e->op, a[corner / 2], b[corner % 2]);
    monotonic &= !isnan(result);
    min = fmin(min, result);
    max = fmax(max, result);
  }
  e->min = kept(e, monotonic ? min : -INFINITY);
  e->max = kept(e, monotonic ? max : INFINITY);
}

static void find_bounds(const lw_sizes *sizes, lw_expression *expression) {
  const int64_t a[2] = {lw_size_min(sizes, expression->a), lw_size_max(sizes, expression->a)};
  const int64_t b[2] = {lw_size_min(sizes, expression->b), lw_size_max(sizes, expression->b)};
  int64_t min = INT64_MAX;
  int64_t max = INT64_MIN;
  if (divides(expression->op) && b[0] <= 0) {
    min = -LW_MAX_SIZE;
    max = LW_MAX_SIZE;
  } else if (expression->op == LW_SIZE_MOD) {
    min = 0;
    max = b[1] - 1;
  } else if (expression->op == LW_SIZE_AND) {
    min = a[0] < 0 && b[0] < 0 ? -LW_MAX_SIZE : 0;
    max = LW_MAX(a[1], b[1]);
  } else {
    // What is left is monotonic in each operand, so the extremes are at the corners.
    for (int corner = 0; corner < 4; corner++) {
      const int64_t result = calculate(expression->op, a[corner / 2], b[corner % 2]);
      min = LW_MIN(min, result);
      max = LW_MAX(max, result);
    }
  }
  expression->min = LW_MIN(LW_MAX(min, -LW_MAX_SIZE), LW_MAX_SIZE);
  expression->max = LW_MAX(LW_MIN(max, LW_MAX_SIZE), -LW_MAX_SIZE);
}

static lw_size fail(lw_sizes *sizes, lw_status status) {
  if (sizes->status == LW_OK) sizes->status = status;
  return 0;
}

static lw_size handle_of(size_t index) { return INT64_MIN + (int64_t)index; }

static lw_size append(lw_sizes *sizes, lw_expression expression) {
  if (sizes->expressions.count == LW_MAX_EXPRESSIONS) return fail(sizes, LW_UNSUPPORTED);
  if (!LW_APPEND(sizes->expressions, expression)) return fail(sizes, LW_NO_MEMORY);
  return handle_of(sizes->expressions.count - 1);
}

lw_size lw_size_symbol(lw_sizes *sizes, int64_t min, int64_t max) {
  return append(sizes, (lw_expression){LW_SIZE_SYMBOL, false, min, max, min, max});
}

// The expression behind `size`, if it applies `op` to something and a plain number.
static const lw_expression *with_number(const lw_sizes *sizes, lw_size size, lw_size_op op) {
  if (lw_size_is_fixed(size)) return NULL;
  const lw_expression *expression = &sizes->expressions.at[lw_size_index(size)];
  return expression->op == op && lw_size_is_fixed(expression->b) ? expression : NULL;
}

// Brings "size op number" to a canonical form. Returns true if the size is then the answer.
static bool merge_number(const lw_sizes *sizes, lw_size_op *op, lw_size *size, int64_t *number) {
  if (*op == LW_SIZE_SUB) {
    *op = LW_SIZE_ADD;
    *number = -*number;
  }
  const lw_expression *product = with_number(sizes, *size, LW_SIZE_MUL);
  const lw_expression *same = with_number(sizes, *size, *op);
  int64_t merged;
  if (*op == LW_SIZE_DIV && product && product->b % *number == 0) {
    *op = LW_SIZE_MUL;
    *size = product->a;
    *number = product->b / *number;
  } else if ((*op == LW_SIZE_ADD || *op == LW_SIZE_MUL) && same &&
             calculate_checked(*op, same->b, *number, &merged)) {
    *size = same->a;
    *number = merged;
  }
  return *op == LW_SIZE_ADD ? *number == 0
                            : (*op == LW_SIZE_MUL || *op == LW_SIZE_DIV) && *number == 1;
}

static lw_size find_or_append(lw_sizes *sizes, lw_expression expression) {
  for (size_t i = 0; i < sizes->expressions.count; i++) {
    const lw_expression *known = &sizes->expressions.at[i];
    if (known->op == expression.op && known->a == expression.a && known->b == expression.b)
      return handle_of(i);
  }
  return append(sizes, expression);
}

// Never regrouped, since that would change the rounding.
static lw_size apply_to_reals(lw_sizes *sizes, lw_expression expression) {
  const lw_size_op op = expression.op;
  expression.real = op != LW_SIZE_LESS && op != LW_SIZE_FLOOR && op != LW_SIZE_ROUND;
  find_real_bounds(sizes, &expression);
  return find_or_append(sizes, expression);
}

lw_size lw_size_apply(lw_sizes *sizes, lw_size_op op, lw_size a, lw_size b) {
  int64_t result;
  if (op == LW_SIZE_DATA) // each is its own, whatever its bounds
    return append(sizes,
                  (lw_expression){op, false, a, b, lw_size_min(sizes, a), lw_size_max(sizes, b)});
  if (divides(op) && b == 0) return fail(sizes, LW_INVALID);
  lw_expression expression = {.op = op, .a = a, .b = b};
  if (works_on_reals(sizes, &expression)) return apply_to_reals(sizes, expression);
  if (op == LW_SIZE_FLOOR || op == LW_SIZE_ROUND) return a;
  if (lw_size_is_fixed(a) && lw_size_is_fixed(b))
    return calculate_checked(op, a, b, &result) ? result : fail(sizes, LW_INVALID);
  if (op == LW_SIZE_SUB && a == b) return 0;
  const bool commutes = op != LW_SIZE_SUB && op != LW_SIZE_LESS && !divides(op);
  if (commutes && a > b) { // a number, or the later handle, goes second
    const lw_size first = b;
    b = a;
    a = first;
  }
  if (lw_size_is_fixed(b) && merge_number(sizes, &op, &a, &b)) return a;
  if (op == LW_SIZE_MIN || op == LW_SIZE_MAX) {
    if (a == b || lw_size_max(sizes, a) <= lw_size_min(sizes, b)) return op == LW_SIZE_MIN ? a : b;
    if (lw_size_max(sizes, b) <= lw_size_min(sizes, a)) return op == LW_SIZE_MIN ? b : a;
  }
  if (op == LW_SIZE_MUL && b == 0) return 0;
  expression = (lw_expression){.op = op, .a = a, .b = b};
  find_bounds(sizes, &expression);
  if (op == LW_SIZE_LESS && expression.min == expression.max) return expression.min;
  return find_or_append(sizes, expression);
}

lw_status lw_sizes_take_status(lw_sizes *sizes, lw_error *error) {
  const lw_status status = sizes->status;
  sizes->status = LW_OK;
  if (status == LW_NO_MEMORY) return lw_no_memory(error);
  if (status == LW_UNSUPPORTED)
    return lw_fail(error, status, "a graph may have at most %d varying sizes", LW_MAX_EXPRESSIONS);
  return status ? lw_fail(error, status, "a size overflows, or is divided by zero") : LW_OK;
}

static lw_status check_guard(const lw_guard *guard, int64_t a, int64_t b, lw_error *error) {
  static const char *const broken[LW_RELATION_COUNT] = {"is not", "is", "exceeds"};
  if (guard->relation == LW_AT_MOST ? a <= b : (a == b) == (guard->relation == LW_EQUAL))
    return LW_OK;
  if (!guard->node) return lw_fail(error, LW_INVALID, "%s", guard->what);
  return lw_fail(error, LW_INVALID, "%s (%" PRId64 " %s %" PRId64 ")", guard->what, a,
                 broken[guard->relation], b);
}

static bool always_holds(const lw_sizes *sizes, const lw_guard *guard) {
  const int64_t gap = lw_size_min(sizes, guard->b) - lw_size_max(sizes, guard->a);
  if (guard->relation == LW_UNEQUAL)
    return gap > 0 || lw_size_min(sizes, guard->a) > lw_size_max(sizes, guard->b);
  return guard->a == guard->b || (guard->relation == LW_AT_MOST && gap >= 0);
}

lw_status lw_sizes_require(lw_sizes *sizes, lw_guard guard, lw_error *error) {
  LW_TRY(lw_sizes_take_status(sizes, error));
  if (lw_size_is_fixed(guard.a) && lw_size_is_fixed(guard.b))
    return check_guard(&guard, guard.a, guard.b, error);
  if (always_holds(sizes, &guard)) return LW_OK;
  // Layers repeat their conditions, so a short look back finds nearly every duplicate.
  const size_t count = sizes->guards.count;
  for (size_t i = count - LW_MIN(count, 64); i < count; i++)
    if (lw_same_guard(&sizes->guards.at[i], &guard)) return LW_OK;
  return LW_APPEND(sizes->guards, guard) ? LW_OK : lw_no_memory(error);
}

static size_t member(const lw_subset *subset, size_t i) {
  return subset ? (size_t)subset->at[i] : i;
}

// Returns the index of the first that has no value, or the length of the table.
static size_t evaluate_expressions(const lw_sizes *sizes, const lw_subset *subset,
                                   int64_t *numbers) {
  for (size_t i = 0; i < (subset ? subset->count : sizes->expressions.count); i++) {
    const size_t index = member(subset, i);
    const lw_expression *e = &sizes->expressions.at[index];
    if (e->op == LW_SIZE_SYMBOL || e->op == LW_SIZE_DATA) continue;
    if (!evaluate(sizes, e, lw_size_value(numbers, e->a), lw_size_value(numbers, e->b),
                  &numbers[index]))
      return index;
  }
  return sizes->expressions.count;
}

static bool is_among(lw_size size, size_t count) {
  return lw_size_is_fixed(size) || lw_size_index(size) < count;
}

lw_status lw_sizes_evaluate(const lw_sizes *sizes, const lw_subset *expressions,
                            const lw_subset *guards, int64_t *numbers, lw_error *error) {
  // A broken guard is often why a later size has no value, and says more.
  const size_t known = evaluate_expressions(sizes, expressions, numbers);
  for (size_t i = 0; i < (guards ? guards->count : sizes->guards.count); i++) {
    const lw_guard *guard = &sizes->guards.at[member(guards, i)];
    if (!is_among(guard->a, known) || !is_among(guard->b, known) ||
        check_guard(guard, lw_size_value(numbers, guard->a), lw_size_value(numbers, guard->b),
                    error) == LW_OK)
      continue;
    if (guard->node) lw_error_prefix(error, "the inputs' shapes do not suit '%s'", guard->node);
    return LW_INVALID;
  }
  if (known == sizes->expressions.count) return LW_OK;
  return lw_fail(error, LW_INVALID, "with these inputs a size overflows or is divided by zero");
}
