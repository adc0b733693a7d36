#include "backend/weights/pages.h"

#include <sys/mman.h>

#include "base/memory.h"

enum { SMALLEST_PAGE = 4 << 10, LARGEST_PAGE = 64 << 10 };

typedef struct range {
  volatile char *start;
  size_t bytes;
} range;

// The system may have no huge page to give.
static void touch_huge_page(void *user, size_t thread, size_t index) {
  (void)thread;
  const range *all = user;
  const size_t end = LW_MIN((index + 1) * LW_HUGE_PAGE, all->bytes);
  for (size_t at = index * LW_HUGE_PAGE; at < end; at += SMALLEST_PAGE) all->start[at] = 0;
}

void lw_fault_in(lw_pool *pool, void *start, size_t bytes) {
  if (bytes > LW_HUGE_PAGE)
    lw_parallel_exact(pool, lw_divide_up(bytes, LW_HUGE_PAGE), touch_huge_page,
                      &(range){start, bytes});
}

void lw_give_back(void *start, size_t bytes) {
  const size_t head = -(uintptr_t)start % LARGEST_PAGE;
  if (bytes > head)
    (void)madvise((char *)start + head, (bytes - head) / LARGEST_PAGE * LARGEST_PAGE,
                  MADV_DONTNEED);
}
