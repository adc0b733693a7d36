// Sizes that vary between calls: a table of expressions, and the conditions that they must meet.
// Equal expressions get equal handles. Shape inference runs once, on handles; a call only
// evaluates.
#ifndef LW_GRAPH_SIZES_H
#define LW_GRAPH_SIZES_H

#include "base/memory.h"
#include "lanewise.h"

#define LW_MAX_SIZE (INT64_C(1) << 60) // the magnitude of any plain size

typedef enum lw_size_op {
  LW_SIZE_SYMBOL, // in [a, b]
  LW_SIZE_ADD,
  LW_SIZE_SUB,
  LW_SIZE_MUL,
  LW_SIZE_DIV,
  LW_SIZE_MOD,
  LW_SIZE_MIN,
  LW_SIZE_MAX,
  LW_SIZE_LESS,     // 1 or 0
  LW_SIZE_AND,      // bit by bit, and never of a real
  LW_SIZE_FLOOR,    // of a; b is zero
  LW_SIZE_ROUND,    // likewise, with ties to even
  LW_SIZE_TRUE_DIV, // gives a real, as do pow and ldexp
  LW_SIZE_POW,
  LW_SIZE_LDEXP, // a * 2^b, which also makes real constants
  LW_SIZE_DATA,  // in [a, b], which may be handles; a set_size node gives it its number
  LW_SIZE_OP_COUNT
} lw_size_op;

extern const char *const lw_size_op_names[LW_SIZE_OP_COUNT];

// A real is a float64 on the way to a size, as in Python's int(height * (224 / width)). Wherever a
// real's value or bound is kept in an int64_t, that holds its bits.
typedef struct lw_expression {
  lw_size_op op;
  bool real;
  lw_size a, b;
  int64_t min, max; // bounds on the result
} lw_expression;

typedef enum lw_relation { LW_EQUAL, LW_UNEQUAL, LW_AT_MOST, LW_RELATION_COUNT } lw_relation;

extern const char *const lw_relation_names[LW_RELATION_COUNT];

typedef struct lw_guard {
  lw_size a, b;
  lw_relation relation;
  const char *what; // is wrong if the relation does not hold
  const char *node; // whose shape inference needs it; NULL if it came through lw_graph_add_guard
} lw_guard;

typedef struct lw_sizes {
  LW_ARRAY(lw_expression) expressions;
  LW_ARRAY(lw_guard) guards;
  // The first failure of lw_size_apply, which then yields zero. Whoever reports it clears it.
  lw_status status;
} lw_sizes;

static inline bool lw_size_is_fixed(lw_size size) { return size >= -LW_MAX_SIZE; }
static inline size_t lw_size_index(lw_size handle) { return (size_t)(handle - INT64_MIN); }

static inline bool lw_size_is(const lw_sizes *sizes, lw_size size, lw_size_op op) {
  return !lw_size_is_fixed(size) && sizes->expressions.at[lw_size_index(size)].op == op;
}

static inline bool lw_same_guard(const lw_guard *x, const lw_guard *y) {
  return x->a == y->a && x->b == y->b && x->relation == y->relation;
}

// `numbers` holds each expression's value for the call at hand.
static inline int64_t lw_size_value(const int64_t *numbers, lw_size size) {
  return lw_size_is_fixed(size) ? size : numbers[lw_size_index(size)];
}

// A real is an operand of other sizes, and nothing else.
bool lw_size_is_operand(const lw_sizes *sizes, lw_size size);
bool lw_size_is_valid(const lw_sizes *sizes, lw_size size);
int64_t lw_size_min(const lw_sizes *sizes, lw_size size);
int64_t lw_size_max(const lw_sizes *sizes, lw_size size);

lw_size lw_size_symbol(lw_sizes *sizes, int64_t min, int64_t max);
lw_size lw_size_apply(lw_sizes *sizes, lw_size_op op, lw_size a, lw_size b);

// Reports and clears `status`.
lw_status lw_sizes_take_status(lw_sizes *sizes, lw_error *error);

// Checks the guard now if it can be decided, and otherwise on every change of shapes.
lw_status lw_sizes_require(lw_sizes *sizes, lw_guard guard, lw_error *error);

// Some entries of a table, in ascending order.
typedef struct lw_subset {
  int32_t *at;
  size_t count;
} lw_subset;

// Fills in those expressions' `numbers` from the entries of symbols and of sizes from data, and
// checks those guards in order. NULL stands for all.
lw_status lw_sizes_evaluate(const lw_sizes *sizes, const lw_subset *expressions,
                            const lw_subset *guards, int64_t *numbers, lw_error *error);

#endif
