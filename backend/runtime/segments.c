// Finds the segment in which each size becomes known, and checks that nothing needs one sooner.
#include "backend/model.h"
#include "graph/ops/ops.h"

// An expression's segment counts the set_size nodes that must run before it has a number.
static int32_t segment_of(const int32_t *by_expression, lw_size size) {
  return lw_size_is_fixed(size) ? 0 : by_expression[lw_size_index(size)];
}

static int32_t latest_of(const int32_t *by_expression, const lw_size *sizes, size_t count) {
  int32_t latest = 0;
  for (size_t i = 0; i < count; i++) latest = LW_MAX(latest, segment_of(by_expression, sizes[i]));
  return latest;
}

static int32_t segment_of_value(const lw_graph *graph, const int32_t *by_expression,
                                lw_value value) {
  const lw_type *type = lw_type_of(graph, value);
  return latest_of(by_expression, type->dims, (size_t)type->rank);
}

static lw_status number_expressions(const lw_graph *graph, int32_t *by_expression,
                                    lw_error *error) {
  int32_t setters = 0;
  for (size_t i = 0; i < graph->nodes.count; i++) {
    const lw_node *node = graph->nodes.at[i];
    if (node->op != LW_OP_SET_SIZE) continue;
    int32_t *segment = &by_expression[lw_size_index(node->attrs.size)];
    if (*segment)
      return lw_fail(error, LW_INVALID, "'%s' sets a size that is set already", node->name);
    *segment = ++setters;
  }
  for (size_t i = 0; i < graph->sizes.expressions.count; i++) {
    const lw_expression *e = &graph->sizes.expressions.at[i];
    const int32_t operands = latest_of(by_expression, (lw_size[]){e->a, e->b}, 2);
    if (e->op != LW_SIZE_DATA)
      by_expression[i] = operands;
    else if (!by_expression[i])
      return lw_fail(error, LW_INVALID, "a size from data has no set_size node");
    else if (operands >= by_expression[i])
      return lw_fail(error, LW_INVALID, "a size from data is set before its bounds are");
  }
  return LW_OK;
}

static lw_status check_node(const lw_graph *graph, const int32_t *by_expression,
                            const lw_node *node, int32_t segment, lw_error *error) {
  int32_t needed = 0;
  for (int32_t i = 0; i < node->output_count; i++)
    needed = LW_MAX(needed, segment_of_value(graph, by_expression, node->outputs[i]));
  lw_attr_listing listing;
  lw_attrs_list(node->op, &node->attrs, &listing);
  for (size_t i = 0; i < listing.count && node->op != LW_OP_SET_SIZE; i++)
    if (listing.kinds[i] == LW_ATTR_SIZE)
      needed = LW_MAX(needed, latest_of(by_expression, listing.ints[i], listing.attrs[i].count));
  if (needed <= segment) return LW_OK;
  return lw_fail(error, LW_INVALID, "'%s' needs a size from data before that is set", node->name);
}

static lw_status check_boundary(lw_model *model, const int32_t *by_expression, lw_error *error) {
  const lw_graph *graph = model->graph;
  for (size_t i = 0; i < graph->inputs.count; i++)
    if (segment_of_value(graph, by_expression, graph->inputs.at[i]))
      return lw_fail(error, LW_INVALID, "input %zu has a size from data", i);
  for (size_t i = 0; i < graph->outputs.count; i++)
    model->outputs_follow_data |= segment_of_value(graph, by_expression, graph->outputs.at[i]) > 0;
  return LW_OK;
}

// Lists the indices of a table's entries in the subset at `offset` in each entry's segment.
static bool deal(lw_model *model, size_t offset, const int32_t *segments, size_t count) {
  int32_t *indices = lw_arena_allocate(&model->arena, count, sizeof *indices);
  if (!indices) return false;
#define SUBSET(segment) ((lw_subset *)(void *)((char *)&model->segments[segment] + offset))
  for (size_t i = 0; i < count; i++) SUBSET(segments[i])->count++;
  for (size_t segment = 0; segment < model->segment_count; segment++) {
    const size_t members = SUBSET(segment)->count;
    *SUBSET(segment) = (lw_subset){indices, 0};
    indices += members;
  }
  for (size_t i = 0; i < count; i++)
    SUBSET(segments[i])->at[SUBSET(segments[i])->count++] = (int32_t)i;
#undef SUBSET
  return true;
}

// `segments` has room for the longest table.
static lw_status deal_all(lw_model *model, int32_t *by_expression, int32_t *segments,
                          lw_error *error) {
  const lw_graph *graph = model->graph;
  const lw_sizes *sizes = &graph->sizes;
  LW_TRY(number_expressions(graph, by_expression, error));
  LW_TRY(check_boundary(model, by_expression, error));
  for (size_t i = 0; i < graph->nodes.count; i++) {
    segments[i] = i ? segments[i - 1] + (graph->nodes.at[i - 1]->op == LW_OP_SET_SIZE) : 0;
    LW_TRY(check_node(graph, by_expression, graph->nodes.at[i], segments[i], error));
  }
  bool dealt = deal(model, offsetof(lw_segment, nodes), segments, graph->nodes.count);
  for (size_t i = 0; i < graph->values.count; i++)
    segments[i] = segment_of_value(graph, by_expression, (lw_value)i);
  dealt &= deal(model, offsetof(lw_segment, values), segments, graph->values.count);
  for (size_t i = 0; i < sizes->guards.count; i++)
    segments[i] =
        latest_of(by_expression, (lw_size[]){sizes->guards.at[i].a, sizes->guards.at[i].b}, 2);
  dealt &= deal(model, offsetof(lw_segment, guards), segments, sizes->guards.count);
  dealt &= deal(model, offsetof(lw_segment, expressions), by_expression, sizes->expressions.count);
  return dealt ? LW_OK : lw_no_memory(error);
}

// No claim covers nodes on both sides of a set_size, so the steps keep the nodes' segments.
static bool cut_steps(lw_model *model) {
  model->segment_count = 1;
  for (size_t i = 0; i < model->step_count; i++)
    model->segment_count += lw_step_node(&model->steps[i])->op == LW_OP_SET_SIZE;
  lw_segment *segment = model->segments =
      lw_arena_allocate(&model->arena, model->segment_count, sizeof *segment);
  if (!segment) return false;
  for (size_t i = 0; i < model->step_count; i++) {
    if (lw_step_node(&model->steps[i])->op != LW_OP_SET_SIZE) continue;
    segment->end_step = segment[1].first_step = i + 1;
    segment++;
  }
  segment->end_step = model->step_count;
  return true;
}

lw_status lw_form_segments(lw_model *model, lw_error *error) {
  const lw_graph *graph = model->graph;
  lw_arena arena = {0};
  // There are no more nodes than values.
  const size_t longest = LW_MAX(graph->values.count, graph->sizes.guards.count);
  int32_t *segments = lw_arena_allocate(&arena, longest, sizeof *segments);
  int32_t *by_expression =
      lw_arena_allocate(&arena, graph->sizes.expressions.count, sizeof *by_expression);
  const lw_status status = segments && by_expression && cut_steps(model)
                               ? deal_all(model, by_expression, segments, error)
                               : lw_no_memory(error);
  lw_arena_free(&arena);
  return status;
}
