// The judge of answers. It follows a graph as it was written, node by node, in float64 interval
// arithmetic. Each node adds the error that any order of fp32 operations could make, so each
// element of a result gets a range, and an answer outside it is wrong.
#ifndef LW_TESTS_FUZZ_JUDGE_JUDGE_H
#define LW_TESTS_FUZZ_JUDGE_JUDGE_H

#include "graph/graph.h"
#include "tests/fuzz/judge/range.h"

// What lies behind a value, where a rewrite or a fusion may then treat the next node differently.
typedef struct history {
  double terms;         // of a sum or a formula that later factors and addends may join; or zero
  double mass;          // of that sum, at the most
  bool is_quantized;    // dequantized, so kernels may sum its quantized values and scale the sum
  double quantum;       // the gap between those values, at the most
  bool has_one_scale;   // for all of them
  bool has_fine_groups; // they are int4 in groups, with scales that bf16 does not hold
  bool hides_keys;      // it is masked scores, or their softmax
  bool hides_infinity;  // and some of the scores were not finite before a mask was added
} history;

typedef struct bounded {
  lw_tensor plain; // dense: what the fallback's kernels give, with nothing rewritten or fused
  size_t count;
  range *ranges; // an integer that is certain is the one in `plain`, which a double may not hold
  history past;
} bounded;

typedef struct judge {
  const lw_graph *graph;
  lw_arena arena;
  bounded *values;
  bool may_fail;        // an index, a divisor or an assertion of the latest call was uncertain
  lw_value stray_value; // the first whose plain result left its own ranges, or LW_NO_VALUE
  size_t stray_element;
} judge;

// The graph must be pruned, and its constants in memory.
judge judge_begin(const lw_graph *graph);
void judge_end(judge *j);

// Bounds every value of a call on dense inputs, then updates the states. LW_BAD_DATA changes none.
lw_status judge_call(judge *j, const int64_t *numbers, const lw_tensor *inputs);

static inline const bounded *judged_output(const judge *j, size_t index) {
  return &j->values[j->graph->values.count + index];
}

// Whether an element of a dense answer is one that the graph may give.
bool is_allowed(const bounded *wanted, const lw_tensor *answer, size_t index);

// Zeroed memory that lasts as long as the arena. It aborts if there is none.
void *must_allocate(lw_arena *arena, size_t count, size_t item_size);

#endif
