#include "simd/conv/winograd_shared.h"

#include "base/quantized_values.h"
#include "simd/conv/winograd.h"

bool lw_winograd_may_run(const lw_convolution *conv) {
  if (!conv->weights.kernel || lw_conv_staged_dtype(conv) != LW_F32) return false;
  // Its GEMMs run on vectors, and its transforms alone take about as long as a matrix unit needs.
  double rows = (double)conv->images;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) rows *= (double)conv->axes[i].output;
  return lw_gemm_runner(LW_GEMM_float, conv->cpu, (size_t)LW_MIN(rows, INT32_MAX), &conv->weights,
                        false) != LW_GEMM_float_matrix;
}

// Whether all but an eighth of a column's nonzero weights are below 2^-10 of its largest.
// Wherever that one meets a zero, its rounding error would show beside their sum.
static bool is_dominated(const void *column, lw_dtype dtype, size_t depth, size_t stride,
                         float largest) {
  size_t nonzero = 0, peers = 0;
  for (size_t k = 0; k < depth && peers * 8 < depth; k++) {
    const float magnitude = fabsf(lw_load_f32(column, dtype, (ptrdiff_t)(k * stride)));
    nonzero += magnitude != 0;
    peers += magnitude > largest * 0x1p-10F;
  }
  return peers * 8 < nonzero && peers * 8 < depth;
}

// Of each column of a panel: its largest weight, and how many taps have none near that.
typedef struct survey {
  float largest[LW_MAX_NR];
  size_t faint[LW_MAX_NR], zero[LW_MAX_NR];
} survey;

static survey survey_of(const lw_convolution *conv, const char *panel, size_t taps) {
  const lw_winograd_kernels *kernels = lw_winograd_kernels_for(conv->cpu);
  const lw_weights *w = &conv->weights;
  survey s = {0};
  kernels->find_largest(panel, w->dtype, w->k, s.largest);
  for (size_t tap = 0; tap < taps; tap++) {
    float own[LW_MAX_NR];
    kernels->find_largest(panel + tap * (w->panel_bytes / taps), w->dtype, w->k / taps, own);
    for (size_t i = 0; i < w->nr; i++) {
      s.faint[i] += own[i] < s.largest[i] * 0x1p-6F;
      s.zero[i] += own[i] == 0;
    }
  }
  return s;
}

bool lw_winograd_suits_weights(const lw_convolution *conv) {
  const lw_weights *w = &conv->weights;
  const size_t taps = (size_t)(conv->axes[0].taps * conv->axes[1].taps * conv->axes[2].taps);
  float overall = 0, dominant = 0;
  for (size_t i = 0; i < conv->groups * w->panels; i++) {
    const char *panel = (const char *)w->data + i * w->panel_bytes;
    const survey s = survey_of(conv, panel, taps);
    for (size_t lane = 0; lane < LW_MIN(w->n - i % w->panels * w->nr, w->nr); lane++) {
      const char *column = panel + lane * lw_dtype_size(w->dtype);
      if (lw_are_round(column, w->dtype, w->k, w->nr)) return false;
      overall = fmaxf(overall, s.largest[lane]);
      // A window may meet the input with faint taps alone, as one in a corner does with four of
      // nine.
      const bool is_uneven = 9 * s.faint[lane] >= 4 * taps && s.faint[lane] > s.zero[lane];
      if (is_uneven || is_dominated(column, w->dtype, w->k, w->nr, s.largest[lane]))
        dominant = fmaxf(dominant, s.largest[lane]);
    }
  }
  // Training leaves dead columns, whose tiny weights may be spread in any way.
  return dominant <= overall * 0x1p-10F;
}
