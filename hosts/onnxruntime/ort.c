#include "hosts/onnxruntime/ort.h"

#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;

OrtStatus *failure(const char *format, ...) {
  char text[1024] = "Lanewise: ";
  const size_t used = strlen(text);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text + used, sizeof text - used, format, arguments);
  va_end(arguments);
  return ort->CreateStatus(ORT_FAIL, text);
}

static const struct {
  ONNXTensorElementDataType element;
  size_t size;
} types[] = {
    [LW_F32] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, 4},
    [LW_F16] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, 2},
    [LW_BF16] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, 2},
    [LW_F64] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, 8},
    [LW_I64] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, 8},
    [LW_I32] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, 4},
    [LW_I16] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, 2},
    [LW_I8] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, 1},
    [LW_U8] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, 1},
    [LW_BOOL] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, 1},
};

bool dtype_from_onnx(int64_t element, lw_dtype *dtype) {
  for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
    if (types[i].element != element) continue;
    *dtype = (lw_dtype)i;
    return true;
  }
  return false;
}

size_t dtype_size(lw_dtype dtype) { return types[dtype].size; }
