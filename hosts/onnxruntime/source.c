#include "hosts/onnxruntime/source.h"

#define ALLOCATE(pointer, memory, count)                                                           \
  if (!((pointer) = arena_allocate(memory, count, sizeof *(pointer)))) return no_memory()

// NOLINTBEGIN(bugprone-sizeof-expression): many of these arrays hold pointers

static value **bucket_of(const source *s, const char *name) {
  uint64_t hash = 0;
  for (const char *c = name; *c; c++) hash = (hash + (uint8_t)*c) * UINT64_C(0x9E3779B97F4A7C15);
  size_t i = (size_t)(hash >> 32) % s->buckets;
  while (s->by_name[i] && strcmp(s->by_name[i]->name, name) != 0) i = (i + 1) % s->buckets;
  return &s->by_name[i];
}

value *source_find(const source *s, const char *name) {
  return s->by_name ? *bucket_of(s, name) : NULL;
}

static OrtStatus *read_shape(const OrtTensorTypeAndShapeInfo *type, value *v) {
  size_t rank;
  ORT_TRY(ort->GetTensorElementType(type, &v->element));
  ORT_TRY(ort->GetDimensionsCount(type, &rank));
  if (rank > LW_MAX_RANK) return NULL;
  v->rank = (int32_t)rank;
  return ort->GetDimensions(type, v->dims, rank);
}

static OrtStatus *read_tensor(const OrtValue *tensor, value *v) {
  OrtTensorTypeAndShapeInfo *type;
  ORT_TRY(ort->GetTensorTypeAndShape(tensor, &type));
  OrtStatus *status = read_shape(type, v);
  ort->ReleaseTensorTypeAndShapeInfo(type);
  ORT_TRY(status);
  if (v->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) return NULL;
  ORT_TRY(ort->GetTensorSizeInBytes(tensor, &v->bytes));
  v->is_constant = v->rank >= 0;
  return ort->GetTensorData(tensor, &v->data);
}

static OrtStatus *read_type(const OrtValueInfo *info, value *v) {
  bool is_constant;
  const OrtValue *tensor = NULL;
  ORT_TRY(ort->ValueInfo_IsConstantInitializer(info, &is_constant));
  if (is_constant) ORT_TRY(ort->ValueInfo_GetInitializerValue(info, &tensor));
  if (tensor) return read_tensor(tensor, v);
  const OrtTypeInfo *type = NULL;
  const OrtTensorTypeAndShapeInfo *shape = NULL;
  ORT_TRY(ort->GetValueInfoTypeInfo(info, &type));
  if (type) ORT_TRY(ort->CastTypeInfoToTensorInfo(type, &shape));
  if (!shape) return NULL;
  ONNXType kind;
  ORT_TRY(ort->GetOnnxTypeFromTypeInfo(type, &kind));
  if (kind != ONNX_TYPE_TENSOR) return NULL;
  ORT_TRY(read_shape(shape, v));
  if (!ort->TensorTypeAndShape_HasShape(shape)) v->rank = -1;
  return v->rank > 0 ? ort->GetSymbolicDimensions(shape, v->dim_names, (size_t)v->rank) : NULL;
}

static OrtStatus *read_value(source *s, const OrtValueInfo *info, value **found) {
  const char *name = "";
  if (info) ORT_TRY(ort->GetValueInfoName(info, &name));
  if (!*name) return NULL;
  value **bucket = bucket_of(s, name);
  if ((*found = *bucket)) return NULL;
  value *v;
  ALLOCATE(v, &s->memory, 1);
  *v = (value){.name = arena_copy_text(&s->memory, name), .index = s->value_count, .rank = -1};
  if (!v->name) return no_memory();
  *found = *bucket = s->values[s->value_count++] = v;
  return read_type(info, v);
}

// Only ConstantOfShape has one, of one element.
static OrtStatus *read_tensor_attribute(arena *memory, const OrtOpAttr *host, attribute *a) {
  value *v;
  int64_t *element;
  ALLOCATE(v, memory, 1);
  ALLOCATE(element, memory, 1);
  OrtValue *tensor;
  ORT_TRY(ort->OpAttr_GetTensorAttributeAsOrtValue(host, &tensor));
  OrtStatus *status = read_tensor(tensor, v);
  if (!status && v->data && v->bytes <= sizeof *element) {
    v->data = memcpy(element, v->data, v->bytes);
    a->data = v;
  }
  ort->ReleaseValue(tensor);
  return status;
}

static OrtStatus *read_attribute(arena *memory, const OrtOpAttr *host, attribute *a) {
  ORT_TRY(ort->OpAttr_GetName(host, &a->name));
  ORT_TRY(ort->OpAttr_GetType(host, &a->type));
  if (a->type == ORT_OP_ATTR_TENSOR) return read_tensor_attribute(memory, host, a);
  if (a->type == ORT_OP_ATTR_GRAPH || a->type == ORT_OP_ATTR_UNDEFINED) return NULL;
  // Asking for the size is reported as a failure.
  size_t bytes = 0;
  ort->ReleaseStatus(ort->ReadOpAttr(host, a->type, NULL, 0, &bytes));
  char *data;
  ALLOCATE(data, memory, bytes + 1);
  if (bytes) ORT_TRY(ort->ReadOpAttr(host, a->type, data, bytes, &bytes));
  for (size_t i = 0; a->type == ORT_OP_ATTR_STRINGS && i + 1 < bytes; i++)
    if (!data[i]) data[i] = ' ';
  const bool is_whole = a->type == ORT_OP_ATTR_INT || a->type == ORT_OP_ATTR_INTS;
  a->data = data;
  a->count = bytes / (is_whole ? sizeof(int64_t) : sizeof(float));
  return NULL;
}

static OrtStatus *read_attributes(arena *memory, node *n) {
  const OrtOpAttr **attributes;
  ORT_TRY(ort->Node_GetNumAttributes(n->host, &n->attribute_count));
  ALLOCATE(attributes, memory, n->attribute_count);
  ALLOCATE(n->attributes, memory, n->attribute_count);
  ORT_TRY(ort->Node_GetAttributes(n->host, attributes, n->attribute_count));
  for (size_t i = 0; i < n->attribute_count; i++) {
    // One that cannot be read has no data, and keeps its node with the host.
    n->attributes[i].name = "?";
    ort->ReleaseStatus(read_attribute(memory, attributes[i], &n->attributes[i]));
  }
  return NULL;
}

OrtStatus *list_operands(arena *memory, const OrtNode *host, bool outputs,
                         const OrtValueInfo ***infos, size_t *count) {
  ORT_TRY((outputs ? ort->Node_GetNumOutputs : ort->Node_GetNumInputs)(host, count));
  ALLOCATE(*infos, memory, *count);
  return (outputs ? ort->Node_GetOutputs : ort->Node_GetInputs)(host, *infos, *count);
}

static OrtStatus *read_operands(source *s, node *n) {
  const OrtValueInfo **infos;
  ALLOCATE(infos, &s->memory, n->read_count + n->output_count);
  ALLOCATE(n->inputs, &s->memory, n->read_count + n->output_count);
  n->outputs = n->inputs + n->read_count;
  ORT_TRY(ort->Node_GetInputs(n->host, infos, n->input_count));
  ORT_TRY(
      ort->Node_GetImplicitInputs(n->host, infos + n->input_count, n->read_count - n->input_count));
  ORT_TRY(ort->Node_GetOutputs(n->host, infos + n->read_count, n->output_count));
  for (size_t i = 0; i < n->read_count + n->output_count; i++) {
    ORT_TRY(read_value(s, infos[i], &n->inputs[i]));
    value *v = n->inputs[i];
    if (v && i >= n->read_count) v->producer = n;
    if (v && i < n->read_count) v->consumer = n, v->uses++;
  }
  return NULL;
}

static OrtStatus *read_heading(const OrtNode *host, node *n) {
  n->host = host;
  ORT_TRY(ort->Node_GetName(host, &n->name));
  ORT_TRY(ort->Node_GetOperatorType(host, &n->op));
  ORT_TRY(ort->Node_GetDomain(host, &n->domain));
  if (strcmp(n->domain, "ai.onnx") == 0) n->domain = "";
  ORT_TRY(ort->Node_GetNumInputs(host, &n->input_count));
  ORT_TRY(ort->Node_GetNumImplicitInputs(host, &n->read_count));
  n->read_count += n->input_count;
  return ort->Node_GetNumOutputs(host, &n->output_count);
}

static OrtStatus *read_opset(const OrtGraph *graph, source *s) {
  size_t count;
  const char **domains;
  int64_t *versions;
  ORT_TRY(ort->Graph_GetNumOperatorSets(graph, &count));
  ALLOCATE(domains, &s->memory, count);
  ALLOCATE(versions, &s->memory, count);
  ORT_TRY(ort->Graph_GetOperatorSets(graph, domains, versions, count));
  for (size_t i = 0; i < count; i++)
    if (!*domains[i] || strcmp(domains[i], "ai.onnx") == 0) s->opset = versions[i];
  return NULL;
}

OrtStatus *source_read(const OrtGraph *graph, source *s) {
  *s = (source){0};
  size_t input_count, output_count;
  const OrtNode **nodes, *parent = NULL;
  const OrtValueInfo **ends;
  ORT_TRY(read_opset(graph, s));
  ORT_TRY(ort->Graph_GetParentNode(graph, &parent));
  ORT_TRY(ort->Graph_GetNumNodes(graph, &s->node_count));
  ORT_TRY(ort->Graph_GetNumInputs(graph, &input_count));
  ORT_TRY(ort->Graph_GetNumOutputs(graph, &output_count));
  ALLOCATE(nodes, &s->memory, s->node_count);
  ALLOCATE(s->nodes, &s->memory, s->node_count);
  ALLOCATE(ends, &s->memory, input_count + output_count);
  ORT_TRY(ort->Graph_GetNodes(graph, nodes, s->node_count));
  ORT_TRY(ort->Graph_GetInputs(graph, ends, input_count));
  ORT_TRY(ort->Graph_GetOutputs(graph, ends + input_count, output_count));

  size_t most = input_count + output_count;
  for (size_t i = 0; i < s->node_count; i++) {
    ORT_TRY(read_heading(nodes[i], &s->nodes[i]));
    most += s->nodes[i].read_count + s->nodes[i].output_count;
  }
  s->buckets = 2 * most + 1;
  ALLOCATE(s->values, &s->memory, most);
  ALLOCATE(s->by_name, &s->memory, s->buckets);
  for (size_t i = 0; i < input_count + output_count; i++) {
    value *v = NULL;
    ORT_TRY(read_value(s, ends[i], &v));
    if (v && i >= input_count) v->is_output = true;
    // A loop's state may grow, though its names are those of the first round.
    if (v && i < input_count && parent) memset((void *)v->dim_names, 0, sizeof v->dim_names);
  }
  for (node *n = s->nodes; n < s->nodes + s->node_count; n++) {
    ORT_TRY(read_operands(s, n));
    ORT_TRY(read_attributes(&s->memory, n));
    if (!*n->name && n->output_count && n->outputs[0]) n->name = n->outputs[0]->name;
  }
  return NULL;
}

// NOLINTEND(bugprone-sizeof-expression)

void source_free(source *s) {
  arena_free(&s->memory);
  *s = (source){0};
}
