// Sessions with one thread count share a context, because two spinning pools starve each other.
#ifndef LW_HOSTS_ONNXRUNTIME_CONTEXTS_H
#define LW_HOSTS_ONNXRUNTIME_CONTEXTS_H

#include "hosts/onnxruntime/ort.h"

// Checks all the options, though the context keeps only `threads`.
OrtStatus *context_acquire(const char *options, lw_context **context);
void context_release(lw_context *context);

#endif
