// Writes small ONNX models, so that the API's tests need no files and nothing of the engine's. The numbers
// are those of the fields in onnx.proto. Lists of names and of sizes are words between spaces.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct message {
  size_t size;
  unsigned char bytes[1 << 15];
} message;

static inline void put_varint(message *to, uint64_t value) {
  do {
    to->bytes[to->size++] = (unsigned char)((value & 0x7F) | (value > 0x7F ? 0x80 : 0));
  } while (value >>= 7);
}

static inline void put_number(message *to, int field, int64_t value) {
  put_varint(to, (uint64_t)field << 3);
  put_varint(to, (uint64_t)value);
}

static inline void put_bytes(message *to, int field, const void *bytes, size_t size) {
  put_varint(to, (uint64_t)field << 3 | 2);
  put_varint(to, size);
  memcpy(to->bytes + to->size, bytes, size);
  to->size += size;
}

static inline void put_text(message *to, int field, const char *text) {
  put_bytes(to, field, text, strlen(text));
}

static inline void put_message(message *to, int field, const message *inner) {
  put_bytes(to, field, inner->bytes, inner->size);
}

// Makes the message the only field of a new one.
static inline void enclose(message *inner, int field) {
  message outer = {0};
  put_message(&outer, field, inner);
  *inner = outer;
}

#define FOR_EACH_WORD(word, length, text)                              \
  for (const char *word = (text); ((length) = strcspn(word, " ")) > 0; \
       word += (length) + (word[length] == ' '))

// With NULL for `sizes`, the rank is unknown.
static inline message tensor_type(int dtype, const char *sizes) {
  message type = {0};
  message shape = {0};
  size_t length = 0;
  FOR_EACH_WORD(word, length, sizes ? sizes : "") {
    message dim = {0};
    if (*word >= '0' && *word <= '9') {
      put_number(&dim, 1, strtol(word, NULL, 10));
    } else {
      put_bytes(&dim, 2, word, length);
    }
    put_message(&shape, 1, &dim);
  }
  put_number(&type, 1, dtype);
  if (sizes) {
    put_message(&type, 2, &shape);
  }
  enclose(&type, 1);
  return type;
}

static inline message sequence_type(message item) {
  enclose(&item, 1);
  enclose(&item, 4);
  return item;
}

static inline message optional_type(message content) {
  enclose(&content, 1);
  enclose(&content, 9);
  return content;
}

static inline message map_type(int key_dtype, message value) {
  enclose(&value, 2);
  put_number(&value, 1, key_dtype);
  enclose(&value, 5);
  return value;
}

static inline void add_input(message *graph, const char *name, message type) {
  enclose(&type, 2);
  put_text(&type, 1, name);
  put_message(graph, 11, &type);
}

static inline void add_output(message *graph, const char *name) {
  message output = {0};
  put_text(&output, 1, name);
  put_message(graph, 12, &output);
}

static inline void add_weights(message *graph, const char *name, const char *sizes, const float *values) {
  message tensor = {0};
  size_t bytes = sizeof(float);
  size_t length = 0;
  FOR_EACH_WORD(word, length, sizes) {
    put_number(&tensor, 1, strtol(word, NULL, 10));
    bytes *= (size_t)strtol(word, NULL, 10);
  }
  put_number(&tensor, 2, 1);
  put_text(&tensor, 8, name);
  put_bytes(&tensor, 9, values, bytes);
  put_message(graph, 5, &tensor);
}

// The node has the name of its one output. `attribute` is NULL, or the name of an integer.
static inline void add_node(message *graph, const char *output, const char *op, const char *inputs,
                            const char *attribute, int64_t value) {
  message node = {0};
  size_t length = 0;
  FOR_EACH_WORD(word, length, inputs) {
    put_bytes(&node, 1, word, length);
  }
  put_text(&node, 2, output);
  put_text(&node, 3, output);
  put_text(&node, 4, op);
  if (attribute) {
    message setting = {0};
    put_text(&setting, 1, attribute);
    put_number(&setting, 3, value);
    put_number(&setting, 20, 2);
    put_message(&node, 5, &setting);
  }
  put_message(graph, 1, &node);
}

// Of opset 21, with the metadata author=tests.
static inline message model_of(message graph) {
  message opset = {0};
  message property = {0};
  put_number(&opset, 2, 21);
  put_text(&property, 1, "author");
  put_text(&property, 2, "tests");
  put_text(&graph, 2, "test");
  enclose(&graph, 7);
  put_number(&graph, 1, 10);
  put_message(&graph, 8, &opset);
  put_message(&graph, 14, &property);
  return graph;
}
