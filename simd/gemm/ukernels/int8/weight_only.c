// GEMVs of quantized weights and float activations.
//
// An integer value becomes a float fastest from the top of its lane, where it has gained a power of
// two. The activations, or the scales, are made smaller by as much.
#include "base/assert.h"
#include "simd/gemm/ukernels/int8/panel.h"
#ifdef LW_ISA_DOT
#include "simd/gemm/ukernels/int8/limbs.h"
#endif

enum { LONGEST_SPAN = 32, ACCUMULATORS = 4, MAX_PANELS = 2 };

LW_INLINE float gain(lw_dtype format) {
  if (format == LW_FP6_E3M2 || format == LW_FP8_E5M2) return 1;
  if (lw_is_fp8(format)) return format == LW_FP8_E4M3FN ? 0x1p8f : 0x1p9f;
  return 0x1p24f * byte_gain(format);
}

// One byte of each lane, moved to the top with zeros below it.
LW_INLINE vi32 raise_byte(vi32 quad, int byte) {
  if (byte == 0) return vi32_shift_left(quad, 24);
  if (byte == 3) return vi32_and(quad, vi32_set((int32_t)0xFF000000));
  int32_t indices[LW_LANES];
  LW_UNROLL
  for (int lane = 0; lane < LW_LANES; lane++)
    indices[lane] = (lane % 4 * 4 + byte) << 24 | 0x808080;
  return bytes_shuffle(quad, vi32_load(indices));
}

// A quad's values, a byte each; on NEON, those of E3M2 have a second.
typedef struct unpacked_quad {
  vi32 bytes, low_bytes;
} unpacked_quad;

#ifdef LW_ISA_NEON
// Each value as bf16. Where a lookup takes one instruction, two are faster than arithmetic.
LW_INLINE unpacked_quad load_e3m2(const uint8_t *qblock, int quad, int vector) {
  static const uint8_t high[32] = {0x00, 0x3D, 0x3E, 0x3E, 0x3E, 0x3E, 0x3E, 0x3E, 0x3F, 0x3F, 0x3F,
                                   0x3F, 0x3F, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40, 0x40, 0x40,
                                   0x40, 0x40, 0x41, 0x41, 0x41, 0x41, 0x41, 0x41, 0x41, 0x41};
  static const uint8_t low[32] = {0x00, 0x80, 0x00, 0x40, 0x80, 0xA0, 0xC0, 0xE0, 0x00, 0x20, 0x40,
                                  0x60, 0x80, 0xA0, 0xC0, 0xE0, 0x00, 0x20, 0x40, 0x60, 0x80, 0xA0,
                                  0xC0, 0xE0, 0x00, 0x20, 0x40, 0x60, 0x80, 0xA0, 0xC0, 0xE0};
  const fp6_quad values = load_fp6_quad(qblock, quad, vector);
  const vi32 top = bytes_look_up(high, false, values.magnitudes);
  return (unpacked_quad){vbslq_s32((vmask)bytes_set(0x80), values.signs, top),
                         bytes_look_up(low, false, values.magnitudes)};
}

LW_INLINE vf32 e3m2_in(unpacked_quad quad, int byte) {
  const uint8x16_t low = as_u8(quad.low_bytes), high = as_u8(quad.bytes);
  const vi32 pairs = vreinterpretq_s32_u8(byte % 2 ? vtrn2q_u8(low, high) : vtrn1q_u8(low, high));
  return vf32_unzip_bf16(pairs, byte >= 2);
}
#else
// Each value times 2^-100, as a sign, the low five bits of an fp32 exponent, and two of mantissa.
LW_INLINE unpacked_quad load_e3m2(const uint8_t *qblock, int quad, int vector) {
  static const uint8_t floats[32] = {0,   92,  96,  98,  100, 101, 102, 103, 104, 105, 106,
                                     107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117,
                                     118, 119, 120, 121, 122, 123, 124, 125, 126, 127};
  const fp6_quad values = load_fp6_quad(qblock, quad, vector);
  return (unpacked_quad){.bytes = vi32_or(bytes_look_up(floats, false, values.magnitudes),
                                          bytes_keep(values.signs, 0x80))};
}

LW_INLINE vf32 e3m2_in(unpacked_quad quad, int byte) {
  const vi32 shifted = vi32_shift_right(raise_byte(quad.bytes, byte), 3);
  return vf32_mul(vf32_of_bits(vi32_and(shifted, vi32_set((int32_t)0x8FFFFFFF))),
                  vf32_set(0x1p100f));
}
#endif

// The code's exponent goes below some set bits, so that no fp32 subnormal arises. That reads a
// subnormal code as a normal one, x, whose true value is twice x less the least normal number; and
// for any other code that is the larger of the two. E5M2's last exponent stays the last.
LW_INLINE vf32 fp8_in(lw_dtype format, vi32 top) {
  const bool is_wide = format == LW_FP8_E5M2;
  const int32_t high = is_wide ? 0x70000000 : 0x40000000;
  const vi32 fields = vi32_and(vi32_shift_right_unsigned(top, is_wide ? 3 : 4),
                               vi32_set(is_wide ? 0x0FE00000 : 0x07F00000));
  const vf32 x = vf32_of_bits(vi32_or(fields, vi32_set(high)));
  const vf32 least_normal = vf32_of_bits(vi32_set(high + (1 << 23)));
  const vf32 size = vf32_min_fast(vf32_fma(x, vf32_set(2.0f), vf32_neg(least_normal)), x);
  const vf32 weight = vf32_xor(size, vf32_sign_bit(vf32_of_bits(top)));
  return is_wide ? vf32_mul(weight, vf32_set(0x1p-112f)) : weight;
}

// What a column's products start from. E4M3's codes for NaN are read as numbers, so it says so.
LW_INLINE vf32 column_start(lw_dtype format, const void *panel, size_t vector) {
  return format == LW_FP8_E4M3FN ? vf32_load_as(LW_F32, panel, vector * LW_LANES) : vf32_zero();
}

LW_INLINE unpacked_quad load_quad(lw_dtype format, const uint8_t *qblock, int quad, int vector) {
  if (lw_is_fp8(format)) return (unpacked_quad){.bytes = load_plane(qblock, quad, vector)};
  if (format == LW_FP6_E3M2) return load_e3m2(qblock, quad, vector);
  return (unpacked_quad){.bytes = load_signed_bytes(format, qblock, quad, vector)};
}

// One weight of a quad, times the gain, without its scale.
LW_INLINE vf32 weight_in(lw_dtype format, bool has_zero, unpacked_quad quad, int byte,
                         vf32 gained_zero) {
  if (format == LW_FP6_E3M2) return e3m2_in(quad, byte);
  if (lw_is_fp8(format)) return fp8_in(format, raise_byte(quad.bytes, byte));
  const vf32 weight = vf32_from_i32(raise_byte(quad.bytes, byte));
  return has_zero ? vf32_sub(weight, gained_zero) : weight;
}

// These call `function(format, has_zero, ...)` with constants for B's. The first is for the formats
// whose values fit int8. The two kinds of E4M3 differ only in their gain.
#define WITH_BYTE_FORMAT(function, b, ...)                                                         \
  do {                                                                                             \
    const lw_dtype format = (b)->dtype;                                                            \
    if (format == LW_FP6_E2M3)                                                                     \
      function(LW_FP6_E2M3, false, b, __VA_ARGS__);                                                \
    else if ((b)->quant.has_zero)                                                                  \
      WITH_INTEGER_FORMAT(format, function, true, b, __VA_ARGS__);                                 \
    else                                                                                           \
      WITH_INTEGER_FORMAT(format, function, false, b, __VA_ARGS__);                                \
  } while (0)
#define WITH_FORMAT(function, b, ...)                                                              \
  do {                                                                                             \
    if ((b)->dtype == LW_FP6_E3M2)                                                                 \
      function(LW_FP6_E3M2, false, b, __VA_ARGS__);                                                \
    else if ((b)->dtype == LW_FP8_E5M2)                                                            \
      function(LW_FP8_E5M2, false, b, __VA_ARGS__);                                                \
    else if (lw_is_fp8((b)->dtype))                                                                \
      function(LW_FP8_E4M3FN, false, b, __VA_ARGS__);                                              \
    else                                                                                           \
      WITH_BYTE_FORMAT(function, b, __VA_ARGS__);                                                  \
  } while (0)

// Few rows.

static void pack_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const lw_weights *b = &gemm->parts[0].b;
  const vf32 loss = vf32_set(1 / gain(b->dtype));
  const size_t qblocks = b->group_spans * b->span_qblocks;
  const size_t height = a_tile_at(gemm, packed, m, sizeof(float)).rows;
  for (size_t row = 0; row < height; row++) {
    const void *from = a_row_at(gemm, rows[LW_MIN(row, m - 1)]);
    float *to = (float *)packed + row * LW_QBLOCK;
    for (size_t group = 0; group < b->groups; group++) {
      row_walk walk = walk_group(b, group);
      for (size_t qblock = 0; qblock < qblocks; qblock++, to += height * LW_QBLOCK) {
        vf32 x[QBLOCK_VECTORS];
        load_input_qblock(&walk, gemm->a_dtype, from, x);
        for (size_t i = 0; i < QBLOCK_VECTORS; i++)
          vf32_store(to + i * LW_LANES, vf32_mul(x[i], loss));
      }
    }
  }
}

// One row takes two panels at a time.
typedef struct shape {
  lw_dtype format;
  bool has_zero;
  int rows, panels;
} shape;

// Where registers allow, even and odd positions are summed apart, to hide the latency.
LW_INLINE int chains(shape s) {
  const bool is_lean = s.rows == 1 && !s.has_zero && (s.format == LW_I4 || s.format == LW_I8);
  return LW_VECTOR_REGISTERS > 16 || is_lean ? ACCUMULATORS / (s.rows * s.panels) : 1;
}

// A quad of one row's inputs. NEON holds them in a register, and multiplies by one lane at a time.
// The products go in order and in place, or compilers unpack many weights first, and spill them.
#ifdef LW_ISA_NEON
typedef vf32 inputs;
LW_INLINE inputs load_inputs(const float *at) { return vf32_load(at); }
LW_INLINE vf32 add_product(vf32 sum, vf32 weight, inputs x, int k) {
  return vf32_fma_lane(weight, x, k, sum);
}
#else
typedef const float *inputs;
LW_INLINE inputs load_inputs(const float *at) { return at; }
LW_INLINE vf32 add_product(vf32 sum, vf32 weight, inputs x, int k) {
#ifdef LW_ISA_AVX2
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weight), "x"(vf32_set(x[k])));
  return sum;
#else
  return vf32_fma(weight, vf32_set(x[k]), sum);
#endif
}
#endif

LW_INLINE void gemv_quad(shape s, const uint8_t *qblock, int quad, const vf32 *zeros,
                         const float *input, vf32 acc[][VECTORS]) {
  const int cells = s.rows * s.panels;
  const unpacked_quad values[VECTORS] = {load_quad(s.format, qblock, quad, 0),
                                         load_quad(s.format, qblock, quad, 1)};
  inputs x[LW_GEMV_ROWS];
  LW_UNROLL
  for (int row = 0; row < s.rows; row++)
    x[row] = load_inputs(&input[row * LW_QBLOCK + quad * LW_QUAD]);
  LW_UNROLL
  for (int i = 0; i < LW_QUAD * VECTORS; i++) {
    const int k = i / VECTORS, v = i % VECTORS;
    const vf32 weight = weight_in(s.format, s.has_zero, values[v], k, zeros[v]);
    LW_UNROLL
    for (int row = 0; row < s.rows; row++) {
      vf32 *sum = &acc[k % chains(s) * cells + row][v];
      *sum = add_product(*sum, weight, x[row], k);
    }
  }
}

// Adds the products of the span at `offset` in each group to the totals.
LW_INLINE void gemv_span(shape s, const lw_weights *b, const uint8_t *const *groups, size_t offset,
                         const float *input, vf32 totals[][VECTORS]) {
  const size_t qblock_bytes = lw_qblock_bytes(s.format, NR), end = offset + b->span_bytes;
  const int cells = s.rows * s.panels;
  vf32 acc[ACCUMULATORS][VECTORS] = {0}, zeros[MAX_PANELS][VECTORS] = {0};
  for (int i = 0; s.has_zero && i < s.panels * VECTORS; i++) {
    const group_header header = load_header_as(b, b->quant.scale_dtype, true, groups[i / VECTORS]);
    zeros[i / VECTORS][i % VECTORS] = vf32_mul(header.zeros[i % VECTORS], vf32_set(gain(s.format)));
  }
  do {
    LW_UNROLL
    for (int i = 0; i < LW_QUADS * s.panels; i++) {
      const int quad = i / s.panels, panel = i % s.panels;
      if (quad == 0) prefetch_after(groups[panel] + offset, qblock_bytes);
      gemv_quad(s, groups[panel] + offset, quad, zeros[panel], input, &acc[panel * s.rows]);
      if (panel == s.panels - 1) forget_loads();
    }
    input += (size_t)s.rows * LW_QBLOCK;
  } while ((offset += qblock_bytes) < end);
  LW_UNROLL
  for (int cell = 0; cell < cells; cell++) {
    const group_header header =
        load_header_as(b, b->quant.scale_dtype, false, groups[cell / s.rows]);
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++) {
      const vf32 sum = chains(s) > 1 ? vf32_add(acc[cell][v], acc[cell + cells][v]) : acc[cell][v];
      totals[cell][v] = vf32_fma(sum, header.scales[v], totals[cell][v]);
    }
  }
}

LW_INLINE void gemv_turn(lw_dtype format, bool has_zero, const lw_weights *b, int rows,
                         const gemv_job *job, size_t turn) {
  const shape s = {format, has_zero, rows, rows == 1 ? MAX_PANELS : 1};
  const uint8_t *groups[MAX_PANELS];
  for (int panel = 0; panel < s.panels; panel++) {
    const size_t index = gemv_panel(job, s.panels, panel, turn);
    groups[panel] = lw_panel_group(b, job->panels + index * b->panel_bytes, 0);
  }
  const float *input = job->tile.values;
  vf32 totals[ACCUMULATORS][VECTORS];
  for (int i = 0; i < rows * s.panels; i++) {
    const uint8_t *panel = groups[i / rows] - NR * sizeof(float);
    for (size_t v = 0; v < VECTORS; v++) totals[i][v] = column_start(format, panel, v);
  }
  keep_in_memory(totals);
  for (size_t left = b->groups; left > 0; left--) {
    for (int panel = 0; panel < s.panels; panel++)
      prefetch_after(groups[panel], NR * sizeof(float));
    for (size_t at = b->header_bytes; at < b->group_bytes; at += b->span_bytes) {
      gemv_span(s, b, groups, at, input, totals);
      input += b->span_qblocks * rows * LW_QBLOCK;
    }
    for (int panel = 0; panel < s.panels; panel++) groups[panel] += b->group_bytes;
  }
  for (size_t i = 0; i < (size_t)rows * s.panels * VECTORS; i++) {
    const size_t cell = i / VECTORS, v = i % VECTORS;
    const size_t index = gemv_panel(job, s.panels, cell / rows, turn);
    vf32_store(job->acc + cell % rows * job->acc_stride + index * NR + v * LW_LANES,
               totals[cell][v]);
  }
}

LW_INLINE void gemv_rows(int rows, const gemv_job *job) {
  const lw_weights b = *job->b;
  for (size_t turn = 0; turn * (rows == 1 ? MAX_PANELS : 1) < job->count; turn++)
    WITH_FORMAT(gemv_turn, &b, rows, job, turn);
}

static void gemv_one(const gemv_job *job) { gemv_rows(1, job); }
static void gemv_two(const gemv_job *job) { gemv_rows(2, job); }
static void gemv_four(const gemv_job *job) { gemv_rows(4, job); }

static void gemv(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= LW_GEMV_ROWS && tile->k == 0 && tile->last);
  static void (*const by_rows[])(const gemv_job *) = {gemv_one, gemv_two, gemv_four};
  const gemv_job job = gemv_job_of(tile, sizeof(float));
  by_rows[job.tile.rows / 2](&job);
}

#ifdef LW_ISA_DOT

// One row, in limbs. One that cannot be split is packed as floats instead, and they come first.

LW_INLINE split_row *split_row_at(const lw_weights *b, const void *packed) {
  return (split_row *)((char *)packed + a_row_bytes(b, sizeof(float)));
}

static void split_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const lw_weights *b = &gemm->parts[0].b;
  split_row *row = split_row_at(b, packed);
  row->is_valid = split_into_limbs(b, gemm->a_dtype, a_row_at(gemm, rows[0]), row->limbs);
  if (!row->is_valid) pack_a(gemm, rows, m, packed);
}

static void gemv_limbs(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m == 1 && tile->k == 0 && tile->last);
  const gemv_job job = gemv_job_of(tile, sizeof(float));
  const lw_weights b = *job.b;
  const split_row *row = split_row_at(&b, job.tile.values);
  if (row->is_valid)
    WITH_BYTE_FORMAT(multiply_limbs, &b, &job, row->limbs);
  else
    gemv_one(&job);
}

#endif

// Many rows.

LW_INLINE void dequantize_qblock(lw_dtype format, bool has_zero, const group_header *header,
                                 const uint8_t *restrict qblock, float *restrict to,
                                 size_t stride) {
  LW_UNROLL
  for (int i = 0; i < LW_QBLOCK * VECTORS; i++) {
    const int k = i / VECTORS, v = i % VECTORS;
    const unpacked_quad quad = load_quad(format, qblock, k / LW_QUAD, v);
    const vf32 weight = weight_in(format, has_zero, quad, k % LW_QUAD, header->zeros[v]);
    vf32_store(to + k * stride + (size_t)v * LW_LANES, vf32_mul(weight, header->scales[v]));
  }
}

LW_INLINE void dequantize_as(lw_dtype format, bool has_zero, const lw_weights *b, const void *panel,
                             size_t k, size_t end, float *to, size_t stride) {
  const size_t qblock_bytes = lw_qblock_bytes(format, NR);
  const vf32 loss = vf32_set(1 / gain(lw_is_fp8(format) ? b->dtype : format));
  for (size_t group = k / b->quant.group; k < end; group++) {
    const uint8_t *qblock = lw_panel_group(b, panel, group);
    group_header header = load_header(b, qblock);
    for (int v = 0; v < VECTORS; v++) {
      if (format == LW_FP8_E4M3FN)
        header.scales[v] = vf32_add(header.scales[v], column_start(format, panel, (size_t)v));
      header.scales[v] = vf32_mul(header.scales[v], loss);
      header.zeros[v] = vf32_mul(header.zeros[v], vf32_set(gain(format)));
    }
    qblock += b->header_bytes + (k - group * b->quant.group) / LW_QBLOCK * qblock_bytes;
    for (const size_t stop = LW_MIN((group + 1) * b->quant.group, end); k < stop;) {
      const size_t count = LW_MIN(stop - k, LW_QBLOCK);
      const bool whole = count == LW_QBLOCK;
      float spare[LW_QBLOCK][NR];
      prefetch_after(qblock, qblock_bytes);
      dequantize_qblock(format, has_zero, &header, qblock, whole ? to : spare[0],
                        whole ? stride : NR);
      for (size_t i = 0; !whole && i < count; i++) memcpy(to + i * stride, spare[i], sizeof *spare);
      qblock += qblock_bytes;
      to += count * stride;
      k += count;
    }
  }
}

static void dequantize(const lw_weights *b, const void *panel, size_t k, size_t kc, float *weights,
                       size_t stride) {
  LW_ASSERT(k % b->quant.group % LW_QBLOCK == 0 && k + kc <= b->k);
  WITH_FORMAT(dequantize_as, b, panel, k, k + kc, weights, stride);
}

static void lay_out(lw_weights *b, const lw_quant *a) {
  (void)a;
  lw_lay_out_qpanels(b, LONGEST_SPAN, 0, true);
}

static lw_blocking block(const lw_gemm *gemm) {
  lw_blocking blocking = lw_block_qpanel_gemv(gemm, gemv, false);
  blocking.pack_a = pack_a;
  blocking.a_row_bytes = a_row_bytes(&gemm->parts[0].b, sizeof(float));
#ifdef LW_ISA_DOT
  const lw_dtype format = gemm->parts[0].b.dtype;
  if (gemm->plan.m == 1 && format != LW_FP6_E3M2 && !lw_is_fp8(format)) {
    blocking.ukernel = gemv_limbs;
    blocking.pack_a = split_a;
    blocking.a_row_bytes += split_row_bytes(&gemm->parts[0].b);
  }
#endif
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_weight_only_kernels) = {
    .name = "weight_only_" LW_TIER_NAME,
    .family = LW_GEMM_weight_only,
    .a = LW_F32,
    .mr = LW_GEMV_ROWS,
    .nr = NR,
    .kr = LW_QUAD,
    .lay_out = lay_out,
    .pack_b = lw_pack_qpanel,
    .block = block,
    .dequantize = dequantize,
};
