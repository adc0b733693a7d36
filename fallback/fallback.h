// Portable C for every op that is not a view: the last resort, and the reference in tests.
#ifndef LW_FALLBACK_FALLBACK_H
#define LW_FALLBACK_FALLBACK_H

#include "base/attrs.h"
#include "base/error.h"

// Whether the first output is dense and not empty, as each lw_fallback takes for granted.
static inline bool lw_call_is_runnable(const lw_call *call) {
  return lw_tensor_count(call->outputs[0]) > 0 && lw_tensor_is_dense(call->outputs[0]);
}

// Does the whole call on this thread. It allocates any scratch memory itself.
lw_status lw_fallback_evaluate(const lw_call *call, lw_error *error);

// A call cut into items, which may run in any order and on any threads with the same result.
typedef struct lw_work {
  size_t items;
  uint64_t cycles;      // a rough cost of them all
  size_t scratch_bytes; // for each `run` in progress
  uint64_t flops;
} lw_work;

// None of these is called when the first output is empty.
typedef struct lw_fallback {
  // Looks at dims and strides, never at data.
  lw_work (*plan)(const lw_call *call);
  // Does items [begin, end), of which there is at least one.
  void (*run)(const lw_call *call, size_t begin, size_t end);
  // Finds bad data before anything is written. May be NULL.
  lw_status (*check)(const lw_call *call, lw_error *error);
  // `run` is safe without `check`: at bad data it calls lw_note_bad_data, and writes no more. So
  // the threads find it, and `check` is needed only to name it.
  bool notes_bad_data;
  bool updates; // the output must hold a copy of the first input before `run`
} lw_fallback;

// The scratch memory starts with the note.
static inline void lw_note_bad_data(const lw_call *call) { *(bool *)call->scratch = true; }

// NULL for a view.
const lw_fallback *lw_fallback_of(lw_op op);

// NULL if the input is left out.
static inline const lw_tensor *lw_optional_input(const lw_call *call, size_t index) {
  return index < call->input_count ? call->inputs[index] : NULL;
}

#endif
