// Lends a program's named data to the library, and frees each buffer as soon as it comes back.
#ifndef LW_HOSTS_EXECUTORCH_WEIGHTS_H
#define LW_HOSTS_EXECUTORCH_WEIGHTS_H

#include <executorch/runtime/core/named_data_map.h>

#include <unordered_map>

#include "lanewise.h"

namespace lanewise {

class Weights {
public:
  explicit Weights(const executorch::runtime::NamedDataMap *map) : map_(map) {}

  lw_weight_source source() { return {sizeof(lw_weight_source), this, acquire, release}; }

private:
  static const void *acquire(void *user, const char *key, size_t bytes);
  static void release(void *user, const char *key, const void *data);

  const executorch::runtime::NamedDataMap *map_;
  std::unordered_multimap<const void *, executorch::runtime::FreeableBuffer> acquired_;
};

} // namespace lanewise

#endif
