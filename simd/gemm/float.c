#include "simd/gemm/float.h"

#include "simd/gemm/qpanels.h"

enum {
  LINE_FLOATS = 16,
  MAX_UNPACKED_K = 512,
  UPCASTING_TILES = 4, // up to this many, each upcasts 16-bit weights as it loads them
  GEMV_PANELS = 16,    // in a call, of which a microkernel streams up to four at once
  MATRIX_TASKS = 4,    // for each thread
};

void lw_lay_out_panels(lw_weights *b, const lw_quant *a) {
  (void)a;
  b->padded_k = lw_round_up(b->k, b->kernel->kr);
  b->panel_bytes = lw_dtype_bytes(b->dtype, b->nr * b->padded_k);
}

static void pack_rounded(const lw_weights *b, const lw_pack_kernels *kernels,
                         const lw_tensor *weights, size_t first, size_t count, uint16_t *panel) {
  enum { PIECE = 256 };
  _Alignas(64) uint16_t rounded[LW_MAX_NR][PIECE];
  for (size_t k = 0; k < b->k; k += PIECE) {
    const size_t length = LW_MIN(b->k - k, PIECE);
    for (size_t i = 0; i < count; i++)
      kernels->to_bf16(lw_tensor_at(weights, (int64_t)((first + i) * b->k + k)), weights->dtype,
                       rounded[i], length);
    kernels->pack(
        &(lw_weights){
            .data = rounded, LW_F32, count, length / 2, .n_stride = PIECE / 2, .k_stride = 1},
        LW_F32, panel + k * b->nr);
  }
}

void lw_pack_float_panel(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                         size_t first, size_t count, void *panel) {
  if (b->kernel->kr == 2 && sources[0]->dtype != b->dtype) {
    pack_rounded(b, lw_pack_kernels_for(cpu), sources[0], first, count, panel);
    return;
  }
  // A pair of 16-bit numbers moves as one fp32.
  const lw_dtype dtype = b->kernel->kr == 2 ? LW_F32 : b->dtype;
  const size_t k = b->k / b->kernel->kr;
  const char *data = (const char *)sources[0]->data + lw_dtype_bytes(dtype, first * k);
  lw_pack_kernels_for(cpu)->pack(
      &(lw_weights){.data = data, dtype, count, k, .n_stride = (ptrdiff_t)k, .k_stride = 1}, dtype,
      panel);
}

void lw_unpack_float_column(const lw_weights *b, size_t column, lw_dtype dtype, void *output) {
  const size_t size = lw_dtype_size(b->dtype) * b->kernel->kr, stride = b->nr * size;
  const char *from =
      (const char *)b->data + column / b->nr * b->panel_bytes + column % b->nr * size;
  for (size_t k = 0, kr = b->kernel->kr; dtype != b->dtype && k < b->k; k++)
    lw_store_f32(output, dtype, (ptrdiff_t)k,
                 lw_load_f32(from + k / kr * stride, b->dtype, (ptrdiff_t)(k % kr)));
  if (dtype != b->dtype) return;
  for (size_t i = 0, count = b->k / b->kernel->kr; i < count; i++) {
    if (size == sizeof(float))
      memcpy((char *)output + i * sizeof(float), from + i * stride, sizeof(float));
    else
      memcpy((char *)output + i * sizeof(uint16_t), from + i * stride, sizeof(uint16_t));
  }
}

// `data` stands for b->data.
static void upcast_panels(const lw_weights *b, const char *data, const lw_cpu *cpu, size_t column,
                          size_t n, size_t k, size_t kc, float *panels) {
  const lw_pack_kernels *kernels = lw_pack_kernels_for(cpu);
  const size_t nr = lw_float_kernels_for(cpu)->nr;
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(b->dtype);
  if (!b->kernel) {
    lw_weights piece = {.dtype = b->dtype, .k = kc, b->n_stride, b->k_stride};
    for (size_t i = 0; i < n; i += nr) {
      piece.data =
          data + ((ptrdiff_t)(column + i) * b->n_stride + (ptrdiff_t)k * b->k_stride) * size;
      piece.n = LW_MIN(b->n - column - i, nr);
      kernels->pack(&piece, LW_F32, panels + i * kc);
    }
  } else if (b->kernel->dequantize) {
    // A float panel is one or two quantized ones. Past the last, any finite numbers will do.
    for (size_t i = 0; i < lw_round_up(n, nr); i += b->nr) {
      const char *panel = data + LW_MIN((column + i) / b->nr, b->panels - 1) * b->panel_bytes;
      b->kernel->dequantize(b, panel, k, kc, panels + i / nr * nr * kc + i % nr, nr);
    }
  } else {
    kernels->upcast(data + (column * b->k + k * nr) * size, b->dtype, (ptrdiff_t)(b->k * nr),
                    panels, kc * nr, lw_divide_up(n, nr), kc * nr);
  }
}

void lw_upcast_panels(const lw_weights *b, const lw_cpu *cpu, size_t column, size_t n, size_t k,
                      size_t kc, float *panels) {
  upcast_panels(b, b->data, cpu, column, n, k, kc, panels);
}

void lw_upcast_b(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  const char *data = tile->panels - (b->kernel ? tile->column / b->nr * b->panel_bytes : 0);
  upcast_panels(b, data, tile->gemm->plan.cpu, tile->column, tile->n, tile->k,
                tile->run_count * tile->run_length, (float *)tile->b);
}

void lw_upcast_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const lw_pack_kernels *kernels = lw_pack_kernels_for(gemm->plan.cpu);
  const size_t length = gemm->run_length, stride = gemm->plan.blocking.a_row_bytes / sizeof(float);
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(gemm->a_dtype);
  lw_cursor at = {0};
  for (size_t k = 0; k < gemm->plan.k; k += length, lw_cursor_next(&at, &gemm->runs)) {
    for (size_t i = 0; i < m; i++)
      kernels->upcast((const char *)gemm->a + (rows[i] + at.offsets[LW_A_STRIDE]) * size,
                      gemm->a_dtype, 0, (float *)packed + i * stride + k, 0, 1, length);
  }
}

static bool unpacks(const lw_gemm_plan *plan, const lw_weights *b) {
  if (!b->kernel || b->kernel->dequantize) return true;
  // In AMD's AVX2, converting fp16 takes no time from the multipliers.
  const bool loads_freely =
      b->dtype == plan->kernel->a ||
      (b->dtype == LW_F16 && plan->cpu->vendor == LW_AMD && !lw_cpu_uses(plan->cpu, LW_CPU_AVX512));
  return !loads_freely && plan->m > UPCASTING_TILES * plan->kernel->mr;
}

// Dequantizing starts at a whole qblock of a group.
static size_t k_unit_of(const lw_weights *b, size_t otherwise) {
  return b->groups > 1 && b->quant.group % LW_QBLOCK ? b->quant.group : otherwise;
}

lw_blocking lw_block_floats(const lw_gemm *gemm) {
  const lw_gemm_plan *plan = &gemm->plan;
  const lw_gemm_kernel *kernel = plan->kernel;
  const lw_weights *b = &gemm->parts[0].b;
  // A tile's piece of A takes three eighths of the first-level cache.
  const size_t kc =
      LW_MAX(plan->cpu->l1_bytes * 3 / 8 / sizeof(float) / LW_MIN(plan->m, kernel->mr), 64);
  lw_blocking blocking = {.ukernel = kernel->ukernel,
                          .kc = kc * kernel->kr,
                          .k_unit = k_unit_of(b, LINE_FLOATS * kernel->kr),
                          .mc = LW_MAX_MC,
                          .least_m = 3 * kernel->mr,
                          .n_unit = kernel->nr,
                          .prefetch_k = LW_PREFETCH_K * kernel->kr,
                          .task_work = 1 << 16,
                          .pack_a = gemm->a_dtype == kernel->a ? NULL : lw_upcast_a,
                          .a_row_bytes = plan->k * sizeof(float),
                          .unpack_b = unpacks(plan, b) ? lw_upcast_b : NULL,
                          .unpacked_size = sizeof(float)};
  if (blocking.unpack_b) blocking.kc = LW_MIN(kc, MAX_UNPACKED_K);
  // A piece of B takes a quarter of the second-level cache, or with AVX-512 an eighth, which leaves
  // more of A there. A lone tile reads each weight once, so nothing needs to stay.
  const size_t room = plan->cpu->l2_bytes / (lw_cpu_uses(plan->cpu, LW_CPU_AVX512) ? 8 : 4);
  const size_t piece = lw_even_piece(LW_MAX(plan->k, 1), blocking.kc, 1) / kernel->kr;
  size_t panels = room / (LW_MAX(piece, 128) * kernel->nr * sizeof(float));
  if (plan->m <= kernel->mr && !blocking.unpack_b) {
    panels = GEMV_PANELS;
    if (plan->n >= 4 * kernel->nr * plan->threads * gemm->part_count) blocking.n_unit *= 4;
  }
  blocking.nc = LW_MIN(LW_MAX(panels, 1) * kernel->nr, lw_round_up(plan->n, blocking.n_unit));
  return blocking;
}

lw_blocking lw_block_float_matrix(const lw_gemm *gemm, size_t kc, size_t a_row_bytes) {
  const lw_gemm_plan *plan = &gemm->plan;
  const lw_weights *b = &gemm->parts[0].b;
  const size_t mr = plan->kernel->mr;
  const size_t rows = lw_loops_count(&gemm->batches) * lw_round_up(plan->m, mr);
  // Blocks that pack their own rows should not share any, so each of them reads all of B.
  const bool by_block = rows >= LW_MAX(MATRIX_TASKS * plan->threads * mr, 2 * plan->n);
  const size_t fitting_rows = by_block ? plan->cpu->l2_bytes / 4 / a_row_bytes : LW_MAX_MC;
  return (lw_blocking){.ukernel = plan->kernel->ukernel,
                       .kc = kc,
                       .k_unit = k_unit_of(b, LINE_FLOATS),
                       .mc = LW_MIN(lw_round_up(fitting_rows + 1, mr), LW_MAX_MC),
                       .least_m = mr,
                       .prefetch_k = LW_PREFETCH_K,
                       .task_work = 1 << 19,
                       .most_tasks = MATRIX_TASKS * plan->threads,
                       .a_row_bytes = a_row_bytes,
                       .whole_tiles = true,
                       .pads_rows = true,
                       .packs_by_block = by_block,
                       .unpack_b = b->kernel && b->dtype == LW_F32 ? NULL : lw_upcast_b,
                       .unpacked_size = sizeof(float)};
}
