// Calls a model of any inputs, in buffers that are exactly as long as the tensors.
#include <stdlib.h>

#include "backend/model.h"
#include "graph/work.h"
#include "tests/fuzz/exercise.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
#endif

enum { MAX_TENSORS = 48, MAX_WORK = 1 << 20, MAX_ITERATIONS = 256 };

typedef enum content { ZEROS, NOISE, PLAUSIBLE } content;

typedef struct manner {
  int64_t growth; // of each varying dimension, over its least
  content content;
  bool reversed; // the first axis is the fastest in memory
} manner;

static uint32_t noise_at(size_t index) { return (uint32_t)(index + 1) * 0x9E3779B1U >> 24; }

// Small floats with an outlier now and then, or integers that are valid as most indices.
static void fill_plausibly(const lw_tensor *tensor) {
  for (size_t i = 0, count = lw_tensor_count(tensor); i < count; i++) {
    const float number = ((float)noise_at(i) - 128) / (i % 97 == 5 ? 4.0F : 128.0F);
    if (lw_computes_in_f32(tensor->dtype))
      lw_store_f32(tensor->data, tensor->dtype, (ptrdiff_t)i, number);
    else
      *(uint8_t *)lw_tensor_at(tensor, (int64_t)i) = number > 0;
  }
}

static lw_status give_data(lw_tensor *tensor, const manner *m) {
  const size_t bytes = lw_tensor_bytes(tensor);
  if (lw_tensor_count(tensor) > MAX_WORK) return LW_UNSUPPORTED;
  uint8_t *data = tensor->data = calloc(bytes ? bytes : 1, 1);
  if (!data) return LW_NO_MEMORY;
  const uint32_t mask = tensor->dtype == LW_BOOL ? 1 : 0xFF;
  for (size_t i = 0; m->content == NOISE && i < bytes; i++) data[i] = noise_at(i) & mask;
  if (m->content == PLAUSIBLE) fill_plausibly(tensor);
  tensor->strided = m->reversed;
  for (int32_t axis = 0; axis < tensor->rank; axis++)
    tensor->strides[axis] = (int64_t)lw_tensor_span(tensor, 0, axis);
  return LW_OK;
}

// The arena is one allocation, so AddressSanitizer must be told which parts a step may touch.
static void open_block(const lw_plan *plan, int32_t index) {
  if (index < 0 || plan->blocks[index].storage != LW_IN_ARENA) return;
  const lw_allocation *block = &plan->blocks[index];
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->bytes + (block->needs_slack ? LW_SLACK : 0));
}

static void fence_next_step(void *user, const lw_event *event) {
  const lw_model *model = user;
  const lw_plan *plan = &model->plan;
  const lw_action *action = plan->actions, *end = action + plan->action_count;
  while (event && action < end && action->step <= &model->steps[event->step]) action++;
  // A segment's first step goes unfenced, since it is not planned yet.
  if (action == end || (event && lw_step_node(&model->steps[event->step])->op == LW_OP_SET_SIZE)) {
    ASAN_UNPOISON_MEMORY_REGION(plan->arena, plan->arena_bytes + LW_SLACK);
    return;
  }
  const lw_step *step = action->step;
  ASAN_POISON_MEMORY_REGION(plan->arena, plan->arena_bytes + LW_SLACK);
  open_block(plan, action->scratch);
  for (size_t i = 0; i < step->read_count; i++)
    open_block(plan, plan->places[step->reads[i]].block);
  for (size_t i = 0; i < step->write_count; i++)
    open_block(plan, plan->places[step->writes[i]].block);
}

static lw_status plan_first_segment(lw_model *model, const lw_tensor *inputs,
                                    const lw_tensor *outputs) {
  lw_plan_start(model, inputs);
  return lw_plan_segment(model, 0, inputs, outputs, NULL);
}

// Outputs that have sizes from data get their memory during the call.
typedef struct supply {
  lw_tensor *outputs;
  const manner *manner;
  lw_status status;
} supply;

static bool supply_output(void *user, size_t index, lw_tensor *output) {
  supply *s = user;
  s->status = give_data(output, s->manner);
  s->outputs[index].data = output->data;
  return s->status == LW_OK;
}

static lw_status run_somehow(lw_model *model, const lw_tensor *inputs, lw_tensor *outputs,
                             const manner *m) {
  const size_t count = lw_model_input_count(model);
  if (!model->outputs_follow_data)
    return lw_model_run(model, inputs, count, outputs, lw_model_output_count(model), NULL);
  supply s = {outputs, m, LW_OK};
  const lw_status status = lw_model_run_allocating(model, inputs, count, supply_output, &s, NULL);
  return s.status == LW_OK ? status : s.status;
}

static lw_status run_fenced(lw_model *model, const lw_tensor *inputs, lw_tensor *outputs,
                            const manner *m) {
  // Bodies have arenas of their own, and the model's limits keep them short.
  if (model->graph->bodies.count) {
    model->most = (lw_effort){MAX_ITERATIONS, MAX_WORK};
    return run_somehow(model, inputs, outputs, m);
  }
  LW_TRY(plan_first_segment(model, inputs, outputs));
  fence_next_step(model, NULL);
  lw_model_observe(model, fence_next_step, model);
  const lw_status status = run_somehow(model, inputs, outputs, m);
  lw_model_observe(model, NULL, NULL);
  ASAN_UNPOISON_MEMORY_REGION(model->plan.arena, model->plan.arena_bytes + LW_SLACK);
  return status;
}

// Vector kernels may have more work: some are chosen only for large layers.
static double cost_of(const lw_model *model) {
  // Sizes from data count at their bounds.
  static _Thread_local int64_t numbers[LW_MAX_EXPRESSIONS];
  const lw_sizes *sizes = &model->graph->sizes;
  for (size_t i = 0; i < sizes->expressions.count; i++) numbers[i] = sizes->expressions.at[i].max;
  const lw_subset *known = &model->segments[0].expressions;
  for (size_t i = 0; i < known->count; i++) numbers[known->at[i]] = model->numbers[known->at[i]];
  for (size_t i = 0; i < sizes->expressions.count; i++)
    if (sizes->expressions.at[i].op == LW_SIZE_DATA)
      numbers[i] = lw_size_value(numbers, sizes->expressions.at[i].b);
  double cost = lw_graph_work(model->graph, numbers) / 16;
  for (size_t i = 0; i < model->partition.claims.count; i++)
    if (model->partition.claims.at[i].engine >= LW_FALLBACK)
      cost += lw_node_work(model->graph, model->partition.claims.at[i].covered[0], numbers);
  return cost;
}

static lw_status call(lw_model *model, const manner *m) {
  const size_t input_count = lw_model_input_count(model);
  const size_t output_count = lw_model_output_count(model), count = input_count + output_count;
  if (count > MAX_TENSORS) return LW_UNSUPPORTED;
  lw_tensor inputs[MAX_TENSORS] = {0}, *outputs = inputs + input_count, largest;
  for (size_t i = 0; i < input_count; i++) {
    LW_TRY(lw_model_describe_input(model, i, &inputs[i], &largest, NULL));
    for (int32_t axis = 0; axis < largest.rank; axis++)
      inputs[i].dims[axis] = LW_MIN(inputs[i].dims[axis] + m->growth, largest.dims[axis]);
  }
  LW_TRY(model->outputs_follow_data
             ? lw_take_shapes(model, inputs, input_count, NULL)
             : lw_model_infer(model, inputs, input_count, outputs, output_count, NULL));
  if (cost_of(model) > MAX_WORK) {
#ifdef ALLOCATIONS_ARE_CAPPED
    // Planning does the arithmetic on huge sizes.
    (void)plan_first_segment(model, inputs, outputs);
#endif
    return LW_UNSUPPORTED;
  }
  lw_status status = LW_OK;
  const size_t known = model->outputs_follow_data ? input_count : count;
  for (size_t i = 0; i < known && status == LW_OK; i++) status = give_data(&inputs[i], m);
  if (status == LW_OK) status = run_fenced(model, inputs, outputs, m);
  for (size_t i = 0; i < count; i++) free(inputs[i].data);
  return status;
}

lw_status exercise_model(lw_model *model) {
  static const manner manners[] = {{3, ZEROS, true},
                                   {0, NOISE, false},
                                   {INT64_C(1) << 31, ZEROS, false},
                                   {18, PLAUSIBLE, false}};
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info info = {.size = sizeof info};
    if (lw_model_describe_node(model, i, &info, NULL) != LW_OK) abort();
  }
  lw_status status = LW_UNSUPPORTED;
  for (size_t i = 0; i < LW_COUNT_OF(manners); i++)
    status = combine(status, call(model, &manners[i]));
  return status;
}
