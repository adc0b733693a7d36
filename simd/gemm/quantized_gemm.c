// A task takes its columns a strip at a time. With few rows, the weights stream through registers.
// With many, it unpacks a piece of one panel, runs every tile of its
// rows across that, and meanwhile fetches the next piece.
#include "simd/gemm/quantized_gemm.h"

#include "base/assert.h"
#include "base/scales.h"

enum {
  BLOCK_STEPS = 2,
  MAX_BLOCK_ROWS = 256,
  FINISHED_ROWS = 8, // at a time
  STREAMED_STRIP = 1024,
  LINE = 64,
  TASKS_PER_THREAD = 16,
  // Multiply-adds that are worth a task, and the rows that a weight's trip from memory is worth.
  LEAST_TASK = 1 << 18,
  ROWS_PER_FETCH = 6,
  // Bytes that are worth a thread, and that keep the start of a stream from mattering.
  LEAST_SHARE = 16 << 10,
  LONG_STREAM = 192 << 10,
  // Trimming pays if at most one input in so many is an outlier.
  INPUTS_PER_OUTLIER = 20,
};

void lw_plan_codes(lw_qpanels *codes, lw_activations activations, const lw_cpu *cpu) {
  codes->kernels = lw_weight_only_kernels_for(cpu);
  lw_qpanel_style style = codes->kernels->style;
  if (activations != LW_FLOAT_ACTIVATIONS)
    style = lw_integer_kernels_for(cpu)->style(codes->layout.format).codes;
  if (activations == LW_SCALED_BY_BLOCK) style.longest_span = BLOCK_STEPS;
  lw_lay_out_qpanels(&codes->layout, style);
}

static const uint8_t *panel_of(const lw_qpanels *codes, size_t index) {
  return (const uint8_t *)codes->panels + index * codes->layout.panel_bytes;
}

void lw_measure_codes(lw_qpanels *codes, lw_activations activations, const lw_cpu *cpu) {
  const lw_qpanel_layout *layout = &codes->layout;
  const lw_outliers_kernels *kernels = lw_outliers_kernels_for(cpu);
  const bool suits = kernels && !strcmp(lw_integer_tier(cpu), "avx2") &&
                     activations >= LW_SCALED_BY_ROW && layout->format == LW_I8 &&
                     !layout->asymmetric && layout->groups == 1 && layout->depth <= LW_MAX_SPLIT_K;
  codes->squared_norm = suits ? kernels->squared_norm(layout, codes->panels) : 0;
}

static void expand_codes(const lw_weights *weights, const lw_float_kernels *kernels,
                         ptrdiff_t offset, size_t column, size_t k, size_t depth, float *panel) {
  (void)offset;
  const lw_qpanels *codes = weights->user;
  const lw_qpanel_layout *layout = &codes->layout;
  // A float panel is one or two of ours. Past the last, any finite numbers will do.
  for (size_t done = 0; done < kernels->nr; done += layout->width) {
    const size_t index = LW_MIN((column + done) / layout->width, layout->panels - 1);
    codes->kernels->dequantize(layout, panel_of(codes, index), k, depth, panel + done, kernels->nr);
  }
}

void lw_use_codes(lw_gemm *product, size_t part, const lw_qpanels *codes) {
  const lw_qpanel_layout *layout = &codes->layout;
  product->parts[part].weights =
      (lw_weights){.matrix.columns = layout->columns, .expand = expand_codes, .user = codes};
  product->depth_unit =
      layout->groups == 1 || layout->group % LW_QBLOCK == 0 ? LW_QBLOCK : layout->group;
}

// Planning.

static bool streams(const lw_quantized_gemm *product) { return product->rows <= LW_GEMV_ROWS; }

// Three rows are streamed as four, the last of them twice.
static size_t padded_rows(const lw_quantized_gemm *product) {
  return product->rows == 3 ? 4 : product->rows;
}

static size_t strip_columns(const lw_quantized_gemm *product) {
  return streams(product) ? STREAMED_STRIP : LW_STRIP;
}

static void plan_trimming(lw_quantized_gemm *product, const lw_cpu *cpu) {
  lw_quantized_plan *plan = &product->plan;
  if (streams(product)) return;
  for (size_t i = 0; i < product->part_count; i++) {
    if (!product->weights[i].squared_norm) return;
    plan->squared_norm = LW_MAX(plan->squared_norm, product->weights[i].squared_norm);
  }
  plan->trimmed = lw_outliers_kernels_for(cpu);
  plan->row_outliers = product->weights[0].layout.depth / INPUTS_PER_OUTLIER;
}

static size_t row_outlier_bytes(const lw_quantized_plan *plan) {
  if (!plan->trimmed) return 0;
  return lw_round_up(sizeof(lw_outliers) + plan->row_outliers * sizeof(lw_outlier), LW_QBLOCK);
}

static void plan_input(lw_quantized_gemm *product) {
  lw_quantized_plan *plan = &product->plan;
  const lw_qpanel_layout *layout = &product->weights[0].layout;
  const bool floats = product->activations == LW_FLOAT_ACTIVATIONS;
  plan->mr = plan->integer->mr;
  plan->tiles = lw_divide_up(product->rows, plan->mr);
  plan->step_bytes =
      LW_QBLOCK * (floats ? sizeof(float) : plan->integer->style(layout->format).element_size);
  const size_t numbers = 3 * lw_layout_spans(layout) + 2;
  plan->row_bytes = lw_layout_qblocks(layout) * plan->step_bytes +
                    lw_round_up(numbers * sizeof(float), LW_QBLOCK) + row_outlier_bytes(plan);
  plan->prepared_bytes = lw_round_up(padded_rows(product) * plan->row_bytes, LINE);
}

static void plan_pieces(lw_quantized_gemm *product, const lw_cpu *cpu) {
  lw_quantized_plan *plan = &product->plan;
  const lw_qpanel_layout *layout = &product->weights[0].layout;
  const size_t spans = lw_layout_spans(layout);
  const size_t span_bytes = lw_unpacked_span_bytes(layout, plan->step_bytes / LW_QBLOCK);
  plan->whole = product->activations >= LW_SCALED_BY_ROW;
  for (size_t i = 0; i < product->part_count; i++) // only some may have zero points
    plan->whole &=
        lw_accumulates_whole_k(&product->weights[i].layout, plan->step_bytes / LW_QBLOCK);
  plan->piece_spans = spans;
  if (plan->whole) return;
  // The second-level cache feeds the kernels well enough, and long pieces read the input in order.
  const size_t most = LW_MAX(2 * cpu->l1_bytes / span_bytes, 1);
  plan->piece_spans = lw_divide_up(spans, lw_divide_up(spans, most));
  plan->unpacked_bytes = streams(product) ? 0 : lw_round_up(plan->piece_spans * span_bytes, LINE);
}

// Enough tasks that a slow core, or an odd one out, delays the rest but little.
static size_t wanted_tasks(const lw_quantized_gemm *product, size_t threads) {
  const lw_qpanel_layout *layout = &product->weights[0].layout;
  const size_t panels = product->plan.panels * (product->gated ? 2 : 1);
  if (threads == 1) return 1;
  const size_t bytes = panels * layout->panel_bytes;
  const double work =
      (double)(panels * layout->width * layout->depth) * (double)(product->rows + ROWS_PER_FETCH);
  const size_t most =
      streams(product) ? bytes / LEAST_SHARE : (size_t)LW_MIN(work / LEAST_TASK, 1e9);
  if (most <= threads) return LW_MAX(most, 1);
  const size_t each = (streams(product) ? bytes / LONG_STREAM : most) / threads;
  return threads * LW_MIN(LW_MAX(each, 1), TASKS_PER_THREAD);
}

void lw_plan_quantized_gemm(lw_quantized_gemm *product, const lw_cpu *cpu, size_t threads) {
  LW_ASSERT(product->part_count >= 1 && product->part_count <= LW_MAX_PARTS);
  LW_ASSERT(product->rows >= 1 && lw_computes_in_f32(product->dtype));
  LW_ASSERT(product->activations != LW_FLOAT_ACTIVATIONS || product->rows <= LW_GEMV_ROWS);
  lw_quantized_plan *plan = &product->plan;
  *plan = (lw_quantized_plan){.quantize = lw_quantize_kernels_for(cpu),
                              .integer = lw_integer_kernels_for(cpu),
                              .epilogue = lw_epilogue_kernels_for(cpu)};
  plan_trimming(product, cpu);
  plan_input(product);
  plan_pieces(product, cpu);
  for (size_t i = 0; i < (product->gated ? 1 : product->part_count); i++)
    plan->panels += product->weights[i].layout.panels;

  // Each row block unpacks the weights again, so rows are cut only where columns run out. Trimmed
  // tiles need no unpacking, and prefer whole strips, which share the walk over the outliers.
  const size_t least_panels = plan->trimmed ? LW_STRIP / product->weights[0].layout.width : 1;
  const size_t most_blocks = lw_divide_up(plan->panels, least_panels);

  const size_t wanted = wanted_tasks(product, threads);
  const size_t needed = lw_divide_up(plan->tiles, MAX_BLOCK_ROWS / plan->mr);
  plan->row_blocks = LW_MAX(needed, LW_MIN(lw_divide_up(wanted, most_blocks), plan->tiles / 4));
  plan->column_blocks =
      plan->trimmed ? most_blocks : LW_MIN(lw_divide_up(wanted, plan->row_blocks), most_blocks);
  plan->tasks = plan->row_blocks * plan->column_blocks;
  const size_t block_rows = lw_divide_up(plan->tiles, plan->row_blocks) * plan->mr;
  plan->scratch_bytes = plan->unpacked_bytes + block_rows * strip_columns(product) * sizeof(float);
}

// Preparing the input.

static inline lw_input_tile tile_at(const lw_quantized_gemm *product, const void *prepared,
                                    size_t index) {
  const lw_quantized_plan *plan = &product->plan;
  const lw_qpanel_layout *layout = &product->weights[0].layout;
  const size_t first = index * plan->mr;
  const size_t rows = LW_MIN(padded_rows(product) - first, plan->mr);
  const size_t spans = rows * lw_layout_spans(layout);
  char *steps = (char *)prepared + first * plan->row_bytes;
  float *numbers = (float *)(steps + rows * lw_layout_qblocks(layout) * plan->step_bytes);
  float *by_span = numbers + 2 * rows;
  return (lw_input_tile){
      .rows = rows,
      .steps = steps,
      .row_scales = numbers,
      .row_zeros = numbers + rows,
      .starts = (int32_t *)by_span,
      .acc = by_span + spans,
      .scales = product->activations == LW_SCALED_BY_BLOCK ? by_span + 2 * spans : NULL,
  };
}

// They end the tile's memory.
static lw_outliers *outliers_of(const lw_quantized_plan *plan, const lw_input_tile *tile) {
  return (lw_outliers *)((char *)tile->steps +
                         tile->rows * (plan->row_bytes - row_outlier_bytes(plan)));
}

static bool is_trimmed(const lw_quantized_plan *plan, const lw_input_tile *tile) {
  return plan->trimmed && outliers_of(plan, tile)->trimmed;
}

bool lw_tile_is_trimmed(const lw_quantized_gemm *product, size_t tile, const void *prepared) {
  const lw_input_tile input = tile_at(product, prepared, tile);
  return is_trimmed(&product->plan, &input);
}

// Gives the row's scale.
static float choose_quantizer(const lw_quantized_gemm *product, const lw_input_row *row,
                              lw_quantizer *quantizer) {
  const lw_attrs *attrs = product->choose_scale;
  const size_t depth = product->weights[0].layout.depth;
  const lw_range range = product->activations == LW_SCALED_AS_ONE
                             ? product->range
                             : product->plan.quantize->range(row->data, row->dtype, depth);
  const lw_scale chosen = lw_choose_scale(attrs, row->dtype, range.low, range.high);
  const lw_dtype dtype = attrs->dtype == row->dtype ? row->dtype : LW_F32;
  const int32_t shift = product->max > INT8_MAX ? INT8_MIN : 0;
  *quantizer = (lw_quantizer){(float)lw_rounded_as(dtype, 1 / chosen.scale), dtype,
                              chosen.zero + shift, product->min + shift, product->max + shift};
  return (float)chosen.scale;
}

static void fill_tile(const lw_quantized_gemm *product, size_t tile, void *prepared) {
  const lw_qpanel_layout *layout = &product->weights[0].layout;
  const lw_input_tile to = tile_at(product, prepared, tile);
  const size_t row_bytes = layout->depth * lw_dtype_size(product->dtype);
  const char *first = (const char *)product->input + tile * product->plan.mr * row_bytes;
  const float unit = layout->format == LW_FP6_E2M3 ? lw_fp6_unit(LW_FP6_E2M3) : 1;
  for (size_t i = 0; i < to.rows; i++) {
    const lw_input_row row = {first + LW_MIN(i, product->rows - 1) * row_bytes, product->dtype, i};
    if (product->activations == LW_FLOAT_ACTIVATIONS) {
      product->weights[0].kernels->prepare(layout, &row, &to);
    } else if (product->activations == LW_SCALED_BY_BLOCK) {
      to.row_scales[i] = unit;
      product->plan.quantize->quantize(layout, &row, NULL, &to);
    } else {
      lw_quantizer quantizer;
      to.row_scales[i] = unit * choose_quantizer(product, &row, &quantizer);
      to.row_zeros[i] = (float)quantizer.zero;
      product->plan.quantize->quantize(layout, &row, &quantizer, &to);
    }
  }
}

void lw_prepare_input_tile(const lw_quantized_gemm *product, size_t tile, void *prepared) {
  LW_ASSERT(tile < product->plan.tiles);
  const lw_quantized_plan *plan = &product->plan;
  fill_tile(product, tile, prepared);
  if (!plan->trimmed) return;
  const lw_input_tile to = tile_at(product, prepared, tile);
  lw_outliers *outliers = outliers_of(plan, &to);
  outliers->trimmed = plan->trimmed->trim(&product->weights[0].layout, &to, plan->squared_norm,
                                          to.rows * plan->row_outliers, outliers);
  if (!outliers->trimmed) fill_tile(product, tile, prepared);
}

// Multiplying.

// A task's rows, and the panels of one part that it is working on.
typedef struct strip {
  const lw_quantized_gemm *product;
  const void *prepared;
  size_t first_tile, end_tile;
  void *unpacked;
  float *acc;
  size_t part, panel, panels;
} strip;

static void stream_strip(const strip *s) {
  const lw_qpanels *codes = &s->product->weights[s->part];
  const lw_input_tile tile = tile_at(s->product, s->prepared, 0);
  const bool floats = s->product->activations == LW_FLOAT_ACTIVATIONS;
  lw_gemv *const *stream = floats ? codes->kernels->stream : s->product->plan.integer->stream;
  stream[tile.rows / 2](
      &(lw_gemv_job){&codes->layout, &tile, panel_of(codes, s->panel), s->panels, s->acc});
}

static size_t span_offset(const lw_qpanel_layout *layout, size_t span) {
  return span / layout->group_spans * layout->group_bytes +
         span % layout->group_spans * layout->span_bytes;
}

// Where the piece after this one starts: in the next panel, deeper down, or in the next strip.
static uintptr_t next_piece(const strip *s, size_t panel, const lw_piece *piece) {
  const lw_qpanels *codes = &s->product->weights[s->part];
  const lw_qpanel_layout *layout = &codes->layout;
  const size_t end = piece->first + piece->count;
  const uintptr_t following = (uintptr_t)piece->panel + layout->panel_bytes;
  if (panel + 1 < s->panels) return following + span_offset(layout, piece->first);
  if (end == lw_layout_spans(layout)) return following;
  return (uintptr_t)panel_of(codes, s->panel) + span_offset(layout, end);
}

static void multiply_piece(const strip *s, size_t panel, lw_piece *piece) {
  const lw_quantized_plan *plan = &s->product->plan;
  const lw_qpanel_layout *layout = &s->product->weights[s->part].layout;
  if (!plan->whole) plan->integer->unpack(layout, piece);
  uintptr_t prefetch = next_piece(s, panel, piece);
  const uintptr_t end = prefetch + span_offset(layout, piece->count) + layout->header_bytes;
  float *acc = s->acc + panel * layout->width;
  for (size_t i = s->first_tile; i < s->end_tile; i++, acc += plan->mr * LW_STRIP) {
    const lw_input_tile tile = tile_at(s->product, s->prepared, i);
    if (is_trimmed(plan, &tile)) continue;
    // The kernel always fetches something, so in the end it gets what is already there.
    piece->prefetch = prefetch < end ? prefetch : (uintptr_t)tile.steps;
    prefetch += piece->count * layout->span_qblocks * LINE;
    (plan->whole ? plan->integer->multiply_whole : plan->integer->multiply)(layout, &tile, piece,
                                                                            acc);
  }
}

// Returns whether that was every tile.
static bool multiply_trimmed(const strip *s) {
  const lw_quantized_plan *plan = &s->product->plan;
  const lw_qpanels *codes = &s->product->weights[s->part];
  const size_t bytes = s->panels * codes->layout.panel_bytes;
  lw_split_tile job = {
      .layout = &codes->layout, .panels = panel_of(codes, s->panel), .count = s->panels};
  size_t done = 0;
  for (size_t i = s->first_tile; i < s->end_tile; i++) {
    const lw_input_tile tile = tile_at(s->product, s->prepared, i);
    if (!is_trimmed(plan, &tile)) continue;
    // The first few tiles fetch the next strip, and the rest what is already there.
    const size_t fetched = done++ * s->panels * lw_layout_qblocks(&codes->layout) * LINE;
    job.prefetch = (uintptr_t)job.panels + (fetched < bytes ? bytes + fetched : 0);
    job.tile = &tile;
    job.outliers = outliers_of(plan, &tile);
    job.acc = s->acc + (i - s->first_tile) * plan->mr * LW_STRIP;
    plan->trimmed->multiply(&job);
  }
  return done == s->end_tile - s->first_tile;
}

static void multiply_strip(const strip *s) {
  if (s->product->plan.trimmed && multiply_trimmed(s)) return;

  const lw_qpanels *codes = &s->product->weights[s->part];
  const size_t spans = lw_layout_spans(&codes->layout), most = s->product->plan.piece_spans;
  for (size_t first = 0; first < spans; first += most) {
    for (size_t panel = 0; panel < s->panels; panel++) {
      lw_piece piece = {.panel = panel_of(codes, s->panel + panel),
                        .first = first,
                        .count = LW_MIN(most, spans - first),
                        .unpacked = s->unpacked};
      multiply_piece(s, panel, &piece);
    }
  }
}

static void finish_strip(const strip *s) {
  const lw_quantized_gemm *product = s->product;
  const lw_qpanel_layout *layout = &product->weights[s->part].layout;
  const size_t first = s->first_tile * product->plan.mr;
  const size_t end = LW_MIN(s->end_tile * product->plan.mr, product->rows);
  ptrdiff_t offsets[FINISHED_ROWS];
  lw_accumulators acc = {.stride = streams(product) ? s->panels * layout->width : LW_STRIP,
                         .offsets = offsets,
                         .column = s->panel * layout->width};
  acc.columns = LW_MIN(s->panels * layout->width, layout->columns - acc.column);
  for (size_t row = first; row < end; row += FINISHED_ROWS) {
    acc.acc = s->acc + (row - first) * acc.stride;
    acc.rows = LW_MIN(end - row, FINISHED_ROWS);
    for (size_t i = 0; i < acc.rows; i++) offsets[i] = (ptrdiff_t)((row + i) * layout->columns);
    product->plan.epilogue->finish(&product->epilogues[s->part], &acc);
  }
}

static size_t block_begin(size_t total, size_t blocks, size_t index) {
  return total * index / blocks;
}

void lw_run_quantized_task(const lw_quantized_gemm *product, size_t task, const void *prepared,
                           void *scratch) {
  LW_ASSERT(task < product->plan.tasks);
  const lw_quantized_plan *plan = &product->plan;
  const size_t row_block = task / plan->column_blocks, column_block = task % plan->column_blocks;
  strip s = {.product = product,
             .prepared = prepared,
             .first_tile = block_begin(plan->tiles, plan->row_blocks, row_block),
             .end_tile = block_begin(plan->tiles, plan->row_blocks, row_block + 1),
             .unpacked = scratch,
             .acc = (float *)((char *)scratch + plan->unpacked_bytes),
             .panel = block_begin(plan->panels, plan->column_blocks, column_block)};
  size_t left = block_begin(plan->panels, plan->column_blocks, column_block + 1) - s.panel;
  for (size_t part = 0; left > 0; left -= s.panels, s.panel += s.panels) {
    while (s.panel >= product->weights[part].layout.panels)
      s.panel -= product->weights[part++].layout.panels;
    const lw_qpanel_layout *layout = &product->weights[part].layout;
    s.panels =
        LW_MIN(LW_MIN(left, layout->panels - s.panel), strip_columns(product) / layout->width);
    for (s.part = part; s.part < (product->gated ? product->part_count : part + 1); s.part++) {
      if (streams(product))
        stream_strip(&s);
      else
        multiply_strip(&s);
      finish_strip(&s);
    }
  }
}
