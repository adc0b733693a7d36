// A job's weights in the form from which XNNPACK packs them.
#ifndef LW_BACKEND_XNNPACK_STAGING_H
#define LW_BACKEND_XNNPACK_STAGING_H

#include "backend/xnnpack/job.h"

// A job's constants, borrowed from the graph.
typedef struct lw_xnn_sources {
  const lw_xnn_job *job;
  size_t channels, depth; // the filter as a matrix
  struct {
    const void *data; // NULL if left out or not borrowed
    lw_dtype dtype;
    size_t count;
  } at[LW_XNN_SOURCE_COUNT];
} lw_xnn_sources;

// Borrows the sources from `first` on. Return them even if this fails.
lw_status lw_xnn_borrow(const lw_graph *graph, const lw_xnn_job *job, lw_xnn_source first,
                        lw_xnn_sources *sources, lw_error *error);
void lw_xnn_return(const lw_graph *graph, const lw_xnn_sources *sources);
// Of a channel or of a block.
float lw_xnn_filter_scale(const lw_xnn_sources *sources, size_t index);
// In the unit of the accumulator that XNNPACK adds it to.
double lw_xnn_bias(const lw_xnn_sources *sources, size_t channel);

// These must last until the runtime is created.
typedef struct lw_xnn_staged {
  void *filter, *bias, *scales;
} lw_xnn_staged;

// Makes stand-ins, which XNNPACK accepts but must not run: they are for weights that are already
// packed. Free them even if this fails.
bool lw_xnn_stage(const lw_graph *graph, const lw_xnn_job *job, lw_xnn_staged *staged);
// Turns stand-ins into the real weights.
lw_status lw_xnn_fill(const lw_graph *graph, const lw_xnn_job *job, const lw_xnn_staged *staged,
                      lw_error *error);
void lw_xnn_unstage(lw_xnn_staged *staged);

// Sets the site's filter and bias.
enum xnn_status lw_xnn_define_weights(lw_xnn_site *site, const lw_xnn_staged *staged);

#endif
