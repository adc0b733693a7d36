// The list of ops, their rows, their fallback kernels and the table in docs/c-api.md agree.
// With --write, it rewrites that table instead.
#include <stdio.h>
#include <stdlib.h>

#include "fallback/fallback.h"
#include "graph/ops/ops.h"
#include "tests/core/trial.h"

static const char page[] = "docs/c-api.md", marker[] = "<!-- make operators-doc -->\n";

static char *read_text(const char *path) {
  enum { MOST = 1 << 20 };
  FILE *file = fopen(path, "r");
  char *text = calloc(MOST, 1);
  assert_true(file && text);
  assert_in_range(fread(text, 1, MOST, file), 1, MOST - 1);
  assert_int_equal(fclose(file), 0);
  return text;
}

// Copies the inputs that the op's comment in the list names, and checks them against the row.
static void put_inputs(FILE *to, const char *list, const lw_op_spec *spec) {
  const int length = (int)strcspn(list, ";)");
  int inputs = length > 0, optional = 0, depth = 0;
  for (int i = 0; i < length; i++) {
    depth += (list[i] == '[') - (list[i] == ']');
    inputs += list[i] == ',' && depth == 0;
    optional += list[i] == '?';
  }
  if (inputs - optional != spec->required_inputs || optional != spec->optional_inputs ||
      spec->variadic != (list[length - 1] == '.'))
    fail_msg("the row of %s does not take (%.*s)", spec->name, length, list);
  (void)fprintf(to, "%.*s", length, list);
}

static void put_table(FILE *to) {
  char *header = read_text("base/attrs.h");
  const char *list = header;
  (void)fputs("| op | inputs | attributes |\n|---|---|---|\n", to);
  for (lw_op op = 0; op < LW_OP_COUNT; op++) {
    const lw_op_spec *spec = lw_ops[op];
    list = strstr(list, "/* (");
    assert_non_null(list);
    list += strlen("/* (");
    if (spec->is_private) continue;
    (void)fprintf(to, "| `%s`%s | ", spec->name, spec->two_outputs ? " (two outputs)" : "");
    put_inputs(to, list, spec);
    (void)fputs(" |", to);
    for (const lw_attr_spec *attr = spec->attrs; attr && attr->name; attr++)
      (void)fprintf(to, "%s %s%s%s", attr == spec->attrs ? "" : ",", attr->name,
                    attr->kind == LW_ATTR_REAL ? "†" : "", attr->required ? "" : "?");
    (void)fputs(" |\n", to);
  }
  free(header);
}

static char *current_page(void) {
  char *old = read_text(page), *text;
  const char *begin = strstr(old, marker), *end = begin ? strstr(begin, "<!-- end -->") : NULL;
  assert_non_null(end);
  size_t bytes;
  FILE *to = open_memstream(&text, &bytes);
  (void)fprintf(to, "%.*s%s", (int)(begin - old), old, marker);
  put_table(to);
  (void)fputs(end, to);
  assert_int_equal(fclose(to), 0);
  free(old);
  return text;
}

static void the_docs_are_current(void **state) {
  (void)state;
  char *found = read_text(page), *wanted = current_page();
  if (strcmp(found, wanted) != 0) fail_msg("%s is out of date: run make operators-doc", page);
  free(found);
  free(wanted);
}

static void write_the_docs(void **state) {
  (void)state;
  char *text = current_page();
  FILE *file = fopen(page, "w");
  assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
  free(text);
}

static void rows_match_their_kernels(void **state) {
  (void)state;
  for (lw_op op = 0; op < LW_OP_COUNT; op++) {
    const lw_fallback *fallback = lw_fallback_of(op);
    assert_int_equal(fallback == NULL, lw_op_is_view(op) || lw_ops[op]->body_count);
    assert_int_equal(fallback && fallback->updates, lw_op_updates(op));
    for (lw_op other = 0; other < op; other++)
      assert_string_not_equal(lw_ops[op]->name, lw_ops[other]->name);
  }
}

static void each_dtype_has_one_class(void **state) {
  (void)state;
  for (lw_dtype dtype = 0; (int)dtype < LW_DTYPE_COUNT; dtype++) {
    assert_in_range(lw_dtype_bits(dtype), 1, 64);
    assert_int_equal(lw_is_float(dtype) + lw_is_integer(dtype) + (dtype == LW_BOOL) +
                         lw_is_fp8(dtype) + lw_is_storage_only(dtype),
                     1);
    assert_true(lw_is_float(dtype) || !lw_computes_in_f32(dtype));
  }
}

int main(int argc, char **argv) {
  const struct CMUnitTest writing[] = {cmocka_unit_test(write_the_docs)};
  const struct CMUnitTest tests[] = {cmocka_unit_test(the_docs_are_current),
                                     cmocka_unit_test(rows_match_their_kernels),
                                     cmocka_unit_test(each_dtype_has_one_class)};
  if (argc > 1 && strcmp(argv[1], "--write") == 0)
    return cmocka_run_group_tests(writing, NULL, NULL);
  return cmocka_run_group_tests(tests, NULL, NULL);
}
