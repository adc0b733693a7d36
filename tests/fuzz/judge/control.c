// Control flow: a judge of its own follows each run of a body, from the ranges of its operands.
#include "graph/work.h"
#include "tests/fuzz/judge/site.h"

enum { MAX_ITERATIONS = 64, MAX_BODY_WORK = 1 << 16 };

static void copy_into(bounded *to, size_t row, const bounded *from) {
  const size_t bytes = lw_tensor_bytes(&from->plain);
  memcpy((char *)to->plain.data + row * bytes, from->plain.data, bytes);
  memcpy(to->ranges + row * from->count, from->ranges, from->count * sizeof(range));
}

static bounded row_of(const bounded *whole, size_t row) {
  bounded part = {.plain = whole->plain, .count = whole->count / (size_t)whole->plain.dims[0]};
  memmove(part.plain.dims, part.plain.dims + 1, (size_t)--part.plain.rank * sizeof(int64_t));
  lw_tensor_make_dense(&part.plain);
  part.plain.data = lw_tensor_at(&whole->plain, (int64_t)(row * part.count));
  part.ranges = whole->ranges + row * part.count;
  return part;
}

// The recipes' bodies have one symbol, as their graphs do. Carried results replace their `inputs`.
static lw_status follow(judge *j, const lw_node *node, const lw_graph *body, int64_t symbol,
                        bounded *inputs, size_t row) {
  int64_t *numbers = must_allocate(&j->arena, body->sizes.expressions.count, sizeof *numbers);
  numbers[0] = symbol;
  LW_TRY(lw_sizes_evaluate(&body->sizes, NULL, NULL, numbers, NULL));
  if (lw_graph_work(body, numbers) > MAX_BODY_WORK) return LW_UNSUPPORTED;
  judge inner = judge_begin(body);
  for (size_t i = 0; i < body->inputs.count; i++) inner.values[body->inputs.at[i]] = inputs[i];
  lw_status status = judge_nodes(&inner, numbers);
  j->may_fail |= inner.may_fail;
  if (inner.stray_value != LW_NO_VALUE) j->stray_value = node->outputs[0], j->stray_element = 0;
  for (size_t i = 0; status == LW_OK && i < body->outputs.count; i++) {
    const bounded *result = &inner.values[body->outputs.at[i]];
    const bool is_carried = i < lw_carried_count(node);
    if (is_carried)
      inputs[i] =
          start_value(&j->arena, tensor_like(&j->arena, result->plain, result->plain.dtype));
    copy_into(is_carried ? &inputs[i] : &j->values[node->outputs[i]], is_carried ? 0 : row, result);
  }
  judge_end(&inner);
  return status;
}

static bool is_true(const bounded *condition) { return *(const uint8_t *)condition->plain.data; }

lw_status judge_control(judge *j, const lw_node *node, const int64_t *numbers) {
  bounded *inputs = must_allocate(&j->arena, (size_t)node->input_count, sizeof *inputs);
  for (int32_t i = 0; i < node->input_count; i++) {
    inputs[i] = j->values[node->inputs[i]];
    inputs[i].past = (history){0};
  }
  for (int32_t i = 0; i < node->output_count; i++) {
    const lw_type *type = lw_type_of(j->graph, node->outputs[i]);
    j->values[node->outputs[i]] =
        start_value(&j->arena, tensor_like(&j->arena, lw_tensor_of(type, numbers), type->dtype));
  }
  if (node->op == LW_OP_IF) {
    if (!is_all_certain(inputs)) return LW_UNSUPPORTED;
    return follow(j, node, node->bodies[!is_true(inputs)], numbers[0], inputs + 1, 0);
  }
  const size_t carried = lw_carried_count(node);
  for (size_t row = 0;; row++) {
    if (row == MAX_ITERATIONS || (node->op == LW_OP_WHILE && !is_all_certain(inputs)))
      return LW_UNSUPPORTED;
    const bounded *sliced = &j->values[node->inputs[node->op == LW_OP_FOR ? carried : 0]];
    if (node->op == LW_OP_WHILE ? !is_true(inputs) : (int64_t)row == sliced->plain.dims[0]) break;
    if (node->op == LW_OP_FOR) inputs[carried] = row_of(sliced, row);
    LW_TRY(follow(j, node, node->bodies[0], numbers[0], inputs, row));
  }
  for (size_t i = 0; i < carried; i++) copy_into(&j->values[node->outputs[i]], 0, &inputs[i]);
  return LW_OK;
}
