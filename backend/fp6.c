// The public FP6 conversions.
#include "simd/convert/fp6.h"
#include "fallback/fp6.h"

#include "backend/context.h"
#include "base/quantized_values.h"

// Tasks begin at multiples of this, so that no two write to one cache line.
enum { BLOCK = 256 };

typedef enum direction { ENCODE, DECODE, PACK, UNPACK } direction;

typedef struct converting {
  const lw_fp6_job *job;
  lw_fp6_conversion *fast, *portable;
  size_t count;
  atomic_size_t first_bad;
} converting;

static void convert_blocks(void *user, size_t thread, size_t first, size_t last) {
  (void)thread;
  converting *c = user;
  const size_t end = LW_MIN(last * BLOCK, c->count);
  size_t at = first * BLOCK;
  if (c->fast) at = c->fast(c->job, at, end);
  at = c->portable(c->job, at, end);
  size_t known = atomic_load(&c->first_bad);
  while (at < end && at < known && !atomic_compare_exchange_weak(&c->first_bad, &known, at))
    continue;
}

static lw_fp6_conversion *kernel_of(const lw_fp6_kernels *kernels, direction way) {
  if (!kernels) return NULL;
  return (lw_fp6_conversion *[]){kernels->encode, kernels->decode, kernels->pack,
                                 kernels->unpack}[way];
}

static lw_status convert(lw_context *context, direction way, const lw_fp6_job *job, size_t count,
                         lw_error *error) {
  static const lw_fp6_kernels portable = {"fp6", lw_fallback_fp6_encode, lw_fallback_fp6_decode,
                                          lw_fallback_fp6_pack, lw_fallback_fp6_unpack};
  if (!context) return lw_fail(error, LW_INVALID, "converting FP6 needs a context");
  if (count == 0) return LW_OK;
  if (!job->from || !job->to) return lw_fail(error, LW_INVALID, "an FP6 buffer is NULL");
  lw_env env = {0};
  LW_TRY(lw_context_enter(context, &env, error));
  converting c = {.job = job,
                  .fast = kernel_of(lw_fp6_kernels_for(&env.target.cpu), way),
                  .portable = kernel_of(&portable, way),
                  .count = count,
                  .first_bad = count};
  lw_parallel_ranges_exact(env.pool, lw_divide_up(count, BLOCK), count / 4, convert_blocks, &c);
  const size_t bad = atomic_load(&c.first_bad);
  if (bad == count) return LW_OK;
  if (way == ENCODE)
    return lw_fail(error, LW_BAD_DATA, "the value at index %zu is NaN, which FP6 cannot hold", bad);
  return lw_fail(error, LW_BAD_DATA, "the code at index %zu is %d, but FP6 codes end at 63", bad,
                 ((const uint8_t *)job->from)[bad]);
}

static lw_status check_types(lw_dtype format, lw_dtype dtype, lw_error *error) {
  if (!lw_is_fp6(format))
    return lw_fail(error, LW_INVALID, "%s is not an FP6 format", lw_dtype_name(format));
  if (dtype == LW_F32 || lw_is_half(dtype)) return LW_OK;
  return lw_fail(error, LW_INVALID, "FP6 converts with float32, float16 and bfloat16, not %s",
                 lw_dtype_name(dtype));
}

static lw_status check_packing(lw_bit_order order, size_t count, size_t bytes, lw_error *error) {
  if (order != LW_LITTLE_BITS && order != LW_BIG_BITS)
    return lw_fail(error, LW_INVALID, "%d is not a bit order", (int)order);
  const size_t needed = count - count / 4;
  if (bytes == needed) return LW_OK;
  return lw_fail(error, LW_INVALID, "%zu FP6 codes take %zu bytes, but the packed buffer has %zu",
                 count, needed, bytes);
}

lw_status lw_fp6_encode(lw_context *context, lw_dtype format, lw_dtype dtype, const void *values,
                        uint8_t *codes, size_t count, lw_error *error) {
  LW_TRY(check_types(format, dtype, error));
  return convert(context, ENCODE, &(lw_fp6_job){values, codes, format, dtype, false}, count, error);
}

lw_status lw_fp6_decode(lw_context *context, lw_dtype format, lw_dtype dtype, const uint8_t *codes,
                        void *values, size_t count, lw_error *error) {
  LW_TRY(check_types(format, dtype, error));
  return convert(context, DECODE, &(lw_fp6_job){codes, values, format, dtype, false}, count, error);
}

lw_status lw_fp6_pack(lw_context *context, lw_bit_order order, const uint8_t *codes, size_t count,
                      uint8_t *packed, size_t bytes, lw_error *error) {
  LW_TRY(check_packing(order, count, bytes, error));
  const lw_fp6_job job = {.from = codes, .to = packed, .big = order == LW_BIG_BITS};
  return convert(context, PACK, &job, count, error);
}

lw_status lw_fp6_unpack(lw_context *context, lw_bit_order order, const uint8_t *packed,
                        size_t bytes, uint8_t *codes, size_t count, lw_error *error) {
  LW_TRY(check_packing(order, count, bytes, error));
  const lw_fp6_job job = {.from = packed, .to = codes, .big = order == LW_BIG_BITS};
  return convert(context, UNPACK, &job, count, error);
}
