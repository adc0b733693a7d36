// Float GEMMs on matrix units.
#include <sys/wait.h>
#include <unistd.h>

#include "base/machine.h"
#include "simd/gemm/sharing.h"
#include "tests/kernels/gemm.h"

typedef struct problem {
  lw_dtype a_dtype, b_dtype;
  size_t m, runs, run_length, n;
  size_t batches, parts; // zero counts as one
  size_t group;          // of an int8 B
  bool gated, strided, transposed;
  bool extreme; // with infinities, NaN and subnormals
} problem;

static bool takes_pairs(const problem *p) {
  return lw_f16_pairs_tier(test_cpu()) && p->a_dtype == LW_F16 && p->b_dtype == LW_F16 &&
         !p->strided && p->run_length % 2 == 0;
}

static const float extremes[] = {INFINITY, -INFINITY, NAN, -NAN, 0, -0.0F, 1e-40F, 3e38F};

static void *random_array(const problem *p, lw_dtype dtype, size_t count) {
  void *data = guarded(lw_dtype_bytes(dtype, count));
  fill_uniform(data, dtype, count, -1, 1);
  for (size_t i = 0; p->extreme && i < 2 * LW_COUNT_OF(extremes); i++)
    lw_store_f32(data, dtype, random_bits() % count, extremes[i / 2]);
  return data;
}

// Also gives the weights' values, as a dense fp32 matrix.
static lw_weights quantized_weights(size_t n, size_t k, size_t group, lw_weights *matrix) {
  const size_t groups = lw_divide_up(k, group);
  const lw_tensor codes = GUARDED_TENSOR(LW_I8, n, k), scales = GUARDED_TENSOR(LW_F32, n, groups);
  float *values = guarded(n * k * sizeof *values);
  fill_uniform(scales.data, LW_F32, n * groups, -0.01F, 0.01F);
  for (size_t i = 0; i < n * k; i++) {
    const int8_t code = ((int8_t *)codes.data)[i] = (int8_t)random_between(-128, 127);
    values[i] = code * ((float *)scales.data)[i / k * groups + i % k / group];
  }
  *matrix = (lw_weights){.data = values, LW_F32, n, k, .n_stride = k, .k_stride = 1};
  const lw_quant quant = {LW_QUANT_STATIC, LW_I8,          LW_F32,
                          .levels = 1,     .row_group = 1, .group = group};
  const lw_gemm_kernel *kernel = lw_weight_only_kernels_for(test_cpu());
  return packed(lw_lay_out_weights(kernel, &unquantized, &quant, LW_I8, n, k), &unquantized, 1,
                &codes, &scales, NULL);
}

// A is [run][batch][row][run_length]. `matrices` gets each part's B before packing.
static lw_gemm make_gemm(const problem *p, lw_weights *matrices) {
  const size_t k = p->runs * p->run_length, batches = LW_MAX(p->batches, 1);
  const size_t rows = batches * p->m;
  lw_gemm gemm = {random_array(p, p->a_dtype, rows * k),
                  p->a_dtype,
                  .batches.operands = 3,
                  .rows.operands = 2,
                  .runs.operands = 2,
                  .run_length = p->run_length,
                  .part_count = LW_MAX(p->parts, 1),
                  .gated = p->gated};
  size_t b_bytes = 0;
  for (size_t i = 0; i < gemm.part_count; i++) {
    const size_t n = p->n + (p->gated ? 0 : 21 * i);
    if (p->b_dtype == LW_I8) {
      gemm.parts[i] = plain_part(quantized_weights(n, k, p->group, &matrices[i]), rows);
      continue;
    }
    matrices[i] = (lw_weights){.data = random_array(p, p->b_dtype, batches * n * k),
                               p->b_dtype,
                               n,
                               k,
                               .n_stride = p->transposed ? 1 : k,
                               .k_stride = p->transposed ? n : 1};
    const lw_gemm_kernel *packer =
        (takes_pairs(p) ? lw_f16_pairs_kernels_for : lw_float_kernels_for)(test_cpu());
    const lw_weights b = p->strided ? matrices[i] : packed_floats(packer, &matrices[i], batches);
    gemm.parts[i] = plain_part(b, rows);
    b_bytes = p->strided ? lw_dtype_bytes(p->b_dtype, n * k) : b.panels * b.panel_bytes;
  }
  lw_loops_add(&gemm.batches, &(lw_loop){batches, {p->m * p->run_length, p->m, b_bytes}});
  lw_loops_add(&gemm.rows, &(lw_loop){p->m, {p->run_length, 1}});
  lw_loops_add(&gemm.runs, &(lw_loop){p->runs, {rows * p->run_length}});
  return gemm;
}

static size_t output_count(const lw_gemm *gemm, size_t part) {
  return lw_loops_count(&gemm->batches) * lw_loops_count(&gemm->rows) * gemm->parts[part].b.n;
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

// On SME each result must be exactly a chain of fused multiply-adds, or of sums of fp16 pairs. A
// BLAS may sum in any order.
static void compare(const problem *p, const lw_gemm *gemm, const lw_weights *matrices) {
  const size_t rows = LW_MAX(p->batches, 1) * p->m;
  const bool pairs = takes_pairs(p);
  for (size_t part = 0; part < gemm->part_count; part++) {
    const lw_weights *b = &matrices[part];
    for (size_t i = 0; i < output_count(gemm, part); i++) {
      const size_t row = i / b->n, first = row / p->m * b->n * b->k + i % b->n * b->n_stride;
      float chain = 0, pair = 0;
      double sum = 0, magnitude = 0;
      for (size_t k = 0; k < b->k; k++) {
        const size_t at = (k / p->run_length * rows + row) * p->run_length + k % p->run_length;
        const float x = flushed(lw_load_f32(gemm->a, p->a_dtype, at));
        const float w = flushed(lw_load_f32(b->data, b->dtype, first + k * b->k_stride));
        pair = k % 2 ? fmaf(x, w, pair) : x * w;
        chain = !pairs ? flushed(fmaf(x, w, chain)) : k % 2 ? chain + pair : chain;
        sum += (double)x * w;
        magnitude += fabs((double)x * w);
      }
      const bool is_chain = lw_cpu_uses(test_cpu(), LW_CPU_SME2);
      assert_element(gemm->parts[part].epilogue.output, LW_F32, i, is_chain ? chain : sum,
                     is_chain ? 0 : magnitude * 0x1p-21, "%s by %s, %zux%zux%zux%zu",
                     lw_dtype_name(p->a_dtype), lw_dtype_name(p->b_dtype), p->m, p->runs,
                     p->run_length, p->n);
    }
  }
}

// Stands in for other threads, which take and release the matrix unit at random.
static struct {
  lw_blocking real;
  size_t unit_calls, vector_calls;
  bool holds;
  uint64_t calls; // a sum of the hashes of the unit's calls
} rival;

static void move_rival(const lw_gemm *gemm) {
  if (!gemm->sharing || random_bits() % 2) return;
  if (rival.holds)
    lw_release_unit(gemm);
  else
    lw_take_unit(gemm, true);
  rival.holds = !rival.holds;
}

static void spy_on_unit(const lw_gemm_tile *tile) {
  rival.unit_calls++;
  const uint64_t call = tile->m << 48 ^ tile->n << 32 ^ tile->column << 16 ^ tile->run_length;
  rival.calls += call * call * 0x9E3779B97F4A7C15U >> 7;
  rival.real.ukernel(tile);
  move_rival(tile->gemm);
}

static void spy_on_vectors(const lw_gemm_tile *tile) {
  assert_true(rival.holds);
  // The unit still has work for about as long as this call takes.
  const size_t work = tile->m * tile->n * tile->run_length;
  assert_true(tile->gemm->sharing->work_left >= (int64_t)((rival.real.vector_slowdown - 1) * work));
  rival.vector_calls++;
  rival.real.vector_ukernel(tile);
  move_rival(tile->gemm);
}

static void spy_on_packing(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  move_rival(gemm);
  rival.real.pack_a(gemm, rows, m, packed);
}

static void run(lw_gemm *gemm, size_t threads, size_t units) {
  lw_cpu cpu = small_cpu();
  cpu.matrix_units = units;
  lw_plan_gemm(gemm, &cpu, threads);
  assert_kernel_name(gemm->plan.kernel->name, "float_matrix");
  lw_blocking *blocking = &gemm->plan.blocking;
  rival = (__typeof__(rival)){.real = *blocking};
  blocking->ukernel = spy_on_unit;
  if (blocking->vector_ukernel) blocking->vector_ukernel = spy_on_vectors;
  if (blocking->pack_a) blocking->pack_a = spy_on_packing;
  lw_run_gemm(gemm, serial_pool(threads), guarded(gemm->plan.scratch_bytes));
  assert_true(rival.unit_calls > 0);
}

static void run_again(lw_gemm gemm, size_t threads, size_t units) {
  const lw_gemm before = gemm;
  for (size_t i = 0; i < gemm.part_count; i++)
    gemm.parts[i].epilogue.output = guarded(output_count(&gemm, i) * sizeof(float));
  run(&gemm, threads, units);
  for (size_t i = 0; i < gemm.part_count; i++)
    assert_memory_equal(before.parts[i].epilogue.output, gemm.parts[i].epilogue.output,
                        output_count(&gemm, i) * sizeof(float));
}

// Returns the calls of the vector microkernel.
static size_t check(problem p) {
  lw_weights matrices[LW_MAX_PARTS];
  lw_gemm gemm = make_gemm(&p, matrices);
  run(&gemm, 1, 1);
  assert_int_equal(rival.vector_calls, 0);
  compare(&p, &gemm, matrices);
  run_again(gemm, (size_t)random_between(2, 9), 1);
  release_guarded();
  return rival.vector_calls;
}

static void every_tile_shape(void **state) {
  (void)state;
  for (size_t m = LW_GEMV_ROWS + 1; m <= 49; m++)
    check((problem){float_dtypes[m % 3], LW_F32, m, 1, 1 + m % 9, .n = random_between(1, 40)});
  for (size_t n = 1; n <= 8 * 17; n += 15) {
    check((problem){LW_F32, float_dtypes[n % 3], 7, 1, 6, .n = n});
    check((problem){LW_F32, float_dtypes[n % 4 % 3], 19, 1, 5, .n = n});
  }
}

static void every_length_of_run(void **state) {
  (void)state;
  for (size_t length = 0; length <= 133; length += length % 16 < 2 || length % 16 > 13 ? 1 : 6)
    check((problem){length % 5 ? LW_F32 : LW_F16, LW_F32, 18, 1 + length % 3, length, .n = 3});
  check((problem){LW_F32, LW_BF16, 9, 2 * LW_MAX_PIECE_RUNS + 1, 3, .n = 17});
  check((problem){LW_F32, LW_F16, 40, 0, 3, 19, .strided = true});
}

static void fp16_goes_in_pairs(void **state) {
  (void)state;
  for (size_t i = 0; i < 24; i++)
    check((problem){LW_F16, LW_F16, 5 + 3 * i, 1 + i % 3, 2 * (i % 4 ? i : 60 + i / 4),
                    .n = 1 + 5 * i});
  check((problem){LW_F16, LW_F16, 300, 3, 10, 20, .batches = 2});
  check((problem){LW_F16, LW_F16, 18, 1, 1030, 20, .parts = 2});
  assert_true(check((problem){LW_F16, LW_F16, 75, 2, 14, 610, .extreme = true}) > 0);
  assert_true(check((problem){LW_F16, LW_F16, 5, 1, 1026, .n = 600}) > 0);
}

static void pieces_and_blocks_join_up(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    check((problem){dtype, dtype, 5 + 7 * dtype % 20, 1, 1031, .n = 35});
    check((problem){dtype, dtype, 300, 2, 9, .n = 20});
    check((problem){dtype, dtype, 6, 1, 10, .n = 600});
  }
  check((problem){LW_F32, LW_F32, 17, 3, 701, .n = 17});
}

static void strided_weights_and_batches(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    check((problem){dtype, dtype, 10, 1, 47, 53, .batches = 3, .strided = true});
    check(
        (problem){dtype, dtype, 37, 1, 21, 35, .batches = 5, .strided = true, .transposed = true});
    check((problem){LW_F32, dtype, 21, 2, 7, 18, .batches = 2});
  }
}

static void quantized_weights_are_dequantized(void **state) {
  (void)state;
  check((problem){LW_F32, LW_I8, 5, 1, 70, 71, .group = 32});
  check((problem){LW_F16, LW_I8, 40, 1, 37, 200, .group = 37});
  check((problem){LW_BF16, LW_I8, 17, 1, 1080, 9, .group = 24});
}

static void parts_share_a(void **state) {
  (void)state;
  check((problem){LW_F32, LW_F32, 35, 1, 19, 30, .parts = 3});
  check((problem){LW_F16, LW_F16, 12, 1, 19, 290, .parts = 2, .gated = true});
}

static void vectors_give_the_same_bits(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    assert_true(check((problem){dtype, dtype, 75, 1, 23, 310, .extreme = true}) > 0);
    assert_true(check((problem){LW_F32, dtype, 290, 2, 9, 70, .strided = true}) > 0);
  }
  assert_true(check((problem){LW_F32, LW_F32, 6, 1, 1030, .n = 400}) > 0);
}

static void vectors_stay_out_unless_they_help(void **state) {
  (void)state;
  // One panel would take them longer than the unit needs for everything.
  assert_int_equal(check((problem){LW_F32, LW_F32, 64, 1, 50, .n = 128}), 0);
  lw_weights matrix;
  lw_gemm gemm = make_gemm(&(problem){LW_F32, LW_F32, 128, 1, 5, .n = 512}, &matrix);
  run(&gemm, 2, 2);
  assert_int_equal(rival.vector_calls, 0);
  run_again(gemm, 2, 1);
  assert_true(rival.vector_calls > 0);
}

static void check_blas(problem p) {
  lw_weights matrices[LW_MAX_PARTS];
  lw_gemm gemm = make_gemm(&p, matrices);
  run(&gemm, 1, 1);
  compare(&p, &gemm, matrices);
  const uint64_t calls = rival.calls;
  for (size_t threads = 2; threads < 20; threads *= 3) {
    run_again(gemm, threads, 1);
    assert_int_equal(rival.calls, calls);
  }
  release_guarded();
}

static void blas_gets_the_same_calls_from_any_threads(void **state) {
  (void)state;
  check_blas((problem){LW_F32, LW_F32, 129, 1, 530, .n = 33});
  check_blas((problem){LW_F32, LW_F16, 1100, 2, 128, .n = 64});
  check_blas((problem){LW_BF16, LW_BF16, 48, 1, 33, .n = 530});
  check_blas((problem){LW_F16, LW_F16, 50, 1, 67, 250, .parts = 3});
  check_blas((problem){LW_F32, LW_F32, 50, 1, 64, 270, .parts = 2, .gated = true});
}

static void blas_takes_any_weights(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    check_blas((problem){dtype, dtype, 49, 1, 70, 261, .batches = 2, .strided = true});
    check_blas((problem){dtype, dtype, 48, 1, 515, 35, .strided = true, .transposed = true});
  }
  check_blas((problem){LW_F32, LW_I8, 48, 1, 64, 257, .group = 32});
  check_blas((problem){LW_F16, LW_I8, 48, 1, 552, 33, .group = 24});
}

static void blas_multiplies_nan_by_zero(void **state) {
  (void)state;
  const problem p = {LW_F32, LW_F32, 129, 1, 64, 256, .strided = true};
  lw_weights b;
  lw_gemm gemm = make_gemm(&p, &b);
  float *a = (float *)gemm.a, *w = (float *)b.data;
  a[3] = a[128 * 64 + 3] = INFINITY, w[7 * 64 + 3] = 0;
  a[5] = a[128 * 64 + 5] = 0, w[9 * 64 + 5] = NAN;
  run(&gemm, 1, 1);
  compare(&p, &gemm, &b);
}

static void small_gemms_stay_on_vectors(void **state) {
  (void)state;
  static const size_t shapes[][3] = {{47, 256, 256}, {99, 31, 999}, {99, 999, 31}, {99, 127, 128}};
  for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) {
    const lw_weights b = {.dtype = LW_F32, shapes[i][1], shapes[i][2]};
    lw_gemm gemm = plain_gemm(NULL, LW_F32, &unquantized, shapes[i][0], b);
    lw_plan_gemm(&gemm, test_cpu(), 1);
    assert_ptr_equal(gemm.plan.kernel, lw_float_kernels_for(test_cpu()));
  }
}

// With its parent's plan. K is one piece, so the vector microkernel's result is a chain.
static void a_forked_child_uses_vectors(void **state) {
  (void)state;
  const problem p = {LW_F16, LW_F16, 131, 1, 500, .n = 70};
  lw_weights b;
  lw_gemm gemm = make_gemm(&p, &b);
  lw_plan_gemm(&gemm, test_cpu(), 1);
  assert_kernel_name(gemm.plan.kernel->name, "float_matrix");
  void *scratch = guarded(gemm.plan.scratch_bytes);
  const pid_t child = fork();
  if (child == 0) {
    lw_cpu cpu;
    bool right = lw_machine_detect(&cpu, NULL) == LW_OK && !lw_cpu_has(&cpu, LW_CPU_ACCELERATE);
    float *output = gemm.parts[0].epilogue.output;
    memset(output, 0xFF, p.m * p.n * sizeof *output);
    lw_run_gemm(&gemm, NULL, scratch);
    for (size_t i = 0; i < p.m * p.n; i++) {
      float chain = 0;
      for (size_t k = 0; k < b.k; k++)
        chain = fmaf(lw_load_f32(gemm.a, LW_F16, i / p.n * b.k + k),
                     lw_load_f32(b.data, LW_F16, i % p.n * b.k + k), chain);
      right &= output[i] == chain;
    }
    _exit(!right);
  }
  int status = -1;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);
}

#ifdef __aarch64__
#include "simd/vec/sme.h"

// As a caller that has ZA state calls a function that knows nothing of it.
static void the_callers_state_is_kept(void **state) {
  (void)state;
  enum { BYTES = LW_SME_BYTES * LW_SME_BYTES };
  float *za = guarded(BYTES), *saved = guarded(BYTES);
  fill_uniform(za, LW_F32, BYTES / sizeof *za, -1, 1);
  _Alignas(16) const uint64_t lazy_save[2] = {(uintptr_t)saved, LW_SME_BYTES};
  float acc[LW_SME_LANES * LW_SME_LANES] = {0};
  const ptrdiff_t zero = 0;
  const lw_gemm_tile tile = {.m = 5,
                             .n = 1,
                             .a = acc,
                             .a_rows = &zero,
                             .a_runs = &zero,
                             .run_count = 1,
                             .run_length = 1,
                             .b = acc,
                             .acc = acc,
                             .acc_stride = LW_SME_LANES};
  lw_ukernel *const ukernel = lw_float_matrix_kernels_for(test_cpu())->ukernel;
  register double kept __asm__("d8") = 1.5;
  // clang-format off
  __asm__ volatile(LW_INST(0xD503457F) // smstart za
                   "mov x16, %[za]\n"
                   "mov w15, #0\n"
                   "1:" LW_INST(0xE1006200) // ldr za[w15, 0], [x16]
                   "add x16, x16, #64\n"
                   "add w15, w15, #1\n"
                   "tbz w15, #6, 1b\n"
                   "msr S3_3_C13_C0_5, %[block]\n"
                   "msr fpsr, xzr\n"
                   : "+w"(kept) : [za] "r"(za), [block] "r"(lazy_save) : "x15", "x16", "memory");
  // clang-format on
  ukernel(&tile);
  uint64_t block, modes, flags;
  __asm__ volatile("mrs %0, S3_3_C13_C0_5\n mrs %1, S3_3_C4_C2_2\n mrs %2, fpsr"
                   : "=r"(block), "=r"(modes), "=r"(flags), "+w"(kept)::"memory");
  assert_true(kept == 1.5);
  assert_int_equal(block, 0);
  assert_int_equal(modes, 0);
  assert_int_equal(flags, 0);
  assert_memory_equal(saved, za, BYTES);
}
#endif

static const char *sme_tier(const lw_cpu *cpu) {
  return lw_cpu_uses(cpu, LW_CPU_SME2) ? lw_float_matrix_tier(cpu) : NULL;
}

static const char *blas_tier(const lw_cpu *cpu) {
  return sme_tier(cpu) ? NULL : lw_float_matrix_tier(cpu);
}

int main(void) {
  ask_for_openblas();
  const struct CMUnitTest blas_tests[] = {
      cmocka_unit_test(blas_gets_the_same_calls_from_any_threads),
      cmocka_unit_test(blas_takes_any_weights), cmocka_unit_test(blas_multiplies_nan_by_zero),
      cmocka_unit_test(small_gemms_stay_on_vectors), cmocka_unit_test(a_forked_child_uses_vectors)};
  const struct CMUnitTest sme_tests[] = {
      cmocka_unit_test(every_tile_shape),
      cmocka_unit_test(every_length_of_run),
      cmocka_unit_test(fp16_goes_in_pairs),
      cmocka_unit_test(pieces_and_blocks_join_up),
      cmocka_unit_test(strided_weights_and_batches),
      cmocka_unit_test(quantized_weights_are_dequantized),
      cmocka_unit_test(parts_share_a),
      cmocka_unit_test(vectors_give_the_same_bits),
      cmocka_unit_test(vectors_stay_out_unless_they_help),
#ifdef __aarch64__
      cmocka_unit_test(the_callers_state_is_kept),
#endif
  };
  return run_kernel_tests(sme_tests, LW_COUNT_OF(sme_tests), sme_tier) |
         run_kernel_tests(blas_tests, LW_COUNT_OF(blas_tests), blas_tier);
}
