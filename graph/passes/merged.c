// Remembers which nodes a rewrite replaced, so that an explanation can name them.
#include "graph/passes/rewrite_state.h"

enum { MAX_VISITS = 24 };

typedef struct name_list {
  char text[LW_MAX_NAME];
  size_t length;
  const char *own;
} name_list;

static bool has_line(const char *text, const char *line, size_t length) {
  while (*text) {
    const size_t here = strcspn(text, "\n");
    if (here == length && memcmp(text, line, length) == 0) return true;
    text += here + (text[here] != 0);
  }
  return false;
}

static void add_lines(name_list *list, const char *lines) {
  while (*lines) {
    const size_t length = strcspn(lines, "\n");
    if (length && list->length + length + 2 <= sizeof list->text &&
        !has_line(list->own, lines, length) && !has_line(list->text, lines, length)) {
      if (list->length) list->text[list->length++] = '\n';
      memcpy(list->text + list->length, lines, length);
      list->length += length;
    }
    lines += length + (lines[length] != 0);
  }
}

static bool is_read_from(const lw_graph *graph, size_t first, lw_value value) {
  for (size_t i = first; i < graph->nodes.count; i++)
    for (int32_t k = 0; k < graph->nodes.at[i]->input_count; k++)
      if (graph->nodes.at[i]->inputs[k] == value) return true;
  return false;
}

void lw_record_merged(lw_rewriter *rewriter, const lw_node *node, size_t first_built,
                      lw_node *heir) {
  lw_graph *graph = rewriter->graph;
  while (heir && lw_op_is_view(heir->op)) heir = lw_info(graph, heir->inputs[0])->producer;
  if (!heir || (size_t)heir->index < first_built) return;
  name_list list = {.own = heir->name};
  add_lines(&list, heir->merged);
  const size_t known = list.length;
  const lw_node *queue[MAX_VISITS] = {node};
  for (size_t next = 0, count = 1; next < count; next++) {
    const lw_node *gone = queue[next];
    if (!lw_op_is_view(gone->op)) {
      add_lines(&list, gone->name);
      add_lines(&list, gone->merged);
    }
    for (int32_t i = 0; i < gone->input_count && count < MAX_VISITS; i++) {
      const lw_value input = gone->inputs[i];
      const lw_node *producer = input == LW_NO_VALUE ? NULL : lw_info(graph, input)->producer;
      // What lies behind a view may be read through another one.
      if (producer && !lw_op_is_view(producer->op) && !is_read_from(graph, first_built, input))
        queue[count++] = producer;
    }
  }
  if (list.length == known) return;
  const char *merged = lw_graph_name(graph, list.text);
  if (merged)
    heir->merged = merged;
  else
    rewriter->state->no_memory = true;
}
