// ONNX Runtime's C API, and passing its statuses on.
#ifndef LW_HOSTS_ONNXRUNTIME_ORT_H
#define LW_HOSTS_ONNXRUNTIME_ORT_H

#include <onnxruntime_c_api.h>

#include "lanewise.h"

// Set when the host loads the plugin.
extern const OrtApi *ort;

#define ORT_TRY(call)                                                                              \
  do {                                                                                             \
    OrtStatus *const tried = (call);                                                               \
    if (tried) return tried;                                                                       \
  } while (0)

// Never ORT_EP_FAIL, after which Python would move the whole session to the CPU provider.
__attribute__((format(printf, 1, 2))) OrtStatus *failure(const char *format, ...);

static inline OrtStatus *no_memory(void) { return failure("out of memory"); }

// False for a type that no tensor of Lanewise's can be computed in.
bool dtype_from_onnx(int64_t element, lw_dtype *dtype);

size_t dtype_size(lw_dtype dtype);

#endif
