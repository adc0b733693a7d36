// Plain loops, which the compiler vectorizes where it sees their strides as constants.
#include "simd/convert/move.h"

#include "base/assert.h"
#include "base/tensor.h"
#include "simd/vec/vec.h"

// From here on memcpy repays its call: it may write whole cache lines without first reading them.
enum { LONG_RUN_BYTES = 4 << 10 };
enum { MANY_REPEATS = 64 }; // of a short row, which are then made by doubling

// The first and last vectors overlap the others, whose stores are aligned.
LW_INLINE void copy_vectors(char *to, const char *from, size_t bytes) {
  const size_t last = bytes - sizeof(vi32);
  memcpy(to, from, sizeof(vi32));
  for (size_t i = sizeof(vi32) - (uintptr_t)to % sizeof(vi32); i < last; i += sizeof(vi32)) {
    vi32 x;
    memcpy(&x, from + i, sizeof x);
    __asm__("" : "+r"(i)); // or the loop becomes a call of memcpy, which short rows do not repay
    memcpy(to + i, &x, sizeof x);
  }
  memcpy(to + last, from + last, sizeof(vi32));
}

#define DEFINE_MOVES(bits)                                                                         \
  typedef uint##bits##_t __attribute__((may_alias)) any##bits;                                     \
  LW_INLINE void gather##bits(any##bits *restrict to, const any##bits *restrict from,              \
                              ptrdiff_t stride, ptrdiff_t count) {                                 \
    for (ptrdiff_t i = 0; i < count; i++) to[i] = from[i * stride];                                \
  }                                                                                                \
  LW_INLINE void separate##bits(any##bits *restrict a, any##bits *restrict b,                      \
                                any##bits *restrict c, any##bits *restrict d,                      \
                                const any##bits *restrict from, ptrdiff_t count, int rows) {       \
    for (ptrdiff_t i = 0; i < count; i++) {                                                        \
      a[i] = from[rows * i], b[i] = from[rows * i + 1], c[i] = from[rows * i + 2];                 \
      if (rows == 4) d[i] = from[rows * i + 3];                                                    \
    }                                                                                              \
  }                                                                                                \
  LW_INLINE void interleave##bits(any##bits *restrict to, const any##bits *restrict from,          \
                                  ptrdiff_t stride, ptrdiff_t rows, int columns) {                 \
    for (ptrdiff_t i = 0; i < rows; i++) {                                                         \
      LW_UNROLL                                                                                    \
      for (int j = 0; j < columns; j++) to[i * columns + j] = from[i + j * stride];                \
    }                                                                                              \
  }
DEFINE_MOVES(8)
DEFINE_MOVES(16)
DEFINE_MOVES(32)
DEFINE_MOVES(64)

#define BY_SIZE(size, function, ...)                                                               \
  ((size) == 1   ? function##8(__VA_ARGS__)                                                        \
   : (size) == 2 ? function##16(__VA_ARGS__)                                                       \
   : (size) == 4 ? function##32(__VA_ARGS__)                                                       \
                 : function##64(__VA_ARGS__))

LW_INLINE void move_rows(ptrdiff_t size, const lw_movement *job, ptrdiff_t stride) {
  for (ptrdiff_t row = 0; row < (ptrdiff_t)job->rows; row++) {
    void *to = (char *)job->to + row * job->to_stride * size;
    const void *from = (const char *)job->from + row * job->row_stride * size;
    BY_SIZE(size, gather, to, from, stride, (ptrdiff_t)job->columns);
  }
}

// A row that is shorter than a vector goes as two pieces, which may overlap.
LW_INLINE void move_pieces(const lw_movement *job, size_t bytes, size_t piece) {
  const ptrdiff_t size = (ptrdiff_t)job->element_bytes;
  for (ptrdiff_t row = 0; row < (ptrdiff_t)job->rows; row++) {
    char *to = (char *)job->to + row * job->to_stride * size;
    const char *from = (const char *)job->from + row * job->row_stride * size;
    if (piece == sizeof(vi32) && bytes >= LONG_RUN_BYTES) {
      memcpy(to, from, bytes);
    } else if (piece == sizeof(vi32)) {
      copy_vectors(to, from, bytes);
    } else {
      memcpy(to, from, piece);
      memcpy(to + bytes - piece, from + bytes - piece, piece);
    }
  }
}

// What has been written is a longer pattern to repeat.
static void repeat_row(char *to, const void *row, size_t bytes, size_t total) {
  memcpy(to, row, bytes);
  for (; bytes < total; bytes *= 2) memcpy(to + bytes, to, LW_MIN(bytes, total - bytes));
}

static void move_runs(lw_movement job) {
  const size_t bytes = job.columns * job.element_bytes;
  if (job.row_stride == 0 && job.to_stride == (ptrdiff_t)job.columns && bytes > 0 &&
      bytes < sizeof(vi32) && job.rows >= MANY_REPEATS) {
    repeat_row(job.to, job.from, bytes, job.rows * bytes);
    return;
  }
  LW_UNROLL
  for (int shift = 0; shift < 7; shift++) {
    const size_t piece = sizeof(vi32) >> shift;
    if (piece == 0 || bytes < piece) continue;
    move_pieces(&job, bytes, piece);
    return;
  }
}

// Colours or coordinates into three or four planes, with one read of each.
LW_INLINE void separate_planes(ptrdiff_t size, const lw_movement *job, int rows) {
  char *const to = job->to;
  const ptrdiff_t plane = job->to_stride * size;
  BY_SIZE(size, separate, (void *)to, (void *)(to + plane), (void *)(to + 2 * plane),
          rows == 4 ? (void *)(to + 3 * plane) : NULL, job->from, (ptrdiff_t)job->columns, rows);
}

LW_INLINE void move_as(ptrdiff_t size, lw_movement job) {
  const ptrdiff_t stride = job.column_stride, rows = (ptrdiff_t)job.rows;
  const size_t interleaved =
      job.row_stride == 1 && job.to_stride == (ptrdiff_t)job.columns ? job.columns : 0;
  const ptrdiff_t planes = job.row_stride == 1 && stride == rows ? rows : 0;
  if (planes == 3)
    separate_planes(size, &job, 3);
  else if (planes == 4)
    separate_planes(size, &job, 4);
  else if (interleaved == 2)
    BY_SIZE(size, interleave, job.to, job.from, stride, rows, 2);
  else if (interleaved == 3)
    BY_SIZE(size, interleave, job.to, job.from, stride, rows, 3);
  else if (interleaved == 4)
    BY_SIZE(size, interleave, job.to, job.from, stride, rows, 4);
  else if (stride == 0)
    move_rows(size, &job, 0);
  else if (stride == -1)
    move_rows(size, &job, -1);
  else if (stride == 2)
    move_rows(size, &job, 2);
  else if (stride == 3)
    move_rows(size, &job, 3);
  else if (stride == 4)
    move_rows(size, &job, 4);
  else
    move_rows(size, &job, stride);
}

static void move(const lw_movement *job) {
  LW_ASSERT(job->element_bytes <= 8 && __builtin_popcountl(job->element_bytes) == 1);
  if (job->column_stride == 1)
    move_runs(*job);
  else
    LW_WITH_SIZE(job->element_bytes, move_as, *job);
}

LW_INLINE void copy_edge(ptrdiff_t size, char *to, const char *from, ptrdiff_t step,
                         ptrdiff_t count) {
  for (ptrdiff_t i = 0; i < count; i++) {
    __asm__("" : "+r"(i)); // too few to vectorize
    memcpy(to + i * size, from - i * step, (size_t)size);
  }
}

// Edges cost little while their row waits on memory.
LW_INLINE void pad_as(ptrdiff_t size, lw_movement job, lw_edges edges) {
  const ptrdiff_t bytes = (ptrdiff_t)job.columns * size, step = edges.reflects ? size : 0;
  const bool by_vectors = bytes >= (ptrdiff_t)sizeof(vi32) && bytes < LONG_RUN_BYTES;
  if (!by_vectors) move_runs(job);
  for (ptrdiff_t row = 0; row < (ptrdiff_t)job.rows; row++) {
    char *to = (char *)job.to + row * job.to_stride * size;
    const char *from = (const char *)job.from + row * job.row_stride * size;
    copy_edge(size, to - edges.before * size,
              edges.value ? edges.value : from + edges.before * step, step, edges.before);
    if (by_vectors) copy_vectors(to, from, (size_t)bytes);
    if (edges.after)
      copy_edge(size, to + bytes, edges.value ? edges.value : from + bytes - size - step, step,
                edges.after);
  }
}

static void pad(const lw_movement *job, const lw_edges *edges) {
  LW_ASSERT(job->column_stride == 1 && job->columns > 0 && !(edges->value && edges->reflects));
  LW_WITH_SIZE(job->element_bytes, pad_as, *job, *edges);
}

const lw_move_kernels LW_TIER_SYMBOL(lw_move_kernels) = {
    .name = "move_" LW_TIER_NAME, .move = move, .pad = pad};
