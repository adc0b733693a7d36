// Fitting attention caches to the options, at load. A cache is a state that is only written by
// position and read by attention, so nothing else can tell how it is stored.
#ifndef LW_GRAPH_PASSES_CACHE_H
#define LW_GRAPH_PASSES_CACHE_H

#include "graph/graph.h"

typedef enum lw_kv_cache { LW_KV_CACHE_MODEL, LW_KV_CACHE_FP16, LW_KV_CACHE_INT8 } lw_kv_cache;

// What became of the cache that an attention node reads, or why it stays as declared.
typedef struct lw_cache_note {
  const lw_node *reader;
  const char *text; // in the graph's arena
} lw_cache_note;

typedef LW_ARRAY(lw_cache_note) lw_cache_notes;

// Gives each cache its type, its context (zero keeps the declared one), the batch of its calls and,
// under a window, a ring. It runs last, since shape inference would refuse the types that it sets.
lw_status lw_fit_caches(lw_graph *graph, lw_kv_cache type, int64_t context, lw_cache_notes *notes,
                        lw_error *error);

// Finds caches that a model spells out with index_put and a causal mask over every slot, and reads
// them with cache_attention, which needs no mask. With `writes` it also writes them with
// cache_write, so that they can be sized.
lw_status lw_adopt_caches(lw_graph *graph, bool writes, lw_error *error);

#endif
