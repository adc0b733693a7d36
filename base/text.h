// Text that is built up in a buffer of fixed size. What does not fit is cut off.
#ifndef LW_BASE_TEXT_H
#define LW_BASE_TEXT_H

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

typedef struct lw_text {
  char *at; // always a string
  size_t capacity;
} lw_text;

static inline lw_text lw_text_in(char *buffer, size_t capacity) {
  *buffer = '\0';
  return (lw_text){buffer, capacity};
}

LW_PRINTF(2, 3) static inline void lw_text_add(lw_text *text, const char *format, ...) {
  const size_t length = strlen(text->at);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text->at + length, text->capacity - length, format, arguments);
  va_end(arguments);
}

static inline bool lw_text_is_full(const lw_text *text) {
  return strlen(text->at) + 1 == text->capacity;
}

#endif
