// Quantized weights: converting their codes to types that the kernels have, and Microsoft's
// operators that pack them into bytes.
#include "hosts/onnxruntime/translator.h"

lw_value flip_sign_bit(translator *t, lw_value x) {
  const lw_dtype from = dtype_of(t, x);
  x = with_number(t, "xor", x, from == LW_U8 ? 128 : -128);
  return emit(t, "bitcast", IN(x), ATTRS(INT("dtype", from == LW_U8 ? LW_I8 : LW_U8)));
}

// The weight's bytes, each with those bits flipped.
static lw_value flipped(translator *t, const value *v, lw_dtype dtype, list dims, uint8_t bits) {
  const uint8_t *from = v->data;
  uint8_t *to = t->has_weights ? scratch(t, v->bytes, 1) : NULL;
  for (size_t i = 0; to && i < v->bytes; i++) to[i] = from[i] ^ bits;
  return constant(t, dtype, &dims, to, v->bytes);
}

// Fields of `bits` as int8, around zero. Each of `rows` starts a byte.
static lw_value unpacked(translator *t, const value *v, list dims, int64_t rows, int bits,
                         bool is_signed) {
  const int64_t count = size_product(t, &dims, 0, dims.count), length = rows ? count / rows : 0;
  const int64_t row_bytes = (length * bits + 7) / 8;
  if (!require(t, v->is_constant && count >= 0 && (size_t)(rows * row_bytes) == v->bytes,
               "its packed values must be constant, and as many as their shape says"))
    return LW_NO_VALUE;
  const uint8_t *from = v->data;
  const int half = 1 << (bits - 1);
  int8_t *to = t->has_weights ? scratch(t, (size_t)count, 1) : NULL;
  for (int64_t row = 0; to && row < rows; row++) {
    for (int64_t i = 0; i < length; i++) {
      const int field = from[row * row_bytes + i * bits / 8] >> (i * bits % 8) & (2 * half - 1);
      to[row * length + i] = (int8_t)((is_signed ? field ^ half : field) - half);
    }
  }
  return constant(t, LW_I8, &dims, to, (size_t)count);
}

lw_value signed_codes(translator *t, const value *v) {
  if (!v) return LW_NO_VALUE;
  slot *own = slot_of(t, v);
  list dims = {.count = v->rank};
  memcpy(dims.at, v->dims, sizeof v->dims);
  const bool is_signed = v->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4;
  if (v->is_constant && (is_signed || v->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4))
    return unpacked(t, v, dims, 1, 4, is_signed);
  if (v->element != ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8) return tensor_of(t, v);
  if (own->centred == LW_NO_VALUE)
    own->centred =
        v->is_constant ? flipped(t, v, LW_I8, dims, 0x80) : flip_sign_bit(t, tensor_of(t, v));
  return own->centred;
}

// [rows, blocks * block] from inputs that hold unsigned fields. With no zero points, those are the
// middle of the range.
static lw_value packed_matrix(translator *t, const value *codes, lw_value scales,
                              const value *zeros, int64_t rows, int64_t blocks) {
  const int64_t bits = int_attribute(t, "bits", 4), block = int_attribute(t, "block_size", 0);
  require(t, bits == 2 || bits == 4 || bits == 8, "it is taken with 2, 4 and 8 bits");
  require(t, rows > 0 && blocks > 0 && block > 0 && block % 4 == 0, "its sizes are not valid");
  require(t, codes && codes->is_constant && codes->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
          "it is taken only with a constant weight of bytes");
  require(t, !zeros || zeros->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
          "it is taken only with packed zero points");
  if (t->failed || !codes) return LW_NO_VALUE;
  const list dims = LIST(rows, size_mul(t, blocks, block)), extents = LIST(1, block);
  const lw_value q = bits == 2   ? unpacked(t, codes, dims, rows, 2, false)
                     : bits == 4 ? flipped(t, codes, LW_I4, dims, 0x88)
                                 : flipped(t, codes, LW_I8, dims, 0x80);
  const lw_value zero =
      zeros ? unpacked(t, zeros, LIST(rows, blocks), rows, (int)bits, false) : LW_NO_VALUE;
  return emit(t, "dequantize", IN(q, reshape(t, scales, LIST(rows, blocks)), zero),
              ATTRS(INT("dtype", dtype_of(t, scales)), INTS("block", extents)));
}

static void translate_mat_mul_n_bits(translator *t) {
  const lw_value x = input(t, 0);
  const int64_t depth = int_attribute(t, "K", 0), block = int_attribute(t, "block_size", 0);
  const lw_size blocks = size_op(t, "div", depth + block - 1, block);
  require(t, !operand(t, 4), "it is not taken with group indices");
  const lw_value weight =
      packed_matrix(t, operand(t, 1), input(t, 2), operand(t, 3), int_attribute(t, "N", 0), blocks);
  guard(t, "eq", dim_of(t, x, -1), depth, "its input must have K columns");
  if (!require(t, rank_of(t, x) > 0, "its input is a scalar")) return;
  const lw_value padded =
      pad_axis(t, x, rank_of(t, x) - 1, 0, size_sub(t, dim_of(t, weight, 1), depth));
  set_output(t, 0, emit(t, "linear", IN(padded, weight, input(t, 5)), NULL));
}

static void translate_gather_blocks(translator *t) {
  const value *table = operand(t, 0);
  const lw_value scales = input(t, 2);
  const int64_t axis = int_attribute(t, "quantize_axis", 1);
  if (!require(t, table->rank == 2 && rank_of(t, scales) == 2 && (axis == 1 || axis == -1),
               "it is taken only for a matrix that is quantized along its rows"))
    return;
  const list extents = LIST(1, int_attribute(t, "block_size", 128));
  require(t, table->element != ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4 || operand(t, 3),
          "uint4 is taken only with zero points");
  const lw_value rows =
      table->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8
          ? packed_matrix(t, table, scales, operand(t, 3), table->dims[0], dim_of(t, scales, 1))
          : emit(t, "dequantize",
                 IN(signed_codes(t, table), scales, signed_codes(t, operand(t, 3))),
                 ATTRS(INT("dtype", dtype_of(t, scales)), INTS("block", extents)));
  set_output(t, 0, emit(t, "index", IN(rows, input(t, 1)), ATTRS(INT("axis", 0), INT("wrap", 1))));
}

const operator_row weight_operators[] = {
    {"ms.GatherBlockQuantized", translate_gather_blocks,
     .attributes = "bits block_size gather_axis=0 quantize_axis"},
    {"ms.MatMulNBits", translate_mat_mul_n_bits,
     "K N accuracy_level bits block_size weight_prepacked=0", .traits = PRODUCT},
    {0},
};
