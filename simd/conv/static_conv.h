// Convolution of int8 codes with int8 weights, summed exactly, and cut into tasks for any threads.
// A linear layer is a convolution of one-pixel images.
#ifndef LW_SIMD_CONV_STATIC_CONV_H
#define LW_SIMD_CONV_STATIC_CONV_H

#include "base/attrs.h"
#include "simd/gemm/static_int8.h"

// So many products of a code, less its zero point, and a weight always fit in int32.
enum { LW_MAX_STATIC_DEPTH = 1 << 15 };

typedef struct lw_static_axis {
  int64_t input, output, taps, stride, dilation, before;
} lw_static_axis;

typedef struct lw_static_conv {
  // These settle how the weights are packed.
  const lw_static_int8_kernels *kernels;
  size_t groups, channels, outputs; // the last two of one group
  size_t depth;                     // taps times channels
  int32_t zero;                     // of the input

  size_t images;
  lw_static_axis axes[LW_MAX_SPATIAL];
  lw_requantization requantization;
  const void *packed;
  const int8_t *input; // these three are dense
  const void *residual;
  void *output;

  // The plan.
  size_t rows, row_blocks, block_rows, column_blocks, tasks;
  size_t scratch_bytes; // for each thread
} lw_static_conv;

static inline bool lw_static_is_depthwise(const lw_static_conv *conv) {
  return conv->groups > 1 && conv->channels == 1 && conv->outputs == 1;
}

size_t lw_static_packed_bytes(const lw_static_conv *conv);
// Packs one output channel of `codes`, which are int8 or int4, into memory that was zeroed.
void lw_static_pack_channel(const lw_static_conv *conv, const lw_tensor *codes, size_t channel,
                            float gain, float shift, void *packed);

// Needs no data.
void lw_plan_static_conv(lw_static_conv *conv, const lw_cpu *cpu, size_t threads);
void lw_run_static_conv(const lw_static_conv *conv, size_t task, void *scratch);

#endif
