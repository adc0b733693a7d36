// The thread pool. A loop waits only for the workers that joined it in time, so one that is asleep,
// or has lost its core to another program, does not hold up the model.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/parallel.h"
#include "base/subnormals.h"

enum {
  LINE = 128,
  POLLS = 64,        // between looks at the clock
  SPIN_NS = 1000000, // the spin time before sleeping: several times what a wake-up costs
  YIELD_NS = 50000,  // after this an idle worker yields its core, which a caller may need
};

// The state's fields: the workers in the loop, whether more may join, and a count of the loops.
static const uint64_t JOINED = 0xFFFFFFFF, OPEN = UINT64_C(1) << 32, LOOP = UINT64_C(1) << 33;

typedef struct wait_queue {
  pthread_mutex_t mutex;
  pthread_cond_t condvar;
  atomic_size_t sleepers;
} wait_queue;

typedef struct caller {
  struct caller *_Atomic next;
} caller;

// A thread takes its own range of tasks from the front, and thieves take it from the back.
typedef struct worker {
  _Alignas(LINE) atomic_ptrdiff_t left;
  atomic_size_t end;
  size_t begin;
  struct thread_pool *pool;
  pthread_t thread;
} worker;

typedef struct thread_pool {
  lw_pool base;
  _Alignas(LINE) _Atomic uint64_t state;
  lw_workload job;
  _Alignas(LINE) pthread_mutex_t mutex; // for changing `callers`
  caller *_Atomic callers;              // in order of arrival; the first has the workers
  _Alignas(LINE) wait_queue idle, finishing;
  atomic_bool stopping;
  worker workers[]; // the first stands for the caller
} thread_pool;

// Waits for a loop other than that of `known`, or on `finishing` for the workers to leave.
static bool is_over(const thread_pool *p, const wait_queue *queue, uint64_t state, uint64_t known) {
  return queue == &p->idle ? state / LOOP != known / LOOP : !(state & JOINED);
}

// Spins, then sleeps. Returns the state that ended the wait.
static uint64_t await(thread_pool *p, wait_queue *queue, uint64_t known) {
  uint64_t state;
  for (uint64_t start = 0, waited = 0; waited < SPIN_NS;) {
    for (int i = 0; i < POLLS; i++) {
      state = p->state;
      if (is_over(p, queue, state, known)) return state;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#else
      __asm__ volatile("isb"); // `yield` takes no time
#endif
    }
    const uint64_t now = lw_machine_nanoseconds();
    if (!start) start = now;
    waited = now - start;
    if (queue == &p->idle && waited > YIELD_NS) (void)sched_yield();
  }
  pthread_mutex_lock(&queue->mutex);
  queue->sleepers++;
  for (state = p->state; !is_over(p, queue, state, known); state = p->state)
    pthread_cond_wait(&queue->condvar, &queue->mutex);
  queue->sleepers--;
  pthread_mutex_unlock(&queue->mutex);
  return state;
}

// Call it after changing the state: either it sees the sleeper, or the sleeper sees the change.
static void wake(wait_queue *queue) {
  if (!queue->sleepers) return;
  pthread_mutex_lock(&queue->mutex);
  pthread_mutex_unlock(&queue->mutex);
  pthread_cond_broadcast(&queue->condvar);
}

// A third of a thread's share, which even a core of a third the speed ends in time.
static size_t longest_range(const thread_pool *p, const lw_workload *job) {
  return job->task ? 1 : lw_divide_up(job->count, 3 * p->base.threads);
}

// Takes up to half of the items that a worker has left, and returns how many.
static size_t take(worker *w, size_t most) {
  const ptrdiff_t seen = most > 1 ? atomic_load_explicit(&w->left, memory_order_relaxed) : 0;
  const ptrdiff_t wanted = LW_MIN(LW_MAX(seen / 2, 1), (ptrdiff_t)most);
  const ptrdiff_t left = atomic_fetch_sub_explicit(&w->left, wanted, memory_order_relaxed);
  return left > 0 ? (size_t)LW_MIN(wanted, left) : 0;
}

static void run_tasks(thread_pool *p, size_t self) {
  const lw_workload job = p->job;
  const size_t most = longest_range(p, &job);
  size_t next = p->workers[self].begin, owner = self;
  do {
    worker *w = &p->workers[owner];
    for (size_t count; (count = take(w, most));) {
      const size_t end = owner == self ? next += count : atomic_fetch_sub(&w->end, count);
      lw_run_items(&job, self, end - count, end);
    }
    owner = (owner ? owner : p->base.threads) - 1;
  } while (owner != self);
}

static void *work(void *argument) {
  thread_pool *p = ((worker *)argument)->pool;
  for (uint64_t state = 0; !p->stopping;) {
    state = await(p, &p->idle, state);
    if (!(state & OPEN)) continue;
    state = p->state++;
    if (state & OPEN) {
      const bool flush = p->job.flush;
      const uint64_t mode = flush ? lw_flush_subnormals() : 0;
      run_tasks(p, (size_t)((worker *)argument - p->workers));
      if (flush) lw_set_float_mode(mode);
    }
    if (!(--p->state & (OPEN | JOINED))) wake(&p->finishing);
  }
  return NULL;
}

// Appends `c` to the callers, or removes it if it is there.
static void toggle_caller(thread_pool *p, caller *c) {
  pthread_mutex_lock(&p->mutex);
  caller *_Atomic *link = &p->callers;
  while (*link && *link != c) link = &(*link)->next;
  atomic_store_explicit(link, *link ? c->next : c, memory_order_release);
  pthread_mutex_unlock(&p->mutex);
}

// Callers get the workers first come, first served, for one loop each. Until its turn a caller runs
// its tasks itself, so none is held up by a long loop, or by a caller that has lost its core.
static void run(lw_pool *pool, const lw_workload *job) {
  const size_t count = job->count;
  thread_pool *p = (thread_pool *)pool;
  caller self = {NULL};
  toggle_caller(p, &self);
  size_t next = 0;
  for (size_t end; next < count && p->callers != &self; next = end) {
    end = LW_MIN(next + longest_range(p, job), count);
    lw_run_items(job, 0, next, end);
  }
  if (next < count) {
    const size_t each = (count - next) / pool->threads, longer = (count - next) % pool->threads;
    for (size_t i = 0; i < pool->threads; i++) {
      worker *w = &p->workers[i];
      w->begin = next;
      next += each + (i < longer);
      atomic_store_explicit(&w->end, next, memory_order_relaxed);
      atomic_store_explicit(&w->left, (ptrdiff_t)(next - w->begin), memory_order_relaxed);
    }
    p->job = *job;
    p->state += LOOP + OPEN;
    wake(&p->idle);
    run_tasks(p, 0);
    if ((p->state -= OPEN) & JOINED) await(p, &p->finishing, 0);
  }
  toggle_caller(p, &self);
}

static void destroy(lw_pool *pool) {
  thread_pool *p = (thread_pool *)pool;
  p->stopping = true;
  p->state += LOOP;
  wake(&p->idle);
  for (size_t i = 1; i < pool->threads; i++) pthread_join(p->workers[i].thread, NULL);
  pthread_mutex_destroy(&p->mutex);
  pthread_mutex_destroy(&p->idle.mutex), pthread_cond_destroy(&p->idle.condvar);
  pthread_mutex_destroy(&p->finishing.mutex), pthread_cond_destroy(&p->finishing.condvar);
  free(p);
}

lw_pool *lw_pool_create(size_t threads) {
  thread_pool *p = aligned_alloc(LINE, sizeof *p + threads * sizeof(worker));
  if (!p) return NULL;
  *p = (thread_pool){.base = {1, run, destroy},
                     .mutex = PTHREAD_MUTEX_INITIALIZER,
                     .idle = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0},
                     .finishing = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}};
  for (; p->base.threads < threads; p->base.threads++) {
    worker *w = &p->workers[p->base.threads];
    w->pool = p;
    if (pthread_create(&w->thread, NULL, work, w) == 0) continue;
    destroy(&p->base);
    return NULL;
  }
  return &p->base;
}
