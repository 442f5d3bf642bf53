#include "formats/onnx/external.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Some exporters write a file for each tensor, and a process has only about a thousand descriptors.
enum { MAX_HELD_FILES = 4 };

static bool climbs(tv_bytes location) {
  size_t start = 0;
  for (size_t end = 0; end <= location.size; end++) {
    if (end == location.size || location.data[end] == '/') {
      if (tv_bytes_are((tv_bytes){location.data + start, end - start}, "..")) {
        return true;
      }
      start = end + 1;
    }
  }
  return false;
}

static tv_status check_location(tv_bytes location) {
  if (location.size == 0 || memchr(location.data, '\0', location.size)) {
    return tv_fail(TV_MODEL_ERROR, "its external data has no valid location");
  }
  if (location.data[0] == '/' || climbs(location)) {
    return tv_fail(TV_MODEL_ERROR,
                   "its external data '%.*s' is outside the model's folder: a location must be relative and "
                   "have no '..'",
                   TV_SHOW(location));
  }
  return TV_OK;
}

// All paths from here on have had their links resolved.
static bool is_inside(const char *path, const char *folder) {
  size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
  return strncmp(path, folder, length) == 0 && path[length] == '/';
}

static bool are_siblings(const char *a, const char *b) {
  size_t length = (size_t)(strrchr(a, '/') - a) + 1;
  return strncmp(a, b, length) == 0 && !strchr(b + length, '/');
}

static bool is_allowed(const tv_external_files *files, const char *path) {
  char resolved[PATH_MAX];
  if (realpath(files->folder, resolved) && is_inside(path, resolved)) {
    return true;
  }
  return files->model_path && realpath(files->model_path, resolved) && are_siblings(resolved, path);
}

static tv_status resolve(const tv_external_files *files, tv_bytes location, char out_path[PATH_MAX]) {
  if (!files->folder) {
    return tv_fail(TV_MODEL_ERROR,
                   "its data is in the external file '%.*s', which a model given as bytes cannot reach; load "
                   "the model by its path",
                   TV_SHOW(location));
  }
  TV_TRY(check_location(location));
  char joined[PATH_MAX];
  if (strlen(files->folder) + location.size + sizeof "/" > sizeof joined) {
    return tv_fail(TV_MODEL_ERROR, "the path of its external data '%.*s' is too long", TV_SHOW(location));
  }
  (void)snprintf(joined, sizeof joined, "%s/%.*s", files->folder, (int)location.size, location.data);
  if (!realpath(joined, out_path)) {
    if (errno == EACCES || errno == EIO || errno == ENOMEM) {
      return tv_fail_os(errno, joined);
    }
    return tv_fail(TV_MODEL_ERROR, "its external data file '%s' is missing; copy it along with the model",
                   joined);
  }
  if (!is_allowed(files, out_path)) {
    return tv_fail(TV_MODEL_ERROR, "its external data '%.*s' is a link that leads outside the model's folder",
                   TV_SHOW(location));
  }
  return TV_OK;
}

tv_status tv_external_files_open(tv_external_files *files, tv_bytes location, tv_file **out_file) {
  *out_file = location.size > 0 ? tv_map_get(&files->by_location, location.data, location.size) : NULL;
  if (*out_file) {
    return TV_OK;
  }
  char path[PATH_MAX];
  TV_TRY(resolve(files, location, path));
  const tv_file_access access = files->mapped                          ? TV_FILE_MAPPED
                                : files->opened.count < MAX_HELD_FILES ? TV_FILE_HELD
                                                                       : TV_FILE_REOPENED;
  TV_TRY(TV_ARRAY_PUSH(&files->opened, NULL));
  tv_file **file = &files->opened.items[files->opened.count - 1];
  TV_TRY(tv_file_open(path, access, file));
  *out_file = *file;
  return tv_map_put(&files->by_location, location.data, location.size, *file);
}

void tv_external_files_free(tv_external_files *files) {
  for (size_t index = 0; index < files->opened.count; index++) {
    tv_file_release(files->opened.items[index]);
  }
  tv_free((void *)files->opened.items);
  tv_map_free(&files->by_location);
}
