// One row of float activations times integer weights, through the int8 dot product.
//
// Upcasting a weight to fp32 costs more than multiplying by it. So the row is split instead, a slab
// of K at a time, into limbs: vectors of int8 values, each with a power of two for a scale, that
// add up to the slab exactly. A limb's dot products are exact too. fp32 activations typically take
// four or five limbs, and 16-bit ones two or three.
#ifndef LW_SIMD_GEMM_UKERNELS_INT8_LIMBS_H
#define LW_SIMD_GEMM_UKERNELS_INT8_LIMBS_H

#include "simd/gemm/ukernels/int8/panel.h"

enum {
  SLAB_QBLOCKS = 2, // but one, at the end of a group of an odd number
  SLAB_VECTORS = SLAB_QBLOCKS * QBLOCK_VECTORS,
  MEAN_LIMBS = 8,      // of a slab, past which upcasting the weights is as fast
  MOST_EXPONENT = 100, // of what is split, either way, so that sums are normal numbers
  SLAB_LIMBS = 2 * MOST_EXPONENT / 6 + 2, // each leaves less than 2^-6 of what it found
};

typedef struct limb {
  uint8_t values[SLAB_QBLOCKS][LW_QBLOCK];
  float scale, sum; // of the values
  size_t ends_slab;
} limb;

typedef struct split_row {
  size_t is_valid;
  limb limbs[]; // those of a slab go from the least to the greatest
} split_row;

LW_INLINE size_t group_qblocks(const lw_weights *b) { return b->group_spans * b->span_qblocks; }

LW_INLINE size_t most_limbs(const lw_weights *b) {
  return b->groups * lw_divide_up(group_qblocks(b), SLAB_QBLOCKS) * MEAN_LIMBS;
}

LW_INLINE size_t split_row_bytes(const lw_weights *b) {
  return lw_round_up(sizeof(split_row) + most_limbs(b) * sizeof(limb), LINE);
}

LW_INLINE vf32 power_of_two(int32_t exponent) {
  return vf32_of_bits(vi32_set((exponent + 127) << 23));
}

// As bits, in which magnitudes have their order, with NaN last.
LW_INLINE int32_t largest_magnitude(const vf32 *x) {
  vi32 largest[2] = {vi32_set(0), vi32_set(0)};
  LW_UNROLL
  for (int i = 0; i < SLAB_VECTORS; i++)
    largest[i % 2] = vi32_max(largest[i % 2], vf32_bits(vf32_abs(x[i])));
  return vmaxvq_s32(vi32_max(largest[0], largest[1]));
}

// Takes the leading bits out of `x`, whose magnitudes are below 2^(exponent + 1).
LW_INLINE void take_limb(vf32 *x, int32_t exponent, float gain, limb *to) {
  const vf32 unit = power_of_two(exponent - 6), inverse = power_of_two(6 - exponent);
  vi32 values[SLAB_VECTORS];
  LW_UNROLL
  for (int i = 0; i < SLAB_VECTORS; i++) {
    // Adding this rounds to a whole number, whose two's complement is then in the low bits.
    const vf32 shift = vf32_set(0x1.8p23f);
    const vf32 shifted = vf32_min(vf32_fma(x[i], inverse, shift), vf32_set(0x1.8p23f + INT8_MAX));
    x[i] = vf32_fnma(vf32_sub(shifted, shift), unit, x[i]);
    values[i] = vf32_bits(shifted);
  }
  int32_t sum = 0;
  LW_UNROLL
  for (int i = 0; i < SLAB_QBLOCKS; i++) {
    bytes_store_narrowed(to->values[i], values + i * QBLOCK_VECTORS);
    sum += vaddlvq_s8(as_s8(bytes_load(to->values[i])));
  }
  to->scale = vf32_first(unit) / gain;
  to->sum = (float)sum * gain;
}

// Writes limbs backwards from `end`, and returns how many: none if some element is too large or too
// small, or is not a number.
LW_INLINE size_t split_slab(vf32 *x, float gain, limb *end) {
  size_t count = 0;
  int32_t largest = largest_magnitude(x);
  do {
    const int32_t exponent = largest ? (largest >> 23) - 127 : 0;
    if (exponent < -MOST_EXPONENT || exponent > MOST_EXPONENT) return 0;
    (--end)->ends_slab = count++ == 0;
    take_limb(x, exponent, gain, end);
  } while ((largest = largest_magnitude(x)));
  return count;
}

// Returns whether the row can be split.
static bool split_into_limbs(const lw_weights *b, lw_dtype dtype, const void *row, limb *limbs) {
  const float gain = byte_gain(b->dtype);
  const size_t qblocks = group_qblocks(b);
  size_t room = most_limbs(b);
  for (size_t group = 0; group < b->groups; group++) {
    row_walk walk = walk_group(b, group);
    for (size_t qblock = 0; qblock < qblocks; qblock += SLAB_QBLOCKS) {
      vf32 x[SLAB_VECTORS];
      LW_UNROLL
      for (int i = 0; i < SLAB_QBLOCKS; i++)
        load_input_qblock(&walk, dtype, row, x + i * QBLOCK_VECTORS);
      limb slab[SLAB_LIMBS];
      const size_t count = split_slab(x, gain, slab + SLAB_LIMBS);
      if (count == 0 || count > room) return false;
      memcpy(limbs, slab + SLAB_LIMBS - count, count * sizeof *limbs);
      limbs += count;
      room -= count;
    }
  }
  return true;
}

// The slab's weights stay in registers while its limbs go by. Returns the next slab's first limb.
LW_INLINE const limb *multiply_slab(lw_dtype format, bool has_zero, int qblocks,
                                    const uint8_t *slab, const group_header *header, const limb *at,
                                    vf32 *totals) {
  const size_t qblock_bytes = lw_qblock_bytes(format, NR);
  prefetch_after(slab, qblocks * qblock_bytes);
  vi32 weights[SLAB_QBLOCKS * LW_QUADS][VECTORS];
  LW_UNROLL
  for (int i = 0; i < qblocks * LW_QUADS * VECTORS; i++) {
    const int quad = i / VECTORS, v = i % VECTORS;
    weights[quad][v] =
        load_signed_bytes(format, slab + quad / LW_QUADS * qblock_bytes, quad % LW_QUADS, v);
    __asm__ volatile(""
                     : "+w"(weights[quad][v])); // or compilers unpack too many at once, and spill
  }
  vf32 sums[VECTORS] = {vf32_zero(), vf32_zero()};
  do {
    dot_sum dots[VECTORS] = {dot_begin(0), dot_begin(0)};
    LW_UNROLL
    for (int i = 0; i < qblocks * LW_QUADS * VECTORS; i++) {
      const int quad = i / VECTORS, v = i % VECTORS;
      dots[v] =
          dot_add(LW_I8, dots[v], weights[quad][v], at->values[quad / LW_QUADS], quad % LW_QUADS);
    }
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++) {
      // Whole numbers below 2^24, so only the last step rounds.
      vf32 dot = vf32_from_i32(dots[v]);
      if (has_zero) dot = vf32_fnma(header->zeros[v], vf32_set(at->sum), dot);
      sums[v] = vf32_fma(dot, vf32_set(at->scale), sums[v]);
    }
  } while (!at++->ends_slab);
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++) totals[v] = vf32_fma(sums[v], header->scales[v], totals[v]);
  return at;
}

LW_INLINE void multiply_limbs(lw_dtype format, bool has_zero, const lw_weights *b,
                              const gemv_job *job, const limb *limbs) {
  const size_t qblocks = group_qblocks(b), qblock_bytes = lw_qblock_bytes(format, NR);
  for (size_t panel = 0; panel < job->count; panel++) {
    const uint8_t *weights = lw_panel_group(b, job->panels + panel * b->panel_bytes, 0);
    const limb *at = limbs;
    vf32 totals[VECTORS] = {vf32_zero(), vf32_zero()};
    for (size_t groups = b->groups; groups > 0; groups--) {
      prefetch_after(weights, NR * sizeof(float));
      const group_header header = load_header_as(b, b->quant.scale_dtype, has_zero, weights);
      weights += b->header_bytes;
      for (size_t left = qblocks / SLAB_QBLOCKS; left > 0; left--) {
        at = multiply_slab(format, has_zero, SLAB_QBLOCKS, weights, &header, at, totals);
        weights += SLAB_QBLOCKS * qblock_bytes;
      }
      if (qblocks % SLAB_QBLOCKS == 0) continue;
      at = multiply_slab(format, has_zero, 1, weights, &header, at, totals);
      weights += qblock_bytes;
    }
    for (size_t v = 0; v < VECTORS; v++)
      vf32_store(job->acc + panel * NR + v * LW_LANES, totals[v]);
  }
}

#endif
