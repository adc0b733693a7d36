// What the parts of the rewriter share, and rewrites do not see.
#ifndef LW_GRAPH_PASSES_REWRITE_STATE_H
#define LW_GRAPH_PASSES_REWRITE_STATE_H

#include "base/lookup.h"
#include "graph/passes/rewrite.h"

typedef struct lw_rewrite_state {
  lw_evaluator *evaluate;
  lw_copier *deferred_copy;    // or NULL
  lw_rewrite *const *rewrites; // ends at NULL
  lw_lookup nodes, constants;  // those placed in this pass, to find repeats
  const char *name;            // for what is being built
  int depth;                   // of rewrites within rewrites
  size_t fuel;                 // nodes that rewrites may still build in this pass
  size_t room;                 // bytes that folding may still add
  double work;                 // that folding may still do
  bool changed;
  bool no_memory;
} lw_rewrite_state;

// The constant's first equal in this pass.
lw_value lw_intern_constant(lw_rewriter *rewriter, lw_value constant);

// Computes the node now, if its inputs are constants and that is worth it.
bool lw_fold(lw_rewriter *rewriter, const lw_node *node, lw_value *results);

// Credits `heir` with the nodes that it makes needless: `node` and those behind it, back to the
// values that the nodes from `first_built` on read.
void lw_record_merged(lw_rewriter *rewriter, const lw_node *node, size_t first_built,
                      lw_node *heir);

#endif
