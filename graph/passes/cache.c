// Follows each state to its readers, and changes the types along the way.
#include "graph/passes/cache.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/cache.h"
#include "base/text.h"
#include "graph/ops/ops.h"

enum { KEY = 1, VALUE };
enum { SEQUENCES, HEADS, SLOTS };
enum {
  LEAST_REWIND = 512, // tokens; it also gives a prefill and a decode model rings of one size
  SHARED_CHECKS = 8,
};

typedef struct cache {
  lw_value_info *state;
  struct cache *partner; // the values of these keys, or the reverse
  const char *why_kept;  // as declared, or NULL
  const lw_node *culprit;
  lw_node *write; // the cache_write of the state itself
  bool irregular; // something but that and cache_attention of its result takes the state
  bool needs_all; // some reader may see any position
  int64_t window; // the widest
  lw_dtype dtype; // as it will be stored
  lw_size batch;
  int64_t context; // zero if it is not sized
  int64_t slots;
} cache;

typedef struct fitter {
  lw_graph *graph;
  lw_kv_cache type;
  int64_t context;
  cache *caches;                        // by state
  cache **holders;                      // by value, of those that there were at first
  const lw_node *checks[SHARED_CHECKS]; // the latest
  lw_value checked[SHARED_CHECKS];      // the positions that they take
  size_t check_count;
  lw_error *error;
} fitter;

static cache *holder(const fitter *f, lw_value value) {
  return value == LW_NO_VALUE ? NULL : f->holders[value];
}

static void keep(cache *c, const char *why, const lw_node *culprit) {
  if (!c || c->why_kept) return;
  c->why_kept = why;
  c->culprit = culprit;
}

static bool attends(const lw_node *node) {
  return node->op == LW_OP_ATTENTION || node->op == LW_OP_CACHE_ATTENTION;
}

static bool writes_rows(const lw_node *node) {
  return node->op == LW_OP_INDEX_PUT || node->op == LW_OP_CACHE_WRITE;
}

// Whether the node only moves or replaces whole rows of its first input.
static bool keeps_rows(const lw_graph *graph, const lw_node *node) {
  const lw_type *from = lw_type_of(graph, node->inputs[0]);
  const lw_type *to = lw_type_of(graph, node->outputs[0]);
  const int32_t last = from->rank - 1;
  if (last < 0 || to->rank == 0 || lw_dim_from_end(to, 1) != from->dims[last]) return false;
  switch (node->op) {
  case LW_OP_PERMUTE:
    return node->attrs.order.at[last] == last;
  case LW_OP_SLICE:
    return node->attrs.axis != last;
  case LW_OP_INDEX_PUT: {
    const lw_type *rows = lw_type_of(graph, node->inputs[1]);
    return node->attrs.fn == LW_PUT_REPLACE && node->attrs.axis + node->input_count - 2 <= last &&
           rows->rank > 0 && lw_dim_from_end(rows, 1) == from->dims[last];
  }
  default:
    return node->op == LW_OP_RESHAPE || node->op == LW_OP_BROADCAST ||
           node->op == LW_OP_CACHE_WRITE;
  }
}

static void note_reader(const fitter *f, const lw_node *node, int32_t input, cache *c) {
  cache *other = holder(f, node->inputs[KEY + VALUE - input]);
  if (!other || (c->partner && c->partner != other))
    keep(c, "its keys and values do not come from one pair of states", NULL);
  c->partner = other;
  if (node->op != LW_OP_CACHE_ATTENTION || !c->write ||
      node->inputs[input] != c->write->outputs[0]) {
    c->irregular = true;
    return;
  }
  const lw_value read = node->inputs[LW_ATTEND_POSITIONS];
  const lw_value written = c->write->inputs[LW_WRITE_POSITIONS];
  c->needs_all |= !node->attrs.attention.window ||
                  (read != written && lw_behind(f->graph, read, LW_OP_SLICE) != written);
  c->window = LW_MAX(c->window, node->attrs.attention.window);
}

static void follow(const fitter *f, lw_node *node) {
  for (int32_t i = 0; i < node->input_count; i++) {
    cache *c = holder(f, node->inputs[i]);
    if (!c) continue;
    if (attends(node) && (i == KEY || i == VALUE)) {
      note_reader(f, node, i, c);
    } else if (i == 0 && keeps_rows(f->graph, node)) {
      f->holders[node->outputs[0]] = c;
      if (node->op == LW_OP_CACHE_WRITE && !c->write &&
          lw_info(f->graph, node->inputs[0]) == c->state)
        c->write = node;
      else
        c->irregular = true;
    } else {
      keep(c, "it is also read by", node);
    }
  }
}

static void find_caches(const fitter *f) {
  const lw_graph *graph = f->graph;
  for (size_t i = 0; i < graph->states.count; i++) {
    lw_value_info *state = lw_info(graph, graph->states.at[i]);
    f->caches[i] = (cache){.state = state, .dtype = state->type.dtype};
    f->holders[graph->states.at[i]] = &f->caches[i];
  }
  for (size_t i = 0; i < graph->nodes.count; i++) follow(f, graph->nodes.at[i]);
  for (size_t i = 0; i < graph->outputs.count; i++)
    keep(holder(f, graph->outputs.at[i]), "it is an output too", NULL);
  for (cache *c = f->caches; c < f->caches + graph->states.count; c++) {
    cache *next = holder(f, c->state->update);
    c->irregular |= !c->write || c->state->update != c->write->outputs[0];
    if (next != c) {
      keep(c, "it is not updated by writing rows at positions", NULL);
      keep(next, "it is copied to another state", NULL);
    }
    const lw_constant *initial = c->state->constant;
    const bool matters = c->partner && !c->why_kept && (f->type || !c->irregular);
    if (matters && initial->residence != LW_ZEROS &&
        !(initial->data && lw_all_zero(initial->data, initial->bytes)))
      keep(c, "it does not start as zeros", NULL);
  }
}

static bool is_free(const cache *c) { return c->partner && !c->why_kept && !c->partner->why_kept; }

static lw_dtype stored_type(lw_kv_cache type, lw_dtype declared) {
  if (type == LW_KV_CACHE_INT8 && lw_computes_in_f32(declared)) return LW_I8;
  return type == LW_KV_CACHE_FP16 && declared == LW_F32 ? LW_F16 : declared;
}

// A state must have its shape before the first step.
static bool is_known_from_inputs(const lw_sizes *sizes, lw_size size) {
  if (lw_size_is_fixed(size) || lw_size_is(sizes, size, LW_SIZE_SYMBOL)) return true;
  for (size_t i = 0; i <= lw_size_index(size); i++)
    if (sizes->expressions.at[i].op == LW_SIZE_DATA) return false;
  return true;
}

static const lw_size *written_dims(const fitter *f, const cache *c) {
  return lw_type_of(f->graph, c->write->inputs[LW_WRITE_ROWS])->dims;
}

static void choose(const fitter *f, cache *c) {
  if (!is_free(c)) return;
  const lw_sizes *sizes = &f->graph->sizes;
  const lw_size *declared = c->state->type.dims;
  c->dtype = stored_type(f->type, c->dtype);
  if (c->irregular || c->partner->irregular) return;
  const lw_size *rows = written_dims(f, c);
  const bool follows = declared[SEQUENCES] == 1 && is_known_from_inputs(sizes, rows[0]);
  c->batch = follows ? rows[0] : declared[SEQUENCES];
  c->slots = c->context = f->context ? f->context : declared[SLOTS];
  if (c->needs_all || c->partner->needs_all) return;
  const int64_t most =
      LW_MAX(lw_size_max(sizes, rows[1]), lw_size_max(sizes, written_dims(f, c->partner)[1]));
  const size_t ring = lw_round_up((size_t)(c->window + LW_MAX(most, LEAST_REWIND)), LW_RING_UNIT);
  c->slots = LW_MIN(c->context, (int64_t)ring);
}

static void retype(const cache *c, lw_type *type) {
  type->dtype = c->dtype;
  type->dims[type->rank - 1] = lw_cache_row_length(c->dtype, type->dims[type->rank - 1]);
  if (!c->context) return;
  type->dims[SEQUENCES] = c->batch;
  type->dims[SLOTS] = c->slots;
}

static bool changes(const cache *c, lw_dtype declared) {
  return c && (c->dtype != declared || c->context);
}

static lw_status retype_state(const fitter *f, const cache *c) {
  lw_type *type = &c->state->type;
  if (!changes(c, type->dtype)) return LW_OK;
  retype(c, type);
  double count = 1; // of one sequence, if the batch varies
  for (int32_t axis = 0; axis < type->rank; axis++)
    if (lw_size_is_fixed(type->dims[axis])) count *= (double)type->dims[axis];
  if (count > (double)LW_MAX_ELEMENTS)
    return lw_fail(f->error, LW_UNSUPPORTED,
                   "state '%s' would have more than %" PRId64 " elements; choose a smaller context",
                   c->state->name, LW_MAX_ELEMENTS);
  c->state->constant =
      lw_graph_hold(f->graph, lw_constant_zeros(lw_dtype_bytes(type->dtype, (size_t)count)));
  return c->state->constant ? LW_OK : lw_no_memory(f->error);
}

static lw_status add_held_state(const fitter *f, const cache *c, lw_value *state) {
  const lw_type type = {LW_I64, 1, {LW_HELD_FIELDS}};
  lw_constant *zeros = lw_graph_hold(f->graph, lw_constant_zeros(sizeof(int64_t[LW_HELD_FIELDS])));
  LW_TRY(lw_graph_add_held(f->graph, &type, zeros, state, f->error));
  char buffer[LW_MAX_NAME];
  lw_text name = lw_text_in(buffer, sizeof buffer);
  if (*c->state->name) lw_text_add(&name, "positions of %s", c->state->name);
  return lw_graph_add_state(f->graph, buffer, *state, state, f->error);
}

// Has the write take its positions from a cache_check, which caches of one size share.
static lw_status check_positions(fitter *f, const cache *c, lw_node *write) {
  const lw_attrs attrs = {.held = {c->context, c->slots, c->slots < c->context ? c->window : 0}};
  lw_value *positions = &write->inputs[LW_WRITE_POSITIONS];
  for (size_t i = 0; i < LW_MIN(f->check_count, SHARED_CHECKS); i++) {
    if (f->checked[i] != *positions ||
        !lw_attrs_equal(LW_OP_CACHE_CHECK, &f->checks[i]->attrs, &attrs))
      continue;
    *positions = f->checks[i]->outputs[1];
    return LW_OK;
  }
  lw_value inputs[] = {LW_NO_VALUE, *positions};
  lw_node *check;
  LW_TRY(add_held_state(f, c, &inputs[0]));
  LW_TRY(lw_graph_make_node(f->graph, LW_OP_CACHE_CHECK, write->name, inputs, 2, &attrs, &check,
                            f->error));
  lw_info(f->graph, inputs[0])->update = check->outputs[0];
  f->checks[f->check_count % SHARED_CHECKS] = check;
  f->checked[f->check_count++ % SHARED_CHECKS] = *positions;
  *positions = check->outputs[1];
  return lw_graph_append(f->graph, check, f->error);
}

static lw_status encode_rows(const fitter *f, const cache *c, lw_node *write) {
  lw_node *rows;
  LW_TRY(lw_graph_make_node(f->graph, LW_OP_CACHE_ROWS, write->name, &write->inputs[1], 1,
                            &(lw_attrs){.dtype = c->dtype}, &rows, f->error));
  write->inputs[1] = rows->outputs[0];
  return lw_graph_append(f->graph, rows, f->error);
}

static lw_status refit(fitter *f, lw_node *node) {
  const cache *c = holder(f, node->outputs[0]);
  lw_type *type = &lw_info(f->graph, node->outputs[0])->type;
  if (changes(c, type->dtype)) {
    if (c->context) LW_TRY(check_positions(f, c, node));
    if (writes_rows(node) && c->dtype != type->dtype) LW_TRY(encode_rows(f, c, node));
    retype(c, type);
    if (node->op == LW_OP_RESHAPE || node->op == LW_OP_BROADCAST)
      node->attrs.shape.at[type->rank - 1] = type->dims[type->rank - 1];
  }
  if (node->op == LW_OP_CACHE_ATTENTION) c = holder(f, node->inputs[KEY]);
  if (c && c->slots < c->context) node->attrs.attention.ring = true;
  return lw_graph_append(f->graph, node, f->error);
}

static void tell_why(const cache *c, lw_text *text) {
  if (c && !c->why_kept) c = c->partner;
  lw_text_add(text, "%s", c ? c->why_kept : "its keys are not a state that is written by position");
  if (c && c->culprit)
    lw_text_add(text, " %s '%s'", lw_ops[c->culprit->op]->name, c->culprit->name);
}

static void describe(const fitter *f, const lw_node *reader, lw_text *text) {
  const cache *c = holder(f, reader->inputs[KEY]);
  const lw_dtype dtype = lw_dtype_of(f->graph, reader->inputs[KEY]);
  if (!c || !is_free(c)) {
    if (!f->type && !f->context && reader->op != LW_OP_CACHE_ATTENTION) return;
    lw_text_add(text, "as declared: ");
    tell_why(c, text);
    return;
  }
  lw_text_add(text, "%s", lw_dtype_name(dtype));
  if (f->type && dtype != (f->type == LW_KV_CACHE_INT8 ? LW_I8 : LW_F16))
    lw_text_add(text, ", which kv_cache leaves as it is");
  if (c->context) lw_text_add(text, ", for %" PRId64 " tokens", c->context);
  if (c->slots < c->context) lw_text_add(text, " in a ring of %" PRId64, c->slots);
  if (f->context && !c->context)
    lw_text_add(text, ", of its declared length: the graph depends on that");
}

static lw_status add_note(const fitter *f, const lw_node *reader, lw_cache_notes *notes) {
  char buffer[256];
  lw_text text = lw_text_in(buffer, sizeof buffer);
  describe(f, reader, &text);
  if (!*buffer) return LW_OK;
  const lw_cache_note note = {reader, lw_graph_name(f->graph, buffer)};
  return note.text && LW_EXTEND(*notes, &note, 1) ? LW_OK : lw_no_memory(f->error);
}

static lw_status fit(fitter *f, lw_node *const *nodes, size_t count, lw_cache_notes *notes) {
  const size_t states = f->graph->states.count;
  for (size_t i = 0; i < states; i++) choose(f, &f->caches[i]);
  for (size_t i = 0; i < states; i++) LW_TRY(retype_state(f, &f->caches[i]));
  for (size_t i = 0; i < count; i++) {
    LW_TRY(refit(f, nodes[i]));
    if (attends(nodes[i])) LW_TRY(add_note(f, nodes[i], notes));
  }
  return lw_graph_prune(f->graph, f->error);
}

lw_status lw_fit_caches(lw_graph *graph, lw_kv_cache type, int64_t context, lw_cache_notes *notes,
                        lw_error *error) {
  if (!graph->states.count && !type && !context) return LW_OK;
  fitter f = {.graph = graph,
              .type = type,
              .context = context,
              .caches = calloc(graph->states.count + 1, sizeof(cache)),
              .holders = (cache **)calloc(graph->values.count + 1, sizeof(cache *)),
              .error = error};
  lw_status status = f.caches && f.holders ? LW_OK : lw_no_memory(error);
  if (status == LW_OK) {
    find_caches(&f);
    lw_node **nodes = graph->nodes.at;
    const size_t count = graph->nodes.count;
    graph->nodes.at = NULL;
    graph->nodes.count = graph->nodes.capacity = 0;
    status = fit(&f, nodes, count, notes);
    free((void *)nodes);
  }
  free(f.caches);
  free((void *)f.holders);
  return status;
}
