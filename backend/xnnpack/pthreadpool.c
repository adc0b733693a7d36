// The functions of pthreadpool.h that XNNPACK calls, on our pool. Each is a nest of loops, of which
// the last `tiled` go by tiles. If a new XNNPACK fails to link for want of one, add its line.
#include <pthreadpool.h>

#include "base/parallel.h"

// Only a range's first tile costs divisions. Ranges are still short enough to even out the threads.
enum { MAX_LOOPS = 6, RANGES_PER_THREAD = 128 };

typedef struct nest {
  void (*task)(void);
  void *user;
  uint32_t uarch;
  size_t extents[MAX_LOOPS], tiles[2], counts[MAX_LOOPS]; // `counts` are of tiles, where tiled
} nest;

static inline void run(lw_pool *pool, nest *n, int loops, int tiled, lw_range_task *task,
                       uint32_t flags) {
  size_t items = 1;
  for (int i = 0, t = tiled - loops; i < loops; i++, t++)
    items *= n->counts[i] = t < 0 ? n->extents[i] : lw_divide_up(n->extents[i], n->tiles[t]);
  lw_parallel_split(pool, items, LW_MIN(items, pool ? pool->threads * RANGES_PER_THREAD : 1), task,
                    n, flags & PTHREADPOOL_FLAG_DISABLE_DENORMALS);
}

size_t pthreadpool_get_threads_count(pthreadpool_t threadpool) {
  return lw_pool_threads(threadpool);
}

// clang-format off
#define EACH_0(f)
#define EACH_1(f) f(0)
#define EACH_2(f) f(0) f(1)
#define EACH_3(f) f(0) f(1) f(2)
#define EACH_4(f) f(0) f(1) f(2) f(3)
#define EACH_5(f) f(0) f(1) f(2) f(3) f(4)
#define EACH_6(f) f(0) f(1) f(2) f(3) f(4) f(5)
#define EXTENT_PARAMETER(i) size_t extent##i,
#define TILE_PARAMETER(i) size_t tile##i,
#define SET_EXTENT(i) n.extents[i] = extent##i;
#define SET_TILE(i) n.tiles[i] = tile##i;
#define START(i) , ((i) < UNTILED ? at[i] : at[i] * n->tiles[(i) < UNTILED ? 0 : (i) - UNTILED])
#define LENGTH(i) , LW_MIN(n->tiles[i], n->extents[UNTILED + (i)] - at[UNTILED + (i)] * n->tiles[i])
#define UARCH_PARAMETERS(i) uint32_t uarch, uint32_t max_uarch __attribute__((unused)),
#define SET_UARCH(i) n.uarch = uarch; // the default, as without cpuinfo
#define UARCH(i) , n->uarch
#define THREAD(i) , thread

#define LOOP(name, type, loops, tiled, with_uarch, with_thread)                                    \
  static void run_##name(void *user, size_t thread, size_t begin, size_t end) {                    \
    enum { UNTILED = (loops) - (tiled) };                                                          \
    const nest *n = ((void)thread, user);                                                          \
    size_t at[loops] = {[(loops) - 1] = begin};                                                    \
    _Pragma("GCC unroll 6") for (int i = (loops) - 1; i > 0; i--)                                  \
      if (at[i] >= n->counts[i]) at[i - 1] = at[i] / n->counts[i], at[i] %= n->counts[i];          \
    for (; begin < end; begin++) {                                                                 \
      ((pthreadpool_task_##type##_t)n->task)(n->user EACH_##with_uarch(UARCH)                      \
          EACH_##with_thread(THREAD) EACH_##loops(START) EACH_##tiled(LENGTH));                    \
      _Pragma("GCC unroll 6") for (int i = (loops) - 1; i >= 0; at[i--] = 0)                       \
        if (++at[i] < n->counts[i]) break;                                                         \
    }                                                                                              \
  }                                                                                                \
  void pthreadpool_parallelize_##name(pthreadpool_t pool, pthreadpool_task_##type##_t task,        \
      void *user, EACH_##with_uarch(UARCH_PARAMETERS) EACH_##loops(EXTENT_PARAMETER)               \
      EACH_##tiled(TILE_PARAMETER) uint32_t flags) {                                               \
    nest n;                                                                                        \
    n.task = (void (*)(void))task, n.user = user;                                                  \
    EACH_##with_uarch(SET_UARCH) EACH_##loops(SET_EXTENT) EACH_##tiled(SET_TILE)                   \
    run(pool, &n, loops, tiled, run_##name, flags);                                                \
  }
// clang-format on

LOOP(1d, 1d, 1, 0, 0, 0)
LOOP(1d_with_thread, 1d_with_thread, 1, 0, 0, 1)
LOOP(1d_tile_1d, 1d_tile_1d, 1, 1, 0, 0)
LOOP(2d, 2d, 2, 0, 0, 0)
LOOP(2d_with_thread, 2d_with_thread, 2, 0, 0, 1)
LOOP(2d_tile_1d, 2d_tile_1d, 2, 1, 0, 0)
LOOP(2d_tile_1d_with_uarch, 2d_tile_1d_with_id, 2, 1, 1, 0)
LOOP(2d_tile_2d, 2d_tile_2d, 2, 2, 0, 0)
LOOP(2d_tile_2d_with_uarch, 2d_tile_2d_with_id, 2, 2, 1, 0)
LOOP(3d, 3d, 3, 0, 0, 0)
LOOP(3d_tile_1d, 3d_tile_1d, 3, 1, 0, 0)
LOOP(3d_tile_1d_with_thread, 3d_tile_1d_with_thread, 3, 1, 0, 1)
LOOP(3d_tile_1d_with_uarch, 3d_tile_1d_with_id, 3, 1, 1, 0)
LOOP(3d_tile_1d_with_uarch_with_thread, 3d_tile_1d_with_id_with_thread, 3, 1, 1, 1)
LOOP(3d_tile_2d, 3d_tile_2d, 3, 2, 0, 0)
LOOP(3d_tile_2d_with_uarch, 3d_tile_2d_with_id, 3, 2, 1, 0)
LOOP(4d, 4d, 4, 0, 0, 0)
LOOP(4d_tile_2d, 4d_tile_2d, 4, 2, 0, 0)
LOOP(4d_tile_2d_with_uarch, 4d_tile_2d_with_id, 4, 2, 1, 0)
LOOP(5d, 5d, 5, 0, 0, 0)
LOOP(5d_tile_2d, 5d_tile_2d, 5, 2, 0, 0)
LOOP(6d_tile_2d, 6d_tile_2d, 6, 2, 0, 0)
