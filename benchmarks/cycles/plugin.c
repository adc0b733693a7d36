// A plugin for qemu 10 that estimates an Arm program's cycles from the instructions that it runs.
//
// A basic block costs the largest of its instructions / 8, vector operations / 4 and memory
// accesses / 3, plus its SME outer products. Latencies, caches and memory cost nothing.
// With the argument apple=on, the NEON matrix instructions cost what they do on Apple's cores.
//
// At STOP_COUNTING it prints a line for each block that ran since START_COUNTING: the cycles, the
// operations on scalable vectors, and the function. The program must have one thread.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "benchmarks/cycles/marks.h"

// What is used of qemu-plugin.h, version 4, which the packages of qemu leave out.
struct qemu_plugin_tb;
struct qemu_plugin_insn;
typedef void on_execution(unsigned cpu, void *user);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id,
                                           void (*)(uint64_t, struct qemu_plugin_tb *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb *, on_execution *, int, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(struct qemu_plugin_insn *, on_execution *, int, void *);
size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb *);
struct qemu_plugin_insn *qemu_plugin_tb_get_insn(const struct qemu_plugin_tb *, size_t index);
size_t qemu_plugin_insn_data(const struct qemu_plugin_insn *, void *data, size_t bytes);
const char *qemu_plugin_insn_symbol(const struct qemu_plugin_insn *);
const int qemu_plugin_version = 4;

typedef struct work {
  unsigned vector, scalable, accesses, matrix_cycles;
} work;

// The instructions whose bits under `mask` are `bits`. The first row that matches decides.
static const struct encoding {
  uint32_t mask, bits;
  bool only_apple;
  work work;
} encodings[] = {
    // By published peaks, Apple's cores take two operations for SMMLA and six for BFMMLA.
    {0xDFE0F400, 0x4E80A400, true, {.vector = 2}},  // SMMLA, UMMLA, USMMLA
    {0xFFE0FC00, 0x6E40EC00, true, {.vector = 6}},  // BFMMLA
    {0xBFE0FC00, 0x2E40FC00, true, {.vector = 3}},  // BFDOT
    {0xBFC0F400, 0x0F40F000, true, {.vector = 3}},  // BFDOT by element
    {0x0E000000, 0x0E000000, false, {.vector = 1}}, // the rest of NEON, and scalar floats

    {0xBF206000, 0x0C000000, false, {.accesses = 4}}, // LD4, ST4
    {0xBF20F000, 0x0C002000, false, {.accesses = 4}}, // LD1, ST1 of four registers
    {0xBF20D000, 0x0C004000, false, {.accesses = 3}}, // of three
    {0xBF20D000, 0x0C008000, false, {.accesses = 2}}, // of two
    {0xFE000000, 0xAC000000, false, {.accesses = 2}}, // LDP, STP of Q registers
    {0x0A000000, 0x08000000, false, {.accesses = 1}}, // other loads and stores

    {0xFFE00000, 0x80800000, false, {.matrix_cycles = 1}}, // FMOPA of fp32
    {0xDE800000, 0x80800000, false, {.matrix_cycles = 2}}, // other outer products
    {0xFE808000, 0xA0008000, false, {.accesses = 4}},      // SME2 loads and stores of four vectors
    {0xFE808000, 0xA0000000, false, {.accesses = 2}},      // of two
    {0xFE000000, 0xE0000000, false, {.accesses = 1}},      // loads and stores of ZA
    {0xFF000000, 0xC0000000, false, {.vector = 1}},        // MOVA, ZERO, LUTI
    {0xFF000000, 0xC1000000, false, {.vector = 1, .scalable = 1}}, // SME2 on several vectors

    {0x9E000000, 0x84000000, false, {.accesses = 1}},              // SVE loads and stores
    {0xFF000000, 0x25000000, false, {0}},                          // predicates
    {0xFF20C000, 0x0420C000, false, {0}},                          // CNTW, INCW and the like
    {0xFF20F000, 0x04205000, false, {0}},                          // ADDVL, RDVL
    {0x9E000000, 0x04000000, false, {.vector = 1, .scalable = 1}}, // the rest of SVE
    {0, 0, false, {0}},
};

typedef struct block {
  struct block *next;
  const char *function;
  double cycles;
  unsigned scalable;
  uint64_t runs;
} block;

static block *blocks;
static bool is_apple;

static work work_of(uint32_t instruction) {
  const struct encoding *e = encodings;
  while ((instruction & e->mask) != e->bits || (e->only_apple && !is_apple)) e++;
  return e->work;
}

static void count_run(unsigned cpu, void *user) {
  (void)cpu;
  ((block *)user)->runs++;
}

static void start(unsigned cpu, void *user) {
  (void)cpu, (void)user;
  for (block *b = blocks; b; b = b->next) b->runs = 0;
}

static void stop(unsigned cpu, void *user) {
  (void)cpu, (void)user;
  for (const block *b = blocks; b; b = b->next) {
    const double runs = (double)b->runs;
    if (b->runs) printf("block\t%f\t%f\t%s\n", runs * b->cycles, runs * b->scalable, b->function);
  }
  (void)fflush(stdout);
}

static double larger(double a, double b) { return a > b ? a : b; }

static void translate(uint64_t id, struct qemu_plugin_tb *tb) {
  (void)id;
  const size_t count = qemu_plugin_tb_n_insns(tb);
  work sum = {0};
  for (size_t i = 0; i < count; i++) {
    struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
    uint32_t instruction = 0;
    qemu_plugin_insn_data(insn, &instruction, sizeof instruction);
    if (instruction == START_COUNTING) qemu_plugin_register_vcpu_insn_exec_cb(insn, start, 0, NULL);
    if (instruction == STOP_COUNTING) qemu_plugin_register_vcpu_insn_exec_cb(insn, stop, 0, NULL);
    const work w = work_of(instruction);
    sum = (work){sum.vector + w.vector, sum.scalable + w.scalable, sum.accesses + w.accesses,
                 sum.matrix_cycles + w.matrix_cycles};
  }
  const double issue = larger((double)count / 8, larger(sum.vector / 4.0, sum.accesses / 3.0));
  const char *function = qemu_plugin_insn_symbol(qemu_plugin_tb_get_insn(tb, 0));
  block *added = malloc(sizeof *added);
  if (!added) abort();
  *added = (block){blocks, function ? function : "?", issue + sum.matrix_cycles, sum.scalable, 0};
  blocks = added;
  qemu_plugin_register_vcpu_tb_exec_cb(tb, count_run, 0, added);
}

int qemu_plugin_install(uint64_t id, const void *info, int count, char **arguments) {
  (void)info;
  is_apple = count > 0 && strcmp(arguments[0], "apple=on") == 0;
  qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
  return 0;
}
