// Preloaded into a process, this makes CPUID deny AVX-512, VNNI, AMX and their kin, so that every
// library picks its AVX2 code. Linux makes the instruction fault, and the handler answers for it.
// Nothing else about the CPU changes: it keeps its model number, caches and speed.

#if defined(__linux__) && defined(__x86_64__)

#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define BIT(n) (1u << (n))

static const unsigned char CPUID_OPCODE[] = {0x0f, 0xa2};

// For this thread, and those that it starts.
static bool allow_cpuid(bool allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, (unsigned long)allowed) == 0;
}

static void answer_cpuid(greg_t *registers) {
  unsigned leaf = (unsigned)registers[REG_RAX], subleaf = (unsigned)registers[REG_RCX];
  unsigned eax, ebx, ecx, edx;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) {
    ebx &=
        ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    ecx &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_GFNI | bit_AVX512VNNI | bit_AVX512BITALG |
             bit_AVX512VPOPCNTDQ);
    edx &= ~(BIT(8) | BIT(22) | BIT(23) | BIT(24) | BIT(25)); // VP2INTERSECT, FP16 and AMX
  } else if (leaf == 7 && subleaf == 1) {
    eax &= ~(BIT(4) | BIT(5) | BIT(21) | BIT(23)); // AVX-VNNI, BF16, AMX-FP16 and AVX-IFMA
    edx = 0;                                       // later kinds of VNNI and AMX, AVX10 and APX
  }
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += (greg_t)sizeof CPUID_OPCODE;
}

static void on_fault(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const void *instruction;
  memcpy(&instruction, &registers[REG_RIP], sizeof instruction);
  if (info->si_code == SI_KERNEL && !memcmp(instruction, CPUID_OPCODE, sizeof CPUID_OPCODE)) {
    answer_cpuid(registers);
  } else {
    signal(number, SIG_DFL);
    raise(number);
  }
}

__attribute__((constructor)) static void hide(void) {
  struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
  if (sigaction(SIGSEGV, &action, NULL) || !allow_cpuid(false)) {
    fprintf(stderr, "this CPU or kernel cannot make CPUID fault: %s\n", strerror(errno));
    _exit(1);
  }
}

#endif
