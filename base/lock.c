#include "base/lock.h"

#include <time.h>

#include "base/machine.h"

bool lw_mutex_init(lw_mutex *mutex) {
  atomic_init(&mutex->queue, 0);
  return pthread_mutex_init(&mutex->lock, NULL) == 0;
}

void lw_mutex_destroy(lw_mutex *mutex) { pthread_mutex_destroy(&mutex->lock); }

static bool is_foreign(uint64_t queue, uint64_t process) {
  return (uint32_t)queue != 0 && queue >> 32 != process;
}

bool lw_mutex_is_orphaned(const lw_mutex *mutex) {
  return is_foreign(mutex->queue, lw_machine_process());
}

lw_status lw_mutex_lock(lw_mutex *mutex, lw_error *error) {
  const uint64_t process = lw_machine_process();
  uint64_t queue = mutex->queue;
  do {
    if (is_foreign(queue, process))
      return lw_fail(error, LW_INVALID,
                     "this process was forked while another thread was calling the model; load the "
                     "model again here");
  } while (
      !atomic_compare_exchange_weak(&mutex->queue, &queue, process << 32 | ((uint32_t)queue + 1)));
  pthread_mutex_lock(&mutex->lock);
  return LW_OK;
}

void lw_mutex_unlock(lw_mutex *mutex) {
  pthread_mutex_unlock(&mutex->lock);
  atomic_fetch_sub(&mutex->queue, 1);
}

void lw_spinlock_lock(lw_spinlock *lock) {
  const uint32_t process = lw_machine_process();
  // Sleeping, unlike yielding, lets a holder of lower priority finish.
  while (atomic_exchange(lock, process) == process)
    (void)nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}

void lw_spinlock_unlock(lw_spinlock *lock) { atomic_store(lock, 0); }
