// SME2 instructions for inline assembly, with streaming vectors of 512 bits. They are encoded here
// because the oldest assemblers that we support do not know them.
//
// An M4 has no SVE outside streaming mode and no NEON inside it, and a compiler may put NEON
// between any two statements. So all streaming code lies in one statement:
//
//   __asm__ volatile(LW_SME_ENTER ... LW_SME_LEAVE : outputs : inputs : LW_SME_CLOBBERS);
//
// Arguments are register numbers or immediates, as expressions that the assembler can evaluate. A
// general register that one of them names must be clobbered, or be bound to a variable.
#ifndef LW_SIMD_VEC_SME_H
#define LW_SIMD_VEC_SME_H

// The 32-bit lanes of a vector, which are also the rows and columns of each of the four ZA tiles.
enum { LW_SME_LANES = 16, LW_SME_BYTES = 64 };

// clang-format off
#define LW_SME_QUOTE(...) #__VA_ARGS__
#define LW_SME_TEXT(...) LW_SME_QUOTE(__VA_ARGS__)
#define LW_INST(...) ".inst " LW_SME_TEXT(__VA_ARGS__) "\n"
#define LW_FIELD(value, bit) ((value) << (bit))

// Turns on streaming mode and ZA, whose contents are then unknown, and makes p0 and pn8 all true.
// If a caller has left its ZA dormant, that is first saved where TPIDR2_EL0 says, as the AAPCS64's
// lazy saving requires. A change of mode raises every flag in FPSR, so x17 keeps that until
// LW_SME_LEAVE. FPCR stays as it is. x15 and x16 are free in between, and labels below 90.
#define LW_SME_ENTER                                                                               \
  "mrs x17, fpsr\n"                                                                                \
  "mrs x16, S3_3_C13_C0_5\n"                                                                       \
  "cbz x16, 91f\n"                                                                                 \
  "ldrh w15, [x16, #8]\n"                                                                          \
  "ldr x16, [x16]\n"                                                                               \
  "cbz x16, 92f\n"                                                                                 \
  "add x16, x16, x15, lsl #6\n"                                                                    \
  "90: cbz w15, 92f\n"                                                                             \
  "sub w15, w15, #1\n"                                                                             \
  "sub x16, x16, #64\n"                                                                            \
  LW_INST(0xE1206200) /* str za[w15, 0], [x16] */                                                  \
  "b 90b\n"                                                                                        \
  "92: msr S3_3_C13_C0_5, xzr\n"                                                                   \
  "91:\n"                                                                                          \
  LW_INST(0xD503477F) /* smstart */                                                                \
  LW_INST(0x2518E3E0) /* ptrue p0.b */                                                             \
  LW_INST(0x25207810) /* ptrue pn8.b */

#define LW_SME_LEAVE LW_INST(0xD503467F) /* smstop */ "msr fpsr, x17\n"

// A change of mode zeroes every vector and predicate register. Told so, the compiler saves d8 to
// d15. It keeps nothing in predicates unless it may use SVE.
#ifdef __ARM_FEATURE_SVE
#define LW_SME_PREDICATES                                                                          \
  "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9", "p10", "p11", "p12", "p13", "p14",   \
  "p15",
#else
#define LW_SME_PREDICATES
#endif
#define LW_SME_CLOBBERS                                                                            \
  "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14",   \
  "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27",       \
  "v28", "v29", "v30", "v31", LW_SME_PREDICATES "x15", "x16", "x17", "cc", "memory"

// Predicates. As a general register, 31 is zero here, and as an index below.

// whilelt p.s, xfrom, xto
#define LW_WHILELT(p, from, to) LW_INST(0x25A01400 + LW_FIELD(to, 16) + LW_FIELD(from, 5) + (p))
// whilelt pn.s, xfrom, xto, vlx4
#define LW_WHILELT_X4(pn, from, to)                                                                \
  LW_INST(0x25A06410 + LW_FIELD(to, 16) + LW_FIELD(from, 5) + ((pn) - 8))

// dup z.s, w
#define LW_DUP(z, w) LW_INST(0x05A03800 + LW_FIELD(w, 5) + (z))

// Loads and stores of one, two or four vectors from z on, which is a multiple of their number. So
// is `vectors`, the offset from xbase, which may be -8 to 7 times that. One vector takes a
// predicate from p0 to p7, and several take a counter from pn8 to pn15.

#define LW_SME_ACCESS(code, z, p, base, vectors)                                                   \
  LW_INST((code) + LW_FIELD((vectors) & 15, 16) + LW_FIELD((p) & 7, 10) + LW_FIELD(base, 5) + (z))
#define LW_LD1W(z, p, base, vectors) LW_SME_ACCESS(0xA540A000, z, p, base, vectors)
#define LW_LD1W_X2(z, pn, base, vectors) LW_SME_ACCESS(0xA0404000, z, pn, base, (vectors) / 2)
#define LW_LD1W_X4(z, pn, base, vectors) LW_SME_ACCESS(0xA040C000, z, pn, base, (vectors) / 4)
#define LW_ST1W(z, p, base, vectors) LW_SME_ACCESS(0xE540E000, z, p, base, vectors)
#define LW_ST1W_X2(z, pn, base, vectors) LW_SME_ACCESS(0xA0604000, z, pn, base, (vectors) / 2)
#define LW_ST1W_X4(z, pn, base, vectors) LW_SME_ACCESS(0xA060C000, z, pn, base, (vectors) / 4)

// The same at [xbase, xindex, lsl #2]. For one vector, the index may not be 31.
#define LW_SME_INDEXED(code, z, p, base, index)                                                    \
  LW_INST((code) + LW_FIELD(index, 16) + LW_FIELD((p) & 7, 10) + LW_FIELD(base, 5) + (z))
#define LW_LD1W_AT(z, p, base, index) LW_SME_INDEXED(0xA5404000, z, p, base, index)
#define LW_LD1W_X4_AT(z, pn, base, index) LW_SME_INDEXED(0xA000C000, z, pn, base, index)

// ZA, as four tiles of 32-bit elements. A slice is row or column w + offset of a tile, where w is
// w12 to w15 and the offset is below four.

#define LW_ROW 0
#define LW_COLUMN 1
#define LW_SME_SLICE(direction, w) (LW_FIELD(direction, 15) + LW_FIELD((w) - 12, 13))

#define LW_ZERO_ZA LW_INST(0xC00800FF)
#define LW_ZERO_TILE(tile) LW_INST(0xC0080000 + LW_FIELD(0x11, tile))

// A slice from or to [xbase, xindex, lsl #2].
#define LW_LD1W_SLICE(tile, direction, w, offset, p, base, index)                                  \
  LW_SME_INDEXED(0xE0800000 + LW_SME_SLICE(direction, w), 4 * (tile) + (offset), p, base, index)
#define LW_ST1W_SLICE(tile, direction, w, offset, p, base, index)                                  \
  LW_SME_INDEXED(0xE0A00000 + LW_SME_SLICE(direction, w), 4 * (tile) + (offset), p, base, index)

// Four vectors from or to slices w to w + 3 of a tile, where w is a multiple of four.
#define LW_READ_SLICES(z, tile, direction, w)                                                      \
  LW_INST(0xC0860400 + LW_SME_SLICE(direction, w) + LW_FIELD(tile, 5) + (z))
#define LW_WRITE_SLICES(tile, direction, w, z)                                                     \
  LW_INST(0xC0840400 + LW_SME_SLICE(direction, w) + LW_FIELD(z, 5) + (tile))
// Four vectors from or to row w / 4 + offset of each tile in turn.
#define LW_READ_ROW_OF_TILES(z, w, offset)                                                         \
  LW_INST(0xC0060400 + LW_SME_SLICE(LW_ROW, w) + LW_FIELD(offset, 5) + (z))
#define LW_WRITE_ROW_OF_TILES(w, offset, z)                                                        \
  LW_INST(0xC0040400 + LW_SME_SLICE(LW_ROW, w) + LW_FIELD(z, 5) + (offset))

// A group is every fourth row of tile g % 4, from row g / 4 on. Here g = w + offset is below 16, w
// is w8 to w11, and the offset is below eight.
#define LW_SME_GROUP(code, w) ((code) + LW_FIELD((w) - 8, 13))
#define LW_READ_GROUP(z, w, offset) LW_INST(LW_SME_GROUP(0xC0060C00, w) + LW_FIELD(offset, 5) + (z))
// Adds to it four vectors from z on, times a vector below z16. It rounds as LW_FMOPA does.
#define LW_FMLA_GROUP(w, offset, z, factor)                                                        \
  LW_INST(LW_SME_GROUP(0xC1301800, w) + LW_FIELD(factor, 16) + LW_FIELD(z, 5) + (offset))

// Adds a vector of integers to each row of a tile.
#define LW_ADDHA(tile, z) LW_INST(0xC0900000 + LW_FIELD(z, 5) + (tile))
// Converts four vectors from int32 to fp32, in place.
#define LW_SCVTF_X4(z) LW_INST(0xC132E000 + LW_FIELD(z, 5) + (z))

// Outer products: tile[i][j] += rows[i] * columns[j], for all i and j.

#define LW_SME_OUTER(code, tile, rows, columns)                                                    \
  LW_INST((code) + LW_FIELD(columns, 16) + LW_FIELD(rows, 5) + (tile))
// A fused multiply-add in fp32, under FPCR's rounding and flushing. Every NaN is the default one.
#define LW_FMOPA(tile, rows, columns) LW_SME_OUTER(0x80800000, tile, rows, columns)
#define LW_FMOPS(tile, rows, columns) LW_SME_OUTER(0x80800010, tile, rows, columns) // subtracts
// Dot products of two fp16 numbers. Each is rounded to fp32, and then added.
#define LW_FMOPA_F16(tile, rows, columns) LW_SME_OUTER(0x81A00000, tile, rows, columns)
// Dot products of four bytes: both signed, or with unsigned columns, or with unsigned rows.
#define LW_SMOPA(tile, rows, columns) LW_SME_OUTER(0xA0800000, tile, rows, columns)
#define LW_SUMOPA(tile, rows, columns) LW_SME_OUTER(0xA0A00000, tile, rows, columns)
#define LW_USMOPA(tile, rows, columns) LW_SME_OUTER(0xA1800000, tile, rows, columns)
// clang-format on

#endif
