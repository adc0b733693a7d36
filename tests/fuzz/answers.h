// The differential fuzzer. A seed gives a recipe, its constants, and a few calls of changing shapes
// and contents. Each engine answers them, and the judge allows or rejects every element.
#ifndef LW_TESTS_FUZZ_ANSWERS_H
#define LW_TESTS_FUZZ_ANSWERS_H

#include <stdio.h>

#include "tests/fuzz/judge/judge.h"

typedef struct tally {
  size_t graphs, calls;               // that were answered
  size_t wrong;                       // graphs
  size_t elements, narrow, unbounded; // of the results, by the width of their ranges
  size_t differing;                   // graphs on which right answers were not close
  size_t by_cause[CAUSE_COUNT];       // the same; a graph may count for several
} tally;

typedef struct search {
  FILE *report; // for wrong answers, or NULL
  bool verbose; // reports each graph, its kernels and the start of its values
  // Sees each model before it is called, and each result before it is judged. Either may be NULL.
  void (*see_model)(void *user, lw_model *model);
  void (*see_answer)(void *user, const lw_tensor *answer);
  void *user;
  tally found;
} search;

void try_seed(search *s, uint64_t seed);

void print_tally(FILE *to, const tally *found);
void print_graph(FILE *to, const lw_graph *graph);
void print_kernels(FILE *to, const lw_model *model);
// Of the latest call: a few elements of each value, from that share of its length on.
void print_values(FILE *to, const judge *j, double share);

#endif
