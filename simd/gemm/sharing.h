// How the threads of one GEMM share matrix units. A unit serves a whole cluster of cores, and is no
// faster for several threads than for one. So a thread holds one only for a call of a microkernel,
// and the others meanwhile pack, run the epilogue, or multiply with their own vectors.
#ifndef LW_SIMD_GEMM_SHARING_H
#define LW_SIMD_GEMM_SHARING_H

#include <stdatomic.h>

#include "simd/gemm/kernel.h"

// These only steer work, and guard no data.
typedef struct lw_sharing {
  _Alignas(128) atomic_ptrdiff_t free_units; // negative while threads crowd onto them
  _Atomic int64_t work_left;                 // the multiply-adds that no thread has started
} lw_sharing;

static inline size_t lw_matrix_units(const lw_cpu *cpu) { return LW_MAX(cpu->matrix_units, 1); }

// Takes a unit if one is free, or if the caller `insists`. Then lw_release_unit must follow.
static inline bool lw_take_unit(const lw_gemm *gemm, bool insists) {
  if (!gemm->sharing) return true;
  atomic_ptrdiff_t *units = &gemm->sharing->free_units;
  ptrdiff_t seen = atomic_load_explicit(units, memory_order_relaxed);
  while (insists || seen > 0) {
    if (atomic_compare_exchange_weak_explicit(units, &seen, seen - 1, memory_order_relaxed,
                                              memory_order_relaxed))
      return true;
  }
  return false;
}

static inline void lw_release_unit(const lw_gemm *gemm) {
  if (gemm->sharing) atomic_fetch_add_explicit(&gemm->sharing->free_units, 1, memory_order_relaxed);
}

#endif
