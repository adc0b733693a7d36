// A slot is one qblock here, and the inputs that break a rule of slots.h are the outliers.
#include "simd/gemm/ukernels/avx2/outliers.h"

#include "simd/gemm/ukernels/avx2/slots.h"

enum { BIAS = 128, BATCH_QBLOCKS = 16, QUAD_BYTES = VECTORS * VECTOR_BYTES };

// One row's qblock, without its outliers.
typedef struct slot {
  int8_t values[LW_QBLOCK];
  int32_t start; // two 16-bit numbers, which undo the weights' bias
} slot;

LW_INLINE size_t qblocks_of(const lw_weights *b) { return lw_divide_up(b->k, LW_QBLOCK); }

// The largest among one vector's first `columns` lanes, in some lane or other.
LW_INLINE vi32 qblock_norm(const uint8_t *qblock, int vector, size_t columns) {
  const vi32 present = vf32_bits(vmask_first(LW_MIN(columns, LW_LANES)));
  vi32 low = vi32_set(0), high = low;
  LW_UNROLL
  for (int quad = 0; quad < LW_QUADS; quad++) {
    const vi32 weights = vi32_xor(load_plane(qblock, quad, vector), bytes_set(BIAS));
    const vi32 sizes = _mm256_abs_epi8(vi32_and(weights, present));
    const vi32 first = _mm256_unpacklo_epi8(sizes, vi32_set(0));
    const vi32 second = _mm256_unpackhi_epi8(sizes, vi32_set(0));
    low = vi32_add(low, _mm256_madd_epi16(first, first));
    high = vi32_add(high, _mm256_madd_epi16(second, second));
  }
  return vi32_max(low, high);
}

int32_t lw_largest_squared_norm(const lw_weights *b) {
  const uint8_t *panels = b->data;
  vi32 most = vi32_set(1);
  for (size_t column = 0; column < b->n; column += LW_LANES) {
    const uint8_t *qblock = first_qblock(b, panels + column / NR * b->panel_bytes);
    const int vector = (int)(column / LW_LANES % VECTORS);
    for (size_t left = qblocks_of(b); left > 0; left--, qblock += (size_t)LW_QUADS * QUAD_BYTES)
      most = vi32_max(most, qblock_norm(qblock, vector, b->n - column));
  }
  return (int32_t)vf32_reduce_max(vf32_from_i32(most));
}

// Splitting. A qblock's inputs are 16-bit words here, so each 32-bit lane holds a pair.

// Gives every pair the total of its half.
LW_INLINE vi32 sum_over_quads(vi32 x) {
  x = vi32_add(x, _mm256_permute2x128_si256(x, x, 1));
  return vi32_add(x, _mm256_shuffle_epi32(x, 0x4E));
}

// Marks the inputs that take part in breaking a rule.
LW_INLINE vi32 offenders(vi32 x, vi32 allowed_norm) {
  const vi32 pairs = _mm256_abs_epi32(_mm256_madd_epi16(x, words_set(1)));
  return vi32_or(vi32_or(_mm256_cmpgt_epi16(_mm256_abs_epi16(x), words_set(INT8_MAX)),
                         _mm256_cmpgt_epi32(pairs, vi32_set(BIAS))),
                 _mm256_cmpgt_epi32(sum_over_quads(_mm256_madd_epi16(x, x)), allowed_norm));
}

// A qblock that still breaks a rule.
typedef struct suspect {
  int16_t inputs[LW_QBLOCK], offenders[LW_QBLOCK];
  uint32_t index; // of its slot
  uint16_t k, row;
} suspect;

// Writes the slot, and returns whether it must be written again. No branch depends on the data.
LW_INLINE bool place(vi32 x, vi32 allowed_norm, slot *to, suspect *doubt) {
  const vi32 undo = sum_over_quads(_mm256_madd_epi16(x, words_set(-BIAS)));
  const int32_t start = _mm_cvtsi128_si32(_mm_shufflelo_epi16(_mm256_castsi256_si128(undo), 0x08));

  const vi32 marks = offenders(x, allowed_norm);
  _mm_storeu_si128((__m128i *)to->values,
                   _mm_packs_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
  to->start = start;
  bytes_store(doubt->inputs, x);
  bytes_store(doubt->offenders, marks);
  return _mm256_movemask_epi8(marks) != 0;
}

LW_INLINE vi32 word_positions(void) {
  return _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}

LW_INLINE int largest_offender(const suspect *doubt) {
  const vi32 sizes =
      vi32_and(_mm256_abs_epi16(bytes_load(doubt->inputs)), bytes_load(doubt->offenders));
  const vi32 keys = _mm256_sub_epi16(word_positions(), _mm256_slli_epi16(sizes, 4));
  const __m128i least =
      _mm_min_epi16(_mm256_castsi256_si128(keys), _mm256_extracti128_si256(keys, 1));
  return _mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(least, _mm_set1_epi16(INT16_MIN)))) & 15;
}

// Takes one outlier from each suspect, and returns how many are suspects still.
static size_t split_suspects(suspect *suspects, size_t count, vi32 allowed_norm, slot *slots,
                             lw_outlier *found) {
  size_t left = 0;
  for (size_t i = 0; i < count; i++) {
    const suspect *doubt = &suspects[i];
    const int position = largest_offender(doubt);
    found[i] = (lw_outlier){(uint16_t)(doubt->k + position), doubt->row, doubt->inputs[position]};
    const vi32 taken = _mm256_cmpeq_epi16(word_positions(), words_set(position));
    const vi32 rest = _mm256_andnot_si256(taken, bytes_load(doubt->inputs));
    suspect *next = &suspects[left];
    next->index = doubt->index;
    next->k = doubt->k;
    next->row = doubt->row;
    left += place(rest, allowed_norm, &slots[next->index], next);
  }
  return left;
}

// Until none is left, unless that would make more than `most` outliers.
static bool clear_suspects(suspect *suspects, size_t count, vi32 allowed_norm, slot *slots,
                           size_t most, lw_outliers *outliers) {
  while (count > 0) {
    if (outliers->count + count > most) return false;
    lw_outlier *found = &outliers->at[outliers->count];
    outliers->count += (uint32_t)count;
    count = split_suspects(suspects, count, allowed_norm, slots, found);
  }
  return true;
}

static int32_t allowed_norm_of(const lw_gemm *gemm) {
  int32_t norm = 1;
  for (size_t i = 0; i < gemm->part_count; i++) norm = LW_MAX(norm, gemm->parts[i].b.squared_norm);
  return INT16_MAX * INT16_MAX / norm;
}

static size_t most_outliers(const lw_gemm *gemm, size_t m) {
  return m * (gemm->plan.k / LW_INPUTS_PER_OUTLIER);
}

void lw_start_from_outliers(const lw_outliers *outliers, size_t m, int32_t *starts) {
  memset(starts, 0, m * sizeof *starts);
  for (const lw_outlier *o = outliers->at; o < outliers->at + outliers->count; o++)
    starts[o->row] -= BIAS * o->value;
}

// With too many outliers it gives up, and the tile must be quantized again.
// Slots are smaller than the qblocks that they replace, so they never overtake them.
static bool split(const lw_gemm *gemm, const a_tile *tile, lw_outliers *outliers) {
  const lw_weights *b = &gemm->parts[0].b;
  const size_t qblocks = qblocks_of(b), rows = tile->rows;
  const vi32 allowed_norm = vi32_set(allowed_norm_of(gemm));
  const int16_t *values = tile->values;
  slot *slots = tile->values;
  vi32 zeros[DOT_MR];
  for (size_t row = 0; row < rows; row++) zeros[row] = words_set((int)tile->row_zeros[row]);
  outliers->count = 0;
  for (size_t qblock = 0, index = 0; qblock < qblocks;) {
    suspect suspects[BATCH_QBLOCKS * DOT_MR];
    size_t count = 0;
    for (const size_t end = LW_MIN(qblock + BATCH_QBLOCKS, qblocks); qblock < end; qblock++) {
      const size_t present = LW_MIN(b->k - qblock * LW_QBLOCK, LW_QBLOCK);
      const vi32 unpadded = _mm256_cmpgt_epi16(words_set((int)present), word_positions());
      for (size_t row = 0; row < rows; row++, index++) {
        const vi32 value = swap_middle_words(bytes_load(values + index * LW_QBLOCK));
        const vi32 x = vi32_and(_mm256_sub_epi16(value, zeros[row]), unpadded);
        suspect *doubt = &suspects[count];
        doubt->index = (uint32_t)index;
        doubt->k = (uint16_t)(qblock * LW_QBLOCK);
        doubt->row = (uint16_t)row;
        count += place(x, allowed_norm, &slots[index], doubt);
      }
    }
    if (!clear_suspects(suspects, count, allowed_norm, slots, most_outliers(gemm, rows), outliers))
      return false;
  }
  lw_start_from_outliers(outliers, rows, tile->starts);
  return true;
}

void lw_quantize_and_split(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  lw_quantize_a(gemm, rows, m, packed);
  const a_tile tile = a_tile_at(gemm, packed, m, sizeof(int16_t));
  lw_outliers *outliers = lw_outliers_of(gemm, packed, m);
  outliers->split = split(gemm, &tile, outliers);
  if (!outliers->split) lw_quantize_a(gemm, rows, m, packed);
}

// As `place`, but in bytes, for two rows' qblocks. Returns a mask, in whose low or high half a bit
// is set if that qblock may break a rule.
LW_INLINE uint32_t place_two(vi32 bytes, vi32 zero, vi32 allowed_norm, slot *to) {
  const vi32 x = _mm256_subs_epi8(bytes, zero), sizes = _mm256_abs_epi8(x);
  const vi32 pairs = _mm256_maddubs_epi16(bytes_set(BIAS), x);
  vi32 norms = _mm256_maddubs_epi16(sizes, sizes), undo = _mm256_sub_epi16(vi32_set(0), pairs);
  norms = _mm256_adds_epi16(norms, _mm256_shuffle_epi32(norms, 0x4E));
  norms = _mm256_adds_epi16(norms, _mm256_shuffle_epi32(norms, 0xB1));
  undo = _mm256_add_epi16(undo, _mm256_shuffle_epi32(undo, 0x4E));
  undo = _mm256_add_epi16(undo, _mm256_shuffle_epi32(undo, 0xB1));
  _mm256_storeu2_m128i((__m128i *)to[1].values, (__m128i *)to[0].values, x);
  to[0].start = _mm256_cvtsi256_si32(undo);
  to[1].start = _mm256_extract_epi32(undo, 4);
  const vi32 saturated = _mm256_adds_epu8(sizes, bytes_set(1));
  const vi32 large = _mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), words_set(BIAS * BIAS));
  return (uint32_t)_mm256_movemask_epi8(
      vi32_or(vi32_or(saturated, large), _mm256_cmpgt_epi16(norms, allowed_norm)));
}

// An odd row's neighbour is written too, to a slot that comes later or is spare.
bool lw_split_run(const lw_gemm *gemm, const int8_t *const *rows, size_t m, size_t first,
                  size_t qblocks, void *packed) {
  const int32_t allowed = allowed_norm_of(gemm), zero = gemm->a_quant.zero;
  const vi32 allowed_words = words_set(LW_MIN(allowed, INT16_MAX - 1));
  lw_outliers *outliers = lw_outliers_of(gemm, packed, m);
  slot *slots = packed;
  for (size_t qblock = 0; qblock < qblocks;) {
    uint32_t doubted[BATCH_QBLOCKS * DOT_MR + 2];
    size_t doubts = 0, count = 0;
    for (const size_t end = LW_MIN(qblock + BATCH_QBLOCKS, qblocks); qblock < end; qblock++) {
      const size_t at = qblock * LW_QBLOCK;
      for (size_t row = 0; row < m; row += 2) {
        const bool paired = row + 1 < m;
        const vi32 bytes = _mm256_loadu2_m128i((const __m128i *)(rows[row + paired] + at),
                                               (const __m128i *)(rows[row] + at));
        const uint32_t marks = place_two(bytes, bytes_set((uint8_t)zero), allowed_words,
                                         &slots[(first + qblock) * m + row]);
        doubted[doubts] = (uint32_t)(at + row);
        doubts += (uint16_t)marks != 0;
        doubted[doubts] = (uint32_t)(at + row + 1);
        doubts += paired & (marks > UINT16_MAX);
      }
    }
    if (outliers->count + doubts > most_outliers(gemm, m)) return false;
    suspect suspects[BATCH_QBLOCKS * DOT_MR];
    for (size_t i = 0; i < doubts; i++) {
      const size_t row = doubted[i] % LW_QBLOCK, at = doubted[i] - row;
      const vi32 x = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(rows[row] + at)));
      suspect *doubt = &suspects[count];
      doubt->index = (uint32_t)((first + at / LW_QBLOCK) * m + row);
      doubt->k = (uint16_t)(first * LW_QBLOCK + at);
      doubt->row = (uint16_t)row;
      count += place(_mm256_sub_epi16(x, words_set(zero)), vi32_set(allowed), &slots[doubt->index],
                     doubt);
    }
    if (!clear_suspects(suspects, count, vi32_set(allowed), slots, most_outliers(gemm, m),
                        outliers))
      return false;
  }
  return true;
}

// Multiplying. The totals are int32 until the end, in the memory of the accumulators.

typedef struct split_job {
  const lw_weights *b;
  const a_tile *tile;
  const lw_outliers *outliers;
  const uint8_t *panels;
  size_t count;
  float *acc;
  uintptr_t prefetch; // a line for each qblock of each panel, from here on
} split_job;

LW_INLINE void multiply_panels(int rows, const split_job *job) {
  const size_t qblocks = qblocks_of(job->b);
  uintptr_t prefetch = job->prefetch;
  for (size_t panel = 0; panel < job->count; panel++) {
    float *totals = job->acc + panel * NR;
    for (int i = 0; i < rows * VECTORS; i++) {
      bytes_store(totals + i / VECTORS * NC + i % VECTORS * LW_LANES,
                  vi32_set(job->tile->starts[i / VECTORS]));
    }
    const uint8_t *qblock = first_qblock(job->b, job->panels + panel * job->b->panel_bytes);
    const slot *slots = job->tile->values;
    for (size_t left = qblocks; left > 0; left--, slots += rows, prefetch += LINE) {
      __builtin_prefetch((const void *)prefetch, 0, 2);
      multiply_slots(rows, 1, qblock, slots, totals);
      qblock += (size_t)LW_QUADS * QUAD_BYTES;
    }
  }
}

LW_INLINE void add_outliers(size_t panels, const split_job *job) {
  const size_t panel_bytes = job->b->panel_bytes;
  const uint8_t *weights = first_qblock(job->b, job->panels);
  float *acc = job->acc;
  vi32 picks[LW_QUAD]; // shuffles that leave one byte of each lane
  for (int i = 0; i < LW_QUAD; i++) {
    const vi32 lanes = _mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12);
    picks[i] = vi32_add(lanes, vi32_set((int32_t)0x80808000 + i));
  }
  const lw_outlier *end = job->outliers->at + job->outliers->count;
  for (const lw_outlier *o = job->outliers->at; o < end; o++) {
    const uint8_t *quad = weights + (size_t)o->k / LW_QUAD * QUAD_BYTES;
    const vi32 pick = picks[o->k % LW_QUAD], value = bytes_repeat_quad(&o->value);
    float *totals = acc + (size_t)o->row * NC;
    LW_UNROLL
    for (size_t i = 0; i < panels * VECTORS; i++) {
      const vi32 plane = load_plane(quad + i / VECTORS * panel_bytes, 0, (int)(i % VECTORS));
      add_to(totals + i * LW_LANES, _mm256_madd_epi16(bytes_shuffle(plane, pick), value));
    }
  }
}

void lw_sum_split(const lw_gemm_tile *tile, const int32_t *starts) {
  const lw_weights *b = tile->weights;
  void *packed = (char *)tile->a + tile->a_rows[0];
  const a_tile a = {.rows = tile->m, .values = packed, .starts = (int32_t *)starts};
  const size_t count = lw_divide_up(tile->n, NR), bytes = count * b->panel_bytes;
  // The first few tiles prefetch the next panels, and the rest what is already there.
  const size_t prefetched = tile->row / DOT_MR * count * lw_qpanel_qblocks(b) * LINE;
  const split_job job = {b,
                         &a,
                         lw_outliers_of(tile->gemm, a.values, a.rows),
                         (const uint8_t *)tile->panels,
                         count,
                         tile->acc,
                         (uintptr_t)tile->panels + (prefetched < bytes ? bytes + prefetched : 0)};
  LW_ASSERT(job.outliers->split && b->squared_norm && tile->acc_stride == NC);
  LW_UNROLL
  for (int rows = 1; rows <= DOT_MR; rows++)
    if (a.rows == (size_t)rows) multiply_panels(rows, &job);
  LW_UNROLL
  for (size_t panels = 1; panels <= NC / NR; panels++)
    if (count == panels) add_outliers(panels, &job);
}

void lw_multiply_split(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  const a_tile a = a_tile_of(tile, sizeof(int16_t));
  lw_sum_split(tile, a.starts);
  for (size_t panel = 0; panel * NR < tile->n; panel++) {
    const group_header header =
        load_header(b, lw_panel_group(b, tile->panels + panel * b->panel_bytes, 0));
    float *totals = tile->acc + panel * NR;
    for (size_t row = 0; row < a.rows; row++, totals += NC) {
      for (size_t v = 0; v < VECTORS; v++) {
        const vf32 x = vf32_mul(vf32_from_i32(bytes_load(totals + v * LW_LANES)), header.scales[v]);
        vf32_store(totals + v * LW_LANES, vf32_mul(x, vf32_set(a.row_scales[row])));
      }
    }
  }
}
