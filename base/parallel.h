// Loops on a pool of threads.
#ifndef LW_BASE_PARALLEL_H
#define LW_BASE_PARALLEL_H

#include "base/tensor.h"

// A NULL pool is the caller alone.
typedef struct pthreadpool lw_pool;

size_t lw_pool_threads(lw_pool *pool);

typedef void lw_task(void *user, size_t thread, size_t index);

// Equals `for (i = 0; i < count; i++) task(user, thread, i)`, with thread < lw_pool_threads(pool).
// Idle threads steal tasks, and a single task runs on the caller. fp32 subnormals are flushed.
void lw_parallel(lw_pool *pool, size_t count, lw_task *task, void *user);
// The same, but keeping subnormals.
void lw_parallel_exact(lw_pool *pool, size_t count, lw_task *task, void *user);

// How many tasks to cut `items` into, when together they cost about `cycles` on one core: one if
// waking threads would not pay, else several for each thread. Zero only for no items.
size_t lw_task_count(lw_pool *pool, size_t items, uint64_t cycles);

// The first item of task `index`; the task ends where the next one begins.
static inline size_t lw_task_begin(size_t items, size_t tasks, size_t index) {
  return items / tasks * index + LW_MIN(index, items % tasks);
}

#endif
