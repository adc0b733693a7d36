// Element types and strided tensors. Kernels may include this: it knows nothing of graphs.
// Inside the library a tensor's `strides` are always filled in, and may be zero or negative.
#ifndef LW_BASE_TENSOR_H
#define LW_BASE_TENSOR_H

#include <string.h>

#include "lanewise.h"

#define LW_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define LW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LW_MAX(a, b) ((a) > (b) ? (a) : (b))

static inline size_t lw_divide_up(size_t n, size_t unit) { return (n + unit - 1) / unit; }
static inline size_t lw_round_up(size_t n, size_t unit) { return lw_divide_up(n, unit) * unit; }

enum {
  LW_TYPE_FLOAT = 1,
  LW_TYPE_INTEGER = 2,
  LW_TYPE_IN_F32 = 4,     // arithmetic is done in fp32: lw_load_f32 and the SIMD kernels take it
  LW_TYPE_STORAGE = 8,    // only `dequantize` reads it
  LW_TYPE_QUANTIZED = 16, // it holds quantized values, as every float and integer type can
  LW_TYPE_FP8 = 32,       // it can be cast and moved, but has no arithmetic
};

// X(enumerator, name, bits, traits, `extra`). The enumerators are stored, and their order means
// nothing.
#define LW_DTYPES(X, extra)                                                                        \
  X(LW_F32, "float32", 32, LW_TYPE_FLOAT | LW_TYPE_IN_F32, extra)                                  \
  X(LW_F16, "float16", 16, LW_TYPE_FLOAT | LW_TYPE_IN_F32, extra)                                  \
  X(LW_BF16, "bfloat16", 16, LW_TYPE_FLOAT | LW_TYPE_IN_F32, extra)                                \
  X(LW_F64, "float64", 64, LW_TYPE_FLOAT, extra)                                                   \
  X(LW_I64, "int64", 64, LW_TYPE_INTEGER, extra)                                                   \
  X(LW_I32, "int32", 32, LW_TYPE_INTEGER, extra)                                                   \
  X(LW_I16, "int16", 16, LW_TYPE_INTEGER, extra)                                                   \
  X(LW_I8, "int8", 8, LW_TYPE_INTEGER, extra)                                                      \
  X(LW_U8, "uint8", 8, LW_TYPE_INTEGER, extra)                                                     \
  X(LW_BOOL, "bool", 8, 0, extra)                                                                  \
  X(LW_FP8_E4M3FN, "float8_e4m3fn", 8, LW_TYPE_FP8 | LW_TYPE_QUANTIZED, extra)                     \
  X(LW_FP8_E5M2, "float8_e5m2", 8, LW_TYPE_FP8 | LW_TYPE_QUANTIZED, extra)                         \
  X(LW_FP8_E4M3FNUZ, "float8_e4m3fnuz", 8, LW_TYPE_FP8 | LW_TYPE_QUANTIZED, extra)                 \
  X(LW_FP8_E5M2FNUZ, "float8_e5m2fnuz", 8, LW_TYPE_FP8 | LW_TYPE_QUANTIZED, extra)                 \
  X(LW_I4, "int4", 4, LW_TYPE_STORAGE | LW_TYPE_QUANTIZED, extra)                                  \
  X(LW_I5, "int5", 5, LW_TYPE_STORAGE | LW_TYPE_QUANTIZED, extra)                                  \
  X(LW_I6, "int6", 6, LW_TYPE_STORAGE | LW_TYPE_QUANTIZED, extra)                                  \
  X(LW_FP6_E2M3, "fp6_e2m3", 6, LW_TYPE_STORAGE | LW_TYPE_QUANTIZED, extra)                        \
  X(LW_FP6_E3M2, "fp6_e3m2", 6, LW_TYPE_STORAGE | LW_TYPE_QUANTIZED, extra)                        \
  X(LW_E8M0, "e8m0", 8, LW_TYPE_STORAGE, extra)

#define LW_DTYPE_NAME(dtype, name, ...) [dtype] = (name),
#define LW_DTYPE_BITS(dtype, name, bits, ...) [dtype] = (bits),
#define LW_DTYPE_IF(dtype, name, bits, traits, wanted) | (((traits) & (wanted)) != 0) << (dtype)

// Sets of dtypes have a bit for each. This one holds those with any of the traits.
#define LW_DTYPES_WITH(traits) (0 LW_DTYPES(LW_DTYPE_IF, traits))
enum {
  LW_DTYPE_COUNT = sizeof((uint8_t[]){LW_DTYPES(LW_DTYPE_BITS, 0)}),
  LW_FLOATS = LW_DTYPES_WITH(LW_TYPE_FLOAT),
  LW_INTEGERS = LW_DTYPES_WITH(LW_TYPE_INTEGER),
  LW_INDICES = 1 << LW_I64 | 1 << LW_I32,
  LW_NUMBERS = LW_FLOATS | LW_INTEGERS,
  LW_BITS = LW_INTEGERS | 1 << LW_BOOL,
  LW_PLAIN = LW_NUMBERS | 1 << LW_BOOL,
  LW_FP8S = LW_DTYPES_WITH(LW_TYPE_FP8),
  LW_MOVABLE = LW_PLAIN | LW_FP8S,
};

static inline const char *lw_dtype_name(lw_dtype dtype) {
  static const char *const names[] = {LW_DTYPES(LW_DTYPE_NAME, 0)};
  return (unsigned)dtype < LW_DTYPE_COUNT ? names[dtype] : "an unknown type";
}

static inline size_t lw_dtype_bits(lw_dtype dtype) {
  static const uint8_t bits[] = {LW_DTYPES(LW_DTYPE_BITS, 0)};
  return bits[dtype];
}

// Zero for the types that are narrower than a byte.
static inline size_t lw_dtype_size(lw_dtype dtype) { return lw_dtype_bits(dtype) / 8; }

static inline size_t lw_dtype_bytes(lw_dtype dtype, size_t count) {
  return lw_divide_up(count * lw_dtype_bits(dtype), 8);
}

static inline bool lw_dtype_in(uint32_t set, lw_dtype dtype) { return set >> dtype & 1; }
static inline bool lw_is_float(lw_dtype dtype) { return lw_dtype_in(LW_FLOATS, dtype); }
static inline bool lw_is_half(lw_dtype dtype) { return dtype == LW_F16 || dtype == LW_BF16; }
static inline bool lw_is_fp8(lw_dtype dtype) { return lw_dtype_in(LW_FP8S, dtype); }
static inline bool lw_is_integer(lw_dtype dtype) { return lw_dtype_in(LW_INTEGERS, dtype); }
static inline bool lw_computes_in_f32(lw_dtype dtype) {
  return lw_dtype_in(LW_DTYPES_WITH(LW_TYPE_IN_F32), dtype);
}
static inline bool lw_is_storage_only(lw_dtype dtype) {
  return lw_dtype_in(LW_DTYPES_WITH(LW_TYPE_STORAGE), dtype);
}

static inline uint32_t lw_f32_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float lw_f32_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float lw_bf16_to_f32(uint16_t half) { return lw_f32_from_bits((uint32_t)half << 16); }

// Rounds to nearest, ties to even.
static inline uint16_t lw_f32_to_bf16(float value) {
  const uint32_t bits = lw_f32_bits(value);
  if (value != value) return (uint16_t)(bits >> 16 | 0x40);
  return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Neither fp16 conversion makes an fp32 subnormal, so both hold when those are flushed.
static inline float lw_f16_to_f32(uint16_t half) {
  const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  if (magnitude < 0x400) return lw_f32_from_bits(sign | lw_f32_bits((float)magnitude * 0x1p-24F));
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return lw_f32_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

// Rounds to nearest, ties to even.
static inline uint16_t lw_f32_to_f16(float value) {
  const uint32_t sign = lw_f32_bits(value) >> 16 & 0x8000;
  const uint32_t bits = lw_f32_bits(value) & 0x7FFFFFFF;
  if (bits > 0x7F800000) return (uint16_t)(sign | 0x7E00);
  if (bits >= lw_f32_bits(65520.0F)) return (uint16_t)(sign | 0x7C00);
  // Beside 0.5 the last place is worth 2^-24, so the addition rounds to an fp16 subnormal.
  if (bits < lw_f32_bits(0x1p-14F))
    return (uint16_t)(sign | (lw_f32_bits(lw_f32_from_bits(bits) + 0.5F) & 0x7FF));
  return (uint16_t)(sign | (bits - ((127U - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13);
}

// Element `index` of an array of fp32, fp16 or bf16.
static inline float lw_load_f32(const void *data, lw_dtype dtype, ptrdiff_t index) {
  if (dtype == LW_F32) return ((const float *)data)[index];
  const uint16_t half = ((const uint16_t *)data)[index];
  return dtype == LW_F16 ? lw_f16_to_f32(half) : lw_bf16_to_f32(half);
}

static inline void lw_store_f32(void *data, lw_dtype dtype, ptrdiff_t index, float value) {
  if (dtype == LW_F32)
    ((float *)data)[index] = value;
  else
    ((uint16_t *)data)[index] = dtype == LW_F16 ? lw_f32_to_f16(value) : lw_f32_to_bf16(value);
}

// The product of dims [begin, end).
static inline size_t lw_tensor_span(const lw_tensor *tensor, int32_t begin, int32_t end) {
  size_t count = 1;
  for (int32_t axis = begin; axis < end; axis++) count *= (size_t)tensor->dims[axis];
  return count;
}

static inline size_t lw_tensor_count(const lw_tensor *tensor) {
  return lw_tensor_span(tensor, 0, tensor->rank);
}

// The length of the last axis, or one for a scalar.
static inline size_t lw_row_width(const lw_tensor *tensor) {
  return tensor->rank > 0 ? (size_t)tensor->dims[tensor->rank - 1] : 1;
}

static inline size_t lw_tensor_bytes(const lw_tensor *tensor) {
  return lw_dtype_bytes(tensor->dtype, lw_tensor_count(tensor));
}

static inline void lw_tensor_make_dense(lw_tensor *tensor) {
  int64_t stride = 1;
  for (int32_t axis = tensor->rank - 1; axis >= 0; axis--) {
    tensor->strides[axis] = stride;
    stride *= tensor->dims[axis];
  }
}

// The stride of a dimension of one element means nothing, here and everywhere.
static inline bool lw_tensor_is_dense(const lw_tensor *tensor) {
  int64_t stride = 1;
  for (int32_t axis = tensor->rank - 1; axis >= 0; axis--) {
    if (tensor->dims[axis] != 1 && tensor->strides[axis] != stride) return false;
    stride *= tensor->dims[axis];
  }
  return true;
}

// The offset in elements of the `index`th position, counted row-major over dims [0, axes).
static inline int64_t lw_tensor_offset(const lw_tensor *tensor, int32_t axes, size_t index) {
  int64_t offset = 0;
  for (int32_t axis = axes - 1; axis >= 0; axis--) {
    const size_t dim = (size_t)tensor->dims[axis];
    offset += (int64_t)(index % dim) * tensor->strides[axis];
    index /= dim;
  }
  return offset;
}

static inline void *lw_tensor_at(const lw_tensor *tensor, int64_t offset) {
  return (char *)tensor->data + offset * (int64_t)lw_dtype_size(tensor->dtype);
}

// `tensor` seen with the given dims, aligned at the right, by zero strides where it is repeated.
static inline lw_tensor lw_tensor_broadcast(const lw_tensor *tensor, int32_t rank,
                                            const int64_t *dims) {
  lw_tensor result = {.data = tensor->data, .dtype = tensor->dtype, .rank = rank};
  for (int32_t axis = 0; axis < rank; axis++) {
    const int32_t own = axis - (rank - tensor->rank);
    result.dims[axis] = dims[axis];
    result.strides[axis] = own >= 0 && tensor->dims[own] != 1 ? tensor->strides[own] : 0;
  }
  return result;
}

// Calls `body` with an element's size, of 1, 2, 4 or 8 bytes, as a constant first argument.
#define LW_WITH_SIZE(size, body, ...)                                                              \
  ((size) == 1   ? body(1, __VA_ARGS__)                                                            \
   : (size) == 2 ? body(2, __VA_ARGS__)                                                            \
   : (size) == 4 ? body(4, __VA_ARGS__)                                                            \
                 : body(8, __VA_ARGS__))

// Copies elements of a constant size. Strides are in elements.
static inline __attribute__((always_inline)) void
lw_move_elements(ptrdiff_t size, char *to, ptrdiff_t to_stride, const char *from,
                 ptrdiff_t from_stride, ptrdiff_t count) {
  ptrdiff_t i = 0;
  if (from_stride == 0 && to_stride == 1) {
    char pattern[32];
    const ptrdiff_t repeats = (ptrdiff_t)sizeof pattern / size;
    for (ptrdiff_t j = 0; j < repeats; j++) memcpy(pattern + j * size, from, size);
    for (; i + repeats <= count; i += repeats) memcpy(to + i * size, pattern, sizeof pattern);
  }
#pragma GCC unroll 4
  for (; i < count; i++) memcpy(to + i * to_stride * size, from + i * from_stride * size, size);
}

#endif
