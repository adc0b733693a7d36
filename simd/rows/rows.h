// Kernels that work along the last axis of fp32, fp16 or bf16 tensors: norms, softmax, rope and the
// Hadamard transform.
#ifndef LW_SIMD_ROWS_ROWS_H
#define LW_SIMD_ROWS_ROWS_H

#include "base/tensor.h"
#include "simd/dispatch.h"

// Rows whose elements are adjacent.
typedef struct lw_rows {
  void *data;
  ptrdiff_t stride; // in elements
} lw_rows;

// With an addend, it is x + addend that is normalized, after being stored in `sum`. Either `sum`
// or `out` may be x's memory, and `sum` may be `out`.
typedef struct lw_norm {
  lw_dtype dtype;
  size_t rows, width;
  lw_rows x, addend, sum, out;
  const float *weight, *bias; // from upcast_vector, or NULL
  float epsilon;
  bool centered; // layer norm rather than RMS norm
} lw_norm;

typedef struct lw_norm_kernels {
  const char *name;
  // Upcasts a weight or a bias to fp32, in the order in which rows of `dtype` are read.
  void (*upcast_vector)(lw_dtype dtype, const lw_tensor *vector, float *floats);
  void (*normalize)(const lw_norm *job);
} lw_norm_kernels;

LW_KERNEL_FAMILY(lw_norm_kernels, norm)

// `out` may be x's memory.
typedef struct lw_softmax {
  lw_dtype dtype;
  size_t rows, width;
  lw_rows x, out;
  bool log;
  float *scratch; // `width` floats; fp32 needs none
} lw_softmax;

enum { LW_SOFTMAX_STRIP = 64 };

// Down the adjacent columns of a matrix instead. `out` may be x's memory.
typedef struct lw_column_softmax {
  lw_dtype dtype;
  size_t rows, columns;
  lw_rows x, out;
  bool log;
  float *scratch; // LW_SOFTMAX_STRIP floats for each row
} lw_column_softmax;

typedef struct lw_softmax_kernels {
  const char *name;
  void (*softmax)(const lw_softmax *job);
  void (*softmax_columns)(const lw_column_softmax *job);
} lw_softmax_kernels;

LW_KERNEL_FAMILY(lw_softmax_kernels, softmax)

// As LW_OP_ROPE. The width is even.
typedef struct lw_rope {
  lw_dtype dtype;
  size_t rows, width;
  lw_rows x, cos, sin, out;
  bool neighbours; // a row is many rows of two, one after another
} lw_rope;

typedef struct lw_rope_kernels {
  const char *name;
  void (*rotate)(const lw_rope *job);
} lw_rope_kernels;

LW_KERNEL_FAMILY(lw_rope_kernels, rope)

// As LW_OP_HADAMARD.
typedef struct lw_hadamard {
  lw_dtype dtype;
  size_t rows, width;
  lw_rows x, out;
  const void *factors;
  bool transposed;
} lw_hadamard;

typedef struct lw_hadamard_kernels {
  const char *name;
  void (*transform)(const lw_hadamard *job);
} lw_hadamard_kernels;

LW_KERNEL_FAMILY(lw_hadamard_kernels, hadamard)

static inline void *lw_row(lw_rows rows, lw_dtype dtype, size_t index) {
  return (char *)rows.data + (ptrdiff_t)index * rows.stride * (dtype == LW_F32 ? 4 : 2);
}

#endif
