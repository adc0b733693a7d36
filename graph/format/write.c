// Writes the stored form.
#include <stdlib.h>

#include "base/lookup.h"
#include "graph/format/stored.h"
#include "graph/ops/ops.h"

typedef struct blob {
  lw_value value; // one that has these bytes
  lw_stored_blob kind;
} blob;

typedef struct encoder {
  const lw_graph *graph;
  const lw_writer *writer;
  LW_ARRAY(char) bytes;
  bool no_memory;
  LW_ARRAY(blob) blobs;
  lw_lookup blobs_by_key;
  int32_t *blob_of;  // by value
  lw_value *numbers; // by value: its number in the stored form
  lw_value defined;
} encoder;

static void put(encoder *e, const void *data, size_t bytes) {
  e->no_memory |= !LW_EXTEND(e->bytes, data, bytes);
}

static void put_u32(encoder *e, size_t number) { put(e, &(uint32_t){(uint32_t)number}, 4); }
static void put_i64(encoder *e, int64_t number) { put(e, &number, 8); }
static void put_text(encoder *e, const char *text) { put(e, text, strlen(text) + 1); }

static void put_value(encoder *e, lw_value value) {
  put(e, value == LW_NO_VALUE ? &value : &e->numbers[value], sizeof value);
}

// Gives the value its number, and writes its type and any blob.
static void define(encoder *e, lw_value value) {
  const lw_type *type = lw_type_of(e->graph, value);
  e->numbers[value] = e->defined++;
  put_u32(e, type->dtype);
  put_u32(e, (size_t)type->rank);
  put(e, type->dims, (size_t)type->rank * sizeof(lw_size));
  if (lw_info(e->graph, value)->constant) put_u32(e, (size_t)e->blob_of[value]);
}

static const lw_constant *constant_of(const encoder *e, lw_value value) {
  return lw_info(e->graph, value)->constant;
}

static lw_status find_blob(encoder *e, lw_value value, lw_error *error) {
  const lw_constant *constant = constant_of(e, value);
  if (constant->residence == LW_ABSENT)
    return lw_fail(error, LW_INVALID, "a constant was added without its data");
  int32_t *found = &e->blob_of[value];
  for (int32_t cursor = 0; lw_lookup_next(&e->blobs_by_key, constant->key.low, &cursor, found);) {
    const lw_constant *known = constant_of(e, e->blobs.at[*found].value);
    if (lw_key_equal(known->key, constant->key) && known->bytes == constant->bytes) return LW_OK;
  }
  blob added = {value, LW_BLOB_EMBEDDED};
  if (constant->bytes > LW_SMALL_CONSTANT) {
    if (e->writer->write_weight) added.kind = LW_BLOB_EXTERNAL;
    if (constant->residence == LW_ZEROS ||
        (constant->data && lw_all_zero(constant->data, constant->bytes)))
      added.kind = LW_BLOB_ZEROS;
  }
  *found = (int32_t)e->blobs.count;
  if (LW_APPEND(e->blobs, added) && lw_lookup_add(&e->blobs_by_key, constant->key.low, *found))
    return LW_OK;
  return lw_no_memory(error);
}

static void put_sizes(encoder *e) {
  const lw_sizes *sizes = &e->graph->sizes;
  put_u32(e, sizes->expressions.count);
  for (size_t i = 0; i < sizes->expressions.count; i++) {
    put_text(e, lw_size_op_names[sizes->expressions.at[i].op]);
    put_i64(e, sizes->expressions.at[i].a);
    put_i64(e, sizes->expressions.at[i].b);
  }
}

static bool repeats(const lw_guard *guards, const lw_lookup *earlier, size_t index, uint64_t hash) {
  int32_t found;
  for (int32_t cursor = 0; lw_lookup_next(earlier, hash, &cursor, &found);)
    if (lw_same_guard(&guards[found], &guards[index])) return true;
  return false;
}

// Those of the ops' rules too, since simplification may have removed the nodes that had them.
static void put_guards(encoder *e) {
  const lw_sizes *sizes = &e->graph->sizes;
  lw_lookup distinct = {0};
  e->no_memory |= !lw_lookup_init(&distinct, sizes->guards.count);
  for (size_t i = 0; i < sizes->guards.count && !e->no_memory; i++) {
    const uint64_t hash = lw_hash_mix(lw_hash_mix(0, (uint64_t)sizes->guards.at[i].a),
                                      (uint64_t)sizes->guards.at[i].b);
    if (!repeats(sizes->guards.at, &distinct, i, hash))
      e->no_memory |= !lw_lookup_add(&distinct, hash, (int32_t)i);
  }
  put_u32(e, distinct.entries.count);
  for (size_t i = 0; i < distinct.entries.count; i++) {
    const lw_guard *guard = &sizes->guards.at[distinct.entries.at[i].item];
    put_text(e, lw_relation_names[guard->relation]);
    put_i64(e, guard->a);
    put_i64(e, guard->b);
    put_text(e, guard->what);
    put_text(e, guard->node ? guard->node : "");
  }
  lw_lookup_free(&distinct);
}

static void put_blobs(encoder *e) {
  put_u32(e, e->blobs.count);
  for (size_t i = 0; i < e->blobs.count; i++) {
    const lw_constant *constant = constant_of(e, e->blobs.at[i].value);
    put_u32(e, e->blobs.at[i].kind);
    put_i64(e, (int64_t)constant->bytes);
    put(e, &constant->key, sizeof constant->key);
  }
}

static void put_sources(encoder *e, const lw_value *values, size_t count) {
  put_u32(e, count);
  for (size_t i = 0; i < count; i++) {
    put_text(e, lw_info(e->graph, values[i])->name);
    define(e, values[i]);
  }
}

static void put_inputs(encoder *e) { put_sources(e, e->graph->inputs.at, e->graph->inputs.count); }
static void put_states(encoder *e) { put_sources(e, e->graph->states.at, e->graph->states.count); }

static void put_constants(encoder *e) {
  const lw_graph *graph = e->graph;
  size_t constants = 0;
  for (size_t i = 0; i < graph->values.count; i++) constants += lw_is_constant(graph, (lw_value)i);
  put_u32(e, constants);
  for (lw_value value = 0; value < (lw_value)graph->values.count; value++)
    if (lw_is_constant(graph, value)) define(e, value);
}

static void put_node(encoder *e, const lw_node *node) {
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
}

static void put_nodes(encoder *e) {
  put_u32(e, e->graph->nodes.count);
  for (size_t i = 0; i < e->graph->nodes.count; i++) put_node(e, e->graph->nodes.at[i]);
}

static void put_updates(encoder *e) {
  for (size_t i = 0; i < e->graph->states.count; i++)
    put_value(e, lw_info(e->graph, e->graph->states.at[i])->update);
}

static void put_outputs(encoder *e) {
  put_u32(e, e->graph->outputs.count);
  for (size_t i = 0; i < e->graph->outputs.count; i++) put_value(e, e->graph->outputs.at[i]);
}

static void put_section(encoder *e, const char *tag, void (*put_content)(encoder *)) {
  lw_section_header header = {.needed = 1};
  const size_t start = e->bytes.count;
  put(e, &header, sizeof header);
  put_content(e);
  if (e->no_memory) return;
  memcpy(header.tag, tag, strlen(tag) + 1);
  header.bytes = e->bytes.count - start - sizeof header;
  memcpy(e->bytes.at + start, &header, sizeof header);
}

static lw_status encode_structure(encoder *e, lw_error *error) {
  for (lw_value value = 0; value < (lw_value)e->graph->values.count; value++)
    if (constant_of(e, value)) LW_TRY(find_blob(e, value, error));
  put_section(e, "sizes", put_sizes);
  put_section(e, "guards", put_guards);
  put_section(e, "blobs", put_blobs);
  put_section(e, "inputs", put_inputs);
  put_section(e, "constants", put_constants);
  put_section(e, "states", put_states);
  put_section(e, "nodes", put_nodes);
  put_section(e, "updates", put_updates);
  put_section(e, "outputs", put_outputs);
  return e->no_memory ? lw_no_memory(error) : LW_OK;
}

static lw_status written(bool success, lw_error *error) {
  return success ? LW_OK : lw_fail(error, LW_IO, "the graph could not be written");
}

static lw_status write_blob(const encoder *e, blob item, size_t *end, lw_error *error) {
  static const char padding[64];
  const lw_writer *writer = e->writer;
  const lw_constant *constant = constant_of(e, item.value);
  const void *data;
  LW_TRY(lw_graph_acquire(e->graph, item.value, &data, error));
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
  lw_graph_release(e->graph, item.value, data);
  return written(success, error);
}

static lw_status write_all(const encoder *e, lw_error *error) {
  const lw_writer *writer = e->writer;
  size_t end = sizeof(lw_header) + e->bytes.count;
  lw_header header = {.version = LW_FORMAT_VERSION,
                      .total_bytes = end,
                      .structure_bytes = e->bytes.count,
                      .structure_key = lw_key_of(e->bytes.at, e->bytes.count)};
  memcpy(header.magic, LW_MAGIC, sizeof header.magic);
  for (size_t i = 0; i < e->blobs.count; i++) {
    const size_t bytes = constant_of(e, e->blobs.at[i].value)->bytes;
    if (e->blobs.at[i].kind == LW_BLOB_EMBEDDED)
      header.total_bytes = lw_blob_start(header.total_bytes, bytes) + bytes;
  }
  LW_TRY(written(writer->write(writer->user, &header, sizeof header) &&
                     writer->write(writer->user, e->bytes.at, e->bytes.count),
                 error));
  for (size_t i = 0; i < e->blobs.count; i++)
    if (e->blobs.at[i].kind != LW_BLOB_ZEROS) LW_TRY(write_blob(e, e->blobs.at[i], &end, error));
  return LW_OK;
}

lw_status lw_graph_write(const lw_graph *graph, const lw_writer *writer, lw_error *error) {
  encoder e = {.graph = graph,
               .writer = writer,
               .blob_of = calloc(graph->values.count + 1, sizeof(int32_t)),
               .numbers = calloc(graph->values.count + 1, sizeof(lw_value))};
  lw_status status = e.blob_of && e.numbers && lw_lookup_init(&e.blobs_by_key, graph->values.count)
                         ? encode_structure(&e, error)
                         : lw_no_memory(error);
  if (status == LW_OK) status = write_all(&e, error);
  free(e.bytes.at);
  free(e.blobs.at);
  free(e.blob_of);
  free(e.numbers);
  lw_lookup_free(&e.blobs_by_key);
  return status;
}
