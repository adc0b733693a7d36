// For uint8, a vf32 holds the bits of whole numbers.
#include "simd/sample/separable.h"

#include "base/assert.h"
#include "simd/vec/vec.h"

enum { STRIP = 4 }; // vectors that share a tap

// Scratch memory holds the transposed input, with a vector for each element of a row; the same
// after the first filter; and a ring of the rows that come of that.
typedef struct buffers {
  size_t columns, pitch, ring_rows;
} buffers;

static buffers buffers_of(const lw_resizing *job) {
  return (buffers){job->width * job->channels + LW_LANES,
                   lw_round_up(job->out_width * job->channels, STRIP * LW_LANES) + LW_LANES,
                   (size_t)1 << (64 - __builtin_clzll(job->down.most_taps + LW_LANES - 2))};
}

static size_t scratch_bytes(const lw_resizing *job) {
  const buffers b = buffers_of(job);
  return ((b.columns + b.pitch) * LW_LANES + b.ring_rows * b.pitch) * sizeof(float);
}

LW_INLINE vf32 load_whole_vector(lw_dtype dtype, const void *from) {
  return dtype == LW_U8 ? vf32_of_bits(vi32_load_u8(from)) : vf32_load_as(dtype, from, 0);
}

// Up to a vector of elements, `stride` bytes apart.
__attribute__((noinline)) static vf32 load_pieces(lw_dtype dtype, const char *from,
                                                  ptrdiff_t stride, size_t count) {
  float pieces[LW_LANES] = {0};
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(dtype);
  LW_WITH_SIZE(size, lw_move_elements, (char *)pieces, 1, from, stride / size,
               (ptrdiff_t)LW_MIN(count, LW_LANES));
  return load_whole_vector(dtype, pieces);
}

// A last tile that would be short moves back over columns that are already done.
LW_INLINE void transpose_run(lw_dtype dtype, const char *const *rows, ptrdiff_t offset,
                             ptrdiff_t stride, size_t count, vf32 *columns) {
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(dtype);
  const bool is_whole = stride == 1 && count >= LW_LANES;
  for (size_t i = 0; i < count; i += LW_LANES) {
    const size_t column = is_whole ? LW_MIN(i, count - LW_LANES) : i;
    const ptrdiff_t at = (offset + (ptrdiff_t)column * stride) * size;
    vf32 tile[LW_LANES];
    if (is_whole) {
      LW_UNROLL
      for (int r = 0; r < LW_LANES; r++) tile[r] = load_whole_vector(dtype, rows[r] + at);
    } else {
      for (int r = 0; r < LW_LANES; r++)
        columns[column + r] = load_pieces(dtype, rows[r] + at, stride * size, count - i);
      LW_UNROLL
      for (int r = 0; r < LW_LANES; r++) tile[r] = columns[column + r];
    }
    vf32_transpose(tile);
    LW_UNROLL
    for (int r = 0; r < LW_LANES; r++) columns[column + r] = tile[r];
  }
}

// Pixels stay whole if their channels are neighbours, and otherwise each channel goes by itself.
static bool keeps_pixels(const lw_resizing *job) {
  return job->channel_stride == 1 &&
         (job->column_stride == (ptrdiff_t)job->channels || job->channels >= LW_LANES);
}

LW_INLINE void transpose_rows(lw_dtype dtype, const lw_resizing *job, size_t first, size_t end,
                              vf32 *columns) {
  const char *rows[LW_LANES];
  for (size_t r = 0; r < LW_LANES; r++)
    rows[r] = (const char *)job->image + job->rows[LW_MIN(first + r, end - 1)] * job->row_stride *
                                             (ptrdiff_t)lw_dtype_size(dtype);
  size_t runs = job->channels, length = job->width;
  ptrdiff_t spacing = job->channel_stride, stride = job->column_stride;
  if (keeps_pixels(job)) {
    runs = job->column_stride == (ptrdiff_t)job->channels ? 1 : job->width;
    length = job->width * job->channels / runs;
    spacing = job->column_stride;
    stride = 1;
  }
  for (size_t run = 0; run < runs; run++)
    transpose_run(dtype, rows, (ptrdiff_t)run * spacing, stride, length, columns + run * length);
}

// Adding to -0 changes no number, not even a zero.
LW_INLINE vf32 start_sum(bool is_whole, int bits) {
  return is_whole ? vf32_of_bits(vi32_set(1 << bits >> 1)) : vf32_set(-0.0f);
}

LW_INLINE vf32 add_tap(bool is_whole, vf32 sum, vf32 x, const lw_filter_tap *tap) {
  if (!is_whole) return vf32_fma(x, vf32_set(tap->weight.real), sum);
  return vf32_of_bits(
      vi32_add(vf32_bits(sum), vi32_mul(vf32_bits(x), vi32_set(tap->weight.whole))));
}

LW_INLINE vf32 end_sum(bool is_whole, vf32 sum, int bits) {
  if (!is_whole) return sum;
  const vi32 rounded = vi32_shift_right(vf32_bits(sum), bits);
  return vf32_of_bits(vi32_min(vi32_max(rounded, vi32_set(0)), vi32_set(UINT8_MAX)));
}

// Does `group` channels at a time. A last group that would be short moves back.
LW_INLINE void filter_across(bool is_whole, int group, const lw_resizing *job, const vf32 *columns,
                             vf32 *filtered) {
  const lw_filter filter = job->across;
  const size_t channels = job->channels, width = job->out_width;
  const size_t pixel_step = keeps_pixels(job) ? channels : 1;
  const size_t channel_step = keeps_pixels(job) ? 1 : job->width;
  for (size_t x = 0; x < width; x++) {
    const lw_filter_tap *first = filter.taps + filter.starts[x];
    const lw_filter_tap *end = filter.taps + filter.starts[x + 1];
    for (size_t c = 0; c < channels; c += group) {
      const size_t channel = LW_MIN(c, channels - group);
      vf32 sums[STRIP];
      LW_UNROLL
      for (int j = 0; j < group; j++) sums[j] = start_sum(is_whole, filter.bits);
      for (const lw_filter_tap *tap = first; tap < end; tap++) {
        const vf32 *pixel = columns + (size_t)tap->source * pixel_step + channel * channel_step;
        LW_UNROLL
        for (int j = 0; j < group; j++)
          sums[j] = add_tap(is_whole, sums[j], pixel[j * channel_step], tap);
      }
      LW_UNROLL
      for (int j = 0; j < group; j++)
        filtered[x * channels + channel + j] = end_sum(is_whole, sums[j], filter.bits);
    }
  }
}

LW_INLINE void filter_across_as(bool is_whole, const lw_resizing *job, const vf32 *columns,
                                vf32 *filtered) {
  if (job->channels >= STRIP)
    filter_across(is_whole, STRIP, job, columns, filtered);
  else if (job->channels == 3)
    filter_across(is_whole, 3, job, columns, filtered);
  else
    filter_across(is_whole, 1, job, columns, filtered);
}

static void transpose_back(const vf32 *filtered, size_t count, float *rows, size_t pitch) {
  for (size_t i = 0; i < count; i += LW_LANES) {
    vf32 tile[LW_LANES];
    LW_UNROLL
    for (int r = 0; r < LW_LANES; r++) tile[r] = filtered[i + r];
    vf32_transpose(tile);
    LW_UNROLL
    for (int r = 0; r < LW_LANES; r++) vf32_store(rows + r * pitch + i, tile[r]);
  }
}

LW_INLINE void store_strip(lw_dtype dtype, void *to, const vf32 *strip) {
  LW_UNROLL
  for (int j = 0; j < STRIP; j += 2) {
    if (dtype == LW_U8) {
      // As the int8 of the same bits, which no saturation then changes.
      const vi32 a = vi32_shift_right(vi32_shift_left(vf32_bits(strip[j]), 24), 24);
      const vi32 b = vi32_shift_right(vi32_shift_left(vf32_bits(strip[j + 1]), 24), 24);
      vi32_store_i8_pair((int8_t *)to + j * LW_LANES, a, b);
    } else {
      vf32_store_as(dtype, to, j * LW_LANES, strip[j]);
      vf32_store_as(dtype, to, (j + 1) * LW_LANES, strip[j + 1]);
    }
  }
}

// The ring's first row is the input row `origin`.
LW_INLINE void filter_down(lw_dtype dtype, const lw_resizing *job, buffers b, const float *ring,
                           size_t origin, size_t row) {
  const lw_filter filter = job->down;
  const size_t count = job->out_width * job->channels, size = lw_dtype_size(dtype);
  const lw_filter_tap *first = filter.taps + filter.starts[row];
  const lw_filter_tap *end = filter.taps + filter.starts[row + 1];
  char *out = (char *)job->out + row * count * size;
  for (size_t i = 0; i < count; i += STRIP * LW_LANES) {
    vf32 sums[STRIP];
    LW_UNROLL
    for (int j = 0; j < STRIP; j++) sums[j] = start_sum(dtype == LW_U8, filter.bits);
    for (const lw_filter_tap *tap = first; tap < end; tap++) {
      const float *source =
          ring + (((size_t)tap->source - origin) & (b.ring_rows - 1)) * b.pitch + i;
      LW_UNROLL
      for (int j = 0; j < STRIP; j++)
        sums[j] = add_tap(dtype == LW_U8, sums[j], vf32_load(source + j * LW_LANES), tap);
    }
    LW_UNROLL
    for (int j = 0; j < STRIP; j++) sums[j] = end_sum(dtype == LW_U8, sums[j], filter.bits);
    if (i + STRIP * LW_LANES <= count) {
      store_strip(dtype, out + i * size, sums);
    } else {
      float tail[STRIP * LW_LANES];
      store_strip(dtype, tail, sums);
      memcpy(out + i * size, tail, (count - i) * size);
    }
  }
}

static size_t last_source(const lw_filter *filter, size_t position) {
  return (size_t)filter->taps[filter->starts[position + 1] - 1].source;
}

static void resize(const lw_resizing *job) {
  LW_ASSERT((lw_computes_in_f32(job->dtype) || job->dtype == LW_U8) &&
            job->first_row < job->end_row);
  const buffers b = buffers_of(job);
  const bool is_whole = job->dtype == LW_U8;
  vf32 *columns = job->scratch, *filtered = columns + b.columns;
  float *ring = (float *)(filtered + b.pitch);
  const size_t count = job->out_width * job->channels;
  memset(filtered + count, 0, (b.pitch - count) * sizeof *filtered);
  const size_t origin = (size_t)job->down.taps[job->down.starts[job->first_row]].source;
  const size_t end = last_source(&job->down, job->end_row - 1) + 1;
  for (size_t row = job->first_row, next = origin; row < job->end_row; row++) {
    for (; next <= last_source(&job->down, row); next += LW_LANES) {
      if (is_whole) {
        transpose_rows(LW_U8, job, next, end, columns);
        filter_across_as(true, job, columns, filtered);
      } else {
        LW_WITH_DTYPE(job->dtype, transpose_rows, job, next, end, columns);
        filter_across_as(false, job, columns, filtered);
      }
      transpose_back(filtered, b.pitch - LW_LANES,
                     ring + ((next - origin) & (b.ring_rows - 1)) * b.pitch, b.pitch);
    }
    if (is_whole)
      filter_down(LW_U8, job, b, ring, origin, row);
    else
      LW_WITH_DTYPE(job->dtype, filter_down, job, b, ring, origin, row);
  }
}

const lw_separable_kernels LW_TIER_SYMBOL(lw_separable_kernels) = {"separable_" LW_TIER_NAME,
                                                                   scratch_bytes, resize};
