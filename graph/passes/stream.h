// A stream is the values that carry one batch of sequences through some self-attention. This finds
// which of its nodes can do without padding, and padding.c rewrites them.
#ifndef LW_GRAPH_PASSES_STREAM_H
#define LW_GRAPH_PASSES_STREAM_H

#include "graph/graph.h"

enum { LW_QUERY, LW_KEY, LW_VALUE, LW_MASK }; // an attention node's inputs

typedef struct lw_stream_value {
  int32_t row_axes; // 2 for [B, S, ...], 1 for [B * S, ...], and otherwise 0
  lw_value set;     // another of its stream, or itself: a disjoint-set forest
  bool varies;      // with the contents of an input or a state
  bool attended;    // it follows from some attention
  bool carries;     // it is a stream's own, unlike the ids, masks and tables that streams may share
  bool early;       // needed to choose the rows, so computed before them
  bool whole;       // every row is read
  bool read;        // by more than views on the way to an output
  bool packed;
  const lw_node *reader; // that makes it whole; NULL if only an output or a state does
} lw_stream_value;

typedef enum lw_role {
  LW_ROLE_PLAIN,    // it stays as it is
  LW_ROLE_EARLY,    // likewise, but runs before the rows are chosen
  LW_ROLE_PACKED,   // it treats rows apart, or is self-attention, and runs on packed rows
  LW_ROLE_SELECTS,  // it reads some rows of an input, which early values tell
  LW_ROLE_QUERIES,  // attention from queries that are not packed, to packed keys and values
  LW_ROLE_MEASURES, // it finds the range of a whole tensor, from the rows that are computed
  LW_ROLE_SHOWS,    // a view on the way to an output, whose hidden positions are zero
} lw_role;

typedef struct lw_stream {
  lw_graph *graph;
  bool zeroes_outputs;
  const lw_node *anchor;       // its first attention with a mask
  lw_size batch, length, rows; // B, S and B * S
  lw_stream_value *values;
  lw_role *roles; // by node
} lw_stream;

// Whether the node is attention among positions of one shape, under a mask with an entry for each.
bool lw_may_hide_padding(const lw_graph *graph, const lw_node *node);

// Fills in `varies` and `attended`, which are the same for any anchor.
void lw_trace_sources(const lw_stream *stream);
// Fills in the rest, from zeros. False if the anchor is not self-attention.
bool lw_find_stream(lw_stream *stream);
bool lw_is_in_stream(const lw_stream *stream, lw_value value);

// Whether the node sums up a whole tensor only to keep its numbers in range: a quantizer's scale,
// or T5's search for an overflow of fp16.
bool lw_measures_range(const lw_graph *graph, const lw_node *node);
// Whether an input of a packed node has a row for each of the result's, or broadcasts to that.
bool lw_follows_rows(const lw_node *node, int32_t input);
// Whether the value has one element, or is repeated, along the row axes of a result of that rank.
bool lw_is_same_for_rows(const lw_type *type, int32_t rank, int32_t row_axes);

#endif
