// Claims keep the graph's order, except that one which covers a later node waits for what that
// reads.
#include <stdlib.h>

#include "graph/ops/ops.h"
#include "partitioner/partition.h"

typedef enum progress { UNNEEDED, NEEDED, WAITING, PLACED } progress;

typedef struct scheduler {
  const lw_claim *claims;
  int32_t *writer; // by value: its claim, counted from one
  uint8_t *progress;
  int32_t *stack;
  size_t depth;
} scheduler;

static void need(scheduler *s, lw_value value) {
  const int32_t claim = value == LW_NO_VALUE ? -1 : s->writer[value] - 1;
  if (claim < 0 || s->progress[claim] != UNNEEDED) return;
  s->progress[claim] = NEEDED;
  s->stack[s->depth++] = claim;
}

// Returns how many claims are needed.
static size_t find_needed(scheduler *s, const lw_graph *graph) {
  size_t count = 0;
  for (size_t i = 0; i < graph->outputs.count; i++) need(s, graph->outputs.at[i]);
  for (size_t i = 0; i < graph->states.count; i++)
    need(s, lw_info(graph, graph->states.at[i])->update);
  for (size_t i = 0; i < graph->nodes.count; i++)
    if (lw_ops[graph->nodes.at[i]->op]->always_runs) need(s, graph->nodes.at[i]->outputs[0]);
  for (; s->depth; count++) {
    const lw_claim *claim = &s->claims[s->stack[--s->depth]];
    for (int32_t i = 0; i < claim->read_count; i++) need(s, claim->reads[i]);
  }
  return count;
}

static int32_t first_unplaced_source(const scheduler *s, const lw_claim *claim) {
  for (int32_t i = 0; i < claim->read_count; i++) {
    const int32_t source = s->writer[claim->reads[i]] - 1;
    if (source >= 0 && s->progress[source] != PLACED) return source;
  }
  return -1;
}

// The cycle is the stack from `first` up.
static void keep_only_cycle(scheduler *s, int32_t first, lw_partition *to) {
  to->claims.count = 0;
  do to->claims.at[to->claims.count++] = s->claims[s->stack[--s->depth]];
  while (s->stack[s->depth] != first);
}

static lw_status order(scheduler *s, const lw_partition *from, lw_partition *to, lw_error *error) {
  for (size_t next = 0; next < from->claims.count; next++) {
    if (s->progress[next] == NEEDED) s->stack[s->depth++] = (int32_t)next;
    while (s->depth) {
      const int32_t claim = s->stack[s->depth - 1];
      const int32_t source = first_unplaced_source(s, &s->claims[claim]);
      s->progress[claim] = source < 0 ? PLACED : WAITING;
      if (source < 0) {
        to->claims.at[to->claims.count++] = s->claims[claim];
        s->depth--;
      } else if (s->progress[source] == WAITING) {
        keep_only_cycle(s, source, to);
        return lw_fail(error, LW_INVALID, "the steps at '%s' wait for each other",
                       s->claims[claim].covered[0]->name);
      } else {
        s->stack[s->depth++] = source;
      }
    }
  }
  return LW_OK;
}

static lw_status schedule(scheduler *s, const lw_graph *graph, const lw_partition *from,
                          lw_partition *to, lw_error *error) {
  if (!s->writer || !s->progress || !s->stack) return lw_no_memory(error);
  for (size_t i = 0; i < from->claims.count; i++)
    for (int32_t k = 0; k < s->claims[i].write_count; k++)
      s->writer[s->claims[i].writes[k]] = (int32_t)i + 1;
  const size_t count = find_needed(s, graph);
  if (!LW_RESERVE(to->claims, count + 1)) return lw_no_memory(error);
  return order(s, from, to, error);
}

lw_status lw_schedule(const lw_graph *graph, lw_partition *partition, lw_error *error) {
  scheduler s = {.claims = partition->claims.at,
                 .writer = calloc(graph->values.count + 1, sizeof *s.writer),
                 .progress = calloc(partition->claims.count + 1, sizeof *s.progress),
                 .stack = calloc(partition->claims.count + 1, sizeof *s.stack)};
  lw_partition ordered = {0};
  const lw_status status = schedule(&s, graph, partition, &ordered, error);
  lw_partition_free(partition);
  *partition = ordered;
  free(s.writer);
  free(s.progress);
  free(s.stack);
  return status;
}
