// The epilogue of static int8 layers, for epilogue.c. A strip is up to four vectors of columns,
// whose int8 results fill one vector.
#ifndef LW_SIMD_GEMM_UKERNELS_REQUANTIZE_H
#define LW_SIMD_GEMM_UKERNELS_REQUANTIZE_H

#include "base/assert.h"
#include "base/tensor.h"
#include "simd/gemm/epilogue.h"
#include "simd/vec/narrow.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LW_LANES };

// What the loops are specialized for, where these are constants.
typedef struct requantizing {
  bool to_int8, adds, rounds, adds_int8, has_zeros;
} requantizing;

// Up to a strip's bytes, from or to a buffer that has room for all.
LW_INLINE void fill_strip(float *buffer, const int8_t *from, size_t count) {
  if (count % sizeof(float))
    memcpy(buffer, from, count);
  else
    vf32_store(buffer, vf32_load_upto(LW_F32, from, 0, count / sizeof(float)));
}

LW_INLINE void store_strip(int8_t *to, vi32 bytes, size_t count) {
  if (count % sizeof(float)) {
    int32_t buffer[LW_LANES];
    vi32_store(buffer, bytes);
    memcpy(to, buffer, count);
  } else {
    vf32_store_upto(LW_F32, to, 0, vf32_of_bits(bytes), count / sizeof(float));
  }
}

// A static layer's are packed, as fp32 for each column.
LW_INLINE vf32 load_factors(const lw_by_column *numbers, float absent, size_t column,
                            size_t count) {
  LW_ASSERT(!numbers->data || (numbers->dtype == LW_F32 && !numbers->uniform));
  return numbers->data ? vf32_load_upto(LW_F32, numbers->data, column, count) : vf32_set(absent);
}

// As for an lw_term, NEON is faster to load an addend afresh than to copy it.
LW_INLINE vf32 addend(const vf32 *x) {
#ifdef LW_ISA_NEON
  vf32 loaded;
  __asm__ volatile("ldr %q0, %1" : "=w"(loaded) : "m"(*x));
  return loaded;
#else
  return *x;
#endif
}

LW_INLINE vf32 add_operand(requantizing as, const lw_requantization *r, vf32 x, vf32 other) {
  if (as.rounds) x = vf32_round(x);
  if (as.has_zeros) {
    x = vf32_sub(x, vf32_set(r->zero));
    other = vf32_sub(other, vf32_set(r->operand_zero));
  }
  other = vf32_fma(other, vf32_set(r->operand_gain), vf32_set(r->shift));
  return vf32_clamp(vf32_fma(x, vf32_set(r->gain), other), vf32_set(r->low), vf32_set(r->high));
}

// Every row of `count` columns from `first` on, which need `vectors` vectors.
LW_INLINE void requantize_strip(requantizing as, const lw_epilogue *epilogue,
                                const lw_accumulators *acc, size_t first, int vectors,
                                size_t count) {
  const size_t column = acc->column + first, stride = acc->stride;
  const float low = epilogue->activation.alpha, high = epilogue->activation.beta;
  const lw_requantization r = epilogue->requantization;
  const void *operand = epilogue->operand;
  void *output = epilogue->output;
  const float *from = acc->acc + first;
  vf32 scale[STRIP_VECTORS], shift[STRIP_VECTORS];
  size_t lanes[STRIP_VECTORS];
  LW_UNROLL
  for (int v = 0; v < vectors; v++) {
    lanes[v] = v + 1 < vectors ? LW_LANES : count - v * LW_LANES;
    scale[v] = load_factors(&epilogue->scale, 1.0f, column + v * LW_LANES, lanes[v]);
    shift[v] = load_factors(&epilogue->shift, -0.0f, column + v * LW_LANES, lanes[v]);
  }
  float tail[LW_LANES] = {0};
  for (const ptrdiff_t *row = acc->offsets, *end = row + acc->rows; row < end;
       row++, from += stride) {
    const size_t at = (size_t)*row + column;
    const int8_t *bytes = as.adds && as.adds_int8 ? (const int8_t *)operand + at : NULL;
    if (as.adds && as.adds_int8 && count < STRIP) {
      fill_strip(tail, bytes, count);
      bytes = (const int8_t *)tail;
    }
    vi32 whole[STRIP_VECTORS];
    vf32 unclamped[STRIP_VECTORS];
    LW_UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) {
      if (v >= vectors) continue; // as the loop's bound, this stops Clang from unrolling it
      const size_t i = (size_t)v * LW_LANES;
      unclamped[v] =
          vf32_fma(vf32_load_upto(LW_F32, from, i, lanes[v]), scale[v], addend(&shift[v]));
      vf32 x = vf32_clamp(unclamped[v], vf32_set(low), vf32_set(high));
      if (as.adds) {
        x = add_operand(as, &r, x,
                        as.adds_int8 ? vf32_from_i32(vi32_load_i8(bytes + i))
                                     : vf32_load_upto(LW_F32, operand, at + i, lanes[v]));
      }
      if (!as.to_int8) vf32_store_upto(LW_F32, output, at + i, x, lanes[v]);
      whole[v] = vi32_round(x);
    }
    LW_UNROLL
    for (int v = vectors; v < STRIP_VECTORS; v++) whole[v] = whole[0], unclamped[v] = unclamped[0];
    if (!as.to_int8) continue;
    store_strip((int8_t *)output + at,
                as.adds ? vi32_narrow_four(whole) : vf32_round_four(unclamped, low, high), count);
  }
}

LW_INLINE void requantize_as(requantizing as, const lw_epilogue *epilogue,
                             const lw_accumulators *acc) {
  size_t first = 0;
  for (; first + STRIP <= acc->columns; first += STRIP)
    requantize_strip(as, epilogue, acc, first, STRIP_VECTORS, STRIP);
  const size_t left = acc->columns - first;
  LW_UNROLL
  for (int vectors = 1; vectors <= STRIP_VECTORS; vectors++) {
    if (lw_divide_up(left, LW_LANES) == (size_t)vectors)
      requantize_strip(as, epilogue, acc, first, vectors, left);
  }
}

static __attribute__((noinline)) void requantize(const lw_epilogue *epilogue,
                                                 const lw_accumulators *acc) {
  LW_ASSERT(epilogue->activation.fn == LW_UNARY_CLAMP && !epilogue->bias.data);
  LW_ASSERT(epilogue->combine == LW_NO_OPERAND || epilogue->combine == LW_ADD_REQUANTIZED);
  const lw_requantization *r = &epilogue->requantization;
  const requantizing as = {epilogue->dtype == LW_I8, true, r->rounds, r->operand_dtype == LW_I8,
                           r->zero != 0 || r->operand_zero != 0};
  if (!epilogue->combine)
    requantize_as((requantizing){.to_int8 = true}, epilogue, acc);
  else if (as.to_int8 && as.rounds && as.adds_int8 && !as.has_zeros)
    requantize_as((requantizing){true, true, true, true, false}, epilogue, acc);
  else
    requantize_as(as, epilogue, acc);
}

#endif
