// Decides which nodes are taken, and in which regions.
#ifndef LW_HOSTS_ONNXRUNTIME_PARTITION_H
#define LW_HOSTS_ONNXRUNTIME_PARTITION_H

#include "hosts/onnxruntime/source.h"

// Gives each node a refusal or a stage, and the values their facts. No path between two nodes of
// a stage leaves it. `takes_all` also takes what the CPU provider would run faster.
OrtStatus *partition(source *s, bool takes_all, int32_t *stage_count);

static inline bool is_in_region(const node *n, int32_t stage) {
  return n && !n->refusal && n->stage == stage;
}

#endif
