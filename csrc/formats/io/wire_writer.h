// Writing protobuf's wire format without holding the result.
//
// A message starts with its length, so the caller writes everything twice. The first pass only measures, and
// notes the length of each message in the order in which they begin. The second puts the bytes into memory or
// a stream, and is the only one that needs the weights.
//
// Writing never reports failure: the first error stays in `status`, and all that follows is ignored.
#pragma once

#include <stdio.h>

#include "base/array.h"
#include "formats/io/wire.h"

// Zero-initialised, it measures.
typedef struct tv_writer {
  char *memory;  // At most one of these two is set.
  FILE *stream;
  const char *path;  // For the stream's errors.
  size_t size;       // So far.
  TV_ARRAY(size_t) lengths;
  size_t messages;  // Begun so far.
  tv_status status;
} tv_writer;

static inline bool tv_writer_is_measuring(const tv_writer *writer) {
  return !writer->memory && !writer->stream;
}

// Starts another pass. Memory must have the size that was measured.
void tv_writer_restart(tv_writer *writer, char *memory, FILE *stream, const char *path);
// Keeps the first error. Returns whether all is still well.
bool tv_writer_check(tv_writer *writer, tv_status status);
// Ends a pass, and hands over its error.
TV_MUST_USE tv_status tv_writer_finish(tv_writer *writer);
void tv_writer_free(tv_writer *writer);

// Bytes without a field around them. While measuring, `data` is not read.
void tv_write_raw(tv_writer *writer, const void *data, size_t size);
void tv_write_int(tv_writer *writer, int number, int64_t value);
void tv_write_float(tv_writer *writer, int number, float value);
void tv_write_bytes(tv_writer *writer, int number, const void *data, size_t size);
void tv_write_text(tv_writer *writer, int number, const char *text);
// Begins a message, or any field of bytes. Pass the result to tv_write_end.
size_t tv_write_begin(tv_writer *writer, int number);
void tv_write_end(tv_writer *writer, size_t begun);
