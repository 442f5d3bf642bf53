#include "base/system_file.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PATH = 4096 };

tv_phrase tv_system_read(const char *path_format, ...) {
  char path[MAX_PATH];
  va_list arguments;
  va_start(arguments, path_format);
  (void)vsnprintf(path, sizeof path, path_format, arguments);
  va_end(arguments);

  tv_phrase line = {""};
  FILE *file = fopen(path, "re");
  if (file != NULL) {
    if (fgets(line.text, sizeof line.text, file) == NULL) {
      line.text[0] = '\0';
    }
    (void)fclose(file);
  }
  return line;
}

int64_t tv_system_number(const char *text) {
  return strtoll(text, NULL, 10);
}

static int64_t lesser_limit(int64_t least, int64_t limit) {
  return limit > 0 && (least == 0 || limit < least) ? limit : least;
}

static bool lists(const char *names, const char *name) {
  size_t length = strlen(name);
  for (const char *at = strstr(names, name); at != NULL; at = strstr(at + 1, name)) {
    if ((at == names || at[-1] == ',') && (at[length] == ',' || at[length] == '\0')) {
      return true;
    }
  }
  return false;
}

// Climbs to the mount point. That also finds the limit of a container, which is told its path on the host but
// has only its own cgroup mounted.
static int64_t least_upwards(const char *root, const char *mount, char *path, tv_cgroup_reader read_limit) {
  int64_t least = 0;
  for (char *end = path + strlen(path); end != NULL; end = strrchr(path, '/')) {
    *end = '\0';
    char folder[MAX_PATH];
    if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, path) < MAX_PATH) {
      least = lesser_limit(least, read_limit(folder));
    }
  }
  return least;
}

int64_t tv_cgroup_least(const char *root, const char *controller, tv_cgroup_reader read_limit) {
  char line[MAX_PATH];
  (void)snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *file = fopen(line, "re");
  if (file == NULL) {
    return 0;
  }
  // A line is "number:controllers:path". Under v2 there are no controllers.
  int64_t least = 0;
  while (fgets(line, sizeof line, file) != NULL) {
    line[strcspn(line, "\n")] = '\0';
    char *controllers = strchr(line, ':');
    char *path = controllers != NULL ? strchr(++controllers, ':') : NULL;
    if (path == NULL) {
      continue;
    }
    *path++ = '\0';
    if (*controllers == '\0' || lists(controllers, controller)) {
      least = lesser_limit(least, least_upwards(root, *controllers ? controller : "", path, read_limit));
    }
  }
  (void)fclose(file);
  return least;
}
