// Reading protobuf's wire format.
//
// A message is parsed one level at a time and copies nothing. Parsing checks the framing of every field and
// notes where each field number occurs, so that reading a field afterwards is a look-up that cannot fail.
// What is inside a length-delimited field is not touched until somebody parses it in turn, which is why
// finding a weight does not page it in.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers in files are used as they lie");

// Borrowed, and not terminated.
typedef struct tv_bytes {
  const char *data;
  size_t size;
} tv_bytes;

// For messages, with "%.*s". Cuts a name that is too long to be read.
#define TV_SHOW(bytes) ((bytes).size < 200 ? (int)(bytes).size : 200), ((bytes).data ? (bytes).data : "")

tv_bytes tv_bytes_of(const char *text);
bool tv_bytes_are(tv_bytes bytes, const char *text);
bool tv_bytes_start_with(tv_bytes bytes, const char *text);

typedef enum tv_wire_type {
  TV_WIRE_VARINT = 0,
  TV_WIRE_FIXED64 = 1,
  TV_WIRE_BYTES = 2,
  TV_WIRE_FIXED32 = 5,
} tv_wire_type;

#define TV_MAX_VARINT_BYTES 10

typedef struct tv_field {
  tv_wire_type type;
  uint64_t integer;  // A fixed-width number's bits too. 0 for bytes.
  tv_bytes bytes;    // Empty for a number.
} tv_field;

// Reads one field, and moves past it. Of one that has a length, it touches only the tag and that length.
// False if the field is damaged or runs past the end.
#define TV_MAX_FIELD_HEAD_BYTES (2 * TV_MAX_VARINT_BYTES)
bool tv_field_next(tv_bytes *rest, uint64_t *out_number, tv_field *out_field);

// ONNX's field numbers are below this. Higher ones are skipped, as any unknown field is.
#define TV_FIELD_NUMBERS 27

typedef struct tv_message {
  tv_bytes bytes;
  struct {
    size_t count;
    const char *first;
    const char *last;
  } fields[TV_FIELD_NUMBERS];
} tv_message;

// `what` names the message for the error, as in "a node".
TV_MUST_USE tv_status tv_message_parse(tv_bytes bytes, const char *what, tv_message *out_message);

static inline size_t tv_message_count(const tv_message *message, int number) {
  return message->fields[number].count;
}

static inline bool tv_message_has(const tv_message *message, int number) {
  return tv_message_count(message, number) > 0;
}

// The last occurrence, which is the one that counts for a singular field. All zeros if there is none.
tv_field tv_message_field(const tv_message *message, int number);

static inline int64_t tv_message_int(const tv_message *message, int number) {
  return (int64_t)tv_message_field(message, number).integer;
}

static inline tv_bytes tv_message_bytes(const tv_message *message, int number) {
  return tv_message_field(message, number).bytes;
}

// Walks a repeated field:
//
//   for (tv_cursor node = tv_message_each(&graph, ONNX_GRAPH_NODE); tv_cursor_next(&node);) {
//     ... node.field.bytes, node.index ...
typedef struct tv_cursor {
  tv_field field;
  int64_t index;
  tv_bytes rest;
  size_t remaining;
  int number;
} tv_cursor;

tv_cursor tv_message_each(const tv_message *message, int number);
bool tv_cursor_next(tv_cursor *cursor);

// Walks a repeated number of that type, whether it is packed, unpacked or both.
typedef struct tv_numbers {
  uint64_t value;
  bool damaged;  // Whether the walk ended early.
  tv_wire_type type;
  tv_cursor cursor;
  tv_bytes packed;
} tv_numbers;

tv_numbers tv_message_numbers(const tv_message *message, int number, tv_wire_type type);
bool tv_numbers_next(tv_numbers *numbers);

// Stores the first `capacity` numbers, as int64 if they are varints, and counts all of them.
TV_MUST_USE tv_status tv_numbers_read(tv_numbers numbers, void *items, int64_t capacity, int64_t *out_count);
