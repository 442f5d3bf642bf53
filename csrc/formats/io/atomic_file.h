// Writing a file so that a full disk or a kill leaves the old one whole. All that tolva writes comes here.
//
// The bytes go into a draft, which then takes the file's place in one step, with its owner and permissions.
// A symbolic link stays, and the file that it leads to is replaced or made. A pipe, a device or an open
// descriptor such as /dev/stdout cannot be replaced, and is written to as it is.
#pragma once

#include <stdio.h>

#include "base/text.h"

// Zero-initialise it, and always end with tv_new_file_discard.
typedef struct tv_new_file {
  FILE *stream;
  const char *path;  // As it was given, for errors. Borrowed.
  tv_text target;    // Where its links lead.
  tv_text draft;     // The path of `stream`, if that is a file.
  FILE *pipe;        // If the target cannot be replaced and `stream` is a draft, where that is copied to.
} tv_new_file;

TV_MUST_USE tv_status tv_new_file_open(tv_new_file *file, const char *path);
// For a writer that seeks or reads back. There is a draft even for a pipe, in the temporary folder.
TV_MUST_USE tv_status tv_new_file_open_seekable(tv_new_file *file, const char *path);
// Puts all that was written on the disk, ahead of the commit.
TV_MUST_USE tv_status tv_new_file_close(tv_new_file *file);
TV_MUST_USE tv_status tv_new_file_commit(tv_new_file *file);
// Removes the draft, unless it was committed.
void tv_new_file_discard(tv_new_file *file);

// All of the above, for bytes that are at hand.
TV_MUST_USE tv_status tv_write_file(const char *path, const void *bytes, size_t size);

// What follows the last slash.
const char *tv_path_name(const char *path);
// The length of what precedes that, for "%.*s".
int tv_path_folder_length(const char *path);
// Whether both paths lead to one file or folder.
bool tv_path_is_same(const char *a, const char *b);
