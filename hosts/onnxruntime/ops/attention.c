// Attention and rotary embeddings: ONNX's own operators, and Microsoft's.
#include <math.h>

#include "hosts/onnxruntime/translator.h"

// Each tensor is [batch, sequence, heads, size].
typedef struct heads {
  lw_value q, k, v;
  lw_value visible, bias; // bool and float masks, or LW_NO_VALUE
  bool causal;            // query i sees keys 0 to i
} heads;

static lw_value swap_heads(translator *t, lw_value x) { return permute(t, x, LIST(0, 2, 1, 3)); }

// From [batch, sequence, heads * size] or [batch, heads, sequence, size].
static lw_value by_heads(translator *t, lw_value x, lw_size count) {
  if (rank_of(t, x) == 4) return swap_heads(t, x);
  require(t, rank_of(t, x) == 3 && count != 0, "an operand is not in a layout that is taken");
  const lw_size size = size_op(t, "div", dim_of(t, x, 2), count);
  return reshape(t, x, LIST(dim_of(t, x, 0), dim_of(t, x, 1), count, size));
}

static lw_value merge_heads(translator *t, lw_value x, int32_t rank) {
  const list d = dims_of(t, x);
  return rank == 4 ? swap_heads(t, x)
                   : reshape(t, x, LIST(d.at[0], d.at[1], size_mul(t, d.at[2], d.at[3])));
}

// Puts the past, if there is one, before the new keys and values, and gives all as the present.
static void extend(translator *t, heads *h, lw_value past_k, lw_value past_v) {
  require(t, (past_k == LW_NO_VALUE) == (past_v == LW_NO_VALUE), "it has half of a past");
  if (past_k == LW_NO_VALUE) return;
  h->k = swap_heads(t, concat(t, IN(past_k, swap_heads(t, h->k)), 2));
  h->v = swap_heads(t, concat(t, IN(past_v, swap_heads(t, h->v)), 2));
}

static void give_present(translator *t, const heads *h) {
  set_output(t, 1, swap_heads(t, h->k));
  set_output(t, 2, swap_heads(t, h->v));
}

static void restrict_to(translator *t, heads *h, lw_value visible) {
  h->visible = h->visible == LW_NO_VALUE ? visible : binary(t, "and", h->visible, visible);
}

static lw_value key_positions(translator *t, const heads *h) {
  return iota(t, dim_of(t, h->k, 1), 0);
}

static void make_causal(translator *t, heads *h, lw_size past_length) {
  h->causal = past_length == 0;
  if (h->causal) return;
  const lw_value own = plus(t, iota(t, dim_of(t, h->q, 1), 1), size_tensor(t, past_length, LW_I64));
  restrict_to(t, h, binary(t, "le", key_positions(t, h), own));
}

static void attend(translator *t, const heads *h, int32_t rank) {
  const lw_size size = dim_of(t, h->q, 3);
  double scale = real_attribute(t, "scale", 0);
  if (scale == 0 && require(t, size > 0, "the size of its heads varies"))
    scale = 1 / sqrt((double)size);
  lw_value mask = h->bias == LW_NO_VALUE ? h->visible : h->bias;
  if (h->bias != LW_NO_VALUE && h->visible != LW_NO_VALUE)
    mask = where(t, h->visible, h->bias, scalar(t, dtype_of(t, h->bias), -INFINITY));
  const list scores =
      LIST(dim_of(t, h->q, 0), dim_of(t, h->q, 2), dim_of(t, h->q, 1), dim_of(t, h->k, 1));
  if (mask != LW_NO_VALUE) mask = stretch(t, mask, &scores);
  const lw_value y = emit(t, "attention", IN(h->q, h->k, h->v, mask),
                          ATTRS(REAL("scale", scale), INT("causal", h->causal)));
  set_output(t, 0, merge_heads(t, y, rank));
}

static void translate_attention(translator *t) {
  const lw_size groups = int_attribute(t, "kv_num_heads", 0);
  heads h = {by_heads(t, input(t, 0), int_attribute(t, "q_num_heads", 0)),
             by_heads(t, input(t, 1), groups), by_heads(t, input(t, 2), groups), LW_NO_VALUE,
             .bias = LW_NO_VALUE};
  require(t, !operand(t, 6), "it is not taken with nonpad_kv_seqlen");
  require(t, real_attribute(t, "scale", 1) > 0, "its scale is not positive");
  extend(t, &h, input(t, 4), input(t, 5));
  give_present(t, &h);
  lw_value mask = input(t, 3);
  if (mask != LW_NO_VALUE) {
    // A shorter mask would be padded, not broadcast.
    guard(t, "eq", dim_of(t, mask, -1), dim_of(t, h.k, 1), "Lanewise needs a mask for every key");
    list dims = dims_of(t, mask);
    if (dims.count) dims.at[dims.count - 1] = dim_of(t, h.k, 1);
    *(dtype_of(t, mask) == LW_BOOL ? &h.visible : &h.bias) = reshape(t, mask, dims);
  }
  if (int_attribute(t, "is_causal", 0))
    make_causal(t, &h, operand(t, 4) ? dim_of(t, input(t, 4), 2) : 0);
  attend(t, &h, rank_of(t, input(t, 0)));
}

// From the end of each sequence, which may be followed by the start of each.
static lw_value keys_within(translator *t, const heads *h, lw_value bounds) {
  const lw_size batch = dim_of(t, h->q, 0), count = dim_of(t, bounds, 0);
  const lw_size missing = size_sub(t, size_mul(t, batch, 2), count);
  const list column = LIST(batch, 1, 1, 1);
  const lw_value keys = key_positions(t, h);
  bounds = cast(t, bounds, LW_I64);
  if (count == batch) return binary(t, "lt", keys, reshape(t, bounds, column));
  guard(t, "eq", size_mul(t, missing, size_sub(t, count, batch)), 0,
        "Lanewise needs an end, or an end and a start, for each sequence");
  bounds = pad_axis(t, bounds, 0, 0, missing);
  const lw_value ends = reshape(t, slice(t, bounds, 0, 0, batch), column);
  const lw_value starts = reshape(t, slice(t, bounds, 0, batch, batch), column);
  const lw_value before_end = binary(t, "lt", keys, ends);
  return binary(t, "and", before_end, binary(t, "ge", keys, starts));
}

// Microsoft's masks are a vector of bounds, or flags [batch, keys] or [batch, queries, keys]. They
// lower a score by a finite amount, so a query with no key still gives an average.
static void add_key_mask(translator *t, heads *h, lw_value mask) {
  if (mask == LW_NO_VALUE) return;
  const list d = dims_of(t, mask);
  lw_value kept;
  if (d.count == 1) {
    kept = keys_within(t, h, mask);
  } else {
    require(t, d.count == 2 || d.count == 3, "its mask's format is not taken");
    kept = reshape(t, with_number(t, "gt", mask, 0),
                   LIST(d.at[0], 1, d.count == 3 ? d.at[1] : 1, dim_of(t, mask, -1)));
  }
  const lw_value drop = scalar(t, LW_F32, real_attribute(t, "mask_filter_value", -10000));
  h->bias = plus(t, where(t, kept, scalar(t, LW_F32, 0), drop), widen(t, h->bias));
}

static void translate_multi_head(translator *t) {
  const lw_size count = int_attribute(t, "num_heads", 0);
  require(t, rank_of(t, input(t, 0)) == 3 && operand(t, 1) && operand(t, 2),
          "it is not taken with packed operands");
  require(t, !operand(t, 8) && !operand(t, 9), "it is not taken with a shared cache");
  lw_value parts[3];
  lw_size start = 0;
  for (size_t i = 0; i < 3; i++) {
    lw_value x = input(t, i);
    // Keys and values that come by heads have their bias already.
    require(t, rank_of(t, x) == 3 || !operand(t, 6), "it has both a past and finished keys");
    if (operand(t, 3) && rank_of(t, x) == 3) {
      x = plus(t, x, slice(t, input(t, 3), 0, start, dim_of(t, x, 2)));
      start = size_add(t, start, dim_of(t, x, 2));
    }
    parts[i] = by_heads(t, x, count);
  }
  heads h = {parts[0], parts[1], parts[2], LW_NO_VALUE, .bias = input(t, 5)};
  extend(t, &h, input(t, 6), input(t, 7));
  give_present(t, &h);
  add_key_mask(t, &h, input(t, 4));
  if (int_attribute(t, "unidirectional", 0)) {
    guard(t, "eq", dim_of(t, parts[0], 1), dim_of(t, parts[1], 1),
          "Lanewise needs a new key for each query");
    make_causal(t, &h, operand(t, 6) ? dim_of(t, input(t, 6), 2) : 0);
  }
  attend(t, &h, 3);
}

// It has the three projections in one weight.
static void translate_self_attention(translator *t) {
  const lw_value x = input(t, 0), weight = input(t, 1), past = input(t, 4);
  list widths = list_attribute(t, "qkv_hidden_sizes");
  if (!widths.count) widths = repeated(3, size_op(t, "div", dim_of(t, weight, 1), 3));
  require(t, widths.count == 3 && rank_of(t, x) == 3, "it needs a batch and three widths");
  guard(t, "eq", size_add(t, size_add(t, widths.at[0], widths.at[1]), widths.at[2]),
        dim_of(t, weight, 1), "the widths must add up to the weight's");
  lw_value parts[3];
  lw_size start = 0;
  for (int i = 0; i < 3; start = size_add(t, start, widths.at[i++])) {
    lw_value y = matmul(t, x, slice(t, weight, 1, start, widths.at[i]));
    if (operand(t, 2)) y = plus(t, y, slice(t, input(t, 2), 0, start, widths.at[i]));
    parts[i] = by_heads(t, y, int_attribute(t, "num_heads", 0));
  }
  heads h = {parts[0], parts[1], parts[2], LW_NO_VALUE, .bias = input(t, 5)};
  if (operand(t, 4)) extend(t, &h, pick(t, past, 0, 0), pick(t, past, 0, 1));
  if (wants_output(t, 1)) {
    const list d = dims_of(t, h.k);
    set_output(t, 1,
               reshape(t, concat(t, IN(swap_heads(t, h.k), swap_heads(t, h.v)), 0),
                       LIST(2, d.at[0], d.at[2], d.at[1], d.at[3])));
  }
  add_key_mask(t, &h, input(t, 3));
  if (int_attribute(t, "unidirectional", 0))
    make_causal(t, &h, operand(t, 4) ? dim_of(t, past, 3) : 0);
  attend(t, &h, 3);
}

// The tables are [batch, sequence, angles], and turn the first two elements for each angle.
static lw_value rotate(translator *t, lw_value x, lw_value cos, lw_value sin, bool interleaved) {
  const list d = dims_of(t, x), of = dims_of(t, cos);
  const lw_size angles = of.at[2], width = size_mul(t, angles, 2);
  require(t, of.count == 3 && angles > 0, "its tables must have a fixed width");
  lw_value tables[] = {cos, sin}, y = slice(t, x, 3, 0, width);
  const list turned = dims_of(t, y);
  for (int i = 0; i < 2; i++) {
    const lw_value half = reshape(t, tables[i], LIST(of.at[0], of.at[1], 1, angles));
    tables[i] = stretch(t, concat(t, IN(half, half), 3), &turned);
  }
  if (interleaved)
    y = reshape(t, transpose(t, reshape(t, y, LIST(d.at[0], d.at[1], d.at[2], angles, 2))), turned);
  y = emit(t, "rope", IN(y, tables[0], tables[1]), NULL);
  if (interleaved)
    y = reshape(t, transpose(t, reshape(t, y, LIST(d.at[0], d.at[1], d.at[2], 2, angles))), turned);
  if (width == d.at[3]) return y;
  return concat(t, IN(y, slice(t, x, 3, width, size_sub(t, d.at[3], width))), 3);
}

static lw_value rows_at(translator *t, lw_value table, lw_value positions) {
  return positions == LW_NO_VALUE ? table
                                  : emit(t, "index", IN(table, positions), ATTRS(INT("axis", 0)));
}

static void translate_rotary(translator *t) {
  const bool is_microsoft = *t->node->domain;
  const lw_value x = input(t, 0), cos = input(t, 1 + is_microsoft),
                 sin = input(t, 2 + is_microsoft);
  const int64_t width = int_attribute(t, "rotary_embedding_dim", 0);
  lw_size count = int_attribute(t, "num_heads", 0);
  if (is_microsoft && width == 0 && rank_of(t, x) == 3)
    count = size_op(t, "div", dim_of(t, x, 2), size_mul(t, dim_of(t, cos, -1), 2));
  const lw_value split = by_heads(t, x, count);
  guard(t, "eq", size_mul(t, dim_of(t, cos, -1), 2), width ? width : dim_of(t, split, 3),
        "the tables must have an angle for each pair");
  lw_value positions = input(t, is_microsoft ? 1 : 3);
  if (is_microsoft && rank_of(t, positions) <= 1) // the first position of every sequence
    positions = plus(t, iota(t, dim_of(t, split, 1), 0), reshape(t, positions, LIST(1, 1)));
  const lw_value y = rotate(t, split, rows_at(t, cos, positions), rows_at(t, sin, positions),
                            int_attribute(t, "interleaved", 0));
  set_output(t, 0, merge_heads(t, y, rank_of(t, x)));
}

// The cache, made `length` long, with each sequence's new rows at its positions.
static lw_value cached(translator *t, lw_value past, lw_value rows, lw_value positions,
                       lw_size length) {
  const list d = dims_of(t, rows);
  past = past == LW_NO_VALUE ? broadcast(t, scalar(t, dtype_of(t, rows), 0),
                                         LIST(d.at[0], d.at[2], length, d.at[3]))
                             : pad_axis(t, past, 2, 0, size_sub(t, length, dim_of(t, past, 2)));
  past = reshape(t, past, LIST(d.at[0], d.at[2], length, d.at[3]));
  return swap_heads(t, emit(t, "index_put",
                            IN(past, swap_heads(t, rows), iota(t, d.at[0], 2), iota(t, d.at[2], 1),
                               reshape(t, positions, LIST(d.at[0], 1, d.at[1]))),
                            ATTRS(INT("axis", 0))));
}

static void translate_group_query(translator *t) {
  enum { PAST_KEY = 3, PAST_VALUE, LAST_POSITIONS, TOTAL, COS, SIN, POSITION_IDS };
  for (size_t i = POSITION_IDS; i < t->node->input_count; i++)
    if (operand(t, i)) refuse(t, "it is not taken with its input %zu", i);
  const lw_size count = int_attribute(t, "num_heads", 0),
                groups = int_attribute(t, "kv_num_heads", 0);
  require(t, int_attribute(t, "smooth_softmax", 0) <= 0, "it is not taken with smooth_softmax");
  heads h = {.visible = LW_NO_VALUE, .bias = LW_NO_VALUE};
  h.q = by_heads(t, input(t, 0), operand(t, 1) ? count : count + 2 * groups);
  h.k = operand(t, 1) ? by_heads(t, input(t, 1), groups) : slice(t, h.q, 2, count, groups);
  h.v = operand(t, 1) ? by_heads(t, input(t, 2), groups) : slice(t, h.q, 2, count + groups, groups);
  h.q = slice(t, h.q, 2, 0, count);
  const lw_size batch = dim_of(t, h.q, 0), queries = dim_of(t, h.q, 1);
  guard(t, "eq", dim_of(t, h.k, 1), queries, "Lanewise needs a new key for each query");

  // A first prompt may be padded on the right, and then still starts at zero.
  const lw_value last = reshape(t, cast(t, input(t, LAST_POSITIONS), LW_I64), LIST(batch, 1));
  const lw_value first = with_number(
      t, "max", binary(t, "sub", last, size_tensor(t, size_sub(t, queries, 1), LW_I64)), 0);
  const lw_value positions = plus(t, first, iota(t, queries, 0));
  if (int_attribute(t, "do_rotary", 0)) {
    const lw_value cos = rows_at(t, input(t, COS), positions);
    const lw_value sin = rows_at(t, input(t, SIN), positions);
    h.q = rotate(t, h.q, cos, sin, int_attribute(t, "rotary_interleaved", 0));
    h.k = rotate(t, h.k, cos, sin, int_attribute(t, "rotary_interleaved", 0));
  }
  const lw_size total = input_size(t, TOTAL);
  const lw_size length =
      operand(t, PAST_KEY) ? size_op(t, "max", total, dim_of(t, input(t, PAST_KEY), 2)) : total;
  h.k = cached(t, input(t, PAST_KEY), h.k, positions, length);
  h.v = cached(t, input(t, PAST_VALUE), h.v, positions, length);
  give_present(t, &h);

  h.k = slice(t, h.k, 1, 0, total);
  h.v = slice(t, h.v, 1, 0, total);
  const lw_value own = reshape(t, binary(t, "min", positions, last), LIST(batch, 1, queries, 1));
  h.visible = binary(t, "le", key_positions(t, &h), own);
  attend(t, &h, 3);
}

const operator_row attention_operators[] = {
    {"Attention", translate_attention,
     "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap=0 softmax_precision=1 "
     "left_window_size=-1 right_window_size=-1",
     .traits = PRODUCT},
    {"RotaryEmbedding", translate_rotary,
     .attributes = "interleaved num_heads rotary_embedding_dim"},
    {"ms.Attention", translate_self_attention,
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes "
     "rotary_embedding_dim=0 scale unidirectional",
     .traits = PRODUCT},
    {"ms.GroupQueryAttention", translate_group_query,
     "causal=1 do_rotary k_norm_epsilon k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads "
     "local_window_size=-1 num_heads q_norm_epsilon qk_norm_epsilon qk_output=0 rotary_interleaved "
     "scale sliding_window_cache=0 smooth_softmax softcap=0 v_quant_type=NONE",
     .traits = PRODUCT},
    {"ms.MultiHeadAttention", translate_multi_head,
     "mask_filter_value num_heads scale unidirectional", .traits = PRODUCT},
    {"ms.RotaryEmbedding", translate_rotary,
     .attributes = "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale=1"},
    {0},
};
