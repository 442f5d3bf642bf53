#include "formats/io/wire_writer.h"

#include <errno.h>
#include <string.h>

void tv_writer_restart(tv_writer *writer, char *memory, FILE *stream, const char *path) {
  writer->memory = memory;
  writer->stream = stream;
  writer->path = path;
  writer->size = 0;
  writer->messages = 0;
  if (tv_writer_is_measuring(writer)) {
    writer->lengths.count = 0;
  }
}

bool tv_writer_check(tv_writer *writer, tv_status status) {
  if (!writer->status) {
    writer->status = status;
  } else if (status) {
    tv_status_free(status);
  }
  return !writer->status;
}

tv_status tv_writer_finish(tv_writer *writer) {
  tv_status status = writer->status;
  writer->status = TV_OK;
  return status;
}

void tv_writer_free(tv_writer *writer) {
  tv_free(writer->lengths.items);
}

void tv_write_raw(tv_writer *writer, const void *data, size_t size) {
  if (writer->status || size == 0) {
    return;
  }
  if (size > SIZE_MAX / 2 - writer->size) {
    writer->status = tv_fail(TV_LIMIT_ERROR, "the model is too large for any file");
    return;
  }
  if (writer->memory) {
    memcpy(writer->memory + writer->size, data, size);
  } else if (writer->stream && fwrite(data, 1, size, writer->stream) != size) {
    writer->status = tv_fail_os(errno, writer->path);
  }
  writer->size += size;
}

static void write_varint(tv_writer *writer, uint64_t value) {
  uint8_t bytes[TV_MAX_VARINT_BYTES];
  size_t size = 0;
  for (; value >= 0x80; value >>= 7) {
    bytes[size++] = (uint8_t)(value | 0x80);
  }
  bytes[size++] = (uint8_t)value;
  tv_write_raw(writer, bytes, size);
}

static void write_tag(tv_writer *writer, int number, tv_wire_type type) {
  write_varint(writer, (uint64_t)number << 3 | type);
}

void tv_write_int(tv_writer *writer, int number, int64_t value) {
  write_tag(writer, number, TV_WIRE_VARINT);
  write_varint(writer, (uint64_t)value);
}

void tv_write_float(tv_writer *writer, int number, float value) {
  write_tag(writer, number, TV_WIRE_FIXED32);
  tv_write_raw(writer, &value, sizeof value);
}

void tv_write_bytes(tv_writer *writer, int number, const void *data, size_t size) {
  write_tag(writer, number, TV_WIRE_BYTES);
  write_varint(writer, size);
  tv_write_raw(writer, data, size);
}

void tv_write_text(tv_writer *writer, int number, const char *text) {
  tv_write_bytes(writer, number, text, strlen(text));
}

size_t tv_write_begin(tv_writer *writer, int number) {
  write_tag(writer, number, TV_WIRE_BYTES);
  if (tv_writer_is_measuring(writer)) {
    // Until the message ends, its entry holds where it began.
    tv_writer_check(writer, TV_ARRAY_PUSH(&writer->lengths, writer->size));
  } else if (!writer->status) {
    write_varint(writer, writer->lengths.items[writer->messages]);
  }
  return writer->messages++;
}

void tv_write_end(tv_writer *writer, size_t begun) {
  if (tv_writer_is_measuring(writer) && !writer->status) {
    size_t *length = &writer->lengths.items[begun];
    *length = writer->size - *length;
    write_varint(writer, *length);
  }
}
