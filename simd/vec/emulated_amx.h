// simd/vec/amx.h in plain C, after the pseudocode in Intel's manual, so that tests can check those
// kernels anywhere. An assertion fails wherever the CPU would fault.
#ifndef LW_SIMD_VEC_EMULATED_AMX_H
#define LW_SIMD_VEC_EMULATED_AMX_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "base/assert.h"

typedef union amx_row {
  int8_t s8[AMX_ROW_BYTES];
  uint8_t u8[AMX_ROW_BYTES];
  uint16_t bf16[AMX_ROW_BYTES / 2];
  uint32_t u32[AMX_ROW_BYTES / 4];
  float f32[AMX_ROW_BYTES / 4];
} amx_row;

typedef struct amx_registers {
  amx_config config;
  amx_row tiles[AMX_TILES][AMX_ROWS];
} amx_registers;

// Weak, so that all the files that include this share it.
__attribute__((weak)) _Thread_local amx_registers lw_emulated_amx;

static inline size_t amx_rows_of(int t) { return lw_emulated_amx.config.rows[t]; }
static inline size_t amx_bytes_of(int t) { return lw_emulated_amx.config.row_bytes[t]; }

static inline amx_row *amx_tile(int t) {
  LW_ASSERT(lw_emulated_amx.config.palette == 1 && t >= 0 && t < AMX_TILES);
  LW_ASSERT(amx_rows_of(t) > 0 && amx_bytes_of(t) % 4 == 0);
  return lw_emulated_amx.tiles[t];
}

// Stricter than the CPU: it takes only palette 1 from its first row, and only after a release.
static inline void amx_configure(const amx_config *config) {
  LW_ASSERT(lw_emulated_amx.config.palette == 0);
  LW_ASSERT(config->palette == 1 && config->start_row == 0);
  for (size_t i = 0; i < sizeof config->reserved; i++) LW_ASSERT(config->reserved[i] == 0);
  for (size_t t = 0; t < sizeof config->rows; t++) {
    LW_ASSERT(config->rows[t] <= (t < AMX_TILES ? AMX_ROWS : 0));
    LW_ASSERT(config->row_bytes[t] <= AMX_ROW_BYTES && !config->row_bytes[t] == !config->rows[t]);
  }
  lw_emulated_amx = (amx_registers){.config = *config};
}

static inline void amx_release(void) { memset(&lw_emulated_amx, 0, sizeof lw_emulated_amx); }
static inline void amx_zero(int t) { memset(amx_tile(t), 0, AMX_ROWS * sizeof(amx_row)); }

static inline void amx_load(int t, const void *base, size_t stride) {
  amx_zero(t);
  for (size_t row = 0; row < amx_rows_of(t); row++)
    memcpy(amx_tile(t) + row, (const char *)base + row * stride, amx_bytes_of(t));
}
#define amx_stream amx_load

static inline void amx_store(int t, void *base, size_t stride) {
  const amx_row *rows = amx_tile(t);
  for (size_t row = 0; row < amx_rows_of(t); row++)
    memcpy((char *)base + row * stride, rows + row, amx_bytes_of(t));
}

typedef struct amx_operands {
  amx_row *c;
  const amx_row *a, *b;
  size_t m, k, n; // the last two in lanes of 32 bits
} amx_operands;

static inline amx_operands amx_operands_of(int c, int a, int b) {
  LW_ASSERT(c != a && c != b && a != b);
  LW_ASSERT(amx_rows_of(c) == amx_rows_of(a) && amx_bytes_of(c) == amx_bytes_of(b));
  LW_ASSERT(amx_bytes_of(a) == 4 * amx_rows_of(b));
  return (amx_operands){amx_tile(c),    amx_tile(a),    amx_tile(b),
                        amx_rows_of(c), amx_rows_of(b), amx_bytes_of(c) / 4};
}

static inline void amx_dot_bytes(amx_operands o, bool b_is_signed) {
  for (size_t m = 0; m < o.m; m++) {
    for (size_t k = 0; k < 4 * o.k; k++) {
      const amx_row *b = &o.b[k / 4];
      for (size_t n = 0, at = k % 4; n < o.n; n++, at += 4)
        o.c[m].u32[n] += (uint32_t)(o.a[m].s8[k] * (b_is_signed ? b->s8[at] : b->u8[at]));
    }
  }
}
#define amx_dot_s8s8(c, a, b) amx_dot_bytes(amx_operands_of(c, a, b), true)
#define amx_dot_s8u8(c, a, b) amx_dot_bytes(amx_operands_of(c, a, b), false)

static inline float amx_flushed(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }

static inline float amx_upcast(uint16_t bf16) {
  float x;
  memcpy(&x, &(uint32_t){(uint32_t)bf16 << 16}, sizeof x);
  return amx_flushed(x);
}

// The even and the odd elements of K are summed apart, and only then added to the accumulator.
static inline void amx_dot_bf16(int c, int a, int b) {
  const amx_operands o = amx_operands_of(c, a, b);
  for (size_t m = 0; m < o.m; m++) {
    float sums[AMX_ROW_BYTES / 2] = {0};
    for (size_t k = 0; k < o.k; k++) {
      const float pair[] = {amx_upcast(o.a[m].bf16[2 * k]), amx_upcast(o.a[m].bf16[2 * k + 1])};
      for (size_t i = 0; i < 2 * o.n; i++)
        sums[i] = amx_flushed(fmaf(pair[i % 2], amx_upcast(o.b[k].bf16[i]), sums[i]));
    }
    for (size_t n = 0; n < o.n; n++)
      o.c[m].f32[n] =
          amx_flushed(amx_flushed(o.c[m].f32[n]) + amx_flushed(sums[2 * n] + sums[2 * n + 1]));
  }
}

#endif
