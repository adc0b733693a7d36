// Rewrites a stream: choose the rows, gather them, run on those, and scatter what is read.
#include "graph/passes/padding.h"

#include <float.h>
#include <stdlib.h>

#include "base/packed.h"
#include "graph/passes/rewrite_state.h"
#include "graph/passes/stream.h"

enum { MAX_STREAMS = 8 };

// What stands for one of the graph's former values. Each is LW_NO_VALUE until it is needed.
typedef struct forms {
  lw_value padded, packed;
  lw_value shown; // padded, with zeros at every hidden position
} forms;

typedef struct packer {
  const lw_stream *stream;
  lw_rewriter rewriter;
  forms *forms;  // by value
  lw_size count; // of packed rows
  lw_value spans;
  lw_value places;  // int64 [count, 2]: each packed row's sequence and position
  lw_value visible; // bool [B, S]: the positions that self-attention sees
} packer;

static const lw_type *type_of(const packer *p, lw_value value) {
  static const lw_type none;
  return value < 0 ? &none : lw_type_of(p->stream->graph, value);
}

static lw_value emit_second(const packer *p, lw_value first) {
  return first < 0 ? LW_FAILED : lw_info(p->stream->graph, first)->producer->outputs[1];
}

// Zeros, or else true.
static lw_value emit_filled(packer *p, const lw_type *type, bool with_true) {
  const size_t bytes = lw_dtype_size(type->dtype);
  void *buffer = lw_buffer_allocate(bytes);
  if (buffer) memset(buffer, with_true, bytes);
  const lw_value scalar = lw_emit_constant(&p->rewriter, &(lw_type){.dtype = type->dtype}, buffer);
  return lw_emit_broadcast(&p->rewriter, scalar, type);
}

// The type with other dims for its first `axes`. One that outgrows the limit on ranks is cut, and
// then fails shape inference.
static lw_type with_rows(const lw_type *type, int32_t axes, int32_t count, const lw_size *dims) {
  lw_type result = {.dtype = type->dtype};
  for (int32_t axis = 0; axis < count; axis++) result.dims[result.rank++] = dims[axis];
  for (int32_t axis = axes; axis < type->rank && result.rank < LW_MAX_RANK; axis++)
    result.dims[result.rank++] = type->dims[axis];
  return result;
}

static lw_type packed_type(const packer *p, const lw_type *type, int32_t axes) {
  return with_rows(type, axes, axes, (const lw_size[]){1, p->count} + 2 - axes);
}

static lw_type padded_type(const packer *p, const lw_type *type, int32_t axes) {
  return with_rows(type, axes, 2, (const lw_size[]){p->stream->batch, p->stream->length});
}

static lw_value emit_as(packer *p, lw_value x, lw_type type) {
  return lw_emit_reshape(&p->rewriter, x, type.rank, type.dims);
}

// Choosing the rows.

// The entries that hide a key. Those near the type's lowest value surely outweigh any score. With
// the option, so do the -10,000 and -1e9 of older models.
static double floor_of(const packer *p, lw_dtype dtype) {
  if (p->stream->zeroes_outputs) return -9000;
  return dtype == LW_F16 ? -65504.0 / 2 : -FLT_MAX / 2.0;
}

static lw_value emit_mask(packer *p, const lw_node *attention) {
  return lw_emit_with_rank(&p->rewriter, attention->inputs[LW_MASK], 4);
}

static lw_attrs attention_attrs(const packer *p, const lw_node *node) {
  lw_attrs attrs = node->attrs;
  attrs.attention.packed_queries = p->stream->roles[node->index] == LW_ROLE_PACKED;
  return attrs;
}

static lw_value emit_seen_keys(packer *p, const lw_node *node) {
  lw_attrs attrs = attention_attrs(p, node);
  attrs.attention.floor = floor_of(p, type_of(p, node->inputs[LW_MASK])->dtype);
  attrs.attention.empty_is_nan &= !p->stream->zeroes_outputs;
  const lw_value mask = emit_mask(p, node);
  return lw_emit(&p->rewriter, LW_OP_SEEN_KEYS, &mask, 1, &attrs);
}

// From bool [b, s, ...] to [b, s].
static lw_value emit_any_in_row(packer *p, lw_value flags) {
  const lw_type *type = type_of(p, flags);
  lw_attrs attrs = {.fn = LW_REDUCE_MAX};
  for (int32_t axis = 2; axis < type->rank; axis++)
    if (type->dims[axis] != 1) attrs.reduce.axes.at[attrs.reduce.axes.count++] = axis;
  if (attrs.reduce.axes.count) flags = lw_emit(&p->rewriter, LW_OP_REDUCE, &flags, 1, &attrs);
  return lw_emit_reshape(&p->rewriter, flags, 2, type->dims);
}

static lw_value emit_unrepeated(packer *p, lw_value x, int32_t rank) {
  return lw_emit_with_rank(&p->rewriter, lw_behind(p->stream->graph, x, LW_OP_BROADCAST), rank);
}

// Writes true where the node, an index or a gather, reads.
static lw_value emit_indexed_rows(packer *p, const lw_node *node) {
  const lw_type rows = padded_type(p, &(lw_type){.dtype = LW_BOOL}, 0);
  const lw_type *x = type_of(p, node->inputs[0]);
  if (node->op == LW_OP_INDEX) {
    const lw_type marks = {
        LW_BOOL, p->stream->values[node->inputs[0]].row_axes, {x->dims[0], x->dims[1]}};
    const lw_value inputs[] = {emit_filled(p, &marks, false),
                               emit_filled(p, &(lw_type){.dtype = LW_BOOL}, true), node->inputs[1],
                               node->inputs[node->input_count - 1]};
    return emit_as(
        p,
        lw_emit(&p->rewriter, LW_OP_INDEX_PUT, inputs, (size_t)node->input_count + 1, &node->attrs),
        rows);
  }
  const lw_value distinct = emit_unrepeated(p, node->inputs[1], x->rank);
  lw_type places = with_rows(type_of(p, distinct), 2, 2, type_of(p, node->inputs[1])->dims);
  places.dtype = LW_BOOL;
  const lw_type marks = padded_type(p, &places, 2);
  const lw_value inputs[] = {emit_filled(p, &marks, false), emit_filled(p, &places, true),
                             lw_emit_broadcast(&p->rewriter, distinct, &places)};
  return emit_any_in_row(p, lw_emit(&p->rewriter, LW_OP_SCATTER, inputs, 3, &node->attrs));
}

// The rows of an input that the node reads, as bools that broadcast to [B, S].
static lw_value emit_selected_rows(packer *p, const lw_node *node, int32_t input) {
  lw_rewriter *rewriter = &p->rewriter;
  const int32_t rank = type_of(p, node->inputs[input])->rank;
  switch (node->op) {
  case LW_OP_SLICE: {
    const lw_value all =
        lw_emit(rewriter, LW_OP_IOTA, NULL, 0, &(lw_attrs){.size = p->stream->length});
    const lw_value one =
        lw_emit(rewriter, LW_OP_SIZE, NULL, 0, &(lw_attrs){.size = node->attrs.slice.start});
    return lw_emit_binary(rewriter, LW_BINARY_EQ, all, one);
  }
  case LW_OP_BINARY:
    return emit_any_in_row(
        p, lw_emit_cast(rewriter, emit_unrepeated(p, node->inputs[!input], rank), LW_BOOL));
  case LW_OP_WHERE: {
    const lw_value condition = emit_unrepeated(p, node->inputs[0], rank);
    return emit_any_in_row(p, input == 1 ? condition
                                         : lw_emit_unary(rewriter, LW_UNARY_NOT, condition));
  }
  case LW_OP_MATMUL:
    return emit_any_in_row(
        p, lw_emit_transpose(rewriter, lw_emit_cast(rewriter, node->inputs[0], LW_BOOL)));
  default:
    return emit_indexed_rows(p, node);
  }
}

// The union of some flags, of which the layers repeat a few.
typedef struct flag_union {
  lw_value all;
  lw_value terms[8];
  size_t count;
} flag_union;

static void add_flags(packer *p, flag_union *u, lw_value flags) {
  for (size_t i = 0; i < LW_MIN(u->count, LW_COUNT_OF(u->terms)); i++)
    if (u->terms[i] == flags) return;
  u->all = u->count ? lw_emit_binary(&p->rewriter, LW_BINARY_OR, u->all, flags) : flags;
  u->terms[u->count++ % LW_COUNT_OF(u->terms)] = flags;
}

// A row is needed if something reads it, or some query sees it.
static lw_value emit_spans(packer *p, lw_node *const *nodes, size_t count) {
  const lw_stream *s = p->stream;
  flag_union wanted = {0}, visible = {0}, blind = {0};
  for (size_t i = 0; i < count; i++) {
    const lw_node *node = nodes[i];
    if (s->roles[i] == LW_ROLE_PACKED && node->op == LW_OP_ATTENTION) {
      const lw_value seen = emit_seen_keys(p, node);
      add_flags(p, &visible, seen);
      add_flags(p, &blind, emit_second(p, seen));
    }
    if (s->roles[i] == LW_ROLE_QUERIES) add_flags(p, &wanted, emit_seen_keys(p, node));
    for (int32_t k = 0; k < node->input_count && s->roles[i] == LW_ROLE_SELECTS; k++)
      if (s->values[node->inputs[k]].packed) add_flags(p, &wanted, emit_selected_rows(p, node, k));
  }
  add_flags(p, &wanted, p->visible = visible.all);
  const lw_type rows = padded_type(p, &(lw_type){0}, 0);
  const lw_value inputs[] = {lw_emit_broadcast(&p->rewriter, wanted.all, &rows),
                             lw_emit_broadcast(&p->rewriter, blind.all, &rows)};
  return lw_emit(&p->rewriter, LW_OP_ROW_SPANS, inputs, 2, NULL);
}

static bool choose_rows(packer *p, lw_node *const *nodes, size_t count) {
  lw_rewriter *rewriter = &p->rewriter;
  p->spans = emit_spans(p, nodes, count);
  p->count = lw_size_apply(&rewriter->graph->sizes, LW_SIZE_DATA, 0, p->stream->rows);
  const lw_value lengths = lw_emit_slice(rewriter, p->spans, 1, LW_SPAN_LENGTH, 1, 1);
  const lw_attrs sum = {.fn = LW_REDUCE_SUM, .reduce.axes = {1, {0}}}, size = {.size = p->count};
  const lw_value total =
      lw_emit_with_rank(rewriter, lw_emit(rewriter, LW_OP_REDUCE, &lengths, 1, &sum), 0);
  if (lw_emit(rewriter, LW_OP_SET_SIZE, &total, 1, &size) < 0) return false;
  const lw_value inside = emit_second(p, p->spans);
  p->places = lw_emit(rewriter, LW_OP_NONZERO, &inside, 1, &size);
  return p->places >= 0;
}

// Moving between the forms.

// The sequence (0) or the position (1) of each packed row.
static lw_value emit_places(packer *p, int64_t which, int32_t axes) {
  return emit_as(p, lw_emit_slice(&p->rewriter, p->places, 1, which, 1, 1),
                 packed_type(p, &(lw_type){0}, axes));
}

// `x` broadcasts along its first `axes` to the stream's rows.
static lw_value emit_packing(packer *p, lw_value x, int32_t axes) {
  const lw_type padded = padded_type(p, type_of(p, x), axes);
  x = axes == 2 ? lw_emit_broadcast(&p->rewriter, x, &padded) : emit_as(p, x, padded);
  const lw_value inputs[] = {x, emit_places(p, 0, axes), emit_places(p, 1, axes)};
  return lw_emit(&p->rewriter, LW_OP_INDEX, inputs, 3, NULL);
}

static lw_value emit_unpacking(packer *p, lw_value packed, lw_value like) {
  const int32_t axes = p->stream->values[like].row_axes;
  const lw_type padded = padded_type(p, type_of(p, like), axes);
  const lw_value inputs[] = {emit_filled(p, &padded, false), packed, emit_places(p, 0, axes),
                             emit_places(p, 1, axes)};
  return emit_as(p, lw_emit(&p->rewriter, LW_OP_INDEX_PUT, inputs, 4, NULL), *type_of(p, like));
}

static lw_value padded_form(packer *p, lw_value value) {
  if (value == LW_NO_VALUE) return value;
  forms *f = &p->forms[value];
  if (f->padded == LW_NO_VALUE) f->padded = emit_unpacking(p, f->packed, value);
  return f->padded;
}

// A span may hold hidden positions: holes in a mask, or rows that something else reads.
static lw_value shown_form(packer *p, lw_value value) {
  const lw_stream_value *notes = &p->stream->values[value];
  if (!notes->packed) return p->forms[value].padded;
  forms *f = &p->forms[value];
  if (f->shown != LW_NO_VALUE) return f->shown;
  const lw_type *type = type_of(p, f->packed);
  lw_type column = *type;
  for (int32_t axis = notes->row_axes; axis < column.rank; axis++) column.dims[axis] = 1;
  const lw_value inputs[] = {emit_as(p, emit_packing(p, p->visible, 2), column), f->packed,
                             emit_filled(p, &(lw_type){.dtype = type->dtype}, false)};
  return f->shown = emit_unpacking(p, lw_emit(&p->rewriter, LW_OP_WHERE, inputs, 3, NULL), value);
}

// As an operand for packed rows of that rank. Repeats are merged, so each is gathered once.
static lw_value packed_form(packer *p, lw_value value, int32_t rank, int32_t axes) {
  const forms *f = &p->forms[value];
  if (f->packed != LW_NO_VALUE) return f->packed;
  if (lw_is_same_for_rows(type_of(p, value), rank, axes)) return f->padded;
  return emit_packing(p, lw_emit_with_rank(&p->rewriter, f->padded, rank), axes);
}

// Rebuilding the nodes.

static lw_value emit_packed_attention(packer *p, const lw_node *node) {
  const lw_attrs attrs = attention_attrs(p, node);
  const lw_value query = node->inputs[LW_QUERY];
  lw_value inputs[] = {attrs.attention.packed_queries ? packed_form(p, query, 4, 2)
                                                      : padded_form(p, query),
                       packed_form(p, node->inputs[LW_KEY], 4, 2),
                       packed_form(p, node->inputs[LW_VALUE], 4, 2), emit_mask(p, node), p->spans};
  const lw_node like = {.op = LW_OP_PACKED_ATTENTION,
                        .name = node->name,
                        .merged = node->merged,
                        .input_count = 5,
                        .attrs = attrs};
  return lw_emit_like(&p->rewriter, &like, inputs);
}

// Restates a node's attributes for packed rows.
static void pack_attrs(const packer *p, lw_node *node) {
  const lw_stream *s = p->stream;
  if (node->op == LW_OP_RESHAPE || node->op == LW_OP_BROADCAST) {
    const lw_type type =
        packed_type(p, type_of(p, node->outputs[0]), s->values[node->outputs[0]].row_axes);
    memcpy(node->attrs.shape.at, type.dims, sizeof type.dims);
  } else if (node->op == LW_OP_QUANTIZE || node->op == LW_OP_DEQUANTIZE ||
             node->op == LW_OP_CHOOSE_SCALE) {
    const lw_value scales = node->op == LW_OP_CHOOSE_SCALE ? node->outputs[0] : node->inputs[1];
    for (int32_t axis = 0; axis < s->values[node->inputs[0]].row_axes; axis++)
      node->attrs.quantize.block.at[axis] = s->values[scales].row_axes != 0;
  }
}

static lw_value emit_packed(packer *p, const lw_node *node) {
  if (node->op == LW_OP_ATTENTION) return emit_packed_attention(p, node);
  const lw_value result = node->outputs[0];
  lw_value inputs[LW_MAX_INPUTS];
  for (int32_t k = 0; k < node->input_count; k++) {
    const lw_value input = node->inputs[k];
    inputs[k] =
        lw_follows_rows(node, k)
            ? packed_form(p, input, type_of(p, node->op == LW_OP_INDEX ? input : result)->rank,
                          p->stream->values[result].row_axes)
            : padded_form(p, input);
  }
  lw_node packed = *node;
  pack_attrs(p, &packed);
  return lw_emit_like(&p->rewriter, &packed, inputs);
}

// The node itself, unless its inputs have changed.
static lw_value emit_padded(packer *p, lw_node *node, lw_role role) {
  lw_value inputs[LW_MAX_INPUTS];
  bool same = true;
  for (int32_t k = 0; k < node->input_count; k++) {
    inputs[k] =
        role == LW_ROLE_SHOWS ? shown_form(p, node->inputs[k]) : padded_form(p, node->inputs[k]);
    same &= inputs[k] == node->inputs[k];
  }
  if (!same) return lw_emit_like(&p->rewriter, node, inputs);
  const lw_status status = lw_graph_append(p->rewriter.graph, node, NULL);
  p->rewriter.state->no_memory |= status == LW_NO_MEMORY;
  return status == LW_OK ? node->outputs[0] : LW_FAILED;
}

static bool rebuild_node(packer *p, lw_node *node) {
  const lw_role role = p->stream->roles[node->index];
  const bool reads_packed =
      role == LW_ROLE_PACKED || role == LW_ROLE_QUERIES || role == LW_ROLE_MEASURES;
  lw_value result = reads_packed ? emit_packed(p, node) : emit_padded(p, node, role);
  for (int32_t out = 0; out < node->output_count && result >= 0; out++) {
    if (out) result = lw_info(p->stream->graph, result)->producer->outputs[out];
    forms *f = &p->forms[node->outputs[out]];
    f->packed = role == LW_ROLE_PACKED ? result : LW_NO_VALUE;
    f->padded = role == LW_ROLE_PACKED ? LW_NO_VALUE : result;
  }
  return result >= 0;
}

// Changes nothing but the graph's nodes, unless it succeeds.
static bool rebuild(packer *p, lw_node *const *nodes, size_t count) {
  lw_graph *graph = p->rewriter.graph;
  const lw_role *roles = p->stream->roles;
  for (size_t i = 0; i < graph->values.count; i++)
    p->forms[i] = (forms){(lw_value)i, LW_NO_VALUE, LW_NO_VALUE};
  for (size_t i = 0; i < count; i++)
    if (roles[i] == LW_ROLE_EARLY && !rebuild_node(p, nodes[i])) return false;
  if (!choose_rows(p, nodes, count)) return false;
  for (size_t i = 0; i < count; i++)
    if (roles[i] != LW_ROLE_EARLY && !rebuild_node(p, nodes[i])) return false;
  for (size_t i = 0; i < graph->outputs.count; i++)
    if (shown_form(p, graph->outputs.at[i]) < 0) return false;
  for (size_t i = 0; i < graph->outputs.count; i++)
    graph->outputs.at[i] = shown_form(p, graph->outputs.at[i]);
  for (size_t i = 0; i < graph->states.count; i++) {
    lw_value *update = &lw_info(graph, graph->states.at[i])->update;
    *update = padded_form(p, *update);
  }
  return true;
}

// If the result would pass one of the graph's limits, the graph stays as it was.
static lw_status pack_stream(const lw_stream *stream, bool *packed, lw_error *error) {
  static lw_rewrite *const rewrites[] = {lw_rewrite_views, lw_rewrite_arithmetic, NULL};
  lw_graph *graph = stream->graph;
  const lw_graph before = *graph;
  // With no work allowed, nothing is folded.
  lw_rewrite_state state = {.rewrites = rewrites, .name = "padding", .fuel = LW_MAX_NODES};
  packer p = {.stream = stream,
              .rewriter = {graph, &state},
              .forms = calloc(graph->values.count, sizeof(forms))};
  graph->nodes.at = NULL;
  graph->nodes.count = graph->nodes.capacity = 0;
  state.no_memory = !p.forms || !lw_lookup_init(&state.nodes, before.nodes.count) ||
                    !lw_lookup_init(&state.constants, 16);
  *packed = !state.no_memory && rebuild(&p, before.nodes.at, before.nodes.count);
  free((void *)(*packed ? before.nodes.at : graph->nodes.at));
  if (!*packed) {
    graph->nodes = before.nodes;
    graph->sizes.expressions.count = before.sizes.expressions.count;
    graph->sizes.guards.count = before.sizes.guards.count;
    graph->sizes.status = LW_OK;
  }
  lw_lookup_free(&state.nodes);
  lw_lookup_free(&state.constants);
  free(p.forms);
  return state.no_memory ? lw_no_memory(error) : lw_graph_prune(graph, error);
}

static bool packs_attention(const lw_stream *s) {
  for (size_t i = 0; i < s->graph->nodes.count; i++)
    if (s->roles[i] == LW_ROLE_PACKED && s->graph->nodes.at[i]->op == LW_OP_ATTENTION) return true;
  return false;
}

static void tell_reader(const lw_stream *s, lw_text *why_not) {
  const lw_node *reader = s->values[s->anchor->outputs[0]].reader;
  if (reader)
    lw_text_add(why_not, "%s '%s' may read hidden positions%s", lw_ops[reader->op]->name,
                reader->name,
                !s->zeroes_outputs && lw_measures_range(s->graph, reader)
                    ? "; with skip_padding=1 it would not"
                    : "");
  else if (s->zeroes_outputs)
    lw_text_add(why_not, "a state keeps hidden positions");
  else
    lw_text_add(why_not, "hidden positions are returned; skip_padding=1 would make them zero");
}

// Packs the first stream that allows it, trying at most `*tries`. `tried` is by node.
static lw_status pack_next(lw_stream *s, bool *tried, int *tries, bool *packed, lw_text *why_not,
                           lw_error *error) {
  const lw_graph *graph = s->graph;
  lw_trace_sources(s);
  for (size_t i = 0; i < graph->nodes.count && *tries > 0; i++) {
    s->anchor = graph->nodes.at[i];
    if (tried[i] || !lw_may_hide_padding(graph, s->anchor) ||
        !s->values[s->anchor->inputs[LW_MASK]].varies)
      continue;
    --*tries;
    if (lw_find_stream(s)) {
      if (packs_attention(s)) {
        LW_TRY(pack_stream(s, packed, error));
        if (!*packed && !*why_not->at)
          lw_text_add(why_not, "the graph would pass a limit on its size");
        return LW_OK;
      }
      if (!*why_not->at) tell_reader(s, why_not);
      for (size_t k = i; k < graph->nodes.count; k++)
        tried[k] |= lw_is_in_stream(s, graph->nodes.at[k]->outputs[0]);
    }
    lw_trace_sources(s);
  }
  return LW_OK;
}

lw_status lw_skip_padding(lw_graph *graph, bool zeroes_outputs, lw_text *why_not, lw_error *error) {
  bool packed = false;
  for (size_t i = 0; i < graph->nodes.count; i++)
    packed |= lw_may_hide_padding(graph, graph->nodes.at[i]);
  lw_status status = LW_OK;
  for (int tries = MAX_STREAMS; packed && status == LW_OK;) {
    lw_arena arena = {0};
    lw_stream stream = {
        .graph = graph,
        .zeroes_outputs = zeroes_outputs,
        .values = lw_arena_allocate(&arena, graph->values.count, sizeof *stream.values),
        .roles = lw_arena_allocate(&arena, graph->nodes.count, sizeof *stream.roles)};
    bool *tried = lw_arena_allocate(&arena, graph->nodes.count, sizeof *tried);
    packed = false;
    status = stream.values && stream.roles && tried
                 ? pack_next(&stream, tried, &tries, &packed, why_not, error)
                 : lw_no_memory(error);
    lw_arena_free(&arena);
  }
  return status;
}
