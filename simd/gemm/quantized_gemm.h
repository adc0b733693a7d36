// Products with quantized weights, cut into tasks for any threads. The input is first prepared, a
// tile of rows at a time, and then every task multiplies some of its rows by some of the panels.
//
// Many rows of float activations are for simd/gemm/gemm.h instead, by way of lw_use_codes.
#ifndef LW_SIMD_GEMM_QUANTIZED_GEMM_H
#define LW_SIMD_GEMM_QUANTIZED_GEMM_H

#include "simd/gemm/gemm.h"
#include "simd/gemm/outliers.h"

typedef enum lw_activations {
  LW_FLOAT_ACTIVATIONS,
  // The rest are int8, and not for E3M2 weights.
  LW_SCALED_BY_BLOCK, // of at most 32, symmetrically
  LW_SCALED_BY_ROW,   // as choose_scale would
  LW_SCALED_AS_ONE,   // likewise
} lw_activations;

typedef struct lw_qpanels {
  lw_qpanel_layout layout;
  const lw_weight_only_kernels *kernels;
  const void *panels;
  int32_t squared_norm; // from lw_measure_codes; zero rules out trimming
} lw_qpanels;

// Completes the layout, as these activations need it on this CPU.
void lw_plan_codes(lw_qpanels *codes, lw_activations activations, const lw_cpu *cpu);

// Once the panels are there, finds what simd/gemm/outliers.h needs to know of them, if it can
// serve.
void lw_measure_codes(lw_qpanels *codes, lw_activations activations, const lw_cpu *cpu);

// Describes codes that were planned for float activations to simd/gemm/gemm.h.
void lw_use_codes(lw_gemm *product, size_t part, const lw_qpanels *codes);

typedef struct lw_quantized_plan {
  const lw_quantize_kernels *quantize;
  const lw_integer_kernels *integer;
  const lw_outliers_kernels *trimmed; // or NULL
  const lw_epilogue_kernels *epilogue;
  int32_t squared_norm; // the greatest among the parts
  size_t mr, tiles, step_bytes, row_bytes, row_outliers;
  size_t panels, row_blocks, column_blocks, piece_spans, unpacked_bytes;
  size_t tasks;
  size_t prepared_bytes, scratch_bytes; // the latter for each thread
  bool whole;                           // a piece is a whole panel, and is not unpacked
} lw_quantized_plan;

// One input times the weights of each part. The parts agree in format, depth and group.
typedef struct lw_quantized_gemm {
  lw_activations activations;
  const lw_attrs *choose_scale; // by row or as one
  int32_t min, max;             // of the codes then, which may be int8 or uint8
  lw_range range;               // of the whole input, if it is scaled as one

  const void *input; // dense
  lw_dtype dtype;
  size_t rows; // at least one, and at most LW_GEMV_ROWS of float activations

  size_t part_count;
  bool gated; // the parts have equal columns, and a task does its share of each in turn
  lw_qpanels weights[LW_MAX_PARTS];
  lw_epilogue epilogues[LW_MAX_PARTS];
  lw_quantized_plan plan;
} lw_quantized_gemm;

// Needs no data.
void lw_plan_quantized_gemm(lw_quantized_gemm *product, const lw_cpu *cpu, size_t threads);

// Tiles are independent, and so are tasks. No result depends on the number of threads.
void lw_prepare_input_tile(const lw_quantized_gemm *product, size_t tile, void *prepared);
void lw_run_quantized_task(const lw_quantized_gemm *product, size_t task, const void *prepared,
                           void *scratch);

// For tests: whether a prepared tile goes to simd/gemm/outliers.h.
bool lw_tile_is_trimmed(const lw_quantized_gemm *product, size_t tile, const void *prepared);

#endif
