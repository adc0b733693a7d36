// The polynomials are evaluated at 0, A, -A, B, -B and infinity. These points have a third of the
// rounding error of the usual 1 and 2, and their powers are exact in fp32. Lagrange's denominators
// go into the output transform, because the weights are transformed anew on every call.
#include "simd/conv/winograd.h"

#include "simd/conv/ukernels/winograd_lines.h"

#define A 0.625f
#define B 1.5f

enum { SIDE = LW_WINOGRAD_INPUT, OUTPUT = LW_WINOGRAD_OUTPUT };

LW_INLINE void input_line(const vf32 d[SIDE], float *to, size_t stride) {
  vf32 points[SIDE];
  transform_six(A, B, d, points);
  LW_UNROLL
  for (int i = 0; i < SIDE; i++) vf32_store(to + i * stride, points[i]);
}

LW_INLINE void input_vector(const void *const *pixels, lw_dtype dtype, size_t channel, size_t count,
                            float *to, size_t stride) {
  float half[SIDE][SIDE][LW_LANES] __attribute__((aligned(sizeof(vf32))));
  vf32 d[SIDE];
  for (int y = 0; y < SIDE; y++) {
    LW_UNROLL
    for (int x = 0; x < SIDE; x++) {
      const void *pixel = pixels[y * SIDE + x];
      d[x] = pixel ? vf32_load_upto(dtype, pixel, channel, count) : vf32_zero();
    }
    input_line(d, (float *)half + y * LW_LANES, SIDE * LW_LANES);
  }
  for (int x = 0; x < SIDE; x++) {
    LW_UNROLL
    for (int y = 0; y < SIDE; y++) d[y] = vf32_load(half[x][y]);
    input_line(d, to + x * stride, SIDE * stride);
  }
}

static void transform_input(const void *const *pixels, lw_dtype dtype, size_t first,
                            size_t channels, float *to, size_t stride) {
  size_t i = 0;
  for (; i + LW_LANES <= channels; i += LW_LANES) {
    if (dtype == LW_F32)
      input_vector(pixels, LW_F32, first + i, LW_LANES, to + i, stride);
    else if (dtype == LW_F16)
      input_vector(pixels, LW_F16, first + i, LW_LANES, to + i, stride);
    else
      input_vector(pixels, LW_BF16, first + i, LW_LANES, to + i, stride);
  }
  if (i < channels) input_vector(pixels, dtype, first + i, channels - i, to + i, stride);
}

// At 0 and at infinity, which are the `edge` rows, the value is that of one row of taps.
LW_INLINE void weights_row(const void *taps, lw_dtype dtype, size_t stride, size_t count, bool edge,
                           float point, float *to) {
  for (size_t i = 0; i < count; i += LW_LANES) {
    vf32 g[3];
    LW_UNROLL
    for (int x = 0; x < 3; x++) {
      g[x] = vf32_load_as(dtype, taps, x * stride + i);
      if (edge) continue;
      const vf32 middle = vf32_load_as(dtype, taps, (3 + x) * stride + i);
      const vf32 last = vf32_load_as(dtype, taps, (6 + x) * stride + i);
      g[x] = add_times(g[x], point, add_times(middle, point, last));
    }
    const vf32 even_a = add_times(g[0], A * A, g[2]), even_b = add_times(g[0], B * B, g[2]);
    const vf32 odd_a = vf32_mul(g[1], vf32_set(A)), odd_b = vf32_mul(g[1], vf32_set(B));
    vf32_store(to + i, g[0]);
    vf32_store(to + count + i, vf32_add(even_a, odd_a));
    vf32_store(to + 2 * count + i, vf32_sub(even_a, odd_a));
    vf32_store(to + 3 * count + i, vf32_add(even_b, odd_b));
    vf32_store(to + 4 * count + i, vf32_sub(even_b, odd_b));
    vf32_store(to + 5 * count + i, g[2]);
  }
}

LW_INLINE void weights_as(const void *taps, lw_dtype dtype, size_t stride, size_t count, size_t row,
                          float *to) {
  static const float points[SIDE - 1] = {0, A, -A, B, -B};
  if (row == SIDE - 1) taps = (const char *)taps + 6 * stride * lw_float_size(dtype);
  if (row == 0 || row == SIDE - 1)
    weights_row(taps, dtype, stride, count, true, 0, to);
  else
    weights_row(taps, dtype, stride, count, false, points[row], to);
}

static void transform_weights(const void *taps, lw_dtype dtype, size_t tap_stride, size_t count,
                              size_t row, float *to) {
  if (dtype == LW_F32)
    weights_as(taps, LW_F32, tap_stride, count, row, to);
  else if (dtype == LW_F16)
    weights_as(taps, LW_F16, tap_stride, count, row, to);
  else
    weights_as(taps, LW_BF16, tap_stride, count, row, to);
}

LW_INLINE void load_line(const float *from, size_t stride, vf32 m[SIDE]) {
  LW_UNROLL
  for (int i = 0; i < SIDE; i++) m[i] = vf32_load(from + i * stride);
}

LW_INLINE void output_line(const vf32 m[SIDE], vf32 y[OUTPUT]) {
  const vf32 over_a = vf32_set(1 / (2 * A * A * (A * A - B * B)));
  const vf32 over_b = vf32_set(1 / (2 * B * B * (B * B - A * A)));
  const vf32 even_a = vf32_mul(vf32_add(m[1], m[2]), over_a);
  const vf32 odd_a = vf32_mul(vf32_sub(m[1], m[2]), over_a);
  const vf32 even_b = vf32_mul(vf32_add(m[3], m[4]), over_b);
  const vf32 odd_b = vf32_mul(vf32_sub(m[3], m[4]), over_b);
  y[0] = add_times(vf32_add(even_a, even_b), 1 / (A * A * B * B), m[0]);
  y[1] = add_times(vf32_mul(odd_a, vf32_set(A)), B, odd_b);
  y[2] = add_times(vf32_mul(even_a, vf32_set(A * A)), B * B, even_b);
  y[3] = add_times(add_times(m[5], A * A * A, odd_a), B * B * B, odd_b);
}

// Gives the sum of the 36 points' magnitudes, to which the rounding error of all 16 results is
// proportional; or NaN if that is not finite. `least` is the smallest magnitude in each row.
LW_INLINE vf32 output_vector(const float *from, size_t stride, size_t across, float *to,
                             size_t to_stride, vf32 least[OUTPUT]) {
  float half[OUTPUT][SIDE][LW_LANES] __attribute__((aligned(sizeof(vf32))));
  vf32 m[SIDE], line[OUTPUT], mass = vf32_zero();
  for (int x = 0; x < SIDE; x++) {
    load_line(from + x * stride, SIDE * stride, m);
    mass = vf32_add(vf32_add(mass, add_magnitudes(m[0], m[1])),
                    vf32_add(add_magnitudes(m[2], m[3]), add_magnitudes(m[4], m[5])));
    output_line(m, line);
    LW_UNROLL
    for (int y = 0; y < OUTPUT; y++) vf32_store(half[y][x], line[y]);
  }
  for (int y = 0; y < OUTPUT; y++) {
    load_line((const float *)half + y * SIDE * LW_LANES, LW_LANES, m);
    output_line(m, line);
    vf32 smallest = vf32_abs(line[0]);
    LW_UNROLL
    for (size_t x = 0; x < OUTPUT; x++) {
      vf32_store(to + (y * OUTPUT + x) * to_stride, line[x]);
      if (x > 0 && x < across) smallest = vf32_min_fast(smallest, vf32_abs(line[x]));
    }
    least[y] = smallest;
  }
  return add_times(mass, 0, mass);
}

// As shares of the mass: a typical result is 2^-7, and its error 2^-27. A result below NOISE may be
// nothing but error, as a sum of zeros is. An outlier adds to the mass, but misses some pixel of
// every row. So it shows as a row with a DIM result in each column, or as a column with a FAINT
// result in each row. Neither is likely by chance.
#define NOISE 0x1p-22f
#define FAINT 0x1p-14f
#define DIM 0x1p-10f

// False for NaN.
LW_INLINE vmask reaches(vf32 result, float share, vf32 mass) {
  return vf32_le(mass, vf32_mul(result, vf32_set(1 / share)));
}

LW_INLINE unsigned output_panel(const float *from, size_t stride, size_t across, float *to,
                                size_t to_stride) {
  vf32 mass[VECTORS], least[VECTORS][OUTPUT];
  vmask sound = vmask_first(LW_LANES), live = vmask_first(0);
  for (int v = 0; v < VECTORS; v++) {
    vf32 *rows = least[v];
    mass[v] =
        output_vector(from + v * LW_LANES, stride, across, to + v * LW_LANES, to_stride, rows);
    const vf32 best =
        vf32_max_fast(vf32_max_fast(rows[0], rows[1]), vf32_max_fast(rows[2], rows[3]));
    sound = vmask_and(sound, reaches(best, FAINT, mass[v]));
    live = vmask_or(live, vf32_lt(vf32_zero(), mass[v]));
  }
  if (!vmask_all(sound)) return (1U << OUTPUT) - 1;
  if (!vmask_any(live)) return 0;
  unsigned doubtful = 0;
  LW_UNROLL
  for (int y = 0; y < OUTPUT; y++) {
    vmask clear = vmask_first(LW_LANES), bright = vmask_first(0);
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++) {
      clear = vmask_and(clear, reaches(least[v][y], NOISE, mass[v]));
      // A column of zeros is not bright.
      bright = vmask_or(bright, vf32_lt(mass[v], vf32_mul(least[v][y], vf32_set(1 / DIM))));
    }
    if (!vmask_all(clear) || !vmask_any(bright)) doubtful |= 1U << y;
  }
  return doubtful;
}

static unsigned transform_output(const float *from, size_t stride, size_t across, float *to,
                                 size_t to_stride) {
  return across == OUTPUT ? output_panel(from, stride, OUTPUT, to, to_stride)
                          : output_panel(from, stride, across, to, to_stride);
}

LW_INLINE void largest_as(lw_dtype dtype, const void *panel, size_t depth, float *largest) {
  vf32 most[VECTORS] = {0};
  for (size_t k = 0; k < depth; k++) {
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++)
      most[v] =
          vf32_max_fast(most[v], vf32_abs(vf32_load_as(dtype, panel, k * COLUMNS + v * LW_LANES)));
  }
  for (int v = 0; v < VECTORS; v++) vf32_store(largest + v * LW_LANES, most[v]);
}

static void find_largest(const void *panel, lw_dtype dtype, size_t depth, float *largest) {
  LW_WITH_DTYPE(dtype, largest_as, panel, depth, largest);
}

const lw_winograd_kernels LW_TIER_SYMBOL(lw_winograd_kernels) = {
    "winograd_" LW_TIER_NAME, transform_input, transform_weights, transform_output, find_largest};
