// Locks that survive fork(), which leaves their holders behind in the parent.
#ifndef LW_BASE_LOCK_H
#define LW_BASE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"

// For long work. In a child that was forked in mid-turn, it gives an error.
typedef struct lw_turns {
  pthread_mutex_t lock;
  _Atomic uint64_t
      queue; // lw_machine_process, above the number of its threads that hold or await `lock`
} lw_turns;

// False if out of memory.
bool lw_turns_init(lw_turns *turns);
void lw_turns_destroy(lw_turns *turns);

// Whether this process was forked in mid-turn, so that what the lock guards may be half changed.
bool lw_turns_are_orphaned(const lw_turns *turns);

// Waits for this thread's turn. Fails only if the lock is orphaned.
lw_status lw_turn_begin(lw_turns *turns, lw_error *error);
void lw_turn_end(lw_turns *turns);

// For a short change that leaves its data usable at every step. A child takes it over from its
// holder. It starts as zero.
typedef _Atomic uint32_t lw_latch; // the holder's process

void lw_latch_close(lw_latch *latch);
void lw_latch_open(lw_latch *latch);

#endif
