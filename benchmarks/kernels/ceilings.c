// What the machine can do at best: arithmetic in registers, reading memory, and memcpy.
#include <stdlib.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"
#include "simd/vec/amx.h"

const char *const bench_ceiling_names[] = {"fp32", "bf16", "int8", "read", "memcpy"};

enum { ROUNDS = 1 << 14, CHAINS = 12, READ_BYTES = 512 << 20, READ_STREAMS = 4 };

// Assembly, since a compiler would remove arithmetic whose result is unused. Each loop keeps CHAINS
// independent sums in registers 0 to 11.
#define EACH_CHAIN(instructions) ".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr\n"

#if defined(__x86_64__)

#define PEAK_LOOP(name, instructions)                                                              \
  static void name(void *user, size_t thread) {                                                    \
    (void)user, (void)thread;                                                                      \
    size_t rounds = ROUNDS;                                                                        \
    __asm__ volatile("vzeroall\n1:\n" EACH_CHAIN(instructions) "dec %0\njnz 1b\nvzeroupper"        \
                     : "+r"(rounds)                                                                \
                     :                                                                             \
                     : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",       \
                       "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");      \
  }

PEAK_LOOP(fp32_avx2, "vfmadd231ps %%ymm14, %%ymm15, %%ymm\\n")
PEAK_LOOP(fp32_avx512, "vfmadd231ps %%zmm14, %%zmm15, %%zmm\\n")
// Without VNNI the bound is one byte multiplication with 16-bit sums, which narrow weights allow.
PEAK_LOOP(int8_avx2, "vpmaddubsw %%ymm14, %%ymm15, %%ymm12\nvpaddw %%ymm12, %%ymm\\n, %%ymm\\n")
PEAK_LOOP(int8_avx2vnni, "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\n")
PEAK_LOOP(int8_avx512vnni, "vpdpbusd %%zmm14, %%zmm15, %%zmm\\n")
PEAK_LOOP(bf16_avx512, "vdpbf16ps %%zmm14, %%zmm15, %%zmm\\n")

// A matrix unit has four accumulators, which take the chains in turn.
#define MATRIX_LOOP(name, dot)                                                                     \
  static void name(void *user, size_t thread) {                                                    \
    (void)user, (void)thread;                                                                      \
    amx_config config = {.palette = 1};                                                            \
    for (int t = 0; t < AMX_TILES; t++) config.rows[t] = AMX_ROWS;                                 \
    for (int t = 0; t < AMX_TILES; t++) config.row_bytes[t] = AMX_ROW_BYTES;                       \
    amx_configure(&config);                                                                        \
    for (int i = 0; i < ROUNDS * CHAINS / 4; i++) {                                                \
      dot(0, 4, 6);                                                                                \
      dot(1, 4, 7);                                                                                \
      dot(2, 5, 6);                                                                                \
      dot(3, 5, 7);                                                                                \
    }                                                                                              \
    amx_release();                                                                                 \
  }

MATRIX_LOOP(bf16_amx, amx_dot_bf16)
MATRIX_LOOP(int8_amx, amx_dot_s8s8)

#else

// The largest Arm cores need twice as many chains, which registers 20 to 31 hold.
#define PEAK_LOOP(name, instructions)                                                              \
  static void name(void *user, size_t thread) {                                                    \
    (void)user, (void)thread;                                                                      \
    size_t rounds = ROUNDS / 2;                                                                    \
    __asm__ volatile("movi v14.16b, 0\nmovi v15.16b, 0\n1:\n" EACH_CHAIN(                          \
                         instructions) ".irp n,20,21,22,23,24,25,26,27,28,29,30,31\n" instructions \
                                       "\n.endr\nsubs %0, %0, 1\nb.ne 1b"                          \
                     : "+r"(rounds)                                                                \
                     :                                                                             \
                     : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10",    \
                       "v11", "v12", "v14", "v15", "v20", "v21", "v22", "v23", "v24", "v25",       \
                       "v26", "v27", "v28", "v29", "v30", "v31");                                  \
  }

PEAK_LOOP(fp32_neon, "fmla v\\n\\().4s, v14.4s, v15.4s")
PEAK_LOOP(int8_neon, "smull v12.8h, v14.8b, v15.8b\nsmlal2 v12.8h, v14.16b, v15.16b\n"
                     "sadalp v\\n\\().4s, v12.8h")
// sdot vN.4s, v14.16b, v15.16b, which an assembler for the baseline CPU knows only by number.
PEAK_LOOP(int8_dot, ".inst 0x4e8f95c0 + \\n")
// Likewise smmla and bfmmla.
PEAK_LOOP(int8_i8mm, ".inst 0x4e8fa5c0 + \\n")
PEAK_LOOP(bf16_bfmmla, ".inst 0x6e4fedc0 + \\n")

// Between smstart, with ptrue p0.b, and smstop. The four tiles of ZA take the chains in turn.
#define MATRIX_LOOP(name, instruction)                                                             \
  static void name(void *user, size_t thread) {                                                    \
    (void)user, (void)thread;                                                                      \
    size_t rounds = ROUNDS;                                                                        \
    __asm__ volatile(".inst 0xd503477f\n.inst 0x2518e3e0\n1:\n" EACH_CHAIN(                        \
                         ".inst " instruction                                                      \
                         " + (\\n & 3)") "subs %0, %0, 1\nb.ne 1b\n.inst 0xd503467f"               \
                     : "+r"(rounds)                                                                \
                     :                                                                             \
                     : "cc", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15");                \
  }

// fmopa and smopa zaN.s, p0/m, p0/m, z0, z0. A function of one statement keeps nothing in the other
// vector registers, which smstart zeros too.
MATRIX_LOOP(fp32_sme, "0x80800000")
MATRIX_LOOP(int8_sme, "0xa0800000")

#endif

typedef struct peak {
  bench_ceiling ceiling;
  lw_features needs;
  pthreadpool_task_1d_t loop;
  double products; // in one chain, each round
} peak;

// A later row outranks an earlier one.
static const peak peaks[] = {
#if defined(__x86_64__)
    {BENCH_FP32, LW_NEEDS_avx2, fp32_avx2, 8},
    {BENCH_FP32, LW_NEEDS_avx512, fp32_avx512, 16},
    {BENCH_BF16, LW_NEEDS_avx512bf16, bf16_avx512, 32},
    {BENCH_BF16, LW_NEEDS_avx512amx, bf16_amx, 16 * 16 * 32},
    {BENCH_INT8, LW_NEEDS_avx2, int8_avx2, 32},
    {BENCH_INT8, LW_NEEDS_avx2vnni, int8_avx2vnni, 32},
    {BENCH_INT8, LW_NEEDS_avx512vnni, int8_avx512vnni, 64},
    {BENCH_INT8, LW_NEEDS_avx512amx, int8_amx, 16 * 16 * 64},
#else
    {BENCH_FP32, LW_CPU_NEON, fp32_neon, 4},          {BENCH_FP32, LW_CPU_SME2, fp32_sme, 16 * 16},
    {BENCH_BF16, LW_CPU_BF16, bf16_bfmmla, 16},       {BENCH_INT8, LW_CPU_NEON, int8_neon, 16},
    {BENCH_INT8, LW_CPU_DOT, int8_dot, 16},           {BENCH_INT8, LW_CPU_I8MM, int8_i8mm, 32},
    {BENCH_INT8, LW_CPU_SME2, int8_sme, 16 * 16 * 4},
#endif
};

static const peak *peak_of(const lw_cpu *cpu, bench_ceiling ceiling) {
  for (size_t i = LW_COUNT_OF(peaks); i-- > 0;)
    if (peaks[i].ceiling == ceiling && lw_cpu_uses(cpu, peaks[i].needs)) return &peaks[i];
  bench_fail("no %s ceiling is known for this CPU", bench_ceiling_names[ceiling]);
}

static size_t peak_tasks(void) { return 8 * bench_threads(); }
static double peak_operations(const peak *p) {
  return 2 * p->products * CHAINS * ROUNDS * (double)peak_tasks();
}

static void run_peak(void *user) {
  pthreadpool_parallelize_1d(bench_pool(), ((const peak *)user)->loop, NULL, peak_tasks(), 0);
}

typedef struct transfer {
  char *from, *to; // nothing is written without `to`
  size_t share;    // bytes for each thread
} transfer;

// One word of each cache line is enough to fetch it, and several streams keep more in flight.
static void read_lines(const char *from, size_t bytes) {
  const size_t stream_bytes = bytes / READ_STREAMS;
  for (size_t at = 0; at + 64 <= stream_bytes; at += 64) {
    for (size_t stream = 0; stream < READ_STREAMS; stream++)
      (void)*(const volatile char *)(from + stream * stream_bytes + at);
  }
}

static void transfer_share(void *user, size_t thread) {
  const transfer *t = user;
  if (t->to) {
    memcpy(t->to + thread * t->share, t->from + thread * t->share, t->share);
  } else {
    read_lines(t->from + thread * t->share, t->share);
  }
}

static void run_transfer(void *user) {
  pthreadpool_parallelize_1d(bench_pool(), transfer_share, user, bench_threads(), 0);
}

// Keeps the memory that `t` has if the size is the same.
static bench_yardstick transfer_yardstick(transfer *t, size_t bytes, bool copies) {
  const size_t share = lw_round_up(LW_MAX(1, bytes / bench_threads()), 64);
  const size_t side = share * bench_threads(), moved = copies ? 2 * side : side;
  if (t->share != share) {
    // The gap keeps loads and stores from aliasing in the low bits of their addresses.
    const size_t gap = lw_round_up(side, 4096) - side + 2048;
    free(t->from);
    char *memory = lw_buffer_allocate(moved + gap);
    if (!memory) bench_fail("out of memory");
    memset(memory, 1, moved + gap);
    *t = (transfer){memory, copies ? memory + side + gap : NULL, share};
  }
  return (bench_yardstick){run_transfer, t, (double)moved};
}

bench_yardstick bench_yardstick_for(const lw_cpu *cpu, bench_work work) {
  static transfer copying, reading;
  if (work.ceiling == BENCH_MEMCPY)
    return transfer_yardstick(&copying, (size_t)work.bytes / 2, true);
  if (work.ceiling == BENCH_READ) return transfer_yardstick(&reading, READ_BYTES, false);
  const peak *p = peak_of(cpu, work.ceiling);
  return (bench_yardstick){run_peak, (void *)p, peak_operations(p)};
}

BENCH_SUITE(ceiling) {
  static const lw_gemm_family families[] = {
      [BENCH_FP32] = LW_GEMM_float, [BENCH_BF16] = LW_GEMM_bf16, [BENCH_INT8] = LW_GEMM_integer};
  for (bench_ceiling ceiling = BENCH_FP32; ceiling <= BENCH_INT8; ceiling++) {
    if (!bench_case("%s", bench_ceiling_names[ceiling])) continue;
    FOR_EACH_GEMM_TIER (cpu, families[ceiling], LW_MAX_MC, .one_sum = true) {
      const peak *p = peak_of(cpu, ceiling);
      bench_time(cpu, (bench_work){peak_operations(p), 0, ceiling}, run_peak, (void *)p);
    }
  }
  const size_t share = READ_BYTES / bench_threads();
  if (bench_case("read")) {
    transfer t = {bench_bytes(READ_BYTES), NULL, share};
    bench_time_named("scalar", NULL, (bench_work){0, READ_BYTES, BENCH_READ}, run_transfer, &t);
  }
  if (bench_case("memcpy")) {
    transfer t = {bench_bytes(READ_BYTES / 2), bench_bytes(READ_BYTES / 2), share / 2};
    bench_time_named("libc", NULL, (bench_work){0, READ_BYTES, BENCH_MEMCPY}, run_transfer, &t);
  }
}
