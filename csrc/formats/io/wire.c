#include "formats/io/wire.h"

#include <string.h>

typedef enum outcome { READ, CUT_SHORT, MALFORMED } outcome;

tv_bytes tv_bytes_of(const char *text) {
  return (tv_bytes){text, strlen(text)};
}

bool tv_bytes_start_with(tv_bytes bytes, const char *text) {
  size_t length = strlen(text);
  return length == 0 || (bytes.size >= length && memcmp(bytes.data, text, length) == 0);
}

bool tv_bytes_are(tv_bytes bytes, const char *text) {
  return bytes.size == strlen(text) && tv_bytes_start_with(bytes, text);
}

static void skip(tv_bytes *rest, size_t size) {
  rest->data += size;
  rest->size -= size;
}

static outcome read_varint(tv_bytes *rest, uint64_t *out_value) {
  uint64_t value = 0;
  for (size_t index = 0; index < TV_MAX_VARINT_BYTES; index++) {
    if (index == rest->size) {
      return CUT_SHORT;
    }
    uint8_t byte = (uint8_t)rest->data[index];
    value |= (uint64_t)(byte & 0x7f) << (7 * index);
    if (byte < 0x80) {
      skip(rest, index + 1);
      *out_value = value;
      return READ;
    }
  }
  return MALFORMED;
}

static outcome read_number(tv_bytes *rest, tv_wire_type type, uint64_t *out_value) {
  if (type == TV_WIRE_VARINT) {
    return read_varint(rest, out_value);
  }
  if (type != TV_WIRE_FIXED32 && type != TV_WIRE_FIXED64) {
    return MALFORMED;
  }
  size_t size = type == TV_WIRE_FIXED32 ? sizeof(uint32_t) : sizeof(uint64_t);
  if (rest->size < size) {
    return CUT_SHORT;
  }
  *out_value = 0;
  memcpy(out_value, rest->data, size);
  skip(rest, size);
  return READ;
}

static outcome read_field(tv_bytes *rest, uint64_t *out_number, tv_field *out_field) {
  uint64_t tag = 0;
  outcome result = read_varint(rest, &tag);
  if (result != READ) {
    return result;
  }
  *out_number = tag >> 3;
  *out_field = (tv_field){.type = (tv_wire_type)(tag & 7)};
  if (*out_number == 0) {
    return MALFORMED;
  }
  if (out_field->type != TV_WIRE_BYTES) {
    return read_number(rest, out_field->type, &out_field->integer);
  }
  uint64_t size = 0;
  result = read_varint(rest, &size);
  if (result != READ) {
    return result;
  }
  if (size > rest->size) {
    return CUT_SHORT;
  }
  out_field->bytes = (tv_bytes){rest->data, size};
  skip(rest, size);
  return READ;
}

bool tv_field_next(tv_bytes *rest, uint64_t *out_number, tv_field *out_field) {
  return read_field(rest, out_number, out_field) == READ;
}

tv_status tv_message_parse(tv_bytes bytes, const char *what, tv_message *out_message) {
  *out_message = (tv_message){.bytes = bytes};
  for (tv_bytes rest = bytes; rest.size > 0;) {
    const char *start = rest.data;
    uint64_t number = 0;
    tv_field field;
    outcome result = read_field(&rest, &number, &field);
    if (result == CUT_SHORT) {
      return tv_fail(TV_MODEL_ERROR, "%s is cut short or damaged: a field runs past the end of its %zu bytes",
                     what, bytes.size);
    }
    if (result == MALFORMED) {
      return tv_fail(TV_MODEL_ERROR, "%s is damaged or is not ONNX: its byte %td starts no protobuf field",
                     what, start - bytes.data);
    }
    if (number < TV_FIELD_NUMBERS) {
      if (out_message->fields[number].count++ == 0) {
        out_message->fields[number].first = start;
      }
      out_message->fields[number].last = start;
    }
  }
  return TV_OK;
}

static tv_cursor cursor_at(const tv_message *message, int number, const char *start) {
  tv_cursor cursor = {.index = -1, .remaining = tv_message_count(message, number), .number = number};
  if (start) {
    cursor.rest = (tv_bytes){start, message->bytes.size - (size_t)(start - message->bytes.data)};
  }
  return cursor;
}

tv_cursor tv_message_each(const tv_message *message, int number) {
  return cursor_at(message, number, message->fields[number].first);
}

bool tv_cursor_next(tv_cursor *cursor) {
  uint64_t number = 0;
  tv_field field;
  while (cursor->remaining > 0 && tv_field_next(&cursor->rest, &number, &field)) {
    if (number == (uint64_t)cursor->number) {
      cursor->field = field;
      cursor->remaining--;
      cursor->index++;
      return true;
    }
  }
  return false;
}

tv_field tv_message_field(const tv_message *message, int number) {
  tv_cursor cursor = cursor_at(message, number, message->fields[number].last);
  (void)tv_cursor_next(&cursor);
  return cursor.field;
}

tv_numbers tv_message_numbers(const tv_message *message, int number, tv_wire_type type) {
  return (tv_numbers){.type = type, .cursor = tv_message_each(message, number)};
}

bool tv_numbers_next(tv_numbers *numbers) {
  while (numbers->packed.size == 0) {
    if (!tv_cursor_next(&numbers->cursor)) {
      return false;
    }
    const tv_field *field = &numbers->cursor.field;
    if (field->type != TV_WIRE_BYTES) {
      numbers->value = field->integer;
      numbers->damaged = field->type != numbers->type;
      return !numbers->damaged;
    }
    numbers->packed = field->bytes;
  }
  numbers->damaged = read_number(&numbers->packed, numbers->type, &numbers->value) != READ;
  return !numbers->damaged;
}

tv_status tv_numbers_read(tv_numbers numbers, void *items, int64_t capacity, int64_t *out_count) {
  size_t size = numbers.type == TV_WIRE_FIXED32 ? sizeof(uint32_t) : sizeof(uint64_t);
  int64_t count = 0;
  for (; tv_numbers_next(&numbers); count++) {
    if (count < capacity) {
      memcpy((char *)items + (size_t)count * size, &numbers.value, size);
    }
  }
  *out_count = count;
  return numbers.damaged ? tv_fail(TV_MODEL_ERROR, "a list of numbers is damaged") : TV_OK;
}
