// A model: a simplified graph, its steps, and the plan for the latest shapes.
#ifndef LW_BACKEND_MODEL_H
#define LW_BACKEND_MODEL_H

#include "backend/context.h"
#include "backend/runtime/plan.h"
#include "backend/runtime/segments.h"
#include "backend/weights/budget.h"
#include "base/lock.h"
#include "graph/passes/cache.h"
#include "partitioner/partition.h"

// What planning needs to know of a value, whatever the shapes.
typedef struct lw_usage {
  lw_need need;     // the most that any step asks
  int32_t last_use; // the last step that reads it or a view of it
  int32_t output;   // which output it is, or -1
  lw_value state;   // the state that it updates, or LW_NO_VALUE
} lw_usage;

enum { LW_MAX_ITERATIONS = 1 << 22 }; // of all the loops in one call

typedef struct lw_effort {
  uint64_t iterations;
  double work;
} lw_effort;

struct lw_model {
  lw_mutex mutex;
  lw_arena arena;
  lw_graph *graph;
  lw_partition partition;
  lw_env env;
  lw_weight_refs weight_refs;
  lw_budget budget;
  bool runnable; // not if it was made for another CPU

  // A body's model borrows its graph. It leaves to the outermost model the budget, the list of
  // nodes, the observer and the limits.
  lw_model *root;
  lw_model **bodies;     // for each of the graph's
  lw_effort most, spent; // by a call's bodies

  lw_step *steps; // a view's has no runner
  size_t step_count;
  lw_segment *segments;
  size_t segment_count;
  bool outputs_follow_data;               // some output has a size from data
  lw_usage *usages;                       // by value
  struct lw_state_buffer **state_buffers; // one for each of the graph's states

  lw_cache_notes cache_notes;
  LW_ARRAY(lw_node_info) nodes;
  size_t *first_node; // by step

  int64_t *numbers;
  bool shaped; // `numbers` and the dims that the first segment knows are those of the inputs'
               // tensors
  lw_plan plan;

  void (*observer)(void *user, const lw_event *event);
  void *observer_user;
};

// As lw_model_create, with options that the environment does not override.
lw_status lw_model_create_with(lw_context *context, const lw_graph *graph,
                               const lw_options *options, lw_model **model, lw_error *error);

extern const lw_runner lw_control_runner;

// The models of a control flow node's bodies.
lw_model *const *lw_bodies_of(const lw_model *model, const lw_node *node);

// A simplified copy, which borrows the graph's constants.
lw_status lw_simplified_copy(const lw_graph *graph, bool to_run, lw_graph **copy, lw_error *error);

// Fills in steps and usages from the partition.
lw_status lw_form_steps(lw_model *model, lw_error *error);

// Fills in segments from the steps. Refuses a size from data that is used before it is set.
lw_status lw_form_segments(lw_model *model, lw_error *error);

// Adds to the reasons of attention's claims whether padding is skipped. `why_not` may be empty.
lw_status lw_explain_padding(lw_model *model, const lw_options *options, const char *why_not,
                             lw_error *error);

// Adds the cache notes to the reasons of their readers' claims.
lw_status lw_explain_caches(lw_model *model, lw_error *error);

// Fills in nodes and first_node from the steps.
lw_status lw_list_nodes(lw_model *model, lw_error *error);

lw_status lw_start_states(lw_model *model, lw_error *error);
// Once a call has its shapes, makes room for the caches that follow its batch.
lw_status lw_fit_states(lw_model *model, lw_error *error);
// Copies in the updates that were not made in place.
void lw_update_states(const lw_model *model);
void lw_release_states(lw_model *model);

// Checks the inputs, and gives the first segment's tensors their dims if theirs have changed.
lw_status lw_take_shapes(lw_model *model, const lw_tensor *inputs, size_t count, lw_error *error);
// Does the same for a later segment, from the number that the step before it has just given.
lw_status lw_take_size(lw_model *model, size_t segment, lw_error *error);
// Refuses a model whose outputs cannot be described before it runs.
lw_status lw_require_known_outputs(const lw_model *model, lw_error *error);
lw_status lw_check_outputs(const lw_model *model, const lw_tensor *outputs, size_t count,
                           lw_error *error);
// Requires that inputs can tell every symbol's value.
lw_status lw_check_symbols(lw_model *model, lw_error *error);

// Names the step's node in a failure's message, and passes the status on.
lw_status lw_blame(const lw_step *step, lw_status status, lw_error *error);

#endif
