// Locks that survive fork(), which leaves their holders behind in the parent.
#ifndef LW_BASE_LOCK_H
#define LW_BASE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"

// For long work. In a child that was forked in mid-turn, it gives an error.
typedef struct lw_mutex {
  pthread_mutex_t lock;
  _Atomic uint64_t
      queue; // lw_machine_process, above the number of its threads that hold or await `lock`
} lw_mutex;

// False if out of memory.
bool lw_mutex_init(lw_mutex *mutex);
void lw_mutex_destroy(lw_mutex *mutex);

// Whether this process was forked in mid-turn, so that what the lock guards may be half changed.
bool lw_mutex_is_orphaned(const lw_mutex *mutex);

// Waits for this thread's turn. Fails only if the lock is orphaned.
lw_status lw_mutex_lock(lw_mutex *mutex, lw_error *error);
void lw_mutex_unlock(lw_mutex *mutex);

// For a short change that leaves its data usable at every step. A child takes it over from its
// holder. It starts as zero.
typedef _Atomic uint32_t lw_spinlock; // the holder's process

void lw_spinlock_lock(lw_spinlock *lock);
void lw_spinlock_unlock(lw_spinlock *lock);

#endif
