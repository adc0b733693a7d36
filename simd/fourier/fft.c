#include "simd/fourier/fft.h"

#include <math.h>

enum { FROM, TO };
enum {
  LONGEST_IN_LANES = 1 << 15,
  SHORTEST_SPLIT = 2048, // a shorter line takes a microsecond or two, with lanes to spare or not
  LEAST_SIDE = 8,
};

// Planning.

static size_t shorter_side(size_t points) {
  size_t side = (size_t)sqrt((double)points);
  while (points % side != 0) side--;
  return side;
}

static size_t split_points(const lw_fft_split *split) {
  return split->columns.length * split->rows.length;
}

static bool plan_split(lw_fft_split *split, lw_arena *arena, size_t length) {
  size_t points = length, height = shorter_side(points);
  *split = (lw_fft_split){0};
  if (height < LEAST_SIDE || points / height > LONGEST_IN_LANES) {
    points = lw_bluestein_length(length);
    height = shorter_side(points);
    if (!lw_bluestein_plan(&split->bluestein, arena, length, points)) return false;
  }
  const size_t width = points / height;
  float *twiddles = lw_arena_allocate(arena, points, 2 * sizeof(float));
  split->twiddles = twiddles;
  for (size_t i = 0; twiddles && i < points; i++) {
    const lw_complex w = lw_turn(i / height * (i % height), points);
    twiddles[2 * i] = (float)w.re;
    twiddles[2 * i + 1] = (float)w.im;
  }
  const lw_fft_attrs columns = {.length = (lw_size)height}, rows = {.length = (lw_size)width};
  return twiddles && lw_fft_plan_lanes(&split->columns, arena, LW_FFT_COMPLEX, &columns) &&
         lw_fft_plan_lanes(&split->rows, arena, LW_FFT_COMPLEX, &rows);
}

static bool plan_tables(lw_fft *fft, const lw_fft_attrs *attrs, bool is_split) {
  if (fft->attrs.length == attrs->length && fft->is_split == is_split) return true;
  lw_fft_release(fft);
  if (is_split ? !plan_split(&fft->split, &fft->tables, (size_t)attrs->length)
               : !lw_fft_plan_lanes(&fft->plan, &fft->tables, fft->kind, attrs))
    return false;
  fft->attrs = *attrs;
  fft->is_split = is_split;
  return true;
}

static size_t lane_bytes(const lw_fft *fft, const lw_fft_plan *plan) {
  return lw_round_up(plan->vectors * fft->kernels->lanes * sizeof(float), LW_ALIGNMENT);
}

static size_t split_floats(const lw_fft_split *split) {
  return lw_round_up(2 * split_points(split), LW_ALIGNMENT);
}

bool lw_fft_reshape(lw_fft *fft, const lw_fft_attrs *attrs, const lw_tensor *x,
                    const lw_tensor *result) {
  const size_t parts = lw_fft_parts(fft->kind, false), lanes = fft->kernels->lanes;
  fft->loops = (lw_loops){.operands = 2};
  for (int32_t axis = 0; axis < x->rank + 1 - (int32_t)parts; axis++) {
    const lw_loop loop = {(size_t)x->dims[axis], {x->strides[axis], result->strides[axis]}};
    if (axis != fft->axis) lw_loops_add(&fft->loops, &loop);
  }
  const size_t lines = lw_loops_count(&fft->loops), length = (size_t)attrs->length;
  const bool is_split =
      length > LONGEST_IN_LANES || (length >= SHORTEST_SPLIT && 4 * lines <= lanes);
  if (!plan_tables(fft, attrs, is_split)) return false;

  // Lines that are strided load fastest from side by side, so their groups stay within a plane.
  const size_t inner = fft->loops.depth ? fft->loops.at[fft->loops.depth - 1].count : 1;
  const bool is_strided = x->strides[fft->axis] != (int64_t)parts ||
                          result->strides[fft->axis] != (int64_t)lw_fft_parts(fft->kind, true);
  fft->plane_lines = is_strided && 4 * inner >= lanes ? inner : lines;
  fft->group_lines = is_split ? 1 : lanes;
  fft->groups = lines / fft->plane_lines * lw_divide_up(fft->plane_lines, fft->group_lines);
  fft->thread_bytes = lane_bytes(fft, &fft->plan);
  if (is_split)
    fft->thread_bytes =
        2 * sizeof(float) * split_floats(&fft->split) +
        LW_MAX(lane_bytes(fft, &fft->split.columns), lane_bytes(fft, &fft->split.rows));
  const double gain = fft->kind == LW_FFT_COMPLEX ? 5 : 2.5;
  fft->flops = (uint64_t)(gain * (double)(lines * length) * log2((double)length + 1));
  return true;
}

void lw_fft_release(lw_fft *fft) {
  lw_arena_free(&fft->tables);
  fft->tables = (lw_arena){0};
  fft->attrs.length = 0;
}

// One line at a time.

// Transforms the columns of a matrix that is `width` wide, into its columns or its transpose's
// rows.
static void transform_columns(const lw_fft *fft, const lw_fft_plan *plan, size_t width, float *from,
                              float *to, const float *twiddles, void *scratch) {
  const size_t height = plan->length, pitch = twiddles ? height : 1;
  lw_fft_job job = {.plan = plan,
                    .from = {.count = height, .stride = 2 * (ptrdiff_t)width},
                    .to = {.count = height, .stride = twiddles ? 2 : 2 * (ptrdiff_t)width},
                    .scratch = scratch};
  for (size_t i = 0; i < fft->kernels->lanes; i++) {
    job.from.starts[i] = 2 * (ptrdiff_t)i;
    job.to.starts[i] = 2 * (ptrdiff_t)(i * pitch);
  }
  for (size_t first = 0; first < width; first += job.lines) {
    job.lines = LW_MIN(width - first, fft->kernels->lanes);
    job.from.data = from + 2 * first;
    job.to.data = to + 2 * first * pitch;
    fft->kernels->transform(&job);
    if (twiddles)
      fft->kernels->multiply(job.to.data, twiddles + 2 * first * height, job.lines * height);
  }
}

// In place, at the start of the scratch memory.
static void transform_split(const lw_fft *fft, float *z) {
  const lw_fft_split *split = &fft->split;
  float *other = z + split_floats(split);
  float *scratch = other + split_floats(split);
  transform_columns(fft, &split->columns, split->rows.length, z, other, split->twiddles, scratch);
  transform_columns(fft, &split->rows, split->columns.length, other, z, NULL, scratch);
}

static void conjugate(float *z, size_t count) {
  for (size_t k = 0; k < count; k++) z[2 * k + 1] = -z[2 * k + 1];
}

static void convolve_split(const lw_fft *fft, float *z) {
  const size_t length = (size_t)fft->attrs.length, points = split_points(&fft->split);
  fft->kernels->multiply(z, fft->split.bluestein.chirp, length);
  transform_split(fft, z);
  fft->kernels->multiply(z, fft->split.bluestein.filter, points);
  conjugate(z, points);
  transform_split(fft, z);
  conjugate(z, length);
  fft->kernels->multiply(z, fft->split.bluestein.chirp, length);
}

// An inverse transform is the conjugate of the forward one of the conjugate.
static void gather_line(const lw_fft *fft, const lw_fft_job *job, float *z) {
  const size_t length = (size_t)fft->attrs.length, count = job->from.count;
  const float sign = fft->attrs.inverse ? -1 : 1, *x = job->from.data + job->from.starts[0];
  const ptrdiff_t stride = job->from.stride;
  memset(z + 2 * count, 0, (split_points(&fft->split) - count) * 2 * sizeof *z);
  for (ptrdiff_t k = 0; k < (ptrdiff_t)count; k++) {
    const bool is_real = fft->kind == LW_FFT_REAL;
    z[2 * k] = is_real && job->window ? x[k * stride] * job->window[k] : x[k * stride];
    z[2 * k + 1] = is_real ? 0 : sign * x[k * stride + 1];
  }
  if (fft->kind != LW_FFT_HERMITIAN) return;
  z[1] = 0;
  if (length % 2 == 0) z[length + 1] = 0;
  for (size_t k = 1; k < count && 2 * k < length; k++) {
    z[2 * (length - k)] = z[2 * k];
    z[2 * (length - k) + 1] = -z[2 * k + 1];
  }
}

static void scatter_line(const lw_fft *fft, const lw_fft_job *job, float *z) {
  const size_t length = (size_t)fft->attrs.length;
  const float scale = (float)lw_fft_scale(&fft->attrs);
  const float signed_scale = fft->attrs.inverse ? -scale : scale;
  const ptrdiff_t stride = job->to.stride;
  float *y = job->to.data + job->to.starts[0];
  if (fft->kind == LW_FFT_REAL) z[1] = z[length % 2 ? 1 : length + 1] = 0;
  for (ptrdiff_t k = 0; k < (ptrdiff_t)job->to.count; k++) {
    const bool is_real = fft->kind == LW_FFT_HERMITIAN;
    y[k * stride] = z[2 * k] * (is_real && job->window ? scale * job->window[k] : scale);
    if (!is_real) y[k * stride + 1] = z[2 * k + 1] * signed_scale;
  }
}

static void transform_line(const lw_fft *fft, const lw_fft_job *job) {
  gather_line(fft, job, job->scratch);
  (fft->split.bluestein.chirp ? convolve_split : transform_split)(fft, job->scratch);
  scatter_line(fft, job, job->scratch);
}

// Running.

typedef struct call {
  const lw_fft *fft;
  lw_fft_job job; // but for its lines, and with every thread's scratch memory
} call;

static void run_groups(void *user, size_t thread, size_t begin, size_t end) {
  const call *c = user;
  const lw_fft *fft = c->fft;
  const size_t per_plane = lw_divide_up(fft->plane_lines, fft->group_lines);
  lw_fft_job job = c->job;
  job.scratch = (char *)job.scratch + thread * fft->thread_bytes;
  lw_cursor line;
  lw_cursor_seek(&line, &fft->loops,
                 begin / per_plane * fft->plane_lines + begin % per_plane * fft->group_lines);
  for (size_t group = begin; group < end; group++) {
    job.lines = LW_MIN(fft->plane_lines - group % per_plane * fft->group_lines, fft->group_lines);
    for (size_t i = 0; i < job.lines; i++, lw_cursor_next(&line, &fft->loops)) {
      job.from.starts[i] = line.offsets[FROM];
      job.to.starts[i] = line.offsets[TO];
    }
    if (fft->is_split)
      transform_line(fft, &job);
    else
      fft->kernels->transform(&job);
  }
}

void lw_fft_run(const lw_fft *fft, lw_pool *pool, const lw_tensor *x, const float *window,
                const lw_tensor *result, void *scratch) {
  const int32_t axis = fft->axis;
  const size_t wanted = lw_fft_count(fft->kind, false, (size_t)fft->attrs.length);
  call c = {fft,
            {.plan = &fft->plan,
             .from = {x->data, LW_MIN(wanted, (size_t)x->dims[axis]), x->strides[axis], {0}},
             .to = {result->data, (size_t)result->dims[axis], result->strides[axis], {0}},
             .window = window,
             .scratch = scratch}};
  lw_parallel_ranges(pool, fft->groups, fft->flops / fft->kernels->lanes, run_groups, &c);
}
