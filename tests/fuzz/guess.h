// Guesses at the operands and attributes of a node, from a seed.
#ifndef LW_TESTS_FUZZ_GUESS_H
#define LW_TESTS_FUZZ_GUESS_H

#include "graph/ops/ops.h"

typedef struct guess {
  lw_graph *graph;
  uint64_t random;
  lw_size symbol;
  lw_value latest; // the last node's result
  lw_type first;   // the type of this node's first operand
  int depth;       // of the body that is being guessed
} guess;

static inline int32_t below(guess *g, size_t limit) {
  g->random = g->random * 6364136223846793005U + 1442695040888963407U;
  return (int32_t)((g->random >> 33) % limit);
}

static inline bool one_in(guess *g, size_t odds) { return below(g, odds) == 0; }

#define PICK(g, type, ...) ((type[]){__VA_ARGS__})[below(g, LW_COUNT_OF(((type[]){__VA_ARGS__})))]

// Bytes of 0x3C, which are a modest number in every float type.
const void *modest_bytes(void);

lw_size guess_size(guess *g);

// Adds an input, a state or a constant, or takes an earlier result; and may quantize or stride it.
lw_status guess_operand(guess *g, lw_op op, int32_t position, lw_value *value);

// Its bytes are zeros, or else `modest_bytes`.
lw_status add_constant(guess *g, const lw_type *type, bool zeros, lw_value *value);
lw_status add_quantized_weight(guess *g, const lw_type *type, lw_value *value);
// An input, a view of one or a state; or, one time in `constant_odds`, a constant.
lw_status add_source(guess *g, const lw_type *type, size_t constant_odds, lw_value *value);
lw_status emit(guess *g, lw_op op, const lw_value *inputs, size_t count, const lw_attrs *attrs,
               lw_value *value);

enum { FIRST_IDIOM = 0xC0 }; // among the bytes that name a recipe's steps

// Adds several nodes, as models write something that a rewrite or a fusion looks for.
lw_status guess_idiom(guess *g, size_t which, lw_value *first, lw_value *result);

// Adds the op or the idiom that a recipe's byte names.
lw_status guess_step(guess *g, uint8_t byte, lw_value *first, lw_value *result);
lw_status guess_recurrent(guess *g, lw_value *first, lw_value *result);
lw_status guess_control(guess *g, lw_op op, lw_value *first, lw_value *result);

// Replaces floats by their codes, dequantized, as exported models have them.
lw_status round_to_codes(guess *g, lw_value *value);
// Multiplies a linear layer's result by that of a second one on the same input.
lw_status add_sibling(guess *g, lw_value input, lw_value weight, lw_value *result);

#endif
