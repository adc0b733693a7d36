#include "backend/options.h"

#include <stdlib.h>

const lw_options lw_default_options = {
    .engines = (1 << LW_VIEW) - 1, .isa = LW_UNSET, .target = LW_UNSET, .winograd = 1, .fusion = 1};

const char *const lw_engine_names[LW_VIEW + 1] = {"xnnpack", "simd", "fallback", "view"};

typedef struct word {
  const char *text;
  size_t length;
} word;

static bool is(word w, const char *text) {
  return strlen(text) == w.length && memcmp(w.text, text, w.length) == 0;
}

// Takes what comes before the first of `separators`, and drops that separator.
static word split(word *rest, const char *separators) {
  const word first = {rest->text, LW_MIN(strcspn(rest->text, separators), rest->length)};
  const size_t taken = LW_MIN(first.length + 1, rest->length);
  *rest = (word){rest->text + taken, rest->length - taken};
  return first;
}

// Each parser gives a negative number for a bad value.
static int parse_threads(word value) {
  char *end;
  const long threads = strtol(value.text, &end, 10);
  const bool whole = value.length && end == value.text + value.length;
  return whole && threads >= 0 && threads <= LW_MAX_THREADS ? (int)threads : -1;
}

static int parse_engines(word value) {
  int engines = 0;
  while (value.length) {
    const word name = split(&value, ",");
    int id = 0;
    while (id < LW_VIEW && !is(name, lw_engine_names[id])) id++;
    if (id == LW_VIEW) return -1;
    engines |= 1 << id;
  }
  return engines ? engines : -1;
}

static int parse_isa(word value) {
  for (int isa = 0; isa < LW_ISA_COUNT; isa++)
    if (is(value, lw_isa_name((lw_isa)isa))) return isa;
  return -1;
}

static int parse_flag(word value) {
  if (is(value, "1") || is(value, "true") || is(value, "on")) return 1;
  return is(value, "0") || is(value, "false") || is(value, "off") ? 0 : -1;
}

typedef struct option {
  const char *name, *variable;
  size_t offset;
  int (*parse)(word value);
  const char *expected;
} option;

static const char isas[] = "scalar, avx2, avx512 or neon";
static const char flags[] = "0 or 1";
#define OPTION(field, variable, parse, expected)                                                   \
  {#field, variable, offsetof(lw_options, field), parse, expected}

static const option known[] = {
    OPTION(threads, "LANEWISE_THREADS", parse_threads, "from 1 to 1024, or 0 for the default"),
    OPTION(engines, "LANEWISE_ENGINES", parse_engines, "a list among xnnpack,simd,fallback"),
    OPTION(isa, "LANEWISE_ISA", parse_isa, isas),
    OPTION(fp16_accumulation, "LANEWISE_FP16_ACCUMULATION", parse_flag, flags),
    OPTION(int8_activations, "LANEWISE_INT8_ACTIVATIONS", parse_flag, flags),
    OPTION(winograd, "LANEWISE_WINOGRAD", parse_flag, flags),
    OPTION(fusion, "LANEWISE_FUSION", parse_flag, flags),
    OPTION(target, NULL, parse_isa, isas),
};

static lw_status set(const option *which, const char *label, word value, lw_options *options,
                     lw_error *error) {
  const int parsed = which->parse(value);
  if (parsed < 0)
    return lw_fail(error, LW_INVALID, "%s must be %s, not '%.*s'", label, which->expected,
                   (int)LW_MIN(value.length, 100), value.text);
  memcpy((char *)options + which->offset, &parsed, sizeof parsed);
  return LW_OK;
}

lw_status lw_options_parse(const char *text, lw_options *options, lw_error *error) {
  const option *const end = known + LW_COUNT_OF(known);
  for (word rest = {text, text ? strlen(text) : 0}; rest.length;) {
    word value = split(&rest, " \t\n");
    if (!value.length) continue;
    const word name = split(&value, "=");
    const option *which = known;
    while (which < end && !is(name, which->name)) which++;
    if (which == end)
      return lw_fail(error, LW_INVALID,
                     "there is no option '%.*s'; there are threads, engines, isa, "
                     "fp16_accumulation, int8_activations, winograd, fusion and target",
                     (int)LW_MIN(name.length, 100), name.text);
    LW_TRY(set(which, which->name, value, options, error));
  }
  for (const option *which = known; which < end; which++) {
    const char *value = which->variable ? getenv(which->variable) : NULL;
    if (value && *value)
      LW_TRY(set(which, which->variable, (word){value, strlen(value)}, options, error));
  }
  return LW_OK;
}

lw_target lw_options_target(const lw_options *options, const lw_cpu *cpu) {
  lw_target target = {.cpu = *cpu,
                      .engines = (uint32_t)options->engines,
                      .fp16_accumulation = options->fp16_accumulation,
                      .int8_activations = options->int8_activations,
                      .winograd = options->winograd,
                      .fusion = options->fusion};
  lw_cpu *chosen = &target.cpu;
  if (options->target != LW_UNSET) { // a typical CPU of that kind: for NEON, Apple Silicon
    chosen->isa = (lw_isa)options->target;
    chosen->arm = chosen->fp16_arithmetic = chosen->isa == LW_NEON;
    chosen->fp16 = chosen->isa != LW_SCALAR;
    chosen->int8_dot = chosen->isa == LW_AVX512 || chosen->isa == LW_NEON;
  }
  // A ceiling that belongs to the other architecture caps nothing.
  if (options->isa == LW_SCALAR || (options->isa == LW_AVX2 && chosen->isa == LW_AVX512)) {
    chosen->isa = (lw_isa)options->isa;
    chosen->int8_dot = false;
  }
  chosen->bf16_dot &= chosen->isa == LW_AVX512;
  return target;
}
