// Between fp32 and int8 with one known scale and zero point, bit for bit as the fallback does it.
#ifndef LW_SIMD_CONVERT_QUANTIZE_H
#define LW_SIMD_CONVERT_QUANTIZE_H

#include "base/quant.h"
#include "simd/dispatch.h"

typedef void lw_convert(const lw_quant *quant, const void *from, void *to, size_t count);

typedef struct lw_quantize_kernels {
  const char *name;
  lw_convert *quantize, *dequantize; // NaN is quantized to 0
} lw_quantize_kernels;

LW_KERNEL_FAMILY(lw_quantize_kernels, quantize)

#endif
