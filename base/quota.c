#include "base/quota.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT = 4096 };

typedef enum version { CGROUP_V1, CGROUP_V2 } version;

static size_t lesser_quota(size_t a, size_t b) { return a && (!b || a < b) ? a : b; }

static FILE *open_in(const char *folder, const char *name) {
  char path[MAX_TEXT];
  const int length = snprintf(path, sizeof path, "%s/%s", folder, name);
  return length > 0 && length < MAX_TEXT ? fopen(path, "re") : NULL;
}

// Reads the next line that fits, without its newline.
static bool next_line(FILE *file, char line[MAX_TEXT]) {
  for (bool overlong = false; fgets(line, MAX_TEXT, file);) {
    const size_t length = strcspn(line, "\n");
    const bool ended = length < MAX_TEXT - 1;
    line[length] = 0;
    if (ended && !overlong) return true;
    overlong = !ended;
  }
  return false;
}

// The number at that position in the file, or zero.
static long long read_number(const char *folder, const char *name, int position) {
  FILE *file = open_in(folder, name);
  if (!file) return 0;
  char text[64] = "";
  char *rest = fgets(text, sizeof text, file);
  (void)fclose(file);
  long long number = 0;
  for (int i = 0; rest && i <= position; i++) number = strtoll(rest, &rest, 10);
  return number;
}

// Without a quota, version 1 has -1 and version 2 has "max".
static size_t quota_of_group(const char *folder, version v) {
  const long long time = read_number(folder, v == CGROUP_V2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
  if (time <= 0) return 0;
  const long long period = v == CGROUP_V2 ? read_number(folder, "cpu.max", 1)
                                          : read_number(folder, "cpu.cfs_period_us", 0);
  return period > 0 ? (size_t)((time - 1) / period + 1) : 0;
}

static bool lists_cpu(char *controllers) {
  for (const char *name; (name = strsep(&controllers, ","));)
    if (strcmp(name, "cpu") == 0) return true;
  return false;
}

// mountinfo writes a space or a backslash in a path as a backslash and three octal digits.
static char *unescape(char *text) {
  char *to = text;
  for (const char *from = text; *from; to++) {
    if (*from == '\\' && strspn(from + 1, "01234567") >= 3) {
      *to = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
      from += 4;
    } else {
      *to = *from++;
    }
  }
  *to = 0;
  return text;
}

// A mount shows the groups from `top` down, at `point`.
typedef struct mount {
  const char *top, *point;
} mount;

// A line is "id parent device top point options [tags] - type source controllers".
static bool parse_mount(char *line, version v, mount *m) {
  char *kind = strstr(line, " - ");
  if (!kind) return false;
  *kind = 0;
  kind += 3;
  const char *type = strsep(&kind, " ");
  (void)strsep(&kind, " ");
  if (strcmp(type, v == CGROUP_V2 ? "cgroup2" : "cgroup") != 0) return false;
  if (v == CGROUP_V1 && !lists_cpu(kind)) return false;
  char *fields[5];
  for (int i = 0; i < 5; i++) fields[i] = strsep(&line, " ");
  if (!fields[4]) return false;
  *m = (mount){unescape(fields[3]), unescape(fields[4])};
  return true;
}

static size_t quota_in_mount(const char *root, const mount *m, const char *group, version v) {
  const size_t shared = strcmp(m->top, "/") == 0 ? 0 : strlen(m->top);
  if (strncmp(group, m->top, shared) != 0) return 0;
  const char *below = group + shared;
  // A group outside the process's cgroup namespace starts with "/..".
  if ((*below && *below != '/') || strncmp(below, "/..", 3) == 0) return 0;
  char folder[MAX_TEXT];
  const int length = snprintf(folder, sizeof folder, "%s%s%s", root, m->point, below);
  if (length < 0 || length >= MAX_TEXT) return 0;
  char *const path = folder + length - strlen(below);
  size_t least = quota_of_group(folder, v);
  for (char *slash; (slash = strrchr(path, '/'));) {
    *slash = 0;
    least = lesser_quota(least, quota_of_group(folder, v));
  }
  return least;
}

static size_t quota_in_hierarchy(const char *root, const char *group, version v) {
  FILE *file = open_in(root, "proc/self/mountinfo");
  if (!file) return 0;
  size_t least = 0;
  mount m;
  for (char line[MAX_TEXT]; next_line(file, line);)
    if (parse_mount(line, v, &m)) least = lesser_quota(least, quota_in_mount(root, &m, group, v));
  (void)fclose(file);
  return least;
}

size_t lw_cpu_quota(const char *root) {
  FILE *file = open_in(root, "proc/self/cgroup");
  if (!file) return 0;
  size_t least = 0;
  // A line is "id:controllers:group", with no controllers in version 2.
  for (char line[MAX_TEXT]; next_line(file, line);) {
    char *group = line;
    (void)strsep(&group, ":");
    char *controllers = strsep(&group, ":");
    if (!group) continue;
    const version v = *controllers ? CGROUP_V1 : CGROUP_V2;
    if (v == CGROUP_V2 || lists_cpu(controllers))
      least = lesser_quota(least, quota_in_hierarchy(root, group, v));
  }
  (void)fclose(file);
  return least;
}
