// This folder moves bytes, and knows nothing of graphs. It reads files, writes them atomically
// (atomic_file.h), and speaks protobuf's wire format (wire.h and wire_writer.h). Start with this file, which
// says where a model's bytes come from: an open file, or memory.
//
// A file is mapped only at the user's word. Otherwise it is read with pread, so its weights cost memory only
// while they are being packed, and a file that changes meanwhile gives an error where a mapping would give
// other weights or SIGBUS.
#pragma once

#include "base/blob.h"

typedef struct tv_file tv_file;

typedef enum tv_file_access {
  TV_FILE_HELD,      // By a descriptor, so it may also be deleted or replaced.
  TV_FILE_REOPENED,  // For each read, so that any number of files can wait to be read.
  TV_FILE_MAPPED,    // Nobody may write into it.
} tv_file_access;

// Opens a regular file.
TV_MUST_USE tv_status tv_file_open(const char *path, tv_file_access access, tv_file **out_file);
// Retains the blob.
TV_MUST_USE tv_status tv_file_wrap(tv_blob *bytes, tv_file **out_file);
tv_file *tv_file_retain(tv_file *file);
void tv_file_release(tv_file *file);  // Accepts NULL.

size_t tv_file_size(const tv_file *file);
bool tv_file_is_mapped(const tv_file *file);
// All of a file that is mapped or wrapped. NULL for any other.
const char *tv_file_memory(const tv_file *file);

// Both take a range within the file, and any thread may call them. A file that has changed since it was
// opened is a TV_MODEL_ERROR.
TV_MUST_USE tv_status tv_file_copy(const tv_file *file, size_t offset, size_t size, void *target);
// Gives a mapped file's own pages if they lie at a multiple of `alignment`, so do not write to the result.
TV_MUST_USE tv_status tv_file_read(const tv_file *file, size_t offset, size_t size, size_t alignment,
                                   tv_blob **out_bytes);
