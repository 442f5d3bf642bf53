#include "opencl/driver/cache.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/map.h"
#include "base/memory.h"
#include "formats/io/atomic_file.h"

#define MAX_ENTRY_BYTES ((off_t)256 << 20)

static bool entry_path(uint64_t key, char path[PATH_MAX]) {
  static const char *const ROOTS[][2] = {
      {"TOLVA_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "/tolva"}, {"HOME", "/.cache/tolva"}};
  for (size_t index = 0; index < TV_COUNT_OF(ROOTS); index++) {
    const char *root = getenv(ROOTS[index][0]);
    if (root != NULL && root[0] != '\0') {
      return snprintf(path, PATH_MAX, "%s%s/opencl/%016" PRIx64, root, ROOTS[index][1], key) < PATH_MAX;
    }
  }
  return false;
}

static void *read_entry(FILE *file, uint64_t key, size_t size) {
  uint64_t checksum = 0;
  void *bytes = tv_allocate(size, 1);
  if (bytes == NULL || fread(&checksum, sizeof checksum, 1, file) != 1 || fread(bytes, size, 1, file) != 1 ||
      checksum != tv_hash(key, bytes, size)) {
    tv_free(bytes);
    return NULL;
  }
  return bytes;
}

void *tv_cl_cache_read(uint64_t key, size_t *out_size) {
  char path[PATH_MAX];
  struct stat entry;
  if (!entry_path(key, path) || stat(path, &entry) != 0 || !S_ISREG(entry.st_mode) ||
      entry.st_size <= (off_t)sizeof key || entry.st_size > MAX_ENTRY_BYTES) {
    return NULL;
  }
  FILE *file = fopen(path, "rbe");
  if (file == NULL) {
    return NULL;
  }
  *out_size = (size_t)entry.st_size - sizeof key;
  void *bytes = read_entry(file, key, *out_size);
  (void)fclose(file);
  return bytes;
}

// Programs are code, so only their owner may replace them.
static void make_folders(char *path) {
  for (char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    (void)mkdir(path, S_IRWXU);
    *slash = '/';
  }
}

void tv_cl_cache_write(uint64_t key, const void *bytes, size_t size) {
  char path[PATH_MAX];
  struct stat old;
  // Opening a pipe would wait for a reader.
  if (!entry_path(key, path) || (stat(path, &old) == 0 && !S_ISREG(old.st_mode))) {
    return;
  }
  make_folders(path);
  const uint64_t checksum = tv_hash(key, bytes, size);
  tv_new_file file = {0};
  tv_status status = tv_new_file_open(&file, path);
  if (status == TV_OK && fwrite(&checksum, sizeof checksum, 1, file.stream) == 1 &&
      fwrite(bytes, size, 1, file.stream) == 1) {
    status = tv_new_file_commit(&file);
  }
  tv_status_free(status);
  tv_new_file_discard(&file);
}
