// Chooses a layer's rotation from its weights, and undoes it for an embedding.
#include "simd/gemm/rotation.h"

#include <math.h>

#include "base/assert.h"
#include "base/parallel.h"

enum { SHARES = 8 }; // of the outputs, which are measured apart and then added in order

// Longer blocks spread an outlier further, and are worth a little padding.
static size_t padded_length(size_t k) {
  size_t unit = 128;
  while (unit > LW_LEAST_ROTATION_BLOCK && lw_round_up(k, unit) - k > k / 32) unit /= 2;
  return lw_round_up(k, unit);
}

size_t lw_rotation_bytes(size_t k) {
  return sizeof(lw_rotation) + LW_ROTATION_VECTORS * padded_length(k) * sizeof(float);
}

size_t lw_rotation_scratch_bytes(size_t k) { return padded_length(k) * SHARES * 2 * sizeof(float); }

typedef struct survey {
  const lw_rotation_sources *sources;
  const lw_rotation_kernels *kernels;
  const lw_rotation *rotation;
  float *totals; // the sums and then the squares, of each share
} survey;

static void measure_share(void *user, size_t thread, size_t share) {
  (void)thread;
  const survey *s = user;
  const size_t k = s->rotation->k, length = s->rotation->padded_k;
  float *sums = memset(s->totals + 2 * share * length, 0, 2 * length * sizeof(float));
  const lw_tensor *weights = s->sources->weights;
  const size_t n = (size_t)weights->dims[0], end = lw_task_begin(n, SHARES, share + 1);
  for (size_t output = lw_task_begin(n, SHARES, share); output < end; output++)
    s->kernels->measure(s->rotation, lw_tensor_at(weights, (int64_t)(output * k)), weights->dtype,
                        sums, sums + length);
}

// Leaves the grand totals in the first share's place.
static void measure(survey *s, lw_pool *pool) {
  const size_t count = 2 * s->rotation->padded_k;
  lw_parallel(pool, SHARES, measure_share, s);
  for (size_t share = 1; share < SHARES; share++)
    for (size_t i = 0; i < count; i++) s->totals[i] += s->totals[share * count + i];
}

// Components are fitted by least squares, with the channels brought to one size. Returns the
// largest share of a channel's squares that its mean accounts for.
static double choose_direction(lw_rotation *rotation, const float *sums, const float *squares,
                               double outputs) {
  double total = 0, largest = 0;
  for (size_t i = 0; i < rotation->k; i++) {
    if (!(squares[i] > 0)) continue;
    const double share = (double)sums[i] * sums[i] / outputs / squares[i];
    total += share;
    largest = LW_MAX(largest, share);
  }
  // Means that all but cancel give no direction.
  if (total < 0x1p-20) return 0;
  for (size_t i = 0; i < rotation->k; i++) {
    if (!(squares[i] > 0)) continue;
    lw_rotation_numbers(rotation, LW_DIRECTION)[i] = (float)(sums[i] / outputs);
    lw_rotation_numbers(rotation, LW_COMPONENT)[i] = (float)(sums[i] / total / squares[i]);
  }
  return largest;
}

// What a channel adds to the result, if the norm's gain and shift tell its size.
static double influence(const lw_rotation_sources *sources, const float *sizes, size_t i) {
  const lw_tensor *gain = sources->gain, *shift = sources->shift;
  const double g = gain ? lw_load_f32(gain->data, gain->dtype, (ptrdiff_t)i) : 1;
  const double s = shift ? lw_load_f32(shift->data, shift->dtype, (ptrdiff_t)i) : 0;
  const double product = sqrt(g * g + s * s) * sizes[i];
  return isfinite(product) ? product : 0;
}

// Both operands' errors grow with their lengths. Those are least if a channel of more than the
// usual influence has the excess split evenly between them.
static void heed_norm(const lw_rotation_sources *sources, float *sizes, size_t k) {
  double logarithms = 0, count = 0;
  for (size_t i = 0; i < k; i++) {
    const double own = influence(sources, sizes, i);
    if (own > 0) logarithms += log(own), count++;
  }
  const double usual = exp(logarithms / LW_MAX(count, 1));
  for (size_t i = 0; i < k; i++)
    sizes[i] /= (float)sqrt(LW_MIN(LW_MAX(influence(sources, sizes, i) / usual, 1), 0x1p16));
}

// Without these, the mean of an input would gather in one element of each block.
static float sign_at(size_t i) {
  uint32_t bits = (uint32_t)i * 0x9E3779B1U;
  bits = (bits ^ bits >> 15) * 0x85EBCA6BU;
  return (bits ^ bits >> 13) * 0xC2B2AE35U >> 31 ? -1.0f : 1.0f;
}

void lw_choose_rotation(const lw_rotation_sources *sources, const lw_cpu *cpu, lw_pool *pool,
                        void *scratch, lw_rotation *rotation) {
  survey s = {sources, lw_rotation_kernels_for(cpu), rotation, scratch};
  const size_t k = lw_tensor_span(sources->weights, 1, sources->weights->rank);
  const size_t length = padded_length(k);
  memset(rotation, 0, lw_rotation_bytes(k));
  rotation->k = k;
  rotation->padded_k = length;
  rotation->block = LW_MIN(length & -length, s.kernels->longest_block);
  const double outputs = (double)sources->weights->dims[0];

  float *sizes = s.totals + length;
  measure(&s, pool);
  // A direction that takes little from any channel leaves their sizes about as they were.
  if (choose_direction(rotation, s.totals, sizes, outputs) > 0.25) measure(&s, pool);
  bool measured = false;
  for (size_t i = 0; i < k; i++) measured |= sizes[i] > 0;
  // A channel of no size is dropped, which must not befall weights that are all too tiny to
  // measure.
  for (size_t i = 0; i < k; i++)
    sizes[i] = (float)sqrt(measured ? sizes[i] / outputs : 1 / (double)k);
  if (sources->gain || sources->shift) heed_norm(sources, sizes, k);
  // The transform is its own inverse, but for a factor of the block's length.
  for (size_t i = 0; i < k; i++) {
    if (!(sizes[i] > 0)) continue;
    const float factor = sign_at(i) * sizes[i];
    lw_rotation_numbers(rotation, LW_INPUT_FACTORS)[i] = factor / (float)rotation->block;
    lw_rotation_numbers(rotation, LW_WEIGHT_FACTORS)[i] = 1 / factor;
  }
}

void lw_restore_column(const lw_weights *b, size_t column, lw_dtype dtype, void *output) {
  const lw_rotation *rotation = b->quant.rotation;
  LW_ASSERT(column < b->n && lw_computes_in_f32(dtype) &&
            rotation->block <= LW_MOST_ROTATION_BLOCK);
  const char *panel = (const char *)b->data + column / b->nr * b->panel_bytes;
  const size_t lane = column % b->nr, block = rotation->block;
  const uint8_t *group = lw_panel_group(b, panel, 0);
  const float component = ((const float *)panel)[lane], scale = ((const float *)group)[lane];
  const uint8_t *values = group + b->header_bytes + lane * LW_QUAD;
  const float *factors = lw_rotation_numbers(rotation, LW_INPUT_FACTORS),
              *direction = lw_rotation_numbers(rotation, LW_DIRECTION);
  for (size_t first = 0; first < rotation->k; first += block) {
    int32_t x[LW_MOST_ROTATION_BLOCK];
    for (size_t i = 0, k = first; i < block; i++, k++)
      x[i] = (values[k / LW_QUAD * b->nr * LW_QUAD + k % LW_QUAD] ^ b->bias ^ 128) - 128;
    for (size_t half = 1; half < block; half *= 2) {
      for (size_t i = 0; i < block; i = (i + half + 1) & ~half) {
        const int32_t low = x[i], high = x[i + half];
        x[i] = low + high;
        x[i + half] = low - high;
      }
    }
    for (size_t k = first; k < LW_MIN(first + block, rotation->k); k++)
      lw_store_f32(output, dtype, (ptrdiff_t)k,
                   (float)x[k - first] * scale * factors[k] + component * direction[k]);
  }
}
