// How float weights become int8 at load, so that no outlier in them or in the input does harm.
//
// Three changes of variables come before any rounding, and leave the product as it was:
//   - Each output's weights lose their component along one direction, that of the mean weights.
//     That part of the product is computed in fp32.
//   - Each input channel is multiplied by a factor, and its weights divided by it, so that all
//     channels have weights of one size. An input is then large only if it matters to the result.
//   - Both operands go through a Hadamard transform, in blocks along K, after a fixed pattern of
//     sign changes. That spreads whatever is still large over its block.
// Then each row and each output gets one symmetric scale.
#ifndef LW_SIMD_GEMM_ROTATION_H
#define LW_SIMD_GEMM_ROTATION_H

#include "simd/gemm/qpanels.h"

struct pthreadpool;

enum { LW_LEAST_ROTATION_BLOCK = 32, LW_MOST_ROTATION_BLOCK = 1024 };

// Each has a number for every element of K, and zeros for its padding.
typedef enum lw_rotation_vector {
  LW_INPUT_FACTORS,
  LW_WEIGHT_FACTORS,
  LW_DIRECTION,
  LW_COMPONENT, // its dot product with an output's weights is their component along the direction
  LW_ROTATION_VECTORS,
} lw_rotation_vector;

// B's panels have `padded_k` elements in a column, and its component in place of the column's sum.
typedef struct lw_rotation {
  size_t k, padded_k, block;
  _Alignas(64) float numbers[];
} lw_rotation;

static inline float *lw_rotation_numbers(const lw_rotation *rotation, lw_rotation_vector which) {
  return (float *)rotation->numbers + which * rotation->padded_k;
}

typedef struct lw_rotation_sources {
  const lw_tensor *weights;      // dense, with each output's K together
  const lw_tensor *gain, *shift; // of the norm that makes the input; either may be NULL
} lw_rotation_sources;

size_t lw_rotation_bytes(size_t k);
size_t lw_rotation_scratch_bytes(size_t k);
// The result does not depend on the number of threads.
void lw_choose_rotation(const lw_rotation_sources *sources, const lw_cpu *cpu,
                        struct pthreadpool *pool, void *scratch, lw_rotation *rotation);

// Writes the weights that one column of the panels stands for, as fp32, fp16 or bf16.
void lw_restore_column(const lw_weights *b, size_t column, lw_dtype dtype, void *output);

typedef struct lw_rotation_kernels {
  const char *name;
  size_t longest_block;
  // Takes the direction out of an output's weights, divides them by their former length, and adds
  // them and their squares to the arrays. It skips weights that are all zero, or not all finite.
  void (*measure)(const lw_rotation *rotation, const void *weights, lw_dtype dtype, float *sums,
                  float *squares);
} lw_rotation_kernels;

LW_KERNEL_FAMILY(lw_rotation_kernels, rotation)

#endif
