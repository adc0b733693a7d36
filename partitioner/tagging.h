// Who has what, while nodes are being offered to the engines.
#ifndef LW_PARTITIONER_TAGGING_H
#define LW_PARTITIONER_TAGGING_H

#include "partitioner/claim.h"

typedef struct lw_tagging {
  // Value v's users, each once, are users[first_user[v]] up to users[first_user[v + 1]].
  size_t *first_user;
  const lw_node **users;
  int32_t *segments; // by node: the set_size nodes before it
  bool *taken;       // by node
  bool *written;     // by value: some claim writes it
  bool *wanted;      // by value: some claim reads it
  bool *decisive;    // by value: see lw_is_decisive
} lw_tagging;

// Sets the flags, which must start false.
void lw_mark_decisive(const lw_graph *graph, bool *decisive);

// Whether the claim leaves every value that others need, and reads none that others have hidden.
bool lw_claim_is_sound(const lw_offer *offer, const lw_claim *claim);

#endif
