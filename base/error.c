#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void lw_error_set(lw_error *error, const char *format, ...) {
  if (!error) return;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
}

void lw_error_append(lw_error *error, const char *format, ...) {
  if (!error) return;
  const size_t length = strlen(error->message);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->message + length, sizeof error->message - length, format, arguments);
  va_end(arguments);
}

void lw_error_prefix(lw_error *error, const char *format, ...) {
  if (!error) return;
  // A long name must not push the cause out of the message.
  char prefix[sizeof error->message / 3];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(prefix, sizeof prefix, format, arguments);
  va_end(arguments);
  const lw_error cause = *error;
  lw_error_set(error, "%s: %s", prefix, cause.message);
}
