// Models among threads and processes. `make test-tsan` runs this under ThreadSanitizer.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "backend/context.h"
#include "tests/stored/fixtures.h"

enum { THREADS = 8, ROUNDS = 5 };

typedef struct job {
  const fixture *fixture;
  lw_context *context; // to make a model in, unless there is one
  lw_model *model;
  uint64_t expected;
  lw_status status;
  lw_error error;
} job;

static lw_status play_rounds(job *j, lw_model *model) {
  for (int round = 0; round < ROUNDS; round++) {
    outcome result;
    LW_TRY(play(j->fixture, model, NULL, &result, &j->error));
    if (result.digest != j->expected) return lw_fail(&j->error, LW_INVALID, "the result differs");
  }
  return LW_OK;
}

static void *work(void *argument) {
  job *j = argument;
  lw_graph *graph = NULL;
  lw_model *own = NULL;
  if (j->context) {
    j->status =
        lw_graph_load(j->fixture->stored, j->fixture->stored_bytes, NULL, &graph, &j->error);
    if (j->status == LW_OK) j->status = lw_model_create(j->context, graph, NULL, &own, &j->error);
  } else if (!j->model) {
    j->status = open_fixture(j->fixture, "threads=2", &own, &j->error);
  }
  lw_graph_destroy(graph);
  if (j->status == LW_OK) j->status = play_rounds(j, own ? own : j->model);
  lw_model_destroy(own);
  return NULL;
}

static job job_for(const fixture *f) {
  job j = {.fixture = f};
  outcome serial;
  assert_ok(f, play_once(f, "threads=1", &serial, &j.error), j.error);
  j.expected = serial.digest;
  return j;
}

static void run_together(job jobs[THREADS]) {
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++)
    assert_int_equal(pthread_create(&threads[i], NULL, work, &jobs[i]), 0);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < THREADS; i++) assert_ok(jobs[i].fixture, jobs[i].status, jobs[i].error);
}

static void eight_models_in_eight_contexts(void **state) {
  (void)state;
  job jobs[THREADS];
  for (int i = 0; i < THREADS; i++) jobs[i] = job_for(fixture_at(i * 5 / 2));
  run_together(jobs);
}

// Models come in pairs, which share their packed weights.
static void eight_models_in_one_context(void **state) {
  (void)state;
  lw_context *context;
  assert_int_equal(lw_context_create("threads=2", &context, NULL), LW_OK);
  job jobs[THREADS];
  for (int i = 0; i < THREADS; i++) {
    jobs[i] = job_for(fixture_at(i / 2 * 5 + 3));
    jobs[i].context = context;
  }
  run_together(jobs);
  lw_context_destroy(context);
}

static void threads_take_turns_on_one_model(void **state) {
  (void)state;
  job first = job_for(fixture_named("transformer", "fp32")), jobs[THREADS];
  assert_ok(first.fixture, open_fixture(first.fixture, "threads=2", &first.model, &first.error),
            first.error);
  for (int i = 0; i < THREADS; i++) jobs[i] = first;
  run_together(jobs);
  lw_model_destroy(first.model);
}

// The child inherits a pool whose threads are gone.
static void a_forked_child_runs_old_and_new_models(void **state) {
  (void)state;
#ifdef THREAD_SANITIZER
  skip(); // ThreadSanitizer does not let such a child start threads
#endif
  FOR_EACH_FIXTURE (f) {
    job fresh = job_for(f), inherited = fresh;
    assert_ok(f, open_fixture(f, "threads=2", &inherited.model, &fresh.error), fresh.error);
    assert_ok(f, play_rounds(&inherited, inherited.model), inherited.error);
    // A call does not wait for a worker that is still starting. Such a thread may hold a lock of
    // AddressSanitizer's allocator, which the child would then wait for.
    nanosleep(&(struct timespec){.tv_nsec = 50L * 1000 * 1000}, NULL);
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);
      work(&inherited);
      work(&fresh);
      lw_model_destroy(inherited.model);
      _exit(inherited.status != LW_OK || fresh.status != LW_OK);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_ok(f, play_rounds(&inherited, inherited.model), inherited.error);
    lw_model_destroy(inherited.model);
  }
}

// As if another thread had been loading a model at the time.
static void a_child_forked_while_the_context_was_locked_can_use_it(void **state) {
  (void)state;
  job j = job_for(fixture_named("cnn", "fp32"));
  assert_int_equal(lw_context_create("threads=1", &j.context, NULL), LW_OK);
  lw_spinlock_lock(&j.context->lock);
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    work(&j);
    _exit(j.status != LW_OK);
  }
  lw_spinlock_unlock(&j.context->lock);
  int status;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);
  lw_context_destroy(j.context);
}

typedef struct interruption {
  job *job;
  int child_status;
} interruption;

static void *fork_and_call(void *argument) {
  interruption *it = argument;
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    work(it->job);
    lw_model_destroy(it->job->model);
    _exit(it->job->status != LW_INVALID || !strstr(it->job->error.message, "forked"));
  }
  waitpid(child, &it->child_status, 0);
  return NULL;
}

static void fork_on_another_thread(void *user, const lw_event *event) {
  (void)event;
  pthread_t thread;
  if (((interruption *)user)->child_status != -1) return;
  assert_int_equal(pthread_create(&thread, NULL, fork_and_call, user), 0);
  pthread_join(thread, NULL);
}

// The call's thread does not exist in the child, so its turn there would never end.
static void a_child_forked_during_a_call_gets_an_error(void **state) {
  (void)state;
  job j = job_for(fixture_named("cnn", "fp32"));
  assert_ok(j.fixture, open_fixture(j.fixture, "threads=1", &j.model, &j.error), j.error);
  interruption it = {&j, -1};
  lw_model_observe(j.model, fork_on_another_thread, &it);
  assert_ok(j.fixture, play_rounds(&j, j.model), j.error);
  assert_int_equal(it.child_status, 0);
  lw_model_destroy(j.model);
}

// Workers spin for a moment after a call, which on a busy machine can be a long moment.
static void an_idle_model_burns_no_cpu(void **state) {
  (void)state;
  job j = job_for(fixture_named("cnn", "fp32"));
  assert_ok(j.fixture, open_fixture(j.fixture, "threads=4", &j.model, &j.error), j.error);
  assert_ok(j.fixture, play_rounds(&j, j.model), j.error);
  double total = 0, last = 1;
  while (last > 0.001 && total < 1) {
    const clock_t before = clock();
    usleep(200000);
    last = (double)(clock() - before) / CLOCKS_PER_SEC;
    total += last;
  }
  assert_true(total < 1);
  lw_model_destroy(j.model);
}

static void the_default_thread_count_follows_affinity(void **state) {
  (void)state;
#ifdef __linux__
  cpu_set_t all, one;
  assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
  lw_context *context;
  assert_int_equal(lw_context_create(NULL, &context, NULL), LW_OK);
  assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
  assert_non_null(strstr(lw_context_describe(context), "threads: 1\n"));
  lw_context_destroy(context);
#else
  skip();
#endif
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(eight_models_in_eight_contexts),
      cmocka_unit_test(eight_models_in_one_context),
      cmocka_unit_test(threads_take_turns_on_one_model),
      cmocka_unit_test(a_forked_child_runs_old_and_new_models),
      cmocka_unit_test(a_child_forked_while_the_context_was_locked_can_use_it),
      cmocka_unit_test(a_child_forked_during_a_call_gets_an_error),
      cmocka_unit_test(an_idle_model_burns_no_cpu),
      cmocka_unit_test(the_default_thread_count_follows_affinity),
  };
  const int failures = cmocka_run_group_tests_name("default engines", tests, NULL, NULL);
  // On x86-64 the default leaves XNNPACK little to do.
  setenv("LANEWISE_ENGINES", "xnnpack,fallback", 1);
  return failures | cmocka_run_group_tests_name("XNNPACK", tests, NULL, NULL);
}
