// Run-time checks of what one part of the library promises another. They are on in the objects that
// tests and fuzzers link, and never in the library itself. Bad input gets an error instead.
#ifndef LW_BASE_ASSERT_H
#define LW_BASE_ASSERT_H

#ifdef LW_ASSERTIONS
#undef NDEBUG
#include <assert.h>
#define LW_ASSERT(condition) assert(condition)
#else
#define LW_ASSERT(condition) ((void)(0 && (condition)))
#endif

#endif
