// What the differential fuzzer tells a person.
#include <inttypes.h>
#include <string.h>

#include "base/quantized_values.h"
#include "graph/ops/ops.h"
#include "tests/fuzz/answers.h"

enum { SHOWN_ELEMENTS = 8 };

#define CAUSE_TEXT(enumerator, text) text,
static const char *const causes[] = {CAUSES(CAUSE_TEXT)};

void print_tally(FILE *to, const tally *found) {
  const double percent = 100 / (double)LW_MAX(found->elements, 1);
  fprintf(to,
          "%zu graphs, %zu calls, %zu elements: %.1f%% held to a narrow range, %.1f%% to none\n",
          found->graphs, found->calls, found->elements, (double)found->narrow * percent,
          (double)found->unbounded * percent);
  fprintf(to, "%zu graphs with a wrong answer\n%zu graphs with right answers that differ:\n",
          found->wrong, found->differing);
  for (int i = 0; i < CAUSE_COUNT; i++) fprintf(to, "%8zu  %s\n", found->by_cause[i], causes[i]);
}

static void print_size(FILE *to, const char *before, lw_size size) {
  if (lw_size_is_fixed(size))
    fprintf(to, "%s%" PRId64, before, size);
  else
    fprintf(to, "%s%s", before, lw_size_index(size) ? "f(n)" : "n");
}

static void print_node(FILE *to, const lw_node *node) {
  fputs(lw_ops[node->op]->name, to);
  for (int32_t i = 0; i < node->input_count; i++)
    if (node->inputs[i] != LW_NO_VALUE) fprintf(to, " v%d", node->inputs[i]);
  lw_attr_listing listing;
  lw_attrs_list(node->op, &node->attrs, &listing);
  for (size_t i = 0; i < listing.count; i++) {
    const lw_attr *attr = &listing.attrs[i];
    fprintf(to, " %s=%s", attr->name, attr->text ? attr->text : "");
    for (size_t k = 0; !attr->text && k < attr->count; k++)
      if (listing.kinds[i] == LW_ATTR_REAL)
        fprintf(to, "%s%g", k ? "," : "", attr->reals[k]);
      else
        print_size(to, k ? "," : "", attr->ints[k]);
  }
}

void print_graph(FILE *to, const lw_graph *graph) {
  static const char *const kinds[] = {
      [LW_INPUT] = "input", [LW_CONSTANT] = "constant", [LW_STATE] = "state", [LW_COMPUTED] = ""};
  for (size_t i = 0; i < graph->values.count; i++) {
    const lw_value_info *info = graph->values.at[i];
    fprintf(to, "v%zu %s[", i, lw_dtype_name(info->type.dtype));
    for (int32_t axis = 0; axis < info->type.rank; axis++)
      print_size(to, axis ? "," : "", info->type.dims[axis]);
    fprintf(to, "] = %s", kinds[info->kind]);
    if (info->producer) print_node(to, info->producer);
    if (info->update != LW_NO_VALUE) fprintf(to, ", then v%d", info->update);
    fputc('\n', to);
  }
  for (size_t i = 0; i < graph->outputs.count; i++)
    fprintf(to, "output v%d\n", graph->outputs.at[i]);
  for (size_t i = 0; i < graph->bodies.count; i++) {
    fprintf(to, "body %zu:\n", i);
    print_graph(to, graph->bodies.at[i]);
  }
}

void print_kernels(FILE *to, const lw_model *model) {
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info info = {.size = sizeof info};
    if (lw_model_describe_node(model, i, &info, NULL) != LW_OK || !strcmp(info.engine, "view"))
      continue;
    if (info.fused)
      fprintf(to, "+%s", info.op);
    else
      fprintf(to, " (%s %s) %s", info.engine, info.kernel, info.op);
  }
  fputc('\n', to);
}

void print_values(FILE *to, const judge *j, double share) {
  for (size_t i = 0; i < j->graph->values.count; i++) {
    const bounded *b = &j->values[i];
    const size_t first = b->count > SHOWN_ELEMENTS ? (size_t)(share * (double)b->count + 1e-6) : 0;
    fprintf(to, "v%zu[%zu:]", i, first);
    for (size_t k = first; k < LW_MIN(b->count, first + SHOWN_ELEMENTS); k++) {
      const range r = b->ranges[k];
      fprintf(to, " %g", lw_load_number(b->plain.data, b->plain.dtype, (ptrdiff_t)k));
      if (r.cause != BY_ROUNDING) fprintf(to, "[%g,%g%s]", r.low, r.high, r.nan ? ",nan" : "");
    }
    fputc('\n', to);
  }
}
