// The public structs that start with their own size. They may gain fields at the end, so a caller's
// may be shorter or longer than the library's.
#ifndef LW_BASE_SIZED_H
#define LW_BASE_SIZED_H

#include "base/error.h"
#include "base/tensor.h"

// Copies the fields that both sides have, but for the size. `last` is the field that ended `type`
// in its first release, and never changes.
#define LW_COPY_SIZED(to, from, callers_size, type, last, error)                                   \
  lw_copy_sized(to, from, LW_MIN(callers_size, sizeof(type)),                                      \
                offsetof(type, last) + sizeof(((type *)0)->last), #type, error)

static inline lw_status lw_copy_sized(void *to, const void *from, size_t shared, size_t least,
                                      const char *type, lw_error *error) {
  if (shared < least)
    return lw_fail(error, LW_INVALID, "set the struct's size to sizeof(%s)", type);
  memcpy((char *)to + sizeof(size_t), (const char *)from + sizeof(size_t), shared - sizeof(size_t));
  return LW_OK;
}

#endif
