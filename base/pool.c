// The threads behind pthreadpool's loops, in place of its own pthreads.c.
//
// That one waits for every worker in every loop, so a single worker that is asleep, or has lost its
// core to another program, holds up the model. Any thread steals what the others have not begun, so
// here a loop waits only for the workers that joined it in time.
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <threadpool-object.h>

#include "base/machine.h"
#include "base/subnormals.h"

enum {
  LINE = 128,
  POLLS = 64, // between looks at the clock
  // How long to spin before sleeping: several times what a wake-up costs.
  SPIN_NS = 1000000,
  // After this, an idle worker lets others have its core, one of whom may be the caller.
  COURTESY_NS = 50000,
};

// The gate's fields: the workers inside, whether more may enter, and a count of the loops.
static const uint64_t INSIDE = 0xFFFFFFFF, OPEN = UINT64_C(1) << 32, LOOP = UINT64_C(1) << 33;

typedef struct bedroom {
  pthread_mutex_t lock;
  pthread_cond_t bell;
  atomic_size_t sleepers;
} bedroom;

// It lies just before its pool.
typedef struct crew {
  _Alignas(LINE) _Atomic uint64_t gate;
  _Alignas(LINE) pthread_mutex_t turn; // callers go one at a time
  _Alignas(LINE) bedroom workers, caller;
  atomic_bool dismissed;
  size_t started; // workers
} crew;

static crew *crew_of(struct pthreadpool *pool) { return (crew *)pool - 1; }

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb"); // `yield` takes no time
#endif
}

typedef bool condition(uint64_t gate, uint64_t known);

static bool has_new_loop(uint64_t gate, uint64_t known) { return gate / LOOP != known / LOOP; }
static bool is_empty(uint64_t gate, uint64_t known) { return (void)known, !(gate & INSIDE); }

// Returns the gate as it was when the condition held.
static uint64_t await(crew *c, bedroom *room, condition *holds, uint64_t known) {
  uint64_t gate;
  for (uint64_t start = 0, waited = 0; waited < SPIN_NS;) {
    for (int i = 0; i < POLLS; i++, relax()) {
      gate = atomic_load(&c->gate);
      if (holds(gate, known)) return gate;
    }
    const uint64_t now = lw_machine_nanoseconds();
    if (!start) start = now;
    waited = now - start;
    if (room == &c->workers && waited > COURTESY_NS) (void)sched_yield();
  }
  pthread_mutex_lock(&room->lock);
  atomic_fetch_add(&room->sleepers, 1);
  for (gate = atomic_load(&c->gate); !holds(gate, known); gate = atomic_load(&c->gate))
    pthread_cond_wait(&room->bell, &room->lock);
  atomic_fetch_sub(&room->sleepers, 1);
  pthread_mutex_unlock(&room->lock);
  return gate;
}

// Call it after changing the gate: then either it sees the sleeper, or the sleeper sees the change.
static void wake(bedroom *room) {
  if (!atomic_load(&room->sleepers)) return;
  pthread_mutex_lock(&room->lock);
  pthread_mutex_unlock(&room->lock);
  pthread_cond_broadcast(&room->bell);
}

static void take_part(struct pthreadpool *pool, struct thread_info *thread) {
  const thread_function_t function =
      (thread_function_t)pthreadpool_load_relaxed_void_p(&pool->thread_function);
  const bool flushes =
      pthreadpool_load_relaxed_uint32_t(&pool->flags) & PTHREADPOOL_FLAG_DISABLE_DENORMALS;
  const struct fpu_state found = get_fpu_state();
  if (flushes) disable_fpu_denormals();
  function(pool, thread);
  if (flushes) set_fpu_state(found);
}

static void *work(void *argument) {
  struct thread_info *thread = argument;
  crew *c = crew_of(thread->threadpool);
  for (uint64_t gate = 0; !atomic_load(&c->dismissed);) {
    gate = await(c, &c->workers, has_new_loop, gate);
    if (!(gate & OPEN)) continue;
    gate = atomic_fetch_add(&c->gate, 1);
    if (gate & OPEN) take_part(thread->threadpool, thread);
    if ((atomic_fetch_sub(&c->gate, 1) & (OPEN | INSIDE)) == 1) wake(&c->caller);
  }
  return NULL;
}

static void share_out(struct pthreadpool *pool, size_t items) {
  const size_t threads = pool->threads_count.value;
  const struct fxdiv_result_size_t each = fxdiv_divide_size_t(items, pool->threads_count);
  for (size_t i = 0, first = 0; i < threads; i++) {
    const size_t count = each.quotient + (i < each.remainder);
    pthreadpool_store_relaxed_size_t(&pool->threads[i].range_start, first);
    pthreadpool_store_relaxed_size_t(&pool->threads[i].range_length, count);
    first += count;
    pthreadpool_store_relaxed_size_t(&pool->threads[i].range_end, first);
  }
}

void pthreadpool_parallelize(struct pthreadpool *threadpool, thread_function_t thread_function,
                             const void *params, size_t params_size, void *task, void *context,
                             size_t linear_range, uint32_t flags) {
  crew *c = crew_of(threadpool);
  pthread_mutex_lock(&c->turn);
  pthreadpool_store_relaxed_void_p(&threadpool->thread_function, (void *)thread_function);
  pthreadpool_store_relaxed_void_p(&threadpool->task, task);
  pthreadpool_store_relaxed_void_p(&threadpool->argument, context);
  pthreadpool_store_relaxed_uint32_t(&threadpool->flags, flags);
  if (params_size) memcpy(&threadpool->params, params, params_size);
  share_out(threadpool, linear_range);
  atomic_fetch_add(&c->gate, LOOP + OPEN);
  wake(&c->workers);
  take_part(threadpool, &threadpool->threads[0]);
  if (atomic_fetch_sub(&c->gate, OPEN) & INSIDE) await(c, &c->caller, is_empty, 0);
  pthread_mutex_unlock(&c->turn);
}

// Gives NULL if the system refuses the memory or any of the threads.
struct pthreadpool *pthreadpool_create(size_t threads_count) {
  const size_t bytes =
      sizeof(crew) + sizeof(struct pthreadpool) + threads_count * sizeof(struct thread_info);
  void *memory;
  if (posix_memalign(&memory, LINE, bytes) != 0) return NULL;
  crew *c = memset(memory, 0, bytes);
  *c = (crew){.turn = PTHREAD_MUTEX_INITIALIZER,
              .workers = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0},
              .caller = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}};
  struct pthreadpool *pool = (struct pthreadpool *)(c + 1);
  pool->threads_count = fxdiv_init_size_t(threads_count);
  for (size_t i = 0; i < threads_count; i++) {
    pool->threads[i].thread_number = i;
    pool->threads[i].threadpool = pool;
  }
  for (; c->started + 1 < threads_count; c->started++) {
    struct thread_info *thread = &pool->threads[c->started + 1];
    if (pthread_create(&thread->thread_object, NULL, work, thread) == 0) continue;
    pthreadpool_destroy(pool);
    return NULL;
  }
  return pool;
}

static void close_bedroom(bedroom *room) {
  pthread_mutex_destroy(&room->lock);
  pthread_cond_destroy(&room->bell);
}

void pthreadpool_destroy(struct pthreadpool *threadpool) {
  if (!threadpool) return;
  crew *c = crew_of(threadpool);
  atomic_store(&c->dismissed, true);
  atomic_fetch_add(&c->gate, LOOP);
  wake(&c->workers);
  for (size_t i = 1; i <= c->started; i++) pthread_join(threadpool->threads[i].thread_object, NULL);
  pthread_mutex_destroy(&c->turn);
  close_bedroom(&c->workers);
  close_bedroom(&c->caller);
  free(c);
}
