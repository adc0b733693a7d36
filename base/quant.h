// The one description of quantization, for weights and activations, in graphs and in kernels.
#ifndef LW_BASE_QUANT_H
#define LW_BASE_QUANT_H

#include "base/functions.h"

typedef enum lw_quant_kind {
  LW_QUANT_NONE,
  LW_QUANT_STATIC,  // the scales are constants
  LW_QUANT_DYNAMIC, // they are chosen from the data, as the model runs
} lw_quant_kind;

// A quantized value q stands for (q - zero) * scale / levels.
typedef struct lw_quant {
  lw_quant_kind kind;
  lw_dtype storage, scale_dtype;
  bool has_zero;
  double levels;
  // The rows, and the elements of each, that share a scale. Zero means all of them.
  size_t row_group, group;

  // For quantizing.
  int32_t min, max;
  bool ties_away;
  // How dynamic scales are chosen. If NULL, each brings its group's largest magnitude to 127.
  // NOLINTNEXTLINE(bugprone-tagged-union-member-count): the op is the tag
  const struct lw_attrs *choose_scale;
  // Unless NULL, each row is transformed by this before it is quantized, as the weights were.
  const struct lw_rotation *rotation;

  // Where there is one of each and it is known: see lw_match_static_int8.
  float scale;
  int32_t zero;
} lw_quant;

// What a difference of one in q stands for.
static inline float lw_quant_unit(const lw_quant *quant) {
  return quant->scale / (float)quant->levels;
}

#endif
