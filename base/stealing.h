// How threads divide a loop's items. Each takes its own share from the front, and then steals from
// the back of the others'.
#ifndef LW_BASE_STEALING_H
#define LW_BASE_STEALING_H

#include <stdatomic.h>

#include "base/parallel.h"

typedef struct lw_share {
  _Alignas(128) atomic_ptrdiff_t left;
  atomic_size_t end;
  size_t begin, count;
} lw_share;

static inline void lw_deal_shares(lw_share *shares, size_t threads, size_t begin, size_t end) {
  const size_t each = (end - begin) / threads, longer = (end - begin) % threads;
  for (size_t i = 0; i < threads; i++) {
    const size_t count = each + (i < longer);
    shares[i].begin = begin;
    shares[i].count = count;
    begin += count;
    atomic_store_explicit(&shares[i].end, begin, memory_order_relaxed);
    atomic_store_explicit(&shares[i].left, (ptrdiff_t)count, memory_order_relaxed);
  }
}

// A third of a thread's share, which even a core of a third the speed ends in time.
static inline size_t lw_longest_range(const lw_workload *job, size_t threads) {
  return job->task ? 1 : lw_divide_up(job->count, 3 * threads);
}

// One thread's way through the shares.
typedef struct lw_taker {
  lw_share *shares;
  size_t threads, self, owner, next;
  ptrdiff_t most;
  bool sweeps;
} lw_taker;

static inline lw_taker lw_start_taking(lw_share *shares, size_t threads, size_t self,
                                       const lw_workload *job) {
  const ptrdiff_t most = (ptrdiff_t)lw_longest_range(job, threads);
  return (lw_taker){shares, threads, self, self, shares[self].begin, most, job->sweeps};
}

// Whether its owner has kept pace unaided, and so will end it before a thief could fetch the data
// from the owner's cache. Whoever has stolen from a share goes on until it is empty.
static inline bool lw_is_nearly_done(const lw_share *s) {
  const ptrdiff_t left = atomic_load_explicit(&s->left, memory_order_relaxed);
  return s->count >= 8 && left <= (s->count >= 16 ? 2 : 1) &&
         atomic_load_explicit(&s->end, memory_order_relaxed) == s->begin + s->count;
}

// Takes up to half of what is left in a share. False once there is nothing more for this thread.
static inline bool lw_take_range(lw_taker *t, size_t *begin, size_t *end) {
  do {
    lw_share *s = &t->shares[t->owner];
    const ptrdiff_t seen = t->most > 1 ? atomic_load_explicit(&s->left, memory_order_relaxed) : 0;
    const ptrdiff_t wanted = LW_MIN(LW_MAX(seen / 2, 1), t->most);
    const bool leaves = t->sweeps && t->owner != t->self && lw_is_nearly_done(s);
    const ptrdiff_t left =
        leaves ? 0 : atomic_fetch_sub_explicit(&s->left, wanted, memory_order_relaxed);
    if (left > 0) {
      const size_t count = (size_t)LW_MIN(wanted, left);
      *end = t->owner == t->self ? t->next += count : atomic_fetch_sub(&s->end, count);
      *begin = *end - count;
      return true;
    }
    t->owner = (t->owner ? t->owner : t->threads) - 1;
  } while (t->owner != t->self);
  return false;
}

#endif
