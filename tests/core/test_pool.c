// The thread pool, whose workers may join a loop late or not at all.
#include <pthreadpool.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include <cmocka.h>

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

static void each_item_runs_once_whoever_is_awake(void **state) {
  (void)state;
  pthreadpool_t pool = pthreadpool_create(THREADS);
  for (size_t round = 0; round < 20000; round++) {
    if (round % 1000 == 0) usleep(NAP_MICROSECONDS);
    const size_t items = round % MOST_ITEMS;
    tally t = {0};
    pthreadpool_parallelize_1d_with_thread(pool, visit, &t, items, 0);
    for (size_t i = 0; i < MOST_ITEMS; i++) assert_int_equal(t.visits[i], i < items);
    assert_int_equal(t.clashes, 0);
  }
  pthreadpool_destroy(pool);
}

// It ends only if every thread takes an item. The workers then outlast the caller's patience.
static void meet(void *user, size_t thread, size_t index) {
  tally *t = user;
  for (t->arrived++; t->arrived < THREADS;) usleep(100);
  if (thread) usleep(NAP_MICROSECONDS);
  t->visits[index]++;
}

static void sleepers_are_woken_on_both_sides(void **state) {
  (void)state;
  pthreadpool_t pool = pthreadpool_create(THREADS);
  for (int round = 0; round < 5; round++) {
    usleep(NAP_MICROSECONDS);
    tally t = {0};
    pthreadpool_parallelize_1d_with_thread(pool, meet, &t, THREADS, 0);
    for (size_t i = 0; i < THREADS; i++) assert_int_equal(t.visits[i], 1);
  }
  pthreadpool_destroy(pool);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_item_runs_once_whoever_is_awake),
      cmocka_unit_test(sleepers_are_woken_on_both_sides),
  };
  alarm(300);
  return cmocka_run_group_tests(tests, NULL, NULL);
}
