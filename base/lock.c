#include "base/lock.h"

#include <time.h>

#include "base/machine.h"

bool lw_turns_init(lw_turns *turns) {
  atomic_init(&turns->queue, 0);
  return pthread_mutex_init(&turns->lock, NULL) == 0;
}

void lw_turns_destroy(lw_turns *turns) { pthread_mutex_destroy(&turns->lock); }

static bool is_foreign(uint64_t queue, uint64_t process) {
  return (uint32_t)queue != 0 && queue >> 32 != process;
}

bool lw_turns_are_orphaned(const lw_turns *turns) {
  return is_foreign(turns->queue, lw_machine_process());
}

lw_status lw_turn_begin(lw_turns *turns, lw_error *error) {
  const uint64_t process = lw_machine_process();
  uint64_t queue = turns->queue;
  do {
    if (is_foreign(queue, process))
      return lw_fail(error, LW_INVALID,
                     "this process was forked while another thread was calling the model; load the "
                     "model again here");
  } while (
      !atomic_compare_exchange_weak(&turns->queue, &queue, process << 32 | ((uint32_t)queue + 1)));
  pthread_mutex_lock(&turns->lock);
  return LW_OK;
}

void lw_turn_end(lw_turns *turns) {
  pthread_mutex_unlock(&turns->lock);
  atomic_fetch_sub(&turns->queue, 1);
}

void lw_latch_close(lw_latch *latch) {
  const uint32_t process = lw_machine_process();
  // Sleeping, unlike yielding, lets a holder of lower priority finish.
  while (atomic_exchange(latch, process) == process)
    (void)nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}

void lw_latch_open(lw_latch *latch) { atomic_store(latch, 0); }
