// Attention has GEMMs of its own, inside its tiles.
#include <math.h>
#include <stdlib.h>

#include "backend/tuning/known_answers.h"
#include "backend/tuning/random.h"
#include "base/memory.h"

// Each leaves a tail. The operands' sixteenths are exact in every type.
enum { TOKENS = 37, WIDTH = 22, COUNT = TOKENS * WIDTH, Q = 0, K, V, OUT };
static const float scale = 0.25F;

typedef struct problem {
  float numbers[OUT + 1][COUNT]; // the operands, and the answer
  float tensors[OUT + 1][COUNT]; // the same in the type at hand, and the kernel's result
} problem;

static void find_answer(problem *p) {
  for (size_t row = 0; row < COUNT; row += WIDTH) {
    float total = 0, *out = memset(p->numbers[OUT] + row, 0, WIDTH * sizeof(float));
    for (size_t key = 0; key < COUNT; key += WIDTH) {
      float score = 0;
      for (size_t i = 0; i < WIDTH; i++) score += p->numbers[Q][row + i] * p->numbers[K][key + i];
      const float weight = expf(score * scale);
      total += weight;
      for (size_t i = 0; i < WIDTH; i++) out[i] += weight * p->numbers[V][key + i];
    }
    for (size_t i = 0; i < WIDTH; i++) out[i] /= total;
  }
}

// False if out of memory.
static bool attend(const lw_attention_kernels *kernels, const lw_cpu *cpu, lw_dtype dtype,
                   problem *p) {
  lw_tensor t[OUT + 1];
  for (int i = Q; i <= OUT; i++) {
    t[i] = (lw_tensor){p->tensors[i], dtype, 4, .dims = {1, TOKENS, 1, WIDTH}};
    lw_tensor_make_dense(&t[i]);
    for (ptrdiff_t k = 0; k < COUNT; k++)
      lw_store_f32(t[i].data, dtype, k, i == OUT ? NAN : p->numbers[i][k]);
  }
  const lw_attention job = {
      &t[Q],   &t[K],          &t[V],
      &t[OUT], .scale = scale, .bf16_dot = lw_attention_uses_bf16_dot(cpu, dtype, WIDTH)};
  const size_t tiles = kernels->count_tiles(&job);
  void *scratch = lw_buffer_allocate(kernels->tile_scratch_bytes(&job, tiles));
  if (!scratch) return false;
  kernels->attend_tiles(&job, 0, 0, tiles, scratch);
  free(scratch);
  return true;
}

lw_status lw_check_known_attention(const lw_attention_kernels *kernels, bool is_matrix,
                                   const lw_cpu *cpu, bool *passed, lw_error *error) {
  // Answers are below one. In 16 bits they are rounded, and so may the weights be.
  static const float tolerances[] = {[LW_F32] = 0x1p-16F, [LW_F16] = 0x1p-10F, [LW_BF16] = 0x1p-7F};
  problem *p = malloc(sizeof *p);
  if (!p) return lw_no_memory(error);
  uint32_t random = 1;
  for (int i = Q; i <= V; i++)
    for (size_t k = 0; k < COUNT; k++)
      p->numbers[i][k] = (float)lw_random_between(&random, -16, 16) / (i == Q ? 4 : 16);
  find_answer(p);
  bool ran = true;
  *passed = true;
  for (lw_dtype dtype = 0; ran && dtype < LW_COUNT_OF(tolerances); dtype++) {
    if (is_matrix && !lw_attention_uses_matrix(cpu, dtype, WIDTH)) continue;
    ran = attend(kernels, cpu, dtype, p);
    for (ptrdiff_t k = 0; k < COUNT; k++)
      *passed &=
          fabsf(lw_load_f32(p->tensors[OUT], dtype, k) - p->numbers[OUT][k]) <= tolerances[dtype];
  }
  free(p);
  return ran ? LW_OK : lw_no_memory(error);
}
