// Writing a file so that a full disk or a kill leaves the old one whole.
#pragma once

#include <limits.h>
#include <stdio.h>

#include "base/status.h"

// Zero-initialise it, and always end with tv_new_file_discard.
typedef struct tv_new_file {
  FILE *stream;
  char path[PATH_MAX];  // Empty once the file is to stay.
} tv_new_file;

// Makes a hidden file beside `path`, with the permissions of what is there now.
TV_MUST_USE tv_status tv_new_file_open_beside(tv_new_file *file, const char *path);
// Makes the first of "<path>.<extension>", "<path>.2.<extension>" and so on that does not exist.
TV_MUST_USE tv_status tv_new_file_open_unused(tv_new_file *file, const char *path, const char *extension);
// Puts all that was written on the disk. An error names `path`.
TV_MUST_USE tv_status tv_new_file_close(tv_new_file *file, const char *path);
// Closes the file and moves it to `path` in one step.
TV_MUST_USE tv_status tv_new_file_commit(tv_new_file *file, const char *path);
void tv_new_file_keep(tv_new_file *file);
// Removes the file, unless it was committed or kept.
void tv_new_file_discard(tv_new_file *file);

// What follows the last slash.
const char *tv_path_name(const char *path);
