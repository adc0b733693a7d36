// Sizes that vary between calls: a table of expressions, and the conditions that they must meet.
// Equal expressions get equal handles. Shape rules run once, on handles; a call only evaluates.
#ifndef LW_GRAPH_SIZES_H
#define LW_GRAPH_SIZES_H

#include "graph/memory.h"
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
  LW_SIZE_OP_COUNT
} lw_size_op;

extern const char *const lw_size_op_names[LW_SIZE_OP_COUNT];

typedef struct lw_expression {
  lw_size_op op;
  lw_size a, b;
  int64_t min, max; // bounds on the result
} lw_expression;

typedef struct lw_guard {
  lw_size a, b;
  bool equal;       // a == b rather than a <= b
  const char *what; // static text
  const char *node;
} lw_guard;

typedef struct lw_sizes {
  LW_ARRAY(lw_expression) expressions;
  LW_ARRAY(lw_guard) guards;
  // The first failure of lw_size_apply, which then yields zero. Whoever reports it clears it.
  lw_status status;
} lw_sizes;

static inline bool lw_size_is_fixed(lw_size size) { return size >= -LW_MAX_SIZE; }
static inline size_t lw_size_index(lw_size handle) { return (size_t)(handle - INT64_MIN); }

// `numbers` holds each expression's value for the call at hand.
static inline int64_t lw_size_value(const int64_t *numbers, lw_size size) {
  return lw_size_is_fixed(size) ? size : numbers[lw_size_index(size)];
}

bool lw_size_is_valid(const lw_sizes *sizes, lw_size size);
int64_t lw_size_min(const lw_sizes *sizes, lw_size size);
int64_t lw_size_max(const lw_sizes *sizes, lw_size size);

lw_size lw_size_symbol(lw_sizes *sizes, int64_t min, int64_t max);
lw_size lw_size_apply(lw_sizes *sizes, lw_size_op op, lw_size a, lw_size b);

// Reports and clears `status`.
lw_status lw_sizes_take_status(lw_sizes *sizes, lw_error *error);

// Checks the guard now if it can be decided, and otherwise on every change of shapes.
lw_status lw_sizes_require(lw_sizes *sizes, lw_guard guard, lw_error *error);

// Fills in `numbers` from the symbols' entries in it, and checks the guards.
lw_status lw_sizes_evaluate(const lw_sizes *sizes, int64_t *numbers, lw_error *error);

#endif
