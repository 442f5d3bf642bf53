// Arrays of each kind, by themselves and through a model.
#include "api/support.h"

// Runs a model whose one output is its one input.
static tolva_error *pass_through(message type, tolva_array *input, tolva_array **out_output) {
  message graph = {0};
  add_input(&graph, "value", type);
  add_output(&graph, "value");
  tolva_model *model = load(NULL, model_of(graph), NULL);
  *out_output = NULL;
  tolva_error *error = tolva_model_run(model, &input, 1, out_output, 1, NULL);
  tolva_model_release(model);
  return error;
}

static void test_a_wrapped_array_is_the_callers_memory(void) {
  int64_t numbers[6] = {0};
  tolva_array *array = NULL;
  SUCCEEDS(tolva_array_wrap(TOLVA_INT64, &SHAPE(2, 3), numbers, sizeof numbers, &array));
  CHECK(tolva_array_data(array) == numbers);
  CHECK_EQUAL(tolva_array_kind(array), TOLVA_KIND_TENSOR);
  CHECK_EQUAL(tolva_array_dtype(array), TOLVA_INT64);
  CHECK_EQUAL(tolva_array_count(array), 6);
  CHECK(same_shape(tolva_array_shape(array), SHAPE(2, 3)));
  CHECK(!tolva_array_string(array, 0, NULL));
  tolva_array *item = NULL;
  FAILS(tolva_array_item(array, 0, &item), INPUT, "only a sequence or a map");
  tolva_array_release(array);
}

static void test_memory_that_does_not_fit_is_not_wrapped(void) {
  float numbers[4];
  tolva_array *array = NULL;
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(5), numbers, sizeof numbers, &array), INPUT, "only 16");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(1), (char *)numbers + 1, 8, &array), INPUT, "not aligned");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(1), NULL, 4, &array), INPUT, "'data' is NULL");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, NULL, numbers, 4, &array), INPUT, "'shape' is NULL");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(1), numbers, 4, NULL), INPUT, "'out_array' is NULL");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(-1), numbers, 4, &array), SHAPE, "-1");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(1LL << 32, 1LL << 32), numbers, 4, &array), LIMIT, "elements");
  FAILS(tolva_array_wrap(TOLVA_FLOAT32, &(tolva_shape){.rank = 13}, numbers, 4, &array), SHAPE, "not 13");
  FAILS(tolva_array_wrap(TOLVA_TEXT, &SHAPE(1), numbers, 8, &array), INPUT, "tolva_array_of_strings");
  const tolva_dtype wrong[] = {0, -1, 999};
  for (size_t index = 0; index < 3; index++) {
    FAILS(tolva_array_wrap(wrong[index], &SHAPE(1), numbers, 8, &array), INPUT, "no dtype");
  }
  CHECK(!array);
}

static void test_an_output_does_not_follow_its_input(void) {
  float number = 7;
  tolva_array *arrays[2] = {wrap_floats((tolva_shape){.rank = 0}, &number, 1)};
  SUCCEEDS(pass_through(tensor_type(TOLVA_FLOAT32, ""), arrays[0], &arrays[1]));
  number = 8;
  HOLDS(arrays[1], 7);
  release_arrays(arrays, 2);
}

static void test_an_empty_array_needs_no_memory(void) {
  tolva_array *arrays[2] = {wrap_floats(SHAPE(0, 2), NULL, 0)};
  SUCCEEDS(pass_through(tensor_type(TOLVA_FLOAT32, "n 2"), arrays[0], &arrays[1]));
  CHECK(same_shape(tolva_array_shape(arrays[1]), SHAPE(0, 2)));
  release_arrays(arrays, 2);
}

static void test_a_bool_is_0_or_1(void) {
  unsigned char bytes[] = {1, 2};
  tolva_array *arrays[2] = {NULL};
  SUCCEEDS(tolva_array_wrap(TOLVA_BOOL, &SHAPE(2), bytes, sizeof bytes, &arrays[0]));
  FAILS(pass_through(tensor_type(TOLVA_BOOL, "2"), arrays[0], &arrays[1]), INPUT, "0 or 1");
  release_arrays(arrays, 2);
}

static void test_strings_are_copied_and_may_hold_nuls(void) {
  char text[] = "a\0b";
  tolva_array *input = NULL;
  tolva_array *output = NULL;
  FAILS(tolva_array_of_strings(&SHAPE(3), NAMES("a", "b"), NULL, 2, &input), INPUT, "2 strings");
  FAILS(tolva_array_of_strings(&SHAPE(2), NAMES("a", NULL), NULL, 2, &input), INPUT, "'strings[1]' is NULL");
  FAILS(tolva_array_of_strings(&SHAPE(2), NULL, NULL, 2, &input), INPUT, "'strings' is NULL");
  SUCCEEDS(tolva_array_of_strings(&SHAPE(2), NAMES(text, ""), (const size_t[]){3, 0}, 2, &input));
  text[0] = 'x';
  SUCCEEDS(pass_through(tensor_type(TOLVA_TEXT, "2"), input, &output));
  tolva_array_release(input);
  size_t length = 0;
  CHECK(memcmp(tolva_array_string(output, 0, &length), "a\0b", 4) == 0 && length == 3);
  CHECK_TEXT(tolva_array_string(output, 1, NULL), "");
  CHECK(!tolva_array_string(output, 2, &length) && length == 0 && !tolva_array_data(output));
  tolva_array_release(output);
}

static void test_a_sequence_holds_copies_of_tensors_of_one_dtype(void) {
  enum { FIRST, SECOND, TEXT, SEQUENCE, OUTPUT, ITEM, COUNT };
  tolva_array *arrays[COUNT] = {FLOATS(SHAPE(1), 1), FLOATS(SHAPE(2), 2, 3)};
  SUCCEEDS(tolva_array_of_strings(&SHAPE(1), NAMES("a"), NULL, 1, &arrays[TEXT]));
  FAILS(tolva_array_of_items(arrays, 3, &arrays[SEQUENCE]), INPUT, "item 2: a sequence holds");
  FAILS(tolva_array_of_items(&arrays[ITEM], 1, &arrays[SEQUENCE]), INPUT, "item 0");
  FAILS(tolva_array_of_items(NULL, 1, &arrays[SEQUENCE]), INPUT, "'items' is NULL");
  SUCCEEDS(tolva_array_of_items(arrays, 2, &arrays[SEQUENCE]));
  *(float *)tolva_array_data(arrays[SECOND]) = 9;
  FAILS(pass_through(sequence_type(tensor_type(TOLVA_INT64, NULL)), arrays[SEQUENCE], &arrays[OUTPUT]), INPUT,
        "expected sequence of int64");
  SUCCEEDS(pass_through(sequence_type(tensor_type(TOLVA_FLOAT32, NULL)), arrays[SEQUENCE], &arrays[OUTPUT]));
  CHECK(tolva_array_kind(arrays[OUTPUT]) == TOLVA_KIND_SEQUENCE && tolva_array_count(arrays[OUTPUT]) == 2);
  FAILS(tolva_array_item(arrays[OUTPUT], 2, &arrays[ITEM]), INPUT, "no item 2");
  SUCCEEDS(tolva_array_item(arrays[OUTPUT], 1, &arrays[ITEM]));
  release_arrays(arrays, ITEM);
  HOLDS(arrays[ITEM], 2, 3);
  tolva_array_release(arrays[ITEM]);
}

static void test_a_map_is_its_keys_and_its_values(void) {
  enum { VALUES, SHORT, KEYS, MAP, OUTPUT, ITEM, COUNT };
  tolva_array *arrays[COUNT] = {FLOATS(SHAPE(2), 1, 2), FLOATS(SHAPE(1), 1)};
  SUCCEEDS(tolva_array_of_strings(&SHAPE(2), NAMES("a", "b"), NULL, 2, &arrays[KEYS]));
  FAILS(tolva_array_of_pairs(arrays[KEYS], arrays[SHORT], &arrays[MAP]), INPUT, "one length");
  FAILS(tolva_array_of_pairs(NULL, arrays[VALUES], &arrays[MAP]), INPUT, "the keys");
  SUCCEEDS(tolva_array_of_pairs(arrays[KEYS], arrays[VALUES], &arrays[MAP]));
  FAILS(pass_through(map_type(TOLVA_INT64, tensor_type(TOLVA_FLOAT32, "")), arrays[MAP], &arrays[OUTPUT]),
        INPUT, "expected map from int64");
  SUCCEEDS(pass_through(map_type(TOLVA_TEXT, tensor_type(TOLVA_FLOAT32, "")), arrays[MAP], &arrays[OUTPUT]));
  CHECK_EQUAL(tolva_array_kind(arrays[OUTPUT]), TOLVA_KIND_MAP);
  SUCCEEDS(tolva_array_item(arrays[OUTPUT], 1, &arrays[ITEM]));
  HOLDS(arrays[ITEM], 1, 2);
  release_arrays(arrays, COUNT);
}

static void test_an_optional_may_be_null(void) {
  tolva_array *output = NULL;
  SUCCEEDS(pass_through(optional_type(tensor_type(TOLVA_FLOAT32, "1")), NULL, &output));
  CHECK(output && tolva_array_kind(output) == TOLVA_KIND_NOTHING);
  tolva_array_release(output);
}

int main(void) {
  RUN(test_a_wrapped_array_is_the_callers_memory);
  RUN(test_memory_that_does_not_fit_is_not_wrapped);
  RUN(test_an_output_does_not_follow_its_input);
  RUN(test_an_empty_array_needs_no_memory);
  RUN(test_a_bool_is_0_or_1);
  RUN(test_strings_are_copied_and_may_hold_nuls);
  RUN(test_a_sequence_holds_copies_of_tensors_of_one_dtype);
  RUN(test_a_map_is_its_keys_and_its_values);
  RUN(test_an_optional_may_be_null);
  return check_report();
}
