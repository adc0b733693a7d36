#include "hosts/onnxruntime/contexts.h"

#include <pthread.h>
#include <stdio.h>

typedef struct shared_context {
  struct shared_context *next;
  lw_context *context;
  long threads;
  size_t users;
} shared_context;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static shared_context *contexts;

// A context starts no thread until it has a model.
static OrtStatus *count_threads(const char *options, long *threads) {
  static const char label[] = "\nthreads: ";
  lw_context *trial;
  lw_error error;
  if (lw_context_create(options, &trial, &error) != LW_OK) return failure("%s", error.message);
  const char *line = strstr(lw_context_describe(trial), label);
  *threads = line ? strtol(line + strlen(label), NULL, 10) : 0;
  lw_context_destroy(trial);
  return NULL;
}

static OrtStatus *find_or_add(long threads, lw_context **context) {
  shared_context *shared = contexts;
  while (shared && shared->threads != threads) shared = shared->next;
  if (!shared) {
    char options[32];
    lw_error error;
    (void)snprintf(options, sizeof options, "threads=%ld", threads);
    if (!(shared = calloc(1, sizeof *shared))) return no_memory();
    if (lw_context_create(options, &shared->context, &error) != LW_OK) {
      free(shared);
      return failure("%s", error.message);
    }
    shared->threads = threads;
    shared->next = contexts;
    contexts = shared;
  }
  shared->users++;
  *context = shared->context;
  return NULL;
}

OrtStatus *context_acquire(const char *options, lw_context **context) {
  long threads = 0;
  ORT_TRY(count_threads(options, &threads));
  pthread_mutex_lock(&lock);
  OrtStatus *status = find_or_add(threads, context);
  pthread_mutex_unlock(&lock);
  return status;
}

void context_release(lw_context *context) {
  pthread_mutex_lock(&lock);
  shared_context **link = &contexts;
  while (*link && (*link)->context != context) link = &(*link)->next;
  shared_context *shared = *link;
  if (shared && --shared->users == 0) {
    *link = shared->next;
    lw_context_destroy(shared->context);
    free(shared);
  }
  pthread_mutex_unlock(&lock);
}
