// Where a model's bytes come from: memory, or an open file.
//
// A large file is never kept mapped. Its weights are read with pread, so they cost memory only while they are
// being packed, and a file that is cut short later gives an error where a mapping would give SIGBUS.
#pragma once

#include "base/blob.h"

typedef struct tv_file tv_file;

// A file below this size is read whole, and so may change or vanish afterwards.
#define TV_SMALL_FILE_BYTES ((size_t)8 << 20)

// Opens a regular file, and reads it at once if it is smaller than `whole_below`.
TV_MUST_USE tv_status tv_file_open(const char *path, size_t whole_below, tv_file **out_file);
// Retains the blob.
TV_MUST_USE tv_status tv_file_wrap(tv_blob *bytes, tv_file **out_file);
tv_file *tv_file_retain(tv_file *file);
void tv_file_release(tv_file *file);  // Accepts NULL.

size_t tv_file_size(const tv_file *file);
// Whether it is in ordinary memory, so that tv_file_map gives no pages of a file.
bool tv_file_is_resident(const tv_file *file);
// All of the file, for parsing. Only the pages that are touched are read.
TV_MUST_USE tv_status tv_file_map(const tv_file *file, tv_blob **out_bytes);

// Part of a blob, to which it holds a reference.
typedef struct tv_file_range {
  tv_blob *storage;
  char *data;
} tv_file_range;

// A range within the file, at an address that is a multiple of `alignment`. It is shared and not copied where
// possible, so do not write to it. A file that has changed since it was opened is a TV_MODEL_ERROR. Any
// thread may call this.
TV_MUST_USE tv_status tv_file_read(const tv_file *file, size_t offset, size_t size, size_t alignment,
                                   tv_file_range *out_range);
