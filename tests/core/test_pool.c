// The thread pool, whose workers may join a loop late or not at all.
#include <float.h>
#include <pthread.h>
#include <pthreadpool.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/stealing.h"
#include "tests/kernels/serial_pool.h"

enum { THREADS = 16, MOST_ITEMS = 100, NAP_MICROSECONDS = 5000 };

typedef struct tally {
  int visits[MOST_ITEMS];
  atomic_int busy[THREADS], clashes, arrived;
} tally;

static void visit(void *user, size_t thread, size_t index) {
  tally *t = user;
  t->clashes += t->busy[thread]++;
  t->visits[index]++;
  t->busy[thread]--;
}

static void visit_each(void *user, size_t thread, size_t begin, size_t end) {
  ((tally *)user)->clashes += begin >= end;
  while (begin < end) visit(user, thread, begin++);
}

static void visit_all(lw_pool *pool, size_t items, bool guided, tally *t) {
  if (guided)
    lw_parallel_guided(pool, items, visit_each, t);
  else
    lw_parallel(pool, items, visit, t);
}

static void each_item_runs_once_whoever_is_awake(void **state) {
  (void)state;
  lw_pool *pool = lw_pool_create(THREADS, LW_SPIN_NS);
  for (size_t round = 0; round < 20000; round++) {
    if (round % 1000 == 0) usleep(NAP_MICROSECONDS);
    const size_t items = round % MOST_ITEMS;
    tally t = {0};
    visit_all(pool, items, round / MOST_ITEMS % 2, &t);
    for (size_t i = 0; i < MOST_ITEMS; i++) assert_int_equal(t.visits[i], i < items);
    assert_int_equal(t.clashes, 0);
  }
  pool->destroy(pool);
}

// It ends only if every thread takes an item. The workers then outlast the caller's spin time.
static void meet(void *user, size_t thread, size_t index) {
  tally *t = user;
  for (t->arrived++; t->arrived < THREADS;) usleep(100);
  if (thread) usleep(NAP_MICROSECONDS);
  t->visits[index]++;
}

static void sleepers_are_woken_on_both_sides(void **state) {
  (void)state;
  lw_pool *pool = lw_pool_create(THREADS, LW_SPIN_NS);
  for (int round = 0; round < 5; round++) {
    usleep(NAP_MICROSECONDS);
    tally t = {0};
    lw_parallel(pool, THREADS, meet, &t);
    for (size_t i = 0; i < THREADS; i++) assert_int_equal(t.visits[i], 1);
  }
  pool->destroy(pool);
}

static void *run_many_loops(void *pool) {
  for (size_t round = 0; round < 3000; round++) {
    const size_t items = round % MOST_ITEMS;
    tally t = {0};
    lw_pool_expect(pool, (lw_span){round, round % 3 * 1000}); // which is not valid memory
    visit_all(pool, items, round / MOST_ITEMS % 2, &t);
    for (size_t i = 0; i < MOST_ITEMS; i++)
      if (t.visits[i] != (i < items) || t.clashes) return pool;
  }
  return NULL;
}

static void many_callers_share_a_pool(void **state) {
  (void)state;
  lw_pool *pool = lw_pool_create(3, LW_SPIN_NS);
  pthread_t callers[8];
  for (size_t i = 0; i < LW_COUNT_OF(callers); i++)
    assert_int_equal(pthread_create(&callers[i], NULL, run_many_loops, pool), 0);
  for (size_t i = 0; i < LW_COUNT_OF(callers); i++) {
    void *failed;
    pthread_join(callers[i], &failed);
    assert_null(failed);
  }
  pool->destroy(pool);
}

// A call of one loop, on a pool of two threads. Its tasks do not end until the test lets them.
typedef struct call {
  lw_pool *pool;
  pthread_t thread;
  atomic_int begun, by_worker, permitted;
} call;

enum { CALL_TASKS = 8 };

static void wait_for(atomic_int *counter, int least) {
  while (*counter < least) usleep(100);
}

static void held_task(void *user, size_t thread, size_t index) {
  (void)index;
  call *c = user;
  c->by_worker += thread != 0;
  wait_for(&c->permitted, ++c->begun);
}

static void *make_call(void *user) {
  lw_parallel(((call *)user)->pool, CALL_TASKS, held_task, user);
  return NULL;
}

static void start_call(call *c, lw_pool *pool) {
  *c = (call){.pool = pool};
  assert_int_equal(pthread_create(&c->thread, NULL, make_call, c), 0);
  wait_for(&c->begun, 1);
}

static void finish_call(call *c) {
  c->permitted = CALL_TASKS;
  pthread_join(c->thread, NULL);
  assert_int_equal(c->begun, CALL_TASKS);
}

// Each caller that has had its turn comes straight back, as a long call does with its next step.
static void callers_get_the_workers_in_order_of_arrival(void **state) {
  (void)state;
  enum { CALLS = 3 };
  lw_pool *pool = lw_pool_create(2, LW_SPIN_NS);
  call calls[CALLS];
  for (int i = 0; i < CALLS; i++) start_call(&calls[i], pool);
  for (int turn = 0; turn < 3 * CALLS; turn++) {
    call *first = &calls[turn % CALLS], *last = &calls[(turn + CALLS - 1) % CALLS];
    // The last goes on to another task, where it would take the workers if it could.
    wait_for(&last->begun, ++last->permitted + 1);
    if (turn) first->permitted++;
    wait_for(&first->by_worker, 1);
    for (int i = 0; i < CALLS; i++) assert_int_equal(calls[i].by_worker, &calls[i] == first);
    finish_call(first);
    start_call(first, pool);
  }
  for (int i = 0; i < CALLS; i++) finish_call(&calls[i]);
  pool->destroy(pool);
}

static void a_stalled_caller_holds_up_nobody(void **state) {
  (void)state;
  lw_pool *pool = lw_pool_create(2, LW_SPIN_NS);
  call running, queued, passing, next;
  start_call(&running, pool);
  start_call(&queued, pool);
  start_call(&passing, pool);
  start_call(&next, pool);
  finish_call(&passing);
  assert_int_equal(passing.by_worker, 0);
  finish_call(&running);
  finish_call(&queued);
  // The one that left from the middle of the queue has not broken it.
  next.permitted++;
  wait_for(&next.by_worker, 1);
  finish_call(&next);
  pool->destroy(pool);
}

static bool flushes(void) {
  volatile float least = FLT_MIN, half = least / 2;
  return half == 0;
}

static void note_flushing(void *user, size_t thread, size_t index) {
  meet(user, thread, index);
  ((tally *)user)->visits[index] = flushes();
#ifdef __aarch64__
  uint64_t fpcr;
  __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr));
  ((tally *)user)->clashes += (int)(fpcr >> 19 & 1); // FZ16
#endif
}

static void every_thread_flushes_subnormals_only_if_asked(void **state) {
  (void)state;
  lw_pool *pool = lw_pool_create(THREADS, LW_SPIN_NS);
  for (int round = 0; round < 4; round++) {
    tally t = {0};
    (round % 2 ? lw_parallel : lw_parallel_exact)(pool, THREADS, note_flushing, &t);
    for (size_t i = 0; i < THREADS; i++) assert_int_equal(t.visits[i], round % 2);
    assert_int_equal(t.clashes, 0);
    assert_false(flushes());
  }
  pool->destroy(pool);
}

static void visit_range(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  tally *t = user;
  t->arrived++;
  t->clashes += begin >= end;
  while (begin < end) t->visits[begin++] += 1 + flushes();
}

static void ranges_cover_the_items_once(void **state) {
  (void)state;
  for (size_t items = 0; items < MOST_ITEMS; items++) {
    for (uint64_t cycles = 1; cycles < 10000000; cycles *= 7) {
      lw_pool *pool = items % 5 ? serial_pool(items % 5) : NULL;
      const int flush = items % 2;
      tally t = {0};
      (flush ? lw_parallel_ranges : lw_parallel_ranges_exact)(pool, items, cycles, visit_range, &t);
      for (size_t i = 0; i < MOST_ITEMS; i++)
        assert_int_equal(t.visits[i], i < items ? 1 + flush : 0);
      assert_int_equal(t.arrived, lw_task_count(pool, items, cycles));
      assert_int_equal(t.clashes, 0);
    }
  }
}

enum { I = 2, J = 3, K = 1, L = 11, M = 7, N = 13, TILE_M = 2, TILE_N = 3, UARCH = 2 };
typedef int grid[I][J][K][L][M][N];

static void visit_6d(void *user, size_t i, size_t j, size_t k, size_t l, size_t m, size_t n,
                     size_t rows, size_t columns) {
  assert_true(m % TILE_M == 0 && rows == LW_MIN(TILE_M, M - m));
  assert_true(n % TILE_N == 0 && columns == LW_MIN(TILE_N, N - n));
  assert_true(i < I && j < J && k < K && l < L && m < M && n < N);
  for (size_t at = 0; at < rows * columns; at++)
    (*(grid *)user)[i][j][k][l][m + at / columns][n + at % columns] += 1 + flushes();
}

static void visit_3d(void *user, uint32_t uarch, size_t thread, size_t outer, size_t m, size_t n,
                     size_t columns) {
  assert_true(uarch == UARCH && thread < 3 && columns == LW_MIN(TILE_N, N - n));
  while (columns--) ((int *)user)[(outer * M + m) * N + n + columns] += 10 + flushes();
}

static void visit_2d(void *user, size_t outer, size_t n) { ((int *)user)[outer * N + n] += 100; }

// All the variants come from one macro, and these take each of its branches.
static void pthreadpool_nests_cover_each_point_once(void **state) {
  (void)state;
  for (size_t threads = 0; threads < 4; threads++) {
    lw_pool *pool = threads ? serial_pool(threads) : NULL;
    assert_int_equal(pthreadpool_get_threads_count(pool), LW_MAX(threads, 1));
    grid g = {0};
    const size_t outer = (size_t)I * J * K * L;
    pthreadpool_parallelize_6d_tile_2d(pool, visit_6d, g, I, J, K, L, M, N, TILE_M, TILE_N,
                                       PTHREADPOOL_FLAG_DISABLE_DENORMALS);
    pthreadpool_parallelize_3d_tile_1d_with_uarch_with_thread(pool, visit_3d, g, UARCH, UARCH,
                                                              outer, M, N, TILE_N, 0);
    pthreadpool_parallelize_2d(pool, visit_2d, g, outer * M, N, 0);
    pthreadpool_parallelize_2d(pool, visit_2d, g, outer * M, 0, 0);
    for (size_t i = 0; i < outer * M * N; i++) assert_int_equal(((int *)g)[i], 112);
  }
}

enum { SWEPT = 6 };

static void note_range(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  for (; begin < end; begin++) ((char *)user)[strlen(user)] = (char)('0' + begin);
}

static void run_in_order(lw_pool *pool, const lw_workload *job) {
  (void)pool;
  lw_run_items(job, 0, 0, job->count);
}

static void expect_order(lw_pool *pool, bool sweeps, size_t tasks, const char *expected) {
  char order[SWEPT + 1] = "";
  (sweeps ? lw_parallel_sweep : lw_parallel_split)(pool, SWEPT, tasks, note_range, order, false);
  assert_string_equal(order, expected);
}

static void a_sweep_starts_where_the_last_loop_ended(void **state) {
  (void)state;
  lw_pool pool = {.threads = 2, .run = run_in_order};
  expect_order(&pool, true, 6, "210543");
  expect_order(&pool, true, 6, "012345");
  expect_order(&pool, true, 4, "201534");
  expect_order(&pool, false, 6, "012345");
  expect_order(&pool, true, 6, "210543");
  expect_order(&pool, false, 6, "012345");
  expect_order(&pool, true, 5, "012345"); // the threads' shares differ
}

// Takes up to `most` items, and counts them.
static size_t take(lw_taker *taker, size_t most) {
  size_t taken = 0;
  for (size_t begin, end; taken < most && lw_take_range(taker, &begin, &end);) taken += end - begin;
  return taken;
}

static void a_sweep_leaves_its_last_tasks_only_to_an_owner_that_keeps_pace(void **state) {
  (void)state;
  enum { SHARE = 16 };
  for (size_t i = 0; i < 2 * (SHARE + 1); i++) {
    const lw_workload job = {.count = 2 * SHARE, .task = visit, .sweeps = i % 2};
    const size_t done = i / 2, spared = job.sweeps && done >= SHARE - 2 ? SHARE - done : 0;
    lw_share shares[2];
    lw_deal_shares(shares, 2, 0, job.count);
    lw_taker owner = lw_start_taking(shares, 2, 0, &job),
             thief = lw_start_taking(shares, 2, 1, &job);
    assert_int_equal(take(&owner, done), done);
    assert_int_equal(take(&thief, SIZE_MAX), job.count - done - spared);
    assert_int_equal(take(&owner, SIZE_MAX), spared);
  }
}

static void a_sweep_runs_each_item_once_whoever_is_awake(void **state) {
  (void)state;
  lw_pool *pool = lw_pool_create(3, LW_SPIN_NS);
  for (size_t round = 0; round < 20000; round++) {
    if (round % 1000 == 0) usleep(NAP_MICROSECONDS);
    const size_t items = round % MOST_ITEMS;
    tally t = {0};
    lw_parallel_sweep(pool, items, items, visit_each, &t, false);
    for (size_t i = 0; i < MOST_ITEMS; i++) assert_int_equal(t.visits[i], i < items);
    assert_int_equal(t.clashes, 0);
  }
  pool->destroy(pool);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_item_runs_once_whoever_is_awake),
      cmocka_unit_test(sleepers_are_woken_on_both_sides),
      cmocka_unit_test(many_callers_share_a_pool),
      cmocka_unit_test(callers_get_the_workers_in_order_of_arrival),
      cmocka_unit_test(a_stalled_caller_holds_up_nobody),
      cmocka_unit_test(every_thread_flushes_subnormals_only_if_asked),
      cmocka_unit_test(ranges_cover_the_items_once),
      cmocka_unit_test(a_sweep_starts_where_the_last_loop_ended),
      cmocka_unit_test(a_sweep_leaves_its_last_tasks_only_to_an_owner_that_keeps_pace),
      cmocka_unit_test(a_sweep_runs_each_item_once_whoever_is_awake),
      cmocka_unit_test(pthreadpool_nests_cover_each_point_once),
  };
  alarm(300);
  return cmocka_run_group_tests(tests, NULL, NULL);
}
