// The ops, what they mean, and their attributes. This knows nothing of graphs, so the fallback may
// include it. Names are stored, never numbers, and the order of a list means nothing.
//
// "?" marks an optional input. Operands broadcast as in NumPy, but a dimension that varies between
// calls never stretches. Axes are never negative. Images are channels-last, [N, spatial..., C],
// with one to three spatial dimensions. Unless said otherwise, operands and result share one dtype.
#ifndef LW_BASE_ATTRS_H
#define LW_BASE_ATTRS_H

#include "base/fft.h"
#include "base/functions.h"

// X(enumerator, name, kernel): the op's row is lw_op_NAME in graph/ops/, and its portable code is
// lw_fallback_KERNEL in fallback/. Its comment starts with (inputs; attributes).
// clang-format off
#define LW_OPS(X)                                                                                  \
  /* Views, which the memory plan handles without an engine. */                                    \
  X(LW_OP_IDENTITY, identity, view)   /* (x) marks a model's boundary; private */                  \
  X(LW_OP_RESHAPE, reshape, view)     /* (x; shape) */                                             \
  X(LW_OP_PERMUTE, permute, view)     /* (x; order) result axis i is axis order[i] of x */         \
  X(LW_OP_SLICE, slice, view) /* (x; axis, start, length, step) a negative step walks backwards */ \
  X(LW_OP_BROADCAST, broadcast, view) /* (x; shape) */                                             \
  X(LW_OP_RESTRIDE, restride, view)   /* (x; shape, strides, offset) over x in row-major order */  \
  X(LW_OP_BITCAST, bitcast, view)     /* (x; dtype) between types of one size, never to bool */    \
                                                                                                   \
  /* (x; dtype) a copy of x's bytes, with the last axis as long as they make it; never to bool */  \
  X(LW_OP_REINTERPRET, reinterpret, reinterpret)                                                   \
  X(LW_OP_CAST, cast, elementwise)    /* (x; dtype) */                                             \
  X(LW_OP_UNARY, unary, elementwise)  /* (x; fn, alpha, beta) */                                   \
  X(LW_OP_BINARY, binary, binary) /* (a, b; fn) beside fp16 or bf16, one may be fp32 of rank 0 */  \
  X(LW_OP_WHERE, where, elementwise)  /* (condition, a, b) */                                      \
  /* (x, scale, shift) x * scale + shift, both of fp32 (of float64 if x is) */                     \
  X(LW_OP_AFFINE, affine, elementwise)                                                             \
                                                                                                   \
  X(LW_OP_REDUCE, reduce, reduce) /* (x; fn, axes, correction) keeps each axis, of one element */  \
  /* (x; fn, axis) running, but no mean or variance. A position is the last among equals. */       \
  X(LW_OP_SCAN, scan, scan)                                                                        \
  /* (x; axis, count, descending) -> the first `count` values, and their int64 indices */          \
  X(LW_OP_SORT, sort, sort)                                                                        \
  X(LW_OP_SOFTMAX, softmax, softmax) /* (x; log) over the last axis */                             \
  /* (x, weight?, bias?; fn, epsilon) over the last axis; the vectors are of any float type */     \
  X(LW_OP_NORM, norm, norm)                                                                        \
                                                                                                   \
  X(LW_OP_LINEAR, linear, gemm) /* (x [..., K], weight [N, K], bias? [N]) the bias may be fp32 */  \
  X(LW_OP_MATMUL, matmul, gemm) /* (a [..., M, K], b [..., K, N]) leading dimensions broadcast */  \
  /* (x [M, K], weight, ends [G]) rows from ends[g - 1] up to ends[g] meet matrix g of a weight    \
     [G, N, K], or stacked as [G * N, K]. Later rows give zeros. The ends are int64 or int32, and  \
     LW_BAD_DATA unless they ascend within M. */                                                   \
  X(LW_OP_GROUPED_LINEAR, grouped_linear, grouped_gemm)                                            \
  /* (x, weight [O, window..., C / groups], bias? [O]; lw_window_attrs) the bias may be fp32 */    \
  X(LW_OP_CONV, conv, conv)                                                                        \
  X(LW_OP_POOL, pool, pool)                   /* (x; lw_window_attrs) */                           \
  X(LW_OP_ADAPTIVE_POOL, adaptive_pool, pool) /* (x; fn, shape) of the result's spatial axes */    \
  X(LW_OP_RESAMPLE, resample, resample)       /* (x; lw_resample_attrs) */                         \
  /* (x, grid [N, points..., spatial]; fn, padding, align_corners, in_pixels) -> [N, points..., C] \
     as base/grid.h has it. The grid has x's rank, and x's type or, beside 16 bits, fp32. */       \
  X(LW_OP_GRID_SAMPLE, grid_sample, grid_sample)                                                   \
  /* (q [B, Sq, H, D], k [B, Sk, G, D], v [B, Sk, G, Dv], mask?) -> [B, Sq, H, Dv]. Query head h   \
     reads head h / (H / G). The mask broadcasts to [B, H, Sq, Sk]; it is bool (true attends), or  \
     of any float type and added to the scaled scores. */                                          \
  X(LW_OP_ATTENTION, attention, attention)                                                         \
  /* (x [..., D], cos, sin) x * cos + concat(-x[D/2:], x[:D/2]) * sin. The tables end in D, and    \
     their other dimensions broadcast to x's. */                                                   \
  X(LW_OP_ROPE, rope, rope)                                                                        \
  /* (x [..., K], factors [K]; transposed) each block of x * factors times Sylvester's Hadamard    \
     matrix of 1 and -1. If `transposed`, the factors come last. A layer whose weight is this, of  \
     a quantized constant, may apply the transpose to its input instead. */                        \
  X(LW_OP_HADAMARD, hadamard, hadamard)                                                            \
  /* (x [T, B, D * gates * H], weight [D * gates * H, P], h [D, B, P], c? [D, B, H], bias?,        \
     projection? [D * P, H], lengths? [B]; fn, reverse) -> y [T, B, D * P], the last h, and an     \
     lstm's c. base/recurrent.h has the cells. Of D = 2 directions, the second runs the other way. \
     From its length on, a sequence keeps its state, and y is zero. */                             \
  X(LW_OP_RECURRENT, recurrent, recurrent)                                                         \
                                                                                                   \
  /* A decoder's cache, [N, G, C, D] for N >= B sequences and a context of C. Positions are int64  \
     [S], and one outside the context is LW_BAD_DATA. base/cache.h tells what loading changes. */  \
  /* (cache, rows [B, S, G, D], positions, sources? int64 [B]) the cache with those rows. First,   \
     sequence b takes what sequence sources[b] holds before the first position. */                 \
  X(LW_OP_CACHE_WRITE, cache_write, cache_write)                                                   \
  /* (q, k, v, positions, mask?, sinks? fp32 [H]; scale, window, relative, softcap) attention in   \
     which a query sees the keys up to its position, or the last `window` of them. The mask has    \
     rank 4, and its last axis reaches every position: it starts at key 0, or if `relative` ends   \
     at the query's own. A softcap c makes c * tanh(score / c) of each score, before the mask.     \
     A sink is one more score, of a key whose value is zero. */                                    \
  X(LW_OP_CACHE_ATTENTION, cache_attention, attention)                                             \
  X(LW_OP_CACHE_ROWS, cache_rows, cache_rows) /* (x; dtype) as such a cache holds them; private */ \
  /* (held, positions; context, slots, window) -> what a cache holds once those are written, and   \
     the positions, which must be consecutive and follow on from what it held; private */          \
  X(LW_OP_CACHE_CHECK, cache_check, cache_check)                                                   \
                                                                                                   \
  /* (x, window?; fn, axis, lw_fft_attrs) a Fourier transform. Complex numbers are a last axis of  \
     two. The window, a vector of the length, multiplies the side that is real. */                 \
  X(LW_OP_FFT, fft, fft)                                                                           \
  /* (a [..., N, N], b [..., N, K]; fn) -> int32 [...], x such that a x = b. The first is zero, or \
     the position of a's first zero pivot, from one. */                                            \
  X(LW_OP_SOLVE, solve, solve)                                                                     \
  /* (a [..., N, N]; log) -> the determinant, or the logarithm of its magnitude; and its sign */   \
  X(LW_OP_DETERMINANT, determinant, determinant)                                                   \
  /* (a [..., N, N]) -> int32 [...], the lower factor of a's lower triangle. The first is zero, or \
     the order of the first minor that is not positive definite. */                                \
  X(LW_OP_CHOLESKY, cholesky, cholesky)                                                            \
                                                                                                   \
  X(LW_OP_CONCAT, concat, concat) /* (x...; axis) */                                               \
  /* (x, value? of rank 0; fn, before, after) one non-negative amount for every axis */            \
  X(LW_OP_PAD, pad, pad)                                                                           \
  /* Indices are int64 or int32, and one out of range is LW_BAD_DATA. */                           \
  /* (x, indices...; axis, wrap) n indices broadcast together, and their shape replaces the n axes \
     from `axis` on. */                                                                            \
  X(LW_OP_INDEX, index, select)                                                                    \
  /* (x, values, indices...; axis, wrap, fn) x, with `values` broadcast to where `index` reads */  \
  X(LW_OP_INDEX_PUT, index_put, put)                                                               \
  X(LW_OP_GATHER, gather, select) /* (x, indices; axis) as torch.gather */                         \
  /* (table [R, D], indices [n], offsets [B], weights? [n]; fn, padding, last_offset_ends) ->      \
     [B, D], or B - 1 rows if the last offset only ends a bag. Weights are for a sum alone. */     \
  X(LW_OP_EMBEDDING_BAG, embedding_bag, bags)                                                      \
  /* (x, values, indices; axis, fn, exclude_self) values have the indices' shape */                \
  X(LW_OP_SCATTER, scatter, put)                                                                   \
                                                                                                   \
  X(LW_OP_IOTA, iota, iota) /* (; size) int64 0, 1, ..., size - 1 */                               \
  X(LW_OP_SIZE, size, iota) /* (; size) int64 of rank 0 */                                         \
                                                                                                   \
  /* Sizes that depend on data. `nonzero` finds no size itself, so that only one op does. */       \
  /* (x; size) -> x, an integer of rank 0, as int64. It becomes the number of `size`, a "data"     \
     size, for all later nodes. It runs although nothing reads its result. */                      \
  X(LW_OP_SET_SIZE, set_size, set_size)                                                            \
  /* (x; size) -> int64 [size, rank]: where the first elements that are not zero lie, then -1s */  \
  X(LW_OP_NONZERO, nonzero, nonzero)                                                               \
  X(LW_OP_COUNT_TRUE, count_true, count_true) /* (x) -> int64 of rank 0, for bool x */             \
                                                                                                   \
  /* Detection. A box is x1, y1, x2, y2, and a region is the index of an image and then a box. */  \
  /* (boxes [N, 4]; threshold) -> bool [N]: true for each box whose intersection over union with   \
     every earlier true one is at most `threshold` */                                              \
  X(LW_OP_SUPPRESS, suppress, suppress)                                                            \
  /* (x [N, H, W, C], regions [K, 5]; lw_region_attrs) -> [K, shape..., C]: the mean of bilinear   \
     samples in each bin, as in torchvision. Regions have x's type, or fp32. One that names no     \
     image, or lies over 2^20 pixels from the origin, is LW_BAD_DATA. */                           \
  X(LW_OP_ROI_ALIGN, roi_align, regions)                                                           \
  /* (x [N, H, W, C], regions [K, 5]; shape, scale) likewise, with the maximum of whole pixels */  \
  X(LW_OP_ROI_POOL, roi_pool, regions)                                                             \
                                                                                                   \
  /* Skipping padding, with private ops. base/packed.h describes spans and packed rows. */         \
  /* (mask [B, H, Sq, Sk]; floor and as in packed_attention) -> two bool [B, Sk]: the keys that    \
     some query sees, and the packed queries that are blind: nothing outweighs their hidden keys */\
  X(LW_OP_SEEN_KEYS, seen_keys, seen_keys)                                                         \
  /* (wanted [B, S], blind [B, S]) -> int64 spans, bool [B, S] that is true inside them. Each is   \
     the least that holds the wanted rows, or the whole sequence if that holds a blind one. */     \
  X(LW_OP_ROW_SPANS, row_spans, row_spans)                                                         \
  /* (q, k, v, mask, spans) attention within each span, for packed k and v. So are q and the       \
     result if `packed_queries`. The mask has rank 4, and keeps its padding. */                    \
  X(LW_OP_PACKED_ATTENTION, packed_attention, packed_attention)                                    \
                                                                                                   \
  /* Scales (any float type; e8m0 too in dequantize) and zero points (any integer type; int4 too   \
     in dequantize) have x's rank, and one element for each block of x. */                         \
  /* (x, scale, zero?) clamp(round(x * (levels * (1 / scale))) + zero, min, max) */                \
  X(LW_OP_QUANTIZE, quantize, quantize)                                                            \
  /* (q, scale, zero?) (q - zero) * scale / levels; q may be whole floats, scale E8M0 or E4M3FN */ \
  X(LW_OP_DEQUANTIZE, dequantize, dequantize)                                                      \
  /* (x; fn, block, min, max, epsilon, dtype) -> scale of dtype, int32 zero */                     \
  X(LW_OP_CHOOSE_SCALE, choose_scale, choose_scale)                                                \
                                                                                                   \
  /* Control flow, which has bodies and no kernel. A body is a graph that takes the node's inputs. \
     The first input of `if` and `while` is a condition, a bool of rank 0. */                      \
  /* (inputs...) what the first body gives for the other inputs, or else the second */             \
  X(LW_OP_IF, if, view)                                                                            \
  /* (inputs...) the body's outputs are carried: they replace as many inputs, from the first on,   \
     for as long as the condition holds -> their last values */                                    \
  X(LW_OP_WHILE, while, view)                                                                      \
  /* (inputs...; carried, sliced) runs the body for each row of the `sliced` inputs that follow    \
     the carried ones -> the carried tensors' last values, then its other outputs, stacked */      \
  X(LW_OP_FOR, for, view)                                                                          \
                                                                                                   \
  /* (condition) -> true, of rank 0; LW_BAD_DATA, with the node's name as the message, unless      \
     every element is true. It runs although nothing reads its result. */                          \
  X(LW_OP_ASSERT, assert, assert)
// clang-format on

typedef enum lw_op { LW_OPS(LW_ENUMERATOR) LW_OP_COUNT } lw_op;

enum { LW_HADAMARD_BLOCK = 64 }; // K is a multiple of it

// Which part of the matrix is read. A unit triangle is taken to have ones on its diagonal.
#define LW_SOLVE_FUNCTIONS(X)                                                                      \
  X(LW_SOLVE_GENERAL, "general", LW_FLOATS)                                                        \
  X(LW_SOLVE_LOWER, "lower", LW_FLOATS)                                                            \
  X(LW_SOLVE_UPPER, "upper", LW_FLOATS)                                                            \
  X(LW_SOLVE_UNIT_LOWER, "unit_lower", LW_FLOATS)                                                  \
  X(LW_SOLVE_UNIT_UPPER, "unit_upper", LW_FLOATS)
enum { LW_SOLVE_FUNCTIONS(LW_ENUMERATOR) };

typedef struct lw_list {
  int32_t count;
  int64_t at[LW_MAX_RANK];
} lw_list;

typedef struct lw_spatial_list {
  int32_t count;
  int64_t at[LW_MAX_SPATIAL];
} lw_spatial_list;

typedef struct lw_spatial_reals {
  int32_t count;
  double at[LW_MAX_SPATIAL];
} lw_spatial_reals;

// Once a node is built, each list has one entry for each spatial dimension.
typedef struct lw_window_attrs {
  lw_spatial_list window; // pool only
  lw_spatial_list stride, dilation;
  // Padding. A transposed convolution crops by it, and a negative `after` is its output padding.
  lw_spatial_list before, after;
  int64_t groups;     // conv
  bool transposed;    // conv
  bool ceil;          // pool: keep a partial last window, if it starts before `after`
  bool count_padding; // pool: an average counts padding
  int64_t divisor;    // pool: an average's divisor, if not zero
} lw_window_attrs;

typedef struct lw_resample_attrs {
  lw_spatial_list shape;   // sizes
  lw_spatial_reals scales; // torch's scale factors; zero, or left out, means result over input
  bool align_corners, antialias;
  // If the result's sides add up to no more than this, one that stays or doubles ignores its scale.
  int64_t snap_up_to;
} lw_resample_attrs;

typedef struct lw_region_attrs {
  lw_spatial_list shape; // how many bins a region has on each axis
  double scale;          // from a region's coordinates to pixels
  int64_t samples;       // on each axis of a bin; zero for about one to a pixel
  bool aligned;          // pixels have their centres at halves, and a region may be under one wide
  // Each bin has channels of its own, so the result has fewer: bin b of channel c reads channel
  // c * bins + b. With no samples it is NaN, not zero.
  bool by_position;
} lw_region_attrs;

typedef struct lw_quantize_attrs {
  lw_list block; // its extent on each axis, or zero for the whole axis; the last may be partial
  int64_t min, max;
  double levels;  // 1, unless a scale is the range that this many levels cover
  double epsilon; // the least scale that choose_scale gives
  bool ties_away; // rather than to even
} lw_quantize_attrs;

// A size in here may be a handle in a graph's node, and is a plain number for a kernel.
typedef struct lw_attrs { // NOLINT(bugprone-tagged-union-member-count): the op is the tag
  int32_t fn;
  int32_t axis;
  lw_dtype dtype;
  union {
    lw_list shape; // reshape, broadcast, adaptive_pool
    lw_list order;
    lw_size size;
    bool log;
    bool reverse;
    bool transposed;
    double epsilon;
    lw_window_attrs window;
    lw_resample_attrs resample;
    lw_fft_attrs fft;
    double threshold;
    lw_region_attrs regions;
    lw_quantize_attrs quantize;
    struct {
      lw_size start, length;
      int64_t step;
    } slice;
    struct {
      lw_list shape, strides;
      lw_size offset;
    } restride;
    struct {
      double alpha, beta;
    } unary;
    struct {
      lw_list axes; // ascending
      double correction;
    } reduce;
    struct {
      lw_size count;
      bool descending; // the sort is stable, and NaN is the largest value
    } sort;
    struct {
      double scale;
      bool causal; // query i sees keys 0 to i
      bool
          empty_is_nan; // a query whose keys are all hidden gives NaN, as a softmax does, not zeros
      bool packed_queries;
      double floor; // a mask's entries up to this hide their keys, unless the query is blind
      int64_t window;
      double softcap;
      bool relative;
      bool ring; // set at load, for cache_write too
    } attention;
    struct {
      lw_size context, slots;
      int64_t window;
    } held;
    struct {
      lw_list before, after;
    } pad;
    struct {
      int64_t padding;
      bool align_corners, in_pixels;
    } grid;
    struct {
      int64_t padding;
      bool last_offset_ends;
    } bag;
    struct {
      bool wrap;         // negative indices count from the end
      bool exclude_self; // a place's first write replaces x's value, whatever `fn` is
    } index;
    struct {
      int64_t carried, sliced;
    } loop;
  };
} lw_attrs;

// One op on tensors that its shape inference accepts. Inputs have any strides, and are NULL where
// left out. Outputs are dense. For index_put and scatter, the output may be the first input's
// memory.
typedef struct lw_call {
  lw_op op;
  const lw_attrs *attrs;
  const lw_tensor *const *inputs;
  size_t input_count;
  const lw_tensor *const *outputs;
  void *scratch; // for a fallback kernel, as much as its plan asks
} lw_call;

#endif
