#include "backend/tuning/probe.h"

#include "backend/tuning/random.h"

enum { LINEAR_WIDTH = 512, CONV_WIDTH = 64, GROUP = 32 };

typedef struct recipe {
  lw_dtype weight; // with float weights, the activations have the same type
  lw_quant_kind input;
  int64_t group;
  int64_t stride; // of a 3 × 3 convolution, or zero for a linear layer
  bool depthwise;
} recipe;

static const recipe recipes[LW_KIND_COUNT] = {
    [LW_KIND_F32] = {.weight = LW_F32},
    [LW_KIND_F16] = {.weight = LW_F16},
    [LW_KIND_BF16] = {.weight = LW_BF16},
    [LW_KIND_INT8] = {.weight = LW_I8},
    [LW_KIND_INT4] = {.weight = LW_I4},
    [LW_KIND_STATIC] = {LW_I8, .input = LW_QUANT_STATIC},
    [LW_KIND_DYNAMIC_INT8] = {LW_I8, .input = LW_QUANT_DYNAMIC},
    [LW_KIND_GROUPED_INT4] = {LW_I4, LW_QUANT_DYNAMIC, .group = GROUP},
    [LW_KIND_DYNAMIC_INT4] = {LW_I4, .input = LW_QUANT_DYNAMIC},
    [LW_KIND_CONV] = {LW_F32, .stride = 2},
    [LW_KIND_WINOGRAD] = {LW_F32, .stride = 1},
    [LW_KIND_STATIC_CONV] = {LW_I8, LW_QUANT_STATIC, .stride = 1},
    [LW_KIND_DEPTHWISE] = {LW_F32, .stride = 1, .depthwise = true},
    [LW_KIND_STATIC_DEPTHWISE] = {LW_I8, LW_QUANT_STATIC, .stride = 1, .depthwise = true},
};

// After a failure, the functions that take one do nothing.
typedef struct builder {
  lw_probe *probe;
  uint32_t random;
  lw_status status;
  lw_error *error;
} builder;

#define INTS(key, ...)                                                                             \
  {.name = (key),                                                                                  \
   .ints = (int64_t[]){__VA_ARGS__},                                                               \
   .count = LW_COUNT_OF(((int64_t[]){__VA_ARGS__}))}
#define INT8_RANGE INTS("min", INT8_MIN), INTS("max", INT8_MAX)
#define ATTRS(...) (lw_attr[]){__VA_ARGS__}, LW_COUNT_OF(((lw_attr[]){__VA_ARGS__}))

static void *allocate(builder *b, size_t bytes) {
  if (b->status != LW_OK) return NULL;
  void *data = lw_arena_allocate(&b->probe->arena, bytes, 1);
  if (!data) b->status = lw_no_memory(b->error);
  return data;
}

// Most values are small, as in trained weights: some int8 kernels are slower on large ones.
static void fill(builder *b, lw_tensor *tensor) {
  const bool is_float = lw_is_float(tensor->dtype);
  const size_t count = is_float ? lw_tensor_count(tensor) : lw_tensor_bytes(tensor);
  tensor->data = allocate(b, lw_tensor_bytes(tensor));
  for (size_t i = 0; tensor->data && i < count; i++) {
    const int32_t value =
        lw_random_between(&b->random, -63, 63) + lw_random_between(&b->random, -31, 31);
    if (is_float)
      lw_store_f32(tensor->data, tensor->dtype, (ptrdiff_t)i, (float)value * 0.0031F);
    else
      ((int8_t *)tensor->data)[i] = (int8_t)value;
  }
}

static lw_value add_constant(builder *b, const lw_tensor *tensor) {
  lw_value value = LW_NO_VALUE;
  if (b->status == LW_OK)
    b->status = lw_graph_add_constant(b->probe->graph, tensor->dtype, tensor->rank, tensor->dims,
                                      tensor->data, lw_tensor_bytes(tensor), &value, b->error);
  return value;
}

// For `rows` by `groups` blocks, along the first and last axes.
static lw_value add_scales(builder *b, int32_t rank, int64_t rows, int64_t groups, float scale) {
  lw_tensor scales = {.dtype = LW_F32, .rank = rank, .dims = {rows, 1, 1, 1}};
  scales.dims[rank - 1] = groups;
  float *data = scales.data = allocate(b, lw_tensor_bytes(&scales));
  for (int64_t i = 0; data && i < rows * groups; i++) data[i] = scale * (float)(4 + i % 3) / 4;
  return add_constant(b, &scales);
}

// Gives the first output. That of choose_scale is followed by its second.
static lw_value add_node(builder *b, const char *op, lw_value x, lw_value y, lw_value z,
                         const lw_attr *attrs, size_t attr_count) {
  const bool chooses = y == LW_NO_VALUE;
  lw_value outputs[2] = {LW_NO_VALUE, LW_NO_VALUE};
  if (b->status == LW_OK)
    b->status =
        lw_graph_add_node(b->probe->graph, op, "probe", (lw_value[]){x, y, z}, chooses ? 1 : 3,
                          attrs, attr_count, outputs, 1 + chooses, b->error);
  return outputs[0];
}

// The rows of a linear layer, or the side of an image.
static int64_t size_of(const recipe *r, int index) {
  static const int64_t rows[LW_PROBE_SIZES] = {1, 16, 128};
  return r->stride ? (r->depthwise ? 14 : 7 * r->stride) << index : rows[index];
}

static lw_tensor input_of(const recipe *r, lw_size size, int64_t channels) {
  const lw_dtype dtype = r->input == LW_QUANT_STATIC ? LW_I8
                         : lw_is_float(r->weight)    ? r->weight
                                                     : LW_F32;
  return r->stride ? (lw_tensor){.dtype = dtype, .rank = 4, .dims = {1, size, size, channels}}
                   : (lw_tensor){.dtype = dtype, .rank = 2, .dims = {size, channels}};
}

static lw_value add_input(builder *b, const recipe *r, int64_t channels) {
  lw_probe *probe = b->probe;
  lw_tensor largest = input_of(r, size_of(r, LW_PROBE_SIZES - 1), channels);
  fill(b, &largest);
  for (int i = 0; i < LW_PROBE_SIZES; i++) {
    probe->inputs[i] = input_of(r, size_of(r, i), channels);
    probe->inputs[i].data = largest.data;
  }
  lw_size size = 0;
  lw_value x = LW_NO_VALUE;
  if (b->status == LW_OK)
    b->status = lw_graph_add_symbol(probe->graph, size_of(r, 0), size_of(r, LW_PROBE_SIZES - 1),
                                    &size, b->error);
  const lw_tensor type = input_of(r, size, channels);
  if (b->status == LW_OK)
    b->status =
        lw_graph_add_input(probe->graph, "x", type.dtype, type.rank, type.dims, &x, b->error);

  if (r->input == LW_QUANT_STATIC)
    return add_node(b, "dequantize", x, add_scales(b, type.rank, 1, 1, 0x1p-5F), LW_NO_VALUE,
                    ATTRS(INTS("dtype", LW_F32)));
  if (r->input == LW_QUANT_NONE) return x;
  const lw_value scale = add_node(b, "choose_scale", x, LW_NO_VALUE, LW_NO_VALUE,
                                  ATTRS({.name = "fn", .text = "asymmetric"}, INTS("block", 1, 0),
                                        INT8_RANGE, INTS("dtype", LW_F32)));
  x = add_node(b, "quantize", x, scale, scale + 1,
               ATTRS(INTS("block", 1, 0), INT8_RANGE, INTS("dtype", LW_I8)));
  return add_node(b, "dequantize", x, scale, scale + 1,
                  ATTRS(INTS("block", 1, 0), INTS("dtype", LW_F32)));
}

static lw_value add_weight(builder *b, const recipe *r, int64_t columns, int64_t channels) {
  lw_tensor weight = {.dtype = r->weight, .rank = r->stride ? 4 : 2, .dims = {columns, 3, 3}};
  weight.dims[weight.rank - 1] = r->depthwise ? 1 : channels;
  fill(b, &weight);
  const lw_value value = add_constant(b, &weight);
  if (lw_is_float(r->weight)) return value;
  const int64_t block[4] = {1, r->group};
  const lw_value scales =
      add_scales(b, weight.rank, columns, r->group ? channels / r->group : 1, 0x1p-8F);
  return add_node(
      b, "dequantize", value, scales, LW_NO_VALUE,
      ATTRS({.name = "block", .ints = block, .count = (size_t)weight.rank}, INTS("dtype", LW_F32)));
}

lw_status lw_probe_create(lw_layer_kind kind, size_t threads, lw_probe *probe, lw_error *error) {
  const recipe *r = &recipes[kind];
  const int64_t width = r->stride ? CONV_WIDTH : LINEAR_WIDTH;
  const int64_t columns = width * (int64_t)LW_MIN(lw_divide_up(threads, 2), 4);
  const int64_t channels = r->depthwise ? columns : width;
  *probe = (lw_probe){0};
  builder b = {probe, 1, lw_graph_create(&probe->graph, error), error};

  const lw_value x = add_input(&b, r, channels), weight = add_weight(&b, r, columns, channels);
  lw_value y =
      r->stride ? add_node(&b, "conv", x, weight, LW_NO_VALUE,
                           ATTRS(INTS("stride", r->stride, r->stride), INTS("before", 1, 1),
                                 INTS("after", 1, 1), INTS("groups", r->depthwise ? columns : 1)))
                : add_node(&b, "linear", x, weight, LW_NO_VALUE, NULL, 0);
  LW_TRY(b.status);
  probe->layer = lw_info(probe->graph, y)->producer;
  const lw_tensor *largest = &probe->inputs[LW_PROBE_SIZES - 1];
  if (r->input == LW_QUANT_STATIC)
    y = add_node(&b, "quantize", y, add_scales(&b, largest->rank, 1, 1, 0.25F), LW_NO_VALUE,
                 ATTRS(INT8_RANGE, INTS("dtype", LW_I8)));
  probe->output =
      allocate(&b, lw_tensor_span(largest, 0, largest->rank - 1) * (size_t)columns * sizeof(float));
  LW_TRY(b.status);
  return lw_graph_add_output(probe->graph, y, error);
}

void lw_probe_free(lw_probe *probe) {
  lw_graph_destroy(probe->graph);
  lw_arena_free(&probe->arena);
  *probe = (lw_probe){0};
}
