#include "fallback/block.h"

// Eight accumulators of two lanes, and their operands, fit the registers of every baseline CPU.
enum { TILE_ROWS = 2, TILE_COLUMNS = 4, LANES = 2 };

typedef double real_lanes __attribute__((vector_size(LANES * sizeof(double))));

lw_lines lw_lines_of(const lw_tensor *tensor, ptrdiff_t offset, int32_t axis, size_t index,
                     int32_t depth_axis) {
  const size_t first = index * LW_BLOCK;
  return (lw_lines){.count = LW_MIN((size_t)tensor->dims[axis] - first, LW_BLOCK),
                    .tensor = tensor,
                    .offset = offset + (ptrdiff_t)first * tensor->strides[axis],
                    .line_stride = tensor->strides[axis],
                    .stride = tensor->strides[depth_axis]};
}

// Zeros pad the lines to whole lanes, and their number to whole tiles.
static void pack(const lw_lines *lines, size_t tile, size_t from, size_t count,
                 lw_wide (*to)[LW_BLOCK_DEPTH]) {
  for (size_t line = 0; line < lines->count; line++) {
    const ptrdiff_t start = lines->offset + (ptrdiff_t)line * lines->line_stride;
    if (lines->load)
      lines->load(lines, line, from, count, to[line]);
    else
      lw_wide_load(lines->tensor, start + (ptrdiff_t)from * lines->stride, lines->stride, count,
                   to[line]);
    if (count % LANES) to[line][count].bits = 0;
  }
  for (size_t line = lines->count; line % tile; line++)
    memset(to[line], 0, lw_round_up(count, LANES) * sizeof(lw_wide));
}

static inline real_lanes load_lanes(const lw_wide *from) {
  real_lanes lanes;
  memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

static void add_real_tile(lw_wide_tile *block, size_t row, size_t column, size_t depth) {
  real_lanes acc[TILE_ROWS][TILE_COLUMNS] = {0};
  for (size_t k = 0; k < depth; k += LANES)
    for (size_t i = 0; i < TILE_ROWS; i++)
      for (size_t j = 0; j < TILE_COLUMNS; j++)
        acc[i][j] +=
            load_lanes(&block->left[row + i][k]) * load_lanes(&block->right[column + j][k]);
  for (size_t i = 0; i < TILE_ROWS; i++)
    for (size_t j = 0; j < TILE_COLUMNS; j++)
      block->acc[row + i][column + j].real += acc[i][j][0] + acc[i][j][1];
}

static void add_whole_tile(lw_wide_tile *block, size_t row, size_t column, size_t depth) {
  for (size_t i = row; i < row + TILE_ROWS; i++)
    for (size_t j = column; j < column + TILE_COLUMNS; j++) {
      uint64_t sum = 0;
      for (size_t k = 0; k < depth; k++) sum += block->left[i][k].bits * block->right[j][k].bits;
      block->acc[i][j].bits += sum;
    }
}

void lw_wide_tile_multiply(lw_wide_tile *block, const lw_lines *left, const lw_lines *right,
                           size_t depth) {
  const bool real = lw_is_float(right->tensor->dtype);
  memset(block->acc, 0, lw_round_up(left->count, TILE_ROWS) * sizeof block->acc[0]);
  for (size_t from = 0; from < depth; from += LW_BLOCK_DEPTH) {
    const size_t count = LW_MIN(depth - from, LW_BLOCK_DEPTH);
    pack(left, TILE_ROWS, from, count, block->left);
    pack(right, TILE_COLUMNS, from, count, block->right);
    for (size_t row = 0; row < left->count; row += TILE_ROWS)
      for (size_t column = 0; column < right->count; column += TILE_COLUMNS)
        (real ? add_real_tile : add_whole_tile)(block, row, column, count);
  }
}

void lw_add_bias(const lw_tensor *bias, lw_dtype dtype, size_t first, size_t count, lw_wide *acc) {
  if (!bias) return;
  lw_wide values[LW_CHUNK];
  lw_wide_load(bias, (ptrdiff_t)first * bias->strides[0], bias->strides[0], count, values);
  lw_wide_convert(bias->dtype, dtype, count, values);
  lw_wide_binary(LW_BINARY_ADD, dtype, count, acc, values);
}
