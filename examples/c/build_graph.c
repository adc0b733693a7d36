// Builds relu(x Wᵀ + b) for any batch up to 64, runs it, and saves it if given a path.
//
//   build_graph [FILE]
#include <lanewise.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static lw_error error;

static void check(lw_status status) {
  if (status == LW_OK) return;
  fprintf(stderr, "build_graph: %s\n", error.message);
  exit(1);
}

static lw_graph *build(void) {
  // The graph borrows its constants, so they must outlive it.
  static const float weight[2][3] = {{1, 2, 3}, {-1, 0, 1}};
  static const float bias[2] = {0.5f, -1};

  lw_graph *graph;
  lw_size batch;
  lw_value x, w, b, product, y;
  check(lw_graph_create(&graph, &error));
  check(lw_graph_add_symbol(graph, 1, 64, &batch, &error));
  check(lw_graph_add_input(graph, "x", LW_F32, 2, (lw_size[]){batch, 3}, &x, &error));
  check(lw_graph_add_constant(graph, LW_F32, 2, (int64_t[]){2, 3}, weight, sizeof weight, &w,
                              &error));
  check(lw_graph_add_constant(graph, LW_F32, 1, (int64_t[]){2}, bias, sizeof bias, &b, &error));
  check(lw_graph_add_node(graph, "linear", "layer", (lw_value[]){x, w, b}, 3, NULL, 0, &product, 1,
                          &error));
  const lw_attr relu[] = {
      {.name = "fn", .text = "clamp"},
      {.name = "alpha", .reals = (double[]){0}, .count = 1},
      {.name = "beta", .reals = (double[]){INFINITY}, .count = 1},
  };
  check(lw_graph_add_node(graph, "unary", "relu", &product, 1, relu, 3, &y, 1, &error));
  check(lw_graph_add_output(graph, y, &error));
  return graph;
}

int main(int argc, char **argv) {
  lw_graph *graph = build();
  if (argc > 1) check(lw_graph_save_file(graph, argv[1], &error));

  lw_context *context;
  lw_model *model;
  check(lw_context_create(NULL, &context, &error));
  check(lw_model_create(context, graph, NULL, &model, &error));
  lw_graph_destroy(graph);

  float x[2][3] = {{1, 2, 3}, {3, 2, 1}}, y[2][2];
  const lw_tensor input = {.data = x, .dtype = LW_F32, .rank = 2, .dims = {2, 3}};
  const lw_tensor output = {.data = y, .dtype = LW_F32, .rank = 2, .dims = {2, 2}};
  check(lw_model_run(model, &input, 1, &output, 1, &error));
  for (int row = 0; row < 2; row++) printf("%g %g\n", y[row][0], y[row][1]);

  lw_model_destroy(model);
  lw_context_destroy(context);
  return 0;
}
