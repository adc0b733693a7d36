// Tagging, which gives each node to an engine, and the order in which the claims then run.
#ifndef LW_PARTITIONER_PARTITION_H
#define LW_PARTITIONER_PARTITION_H

#include "partitioner/claim.h"

// Claims in an order that can be run. Claims that nothing needs are gone.
typedef struct lw_partition {
  LW_ARRAY(lw_claim) claims;
  bool had_cycle; // an engine broke the rule of lw_claim_cover, so some claims are unfused
} lw_partition;

// Puts an identity node on each input, output and update, where the memory plan may have to copy.
lw_status lw_mark_boundary(lw_graph *graph, lw_error *error);

// `engines` is indexed by lw_engine_id. The graph must be pruned.
lw_status lw_partition_graph(const lw_graph *graph, const lw_target *target,
                             lw_claim_function *const engines[LW_VIEW], lw_partition *partition,
                             lw_error *error);
void lw_partition_free(lw_partition *partition);

// Reorders the claims after those that they read from, and drops the unneeded ones. LW_INVALID
// means that some wait for each other. Then the partition is left with only the claims of one such
// cycle.
lw_status lw_schedule(const lw_graph *graph, lw_partition *partition, lw_error *error);

#endif
