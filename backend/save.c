// Saving a graph: it is simplified first, with the fallback kernels to fold its constants.
#include <errno.h>
#include <stdio.h>

#include "backend/model.h"
#include "fallback/fallback.h"
#include "graph/stored.h"
#include "partitioner/rewrite.h"

static lw_status evaluate(const lw_node *node, const lw_tensor *const *inputs,
                          const lw_tensor *const *outputs, lw_error *error) {
  const lw_call call = {.op = node->op,
                        .attrs = &node->attrs,
                        .inputs = inputs,
                        .input_count = (size_t)node->input_count,
                        .outputs = outputs};
  return lw_fallback_evaluate(&call, error);
}

lw_status lw_simplified_copy(const lw_graph *graph, lw_graph **copy, lw_error *error) {
  LW_TRY(lw_graph_clone(graph, copy, error));
  const lw_status status = lw_simplify(*copy, evaluate, error);
  if (status == LW_OK) return LW_OK;
  lw_graph_destroy(*copy);
  *copy = NULL;
  return status;
}

lw_status lw_graph_save(const lw_graph *graph, const lw_writer *writer, lw_error *error) {
  if (!graph || !writer) return lw_null_argument(error);
  if (writer->size < sizeof *writer)
    return lw_fail(error, LW_INVALID, "set the writer's size to sizeof(lw_writer)");
  if (!writer->write) return lw_null_argument(error);
  lw_graph *simplified;
  LW_TRY(lw_simplified_copy(graph, &simplified, error));
  const lw_status status = lw_graph_write(simplified, writer, error);
  lw_graph_destroy(simplified);
  return status;
}

typedef struct lazy_file {
  const char *path;
  FILE *file; // opened by the first write, so that a graph that cannot be saved spoils no file
  int cause;
} lazy_file;

static bool write_to_file(void *user, const void *data, size_t bytes) {
  lazy_file *to = user;
  if (!to->file) to->file = fopen(to->path, "wb");
  if (to->file && fwrite(data, 1, bytes, to->file) == bytes) return true;
  to->cause = errno;
  return false;
}

lw_status lw_graph_save_file(const lw_graph *graph, const char *path, lw_error *error) {
  if (!path) return lw_null_argument(error);
  lazy_file to = {.path = path};
  const lw_writer writer = {.size = sizeof writer, .user = &to, .write = write_to_file};
  const lw_status status = lw_graph_save(graph, &writer, error);
  if (to.file && fclose(to.file) != 0 && !to.cause) to.cause = errno;
  return to.cause ? lw_fail(error, LW_IO, "%s: %s", path, strerror(to.cause)) : status;
}
