// The stored form, which docs/format.md lays out.
#ifndef LW_GRAPH_FORMAT_STORED_H
#define LW_GRAPH_FORMAT_STORED_H

#include "graph/graph.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "numbers are stored as they are in memory");

#define LW_MAGIC "LANEWISE"
enum { LW_FORMAT_VERSION = 2 };

typedef struct lw_header {
  char magic[8];
  uint64_t version;
  uint64_t total_bytes;
  uint64_t structure_bytes; // these follow the header, and embedded constants follow them
  lw_key structure_key;
} lw_header;

// Starts each section of the structure, from version 2 on.
typedef struct lw_section_header {
  char tag[12];    // padded with zeros
  uint32_t needed; // not zero if a reader that does not know the tag must refuse the file
  uint64_t bytes;  // that follow
} lw_section_header;

typedef enum lw_stored_blob { LW_BLOB_EMBEDDED, LW_BLOB_EXTERNAL, LW_BLOB_ZEROS } lw_stored_blob;
typedef enum lw_stored_attr { LW_STORED_TEXT, LW_STORED_INTS, LW_STORED_REALS } lw_stored_attr;

// Where an embedded constant starts, if whatever is before it ends at `end`.
static inline size_t lw_blob_start(size_t end, size_t bytes) {
  return lw_round_up(end, bytes > LW_SMALL_CONSTANT ? 64 : 8);
}

// Stores the graph as it is.
lw_status lw_graph_write(const lw_graph *graph, const lw_writer *writer, lw_error *error);

#endif
