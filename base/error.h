// Failure messages. `error` may be NULL throughout.
#ifndef LW_BASE_ERROR_H
#define LW_BASE_ERROR_H

#include "lanewise.h"

#define LW_PRINTF(string, first) __attribute__((format(printf, string, first)))

// Returns a failure to the caller.
#define LW_TRY(call)                                                                               \
  do {                                                                                             \
    const lw_status tried = (call);                                                                \
    if (tried != LW_OK) return tried;                                                              \
  } while (0)

LW_PRINTF(2, 3) void lw_error_set(lw_error *error, const char *format, ...);

// Puts context, and a colon, before the message.
LW_PRINTF(2, 3) void lw_error_prefix(lw_error *error, const char *format, ...);

// Adds to the message's end, as far as there is room.
LW_PRINTF(2, 3) void lw_error_append(lw_error *error, const char *format, ...);

// Sets the message and yields `status`. A macro, so that static analysis sees the status.
#define lw_fail(error, status, ...) (lw_error_set(error, __VA_ARGS__), (lw_status)(status))

static inline lw_status lw_no_memory(lw_error *error) {
  return lw_fail(error, LW_NO_MEMORY, "out of memory");
}

static inline lw_status lw_null_argument(lw_error *error) {
  return lw_fail(error, LW_INVALID, "a required argument is NULL");
}

#endif
