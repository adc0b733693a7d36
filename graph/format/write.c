// Writes the stored form.
#include <stdlib.h>

#include "base/lookup.h"
#include "graph/format/stored.h"
#include "graph/ops/ops.h"

typedef struct blob {
  const lw_graph *graph;
  lw_value value; // one that has these bytes
  lw_stored_blob kind;
} blob;

// What a graph shares with its bodies.
typedef struct whole_file {
  const lw_writer *writer;
  LW_ARRAY(char) bytes;
  bool no_memory;
  LW_ARRAY(blob) blobs;
  lw_lookup blobs_by_key;
} whole_file;

// Of one graph or body.
typedef struct encoder {
  whole_file *file;
  const lw_graph *graph;
  lw_lookup guards;
  lw_value *numbers; // by value: its number in the stored form
  lw_value defined;
} encoder;

static const lw_constant *constant_of(blob item) {
  return lw_info(item.graph, item.value)->constant;
}

// -1 if there is none yet.
static int32_t find_blob(const whole_file *file, const lw_constant *constant) {
  for (int32_t cursor = 0, found;
       lw_lookup_next(&file->blobs_by_key, constant->key.low, &cursor, &found);) {
    const lw_constant *known = constant_of(file->blobs.at[found]);
    if (lw_key_equal(known->key, constant->key) && known->bytes == constant->bytes) return found;
  }
  return -1;
}

static void put(encoder *e, const void *data, size_t bytes) {
  e->file->no_memory |= !LW_EXTEND(e->file->bytes, data, bytes);
}

static void put_u32(encoder *e, size_t number) { put(e, &(uint32_t){(uint32_t)number}, 4); }
static void put_i64(encoder *e, int64_t number) { put(e, &number, 8); }
static void put_text(encoder *e, const char *text) { put(e, text, strlen(text) + 1); }

static bool put_value(encoder *e, lw_value value) {
  put(e, value == LW_NO_VALUE ? &value : &e->numbers[value], sizeof value);
  return true;
}

// Gives the value its number, and writes its type with any name and blob.
static bool define(encoder *e, lw_value value) {
  const lw_type *type = lw_type_of(e->graph, value);
  if (!lw_is_constant(e->graph, value)) put_text(e, lw_info(e->graph, value)->name);
  e->numbers[value] = e->defined++;
  put_u32(e, type->dtype);
  put_u32(e, (size_t)type->rank);
  put(e, type->dims, (size_t)type->rank * sizeof(lw_size));
  const lw_constant *constant = lw_info(e->graph, value)->constant;
  if (constant) put_u32(e, (size_t)find_blob(e->file, constant));
  return true;
}

static lw_status add_blob(whole_file *file, blob added, lw_error *error) {
  const lw_constant *constant = constant_of(added);
  if (constant->residence == LW_ABSENT)
    return lw_fail(error, LW_INVALID, "a constant was added without its data");
  if (find_blob(file, constant) >= 0) return LW_OK;
  if (constant->bytes > LW_SMALL_CONSTANT) {
    if (file->writer->write_weight) added.kind = LW_BLOB_EXTERNAL;
    if (constant->residence == LW_ZEROS ||
        (constant->data && lw_all_zero(constant->data, constant->bytes)))
      added.kind = LW_BLOB_ZEROS;
  }
  const int32_t index = (int32_t)file->blobs.count;
  if (LW_APPEND(file->blobs, added) && lw_lookup_add(&file->blobs_by_key, constant->key.low, index))
    return LW_OK;
  return lw_no_memory(error);
}

static lw_status add_blobs(whole_file *file, const lw_graph *graph, lw_error *error) {
  for (lw_value value = 0; value < (lw_value)graph->values.count; value++)
    if (lw_info(graph, value)->constant)
      LW_TRY(add_blob(file, (blob){graph, value, LW_BLOB_EMBEDDED}, error));
  for (size_t i = 0; i < graph->bodies.count; i++)
    LW_TRY(add_blobs(file, graph->bodies.at[i], error));
  return LW_OK;
}

// Each of these writes entry `i` of a section, or returns false to leave it out.
typedef bool entry_writer(encoder *e, size_t i);

static bool put_size(encoder *e, size_t i) {
  const lw_expression *expression = &e->graph->sizes.expressions.at[i];
  put_text(e, lw_size_op_names[expression->op]);
  put_i64(e, expression->a);
  put_i64(e, expression->b);
  return true;
}

// Those of shape inference too, since simplification may have removed the nodes that had them.
static bool put_guard(encoder *e, size_t i) {
  const lw_guard *guards = e->graph->sizes.guards.at, *guard = &guards[i];
  const uint64_t hash = lw_hash_mix(lw_hash_mix(0, (uint64_t)guard->a), (uint64_t)guard->b);
  for (int32_t cursor = 0, found; lw_lookup_next(&e->guards, hash, &cursor, &found);)
    if (lw_same_guard(&guards[found], guard)) return false;
  e->file->no_memory |= !lw_lookup_add(&e->guards, hash, (int32_t)i);
  put_text(e, lw_relation_names[guard->relation]);
  put_i64(e, guard->a);
  put_i64(e, guard->b);
  put_text(e, guard->what);
  put_text(e, guard->node ? guard->node : "");
  return true;
}

static bool put_blob(encoder *e, size_t i) {
  const lw_constant *constant = constant_of(e->file->blobs.at[i]);
  put_u32(e, e->file->blobs.at[i].kind);
  put_i64(e, (int64_t)constant->bytes);
  put(e, &constant->key, sizeof constant->key);
  return true;
}

static bool put_input(encoder *e, size_t i) { return define(e, e->graph->inputs.at[i]); }
static bool put_state(encoder *e, size_t i) { return define(e, e->graph->states.at[i]); }
static bool put_constant(encoder *e, size_t i) {
  return lw_is_constant(e->graph, (lw_value)i) && define(e, (lw_value)i);
}

static bool put_node(encoder *e, size_t index) {
  const lw_node *node = e->graph->nodes.at[index];
  put_text(e, lw_ops[node->op]->name);
  put_text(e, node->name);
  put_text(e, node->merged);
  int32_t inputs = node->input_count;
  while (inputs > 0 && node->inputs[inputs - 1] == LW_NO_VALUE) inputs--;
  put_u32(e, (size_t)inputs);
  for (int32_t i = 0; i < inputs; i++) put_value(e, node->inputs[i]);
  lw_attr_listing listing;
  lw_attrs_list(node->op, &node->attrs, &listing);
  put_u32(e, listing.count);
  for (const lw_attr *attr = listing.attrs; attr < listing.attrs + listing.count; attr++) {
    put_text(e, attr->name);
    if (attr->text) {
      put_u32(e, LW_STORED_TEXT);
      put_text(e, attr->text);
      continue;
    }
    put_u32(e, attr->reals ? LW_STORED_REALS : LW_STORED_INTS);
    put_u32(e, attr->count);
    put(e, attr->reals ? (const void *)attr->reals : attr->ints, attr->count * 8);
  }
  put_u32(e, (size_t)node->output_count);
  for (int32_t i = 0; i < node->output_count; i++) e->numbers[node->outputs[i]] = e->defined++;
  return true;
}

static bool put_update(encoder *e, size_t i) {
  return put_value(e, lw_info(e->graph, e->graph->states.at[i])->update);
}

static bool put_output(encoder *e, size_t i) { return put_value(e, e->graph->outputs.at[i]); }

// The number of entries comes first, unless the section has one for each state.
static void put_section(encoder *e, const char *tag, size_t count, entry_writer *put_entry) {
  lw_section_header header = {.needed = 1};
  uint32_t written = 0;
  const size_t start = e->file->bytes.count,
               count_bytes = put_entry == put_update ? 0 : sizeof written;
  put(e, &header, sizeof header);
  put(e, &written, count_bytes);
  for (size_t i = 0; i < count; i++) written += put_entry(e, i);
  if (e->file->no_memory) return;
  memcpy(header.tag, tag, strlen(tag) + 1);
  header.bytes = e->file->bytes.count - start - sizeof header;
  memcpy(e->file->bytes.at + start, &header, sizeof header);
  memcpy(e->file->bytes.at + start + sizeof header, &written, count_bytes);
}

static bool put_body(encoder *e, size_t i);

static void put_graph(whole_file *file, const lw_graph *graph, bool is_body) {
  encoder e = {
      .file = file, .graph = graph, .numbers = calloc(graph->values.count + 1, sizeof(lw_value))};
  file->no_memory |= !e.numbers || !lw_lookup_init(&e.guards, graph->sizes.guards.count);
  if (!file->no_memory) {
    put_section(&e, "sizes", graph->sizes.expressions.count, put_size);
    put_section(&e, "guards", graph->sizes.guards.count, put_guard);
    if (!is_body) put_section(&e, "blobs", file->blobs.count, put_blob);
    put_section(&e, "inputs", graph->inputs.count, put_input);
    put_section(&e, "constants", graph->values.count, put_constant);
    put_section(&e, "states", graph->states.count, put_state);
    // A file without the section opens in the releases that do not know it.
    if (graph->bodies.count) put_section(&e, "bodies", graph->bodies.count, put_body);
    put_section(&e, "nodes", graph->nodes.count, put_node);
    put_section(&e, "updates", graph->states.count, put_update);
    put_section(&e, "outputs", graph->outputs.count, put_output);
  }
  free(e.numbers);
  lw_lookup_free(&e.guards);
}

// They are in the order of their nodes, since those always run.
static bool put_body(encoder *e, size_t i) {
  whole_file *file = e->file;
  put_i64(e, 0);
  const size_t start = file->bytes.count;
  put_graph(file, e->graph->bodies.at[i], true);
  const uint64_t bytes = file->bytes.count - start;
  if (!file->no_memory) memcpy(file->bytes.at + start - sizeof bytes, &bytes, sizeof bytes);
  return true;
}

static lw_status written(bool success, lw_error *error) {
  return success ? LW_OK : lw_fail(error, LW_IO, "the graph could not be written");
}

static lw_status write_blob(const whole_file *file, blob item, size_t *end, lw_error *error) {
  static const char padding[64];
  const lw_writer *writer = file->writer;
  const lw_constant *constant = constant_of(item);
  const void *data;
  LW_TRY(lw_graph_acquire(item.graph, item.value, &data, error));
  bool success;
  if (item.kind == LW_BLOB_EXTERNAL) {
    success =
        writer->write_weight(writer->user, lw_key_name(constant->key).text, data, constant->bytes);
  } else {
    const size_t start = lw_blob_start(*end, constant->bytes);
    success = (start == *end || writer->write(writer->user, padding, start - *end)) &&
              (constant->bytes == 0 || writer->write(writer->user, data, constant->bytes));
    *end = start + constant->bytes;
  }
  lw_graph_release(item.graph, item.value, data);
  return written(success, error);
}

static lw_status write_all(const whole_file *file, lw_error *error) {
  const lw_writer *writer = file->writer;
  size_t end = sizeof(lw_header) + file->bytes.count;
  lw_header header = {.version = LW_FORMAT_VERSION,
                      .total_bytes = end,
                      .structure_bytes = file->bytes.count,
                      .structure_key = lw_key_of(file->bytes.at, file->bytes.count)};
  memcpy(header.magic, LW_MAGIC, sizeof header.magic);
  for (size_t i = 0; i < file->blobs.count; i++) {
    const size_t bytes = constant_of(file->blobs.at[i])->bytes;
    if (file->blobs.at[i].kind == LW_BLOB_EMBEDDED)
      header.total_bytes = lw_blob_start(header.total_bytes, bytes) + bytes;
  }
  LW_TRY(written(writer->write(writer->user, &header, sizeof header) &&
                     writer->write(writer->user, file->bytes.at, file->bytes.count),
                 error));
  for (size_t i = 0; i < file->blobs.count; i++)
    if (file->blobs.at[i].kind != LW_BLOB_ZEROS)
      LW_TRY(write_blob(file, file->blobs.at[i], &end, error));
  return LW_OK;
}

lw_status lw_graph_write(const lw_graph *graph, const lw_writer *writer, lw_error *error) {
  whole_file file = {.writer = writer};
  lw_status status = lw_lookup_init(&file.blobs_by_key, graph->values.count + graph->nested.nodes)
                         ? add_blobs(&file, graph, error)
                         : lw_no_memory(error);
  if (status == LW_OK) put_graph(&file, graph, false);
  if (status == LW_OK) status = file.no_memory ? lw_no_memory(error) : write_all(&file, error);
  free(file.bytes.at);
  free(file.blobs.at);
  lw_lookup_free(&file.blobs_by_key);
  return status;
}
