// The thread pool. A loop waits only for the workers that joined it in time, so one that is asleep,
// or has lost its core to another program, does not hold up the model.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/lock.h"
#include "base/machine.h"
#include "base/prefetch.h"
#include "base/stealing.h"
#include "base/subnormals.h"

enum {
  LINE = _Alignof(lw_share),
  POLLS = 64,             // between looks at the clock
  YIELD_NS = 50000,       // after this an idle worker yields its core, which a caller may need
  MOST_AHEAD = 256 << 10, // bytes that a thread prefetches as it waits; more gain nothing
  // Bytes between two pauses. Zen 5 drops prefetches that come faster than memory answers.
  BURST = 16 * LW_LINE_BYTES,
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

typedef struct thread_pool {
  lw_pool base;
  uint64_t spin_ns;
  _Alignas(LINE) _Atomic uint64_t state;
  lw_workload job;
  lw_span expected;                     // after the job
  _Alignas(LINE) pthread_mutex_t mutex; // for changing `callers`
  caller *_Atomic callers;              // in order of arrival; the first has the workers
  _Alignas(LINE) wait_queue idle, finishing;
  atomic_bool stopping;
  atomic_size_t started; // workers number themselves from 1, and the caller is 0
  pthread_t *workers;    // they follow the shares
  lw_share shares[];
} thread_pool;

// Waits for a loop other than that of `known`, or on `finishing` for the workers to leave.
static bool is_over(const thread_pool *p, const wait_queue *queue, uint64_t state, uint64_t known) {
  return queue == &p->idle ? state / LOOP != known / LOOP : !(state & JOINED);
}

// Only for a thread that is in the loop.
static lw_span share_of_expected(const thread_pool *p, size_t self) {
  const size_t each = p->expected.bytes / p->base.threads;
  return (lw_span){p->expected.at + self * each, LW_MIN(each, MOST_AHEAD)};
}

// Prefetches `ahead` and leaves the rest of it, then spins, then sleeps. Returns the state that
// ended the wait.
static uint64_t await(thread_pool *p, wait_queue *queue, uint64_t known, lw_span *ahead) {
  uint64_t state;
  for (; ahead->bytes >= BURST; ahead->at += BURST, ahead->bytes -= BURST) {
    state = p->state;
    if (is_over(p, queue, state, known)) return state;
    for (size_t at = 0; at < BURST; at += LW_LINE_BYTES) lw_prefetch((const void *)ahead->at, at);
    lw_pause();
  }
  for (uint64_t start = 0, waited = 0; waited < p->spin_ns;) {
    for (int i = 0; i < POLLS; i++) {
      state = p->state;
      if (is_over(p, queue, state, known)) return state;
      lw_pause();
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

static void run_tasks(thread_pool *p, size_t self) {
  const lw_workload job = p->job;
  lw_taker taker = lw_start_taking(p->shares, p->base.threads, self, &job);
  for (size_t begin, end; lw_take_range(&taker, &begin, &end);)
    lw_run_items(&job, self, begin, end);
}

static void *work(void *argument) {
  thread_pool *p = argument;
  const size_t self = ++p->started;
  lw_span ahead = {0};
  for (uint64_t state = 0; !p->stopping;) {
    state = await(p, &p->idle, state, &ahead);
    if (!(state & OPEN)) continue;
    state = p->state++;
    if (state & OPEN) {
      const bool flush = p->job.flush;
      const uint64_t mode = flush ? lw_flush_subnormals() : 0;
      // Where several loops come before the expected one, it goes on from where it stopped.
      const lw_span share = share_of_expected(p, self);
      if (share.at + share.bytes != ahead.at + ahead.bytes) ahead = share;
      run_tasks(p, self);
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
    end = LW_MIN(next + lw_longest_range(job, pool->threads), count);
    lw_run_items(job, 0, next, end);
  }
  if (next < count) {
    lw_deal_shares(p->shares, pool->threads, next, count);
    p->job = *job;
    p->expected = (lw_span){atomic_load_explicit(&pool->next_at, memory_order_relaxed),
                            atomic_load_explicit(&pool->next_bytes, memory_order_relaxed)};
    lw_span ahead = share_of_expected(p, 0);
    p->state += LOOP + OPEN;
    wake(&p->idle);
    run_tasks(p, 0);
    if ((p->state -= OPEN) & JOINED) await(p, &p->finishing, 0, &ahead);
  }
  toggle_caller(p, &self);
}

static void destroy(lw_pool *pool) {
  thread_pool *p = (thread_pool *)pool;
  p->stopping = true;
  p->state += LOOP;
  wake(&p->idle);
  for (size_t i = 1; i < pool->threads; i++) pthread_join(p->workers[i], NULL);
  pthread_mutex_destroy(&p->mutex);
  pthread_mutex_destroy(&p->idle.mutex), pthread_cond_destroy(&p->idle.condvar);
  pthread_mutex_destroy(&p->finishing.mutex), pthread_cond_destroy(&p->finishing.condvar);
  free(p);
}

lw_pool *lw_pool_create(size_t threads, uint64_t spin_ns) {
  const size_t bytes = sizeof(thread_pool) + threads * (sizeof(lw_share) + sizeof(pthread_t));
  thread_pool *p = aligned_alloc(LINE, lw_round_up(bytes, LINE));
  if (!p) return NULL;
  *p = (thread_pool){.base = {.threads = 1, .run = run, .destroy = destroy},
                     .spin_ns = spin_ns,
                     .mutex = PTHREAD_MUTEX_INITIALIZER,
                     .idle = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0},
                     .finishing = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}};
  p->workers = (pthread_t *)(void *)(p->shares + threads);
  for (; p->base.threads < threads; p->base.threads++) {
    if (pthread_create(&p->workers[p->base.threads], NULL, work, p) == 0) continue;
    destroy(&p->base);
    return NULL;
  }
  return &p->base;
}
