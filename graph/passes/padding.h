// Skipping padding. Between its attention nodes a transformer treats each token apart, so it can
// run on the rows that matter alone, packed as base/packed.h describes. Which those are is found in
// each call, from the masks themselves and from what reads the results. So no pattern of a mask is
// matched, and whatever is read is exactly what it would have been.
#ifndef LW_GRAPH_PASSES_PADDING_H
#define LW_GRAPH_PASSES_PADDING_H

#include "base/text.h"
#include "graph/graph.h"

// Runs last at load, since its ops are private. With `zeroes_outputs`, hidden positions of outputs
// may become zero. If some masked attention keeps its padding, `why_not` gets the reason.
lw_status lw_skip_padding(lw_graph *graph, bool zeroes_outputs, lw_text *why_not, lw_error *error);

#endif
