#include "base/parallel.h"

#include "base/subnormals.h"

// Handing work to spinning threads and waiting for them costs a few thousand cycles.
enum { CYCLES_PER_TASK = 8000, TASKS_PER_THREAD = 16 };

static void run(lw_pool *pool, lw_workload job) {
  const uint64_t mode = job.flush ? lw_flush_subnormals() : 0;
  if (pool && job.count > 1) {
    atomic_store_explicit(&pool->went_back, false, memory_order_relaxed);
    pool->run(pool, &job);
  } else if (job.count) {
    lw_run_items(&job, 0, 0, job.count);
  }
  if (job.flush) lw_set_float_mode(mode);
}

void lw_parallel(lw_pool *pool, size_t count, lw_task *task, void *user) {
  run(pool, (lw_workload){count, task, NULL, user, true, false});
}

void lw_parallel_exact(lw_pool *pool, size_t count, lw_task *task, void *user) {
  run(pool, (lw_workload){count, task, NULL, user, false, false});
}

void lw_parallel_guided(lw_pool *pool, size_t items, lw_range_task *task, void *user) {
  run(pool, (lw_workload){items, NULL, task, user, true, false});
}

size_t lw_task_count(const lw_pool *pool, size_t items, uint64_t cycles) {
  const size_t threads = lw_pool_threads(pool);
  size_t tasks = LW_MIN(cycles / CYCLES_PER_TASK, threads == 1 ? 1 : threads * TASKS_PER_THREAD);
  if (tasks > threads) tasks -= tasks % threads;
  return LW_MIN(LW_MAX(tasks, 1), items);
}

typedef struct split {
  lw_range_task *task;
  void *user;
  size_t items, tasks;
  size_t reversed; // the ranges go backwards in groups of this many
} split;

static void run_range(void *user, size_t thread, size_t index) {
  const split *s = user;
  index += s->reversed - 1 - 2 * (index % s->reversed);
  s->task(s->user, thread, lw_task_begin(s->items, s->tasks, index),
          lw_task_begin(s->items, s->tasks, index + 1));
}

void lw_parallel_split(lw_pool *pool, size_t items, size_t tasks, lw_range_task *task, void *user,
                       bool flush) {
  if (!tasks) return;
  split s = {task, user, items, tasks, 1};
  run(pool, (lw_workload){tasks, run_range, NULL, &s, flush, false});
}

void lw_parallel_sweep(lw_pool *pool, size_t items, size_t tasks, lw_range_task *task, void *user,
                       bool flush) {
  const bool goes_back = pool && tasks > pool->threads && tasks % pool->threads == 0 &&
                         !atomic_load_explicit(&pool->went_back, memory_order_relaxed);
  split s = {task, user, items, tasks, goes_back ? tasks / pool->threads : 1};
  run(pool, (lw_workload){tasks, run_range, NULL, &s, flush, true});
  if (goes_back) atomic_store_explicit(&pool->went_back, true, memory_order_relaxed);
}
