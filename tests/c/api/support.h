// What the tests of tolva.h share. They use the library only as an application can.
#pragma once

#include "api/onnx_writer.h"
#include "check.h"
#include "include/tolva/tolva.h"

#define SUCCEEDS(call) check_outcome((call), 0, "", __FILE__, __LINE__)
// With that code, and with those words in the message.
#define FAILS(call, code, words) check_outcome((call), TOLVA_ERROR_##code, (words), __FILE__, __LINE__)
// The array has exactly these elements, as floats.
#define HOLDS(array, ...) \
  check_floats((array), (const float[]){__VA_ARGS__}, COUNT_OF(float, __VA_ARGS__), __FILE__, __LINE__)

#define COUNT_OF(type, ...) (sizeof((const type[]){__VA_ARGS__}) / sizeof(type))
#define SHAPE(...) ((tolva_shape){COUNT_OF(int64_t, __VA_ARGS__), {__VA_ARGS__}})
#define NAMES(...) ((const char *const[]){__VA_ARGS__})
// An array whose memory lasts until the end of the block.
#define FLOATS(shape, ...) wrap_floats((shape), (float[]){__VA_ARGS__}, COUNT_OF(float, __VA_ARGS__))
// A pointer to a struct that grows, with its `size` set.
#define SIZED(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

static inline bool check_outcome(tolva_error *error, tolva_code code, const char *words, const char *file,
                                 int line) {
  const bool holds = tolva_error_code(error) == code && strstr(tolva_error_message(error), words);
  if (!holds) {
    check_that(false, file, line, "code %d, \"%s\"", (int)tolva_error_code(error),
               tolva_error_message(error));
  }
  tolva_error_release(error);
  return holds;
}

static inline bool has_floats(const tolva_array *array, const float *expected, size_t count) {
  bool same = tolva_array_dtype(array) == TOLVA_FLOAT32 && tolva_array_count(array) == count;
  for (size_t index = 0; same && index < count; index++) {
    same = ((const float *)tolva_array_data(array))[index] == expected[index];
  }
  return same;
}

static inline bool check_floats(const tolva_array *array, const float *expected, size_t count,
                                const char *file, int line) {
  return check_that(has_floats(array, expected, count), file, line, "the array's %zu elements are others",
                    tolva_array_count(array));
}

static inline bool same_shape(tolva_shape a, tolva_shape b) {
  return a.rank == b.rank && (a.rank < 0 || memcmp(a.dims, b.dims, (size_t)a.rank * sizeof(int64_t)) == 0);
}

static inline tolva_array *wrap_floats(tolva_shape shape, float *values, size_t count) {
  tolva_array *array = NULL;
  SUCCEEDS(tolva_array_wrap(TOLVA_FLOAT32, &shape, values, count * sizeof(float), &array));
  return array;
}

// Leaves them NULL, as the outputs of another run.
static inline void release_arrays(tolva_array **arrays, size_t count) {
  for (size_t index = 0; index < count; index++) {
    tolva_array_release(arrays[index]);
    arrays[index] = NULL;
  }
}

static inline tolva_model *load(tolva_runtime *runtime, message file, const tolva_model_options *options) {
  tolva_model *model = NULL;
  SUCCEEDS(tolva_model_load_bytes(runtime, file.bytes, file.size, options, &model));
  return model;
}

// y = Relu(x @ [[1, 2], [3, 4]] + bias), where bias is [0, -10] unless it is fed; and z = y * scale.
static inline message dense_file(void) {
  message graph = {0};
  add_input(&graph, "x", tensor_type(TOLVA_FLOAT32, "batch 2"));
  add_input(&graph, "bias", tensor_type(TOLVA_FLOAT32, "2"));
  add_input(&graph, "scale", tensor_type(TOLVA_FLOAT32, "1"));
  add_weights(&graph, "weights", "2 2", (const float[]){1, 2, 3, 4});
  add_weights(&graph, "bias", "2", (const float[]){0, -10});
  add_node(&graph, "product", "MatMul", "x weights", NULL, 0);
  add_node(&graph, "sum", "Add", "product bias", NULL, 0);
  add_node(&graph, "y", "Relu", "sum", NULL, 0);
  add_node(&graph, "z", "Mul", "y scale", NULL, 0);
  add_output(&graph, "y");
  add_output(&graph, "z");
  return model_of(graph);
}

// The cache grows by the columns of `new`, and `total` is `gain` times the sum of all of it. The gain is 1
// unless it is fed.
static inline message decoder_file(void) {
  message graph = {0};
  add_input(&graph, "gain", tensor_type(TOLVA_FLOAT32, "1"));
  add_input(&graph, "past_key_values.0.key", tensor_type(TOLVA_FLOAT32, "batch length"));
  add_input(&graph, "new", tensor_type(TOLVA_FLOAT32, "batch count"));
  add_weights(&graph, "gain", "1", (const float[]){1});
  add_node(&graph, "present.0.key", "Concat", "past_key_values.0.key new", "axis", 1);
  add_node(&graph, "sum", "ReduceSum", "present.0.key", "keepdims", 0);
  add_node(&graph, "total", "Mul", "sum gain", NULL, 0);
  add_output(&graph, "present.0.key");
  add_output(&graph, "total");
  return model_of(graph);
}
