#include <pthreadpool.h>

#include "base/parallel.h"

// Handing work to spinning threads and waiting for them costs a few thousand cycles.
enum { CYCLES_PER_TASK = 8000, TASKS_PER_THREAD = 8 };

size_t lw_pool_threads(lw_pool *pool) { return pthreadpool_get_threads_count(pool); }

void lw_parallel(lw_pool *pool, size_t count, lw_task *task, void *user) {
  pthreadpool_parallelize_1d_with_thread(pool, task, user, count,
                                         PTHREADPOOL_FLAG_DISABLE_DENORMALS);
}

void lw_parallel_exact(lw_pool *pool, size_t count, lw_task *task, void *user) {
  pthreadpool_parallelize_1d_with_thread(pool, task, user, count, 0);
}

size_t lw_task_count(lw_pool *pool, size_t items, uint64_t cycles) {
  const size_t threads = lw_pool_threads(pool);
  size_t tasks = LW_MIN(cycles / CYCLES_PER_TASK, threads == 1 ? 1 : threads * TASKS_PER_THREAD);
  if (tasks > threads) tasks -= tasks % threads;
  return LW_MIN(LW_MAX(tasks, 1), items);
}
