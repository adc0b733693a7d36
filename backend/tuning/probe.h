// A graph of one layer, on which the candidates for a kind of layer are timed.
#ifndef LW_BACKEND_TUNING_PROBE_H
#define LW_BACKEND_TUNING_PROBE_H

#include "partitioner/kinds.h"

enum { LW_PROBE_SIZES = 3 };

typedef struct lw_probe {
  lw_graph *graph;
  const lw_node *layer;
  lw_tensor inputs[LW_PROBE_SIZES]; // from the smallest to the largest, over the same data
  void *output;                     // with room for the largest
  lw_arena arena;
} lw_probe;

// Wider for more threads. Free it even after a failure.
lw_status lw_probe_create(lw_layer_kind kind, size_t threads, lw_probe *probe, lw_error *error);
void lw_probe_free(lw_probe *probe);

#endif
