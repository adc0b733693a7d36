// Replaces pthreadpool's way of flushing subnormals. On Arm that one also sets FZ16, and so flushes
// fp16 results below 6.1e-5, which ordinary models have. The build puts this before pthreadpool's
// own sources too, since they set the mode for loops that run on the caller alone.
#ifndef LW_BASE_SUBNORMALS_H
#define LW_BASE_SUBNORMALS_H

#include <threadpool-utils.h>

#ifdef __aarch64__
static inline void lw_flush_wide_subnormals(void) {
  const uint64_t fz = UINT64_C(1) << 24, fz16 = UINT64_C(1) << 19;
  set_fpu_state((struct fpu_state){(get_fpu_state().fpcr | fz) & ~fz16});
}
#define disable_fpu_denormals lw_flush_wide_subnormals
#endif

#endif
