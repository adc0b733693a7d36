// Loops on a pool of threads.
#ifndef LW_BASE_PARALLEL_H
#define LW_BASE_PARALLEL_H

#include <stdatomic.h>

#include "base/read_ahead.h"

typedef void lw_task(void *user, size_t thread, size_t index);
typedef void lw_range_task(void *user, size_t thread, size_t begin, size_t end);

// What to do with `count` items. One of the two functions is NULL.
typedef struct lw_workload {
  size_t count;
  lw_task *task;
  lw_range_task *range_task; // for as many items at a time as the pool sees fit
  void *user;
  bool flush;  // the caller is flushing subnormals, and so must workers
  bool sweeps; // a share's data is likely to be in its owner's cache
} lw_workload;

static inline void lw_run_items(const lw_workload *job, size_t thread, size_t begin, size_t end) {
  if (job->range_task) job->range_task(job->user, thread, begin, end);
  for (; job->task && begin < end; begin++) job->task(job->user, thread, begin);
}

// A NULL pool is the caller alone. The tag makes it the pthreadpool_t that XNNPACK takes.
typedef struct pthreadpool lw_pool;
struct pthreadpool {
  size_t threads;
  void (*run)(lw_pool *pool, const lw_workload *job); // of two or more items
  void (*destroy)(lw_pool *pool);
  _Alignas(128) atomic_bool went_back;   // in the last loop; away from what the workers read
  _Atomic uintptr_t next_at, next_bytes; // see lw_pool_expect
};

// How long a thread spins before it sleeps.
enum {
  LW_SPIN_NS = 1000000,       // several times what a wake-up costs
  LW_THRIFTY_SPIN_NS = 50000, // where spinning counts against a CPU quota: about what one costs
};

// The caller counts as one of the threads. NULL if the system refuses the memory or a thread.
lw_pool *lw_pool_create(size_t threads, uint64_t spin_ns);

static inline size_t lw_pool_threads(const lw_pool *pool) { return pool ? pool->threads : 1; }

// Bytes to leave unused after each thread's scratch. A core's prefetcher runs several strides past
// the end of its own, and would take lines from a neighbour that is writing them. Between two of
// Zen 5's core complexes, that slowed a convolution by a third.
static inline size_t lw_scratch_gap(size_t threads) { return threads > 1 ? 64 << 10 : 0; }

// The scratch of all threads, where `each` includes the gap. The last thread needs none.
static inline size_t lw_scratch_of_all(size_t threads, size_t each) {
  return threads * each - lw_scratch_gap(threads);
}

// Says what a later loop will read, in equal shares. From the next loop on, a thread that waits
// prefetches the start of its share. It is only a hint, so callers may overwrite each other's.
static inline void lw_pool_expect(lw_pool *pool, lw_span next) {
  if (!pool) return;
  atomic_store_explicit(&pool->next_at, next.at, memory_order_relaxed);
  atomic_store_explicit(&pool->next_bytes, next.bytes, memory_order_relaxed);
}

// Equals `for (i = 0; i < count; i++) task(user, thread, i)`, with thread < lw_pool_threads(pool).
// Idle threads steal tasks, and a single task runs on the caller. fp32 subnormals are flushed.
void lw_parallel(lw_pool *pool, size_t count, lw_task *task, void *user);
// The same, but keeping subnormals.
void lw_parallel_exact(lw_pool *pool, size_t count, lw_task *task, void *user);

// Equals `task(user, thread, 0, items)`, cut anywhere. Ranges start long and shrink to one item, so
// threads end together, and work that is cheaper in bulk is mostly done so. Subnormals are flushed.
void lw_parallel_guided(lw_pool *pool, size_t items, lw_range_task *task, void *user);

// How many tasks to cut `items` into, when together they cost about `cycles` on one core: one if
// waking threads would not pay, else several for each thread. Zero only for no items.
size_t lw_task_count(const lw_pool *pool, size_t items, uint64_t cycles);

// The first item of task `index`; the task ends where the next one begins. The longer tasks are
// spread out, so that threads with as many tasks have as many items.
static inline size_t lw_task_begin(size_t items, size_t tasks, size_t index) {
  return items / tasks * index + (items % tasks * index + tasks - 1) / tasks;
}

// Equals `task(user, thread, 0, items)`, cut at lw_task_begin into `tasks` <= `items` ranges.
void lw_parallel_split(lw_pool *pool, size_t items, size_t tasks, lw_range_task *task, void *user,
                       bool flush);

// The same, but each thread takes its ranges in the opposite order to the pool's last loop. So it
// starts with the part of a tensor that the step before has left in its own cache. For the same
// reason, a thread that has kept pace is left its last range or two.
void lw_parallel_sweep(lw_pool *pool, size_t items, size_t tasks, lw_range_task *task, void *user,
                       bool flush);

// A sweep with as many ranges as lw_task_count gives. The exact form keeps subnormals.
static inline void lw_parallel_ranges(lw_pool *pool, size_t items, uint64_t cycles,
                                      lw_range_task *task, void *user) {
  lw_parallel_sweep(pool, items, lw_task_count(pool, items, cycles), task, user, true);
}
static inline void lw_parallel_ranges_exact(lw_pool *pool, size_t items, uint64_t cycles,
                                            lw_range_task *task, void *user) {
  lw_parallel_sweep(pool, items, lw_task_count(pool, items, cycles), task, user, false);
}

#endif
