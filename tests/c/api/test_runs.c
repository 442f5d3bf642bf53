// Runs: their inputs and outputs, their hooks, and what stops them.
#include "api/support.h"

#define OPTIONS(...) SIZED(tolva_run_options, __VA_ARGS__)

static tolva_model *model;      // The dense one, with a step for each node.
static tolva_array *inputs[2];  // x = [[1, 1]], and scale = [2].
static tolva_array *outputs[2];

static tolva_error *run(const tolva_run_options *options) {
  release_arrays(outputs, 2);
  return tolva_model_run(model, inputs, 2, outputs, 2, options);
}

static void test_inputs_and_outputs_go_by_position(void) {
  SUCCEEDS(run(NULL));
  HOLDS(outputs[0], 4, 0);
  HOLDS(outputs[1], 8, 0);
  CHECK(same_shape(tolva_array_shape(outputs[1]), SHAPE(1, 2)));
  release_arrays(outputs, 2);
}

static void test_names_feed_defaults_and_ask_for_inner_tensors(void) {
  tolva_array *fed[] = {FLOATS(SHAPE(2), 1, 1), inputs[0]};
  SUCCEEDS(
      tolva_model_run(model, fed, 2, outputs, 2,
                      OPTIONS(.input_names = NAMES("bias", "x"), .output_names = NAMES("sum", "product"))));
  HOLDS(outputs[0], 5, 7);
  HOLDS(outputs[1], 4, 6);
  tolva_array_release(fed[0]);
  SUCCEEDS(run(OPTIONS(.output_names = NAMES("z", "z"))));
  CHECK(tolva_array_data(outputs[0]) != tolva_array_data(outputs[1]));
  HOLDS(outputs[0], 8, 0);
  HOLDS(outputs[1], 8, 0);
  release_arrays(outputs, 2);
}

static void test_outputs_are_written_into_given_arrays(void) {
  float x[] = {1, 1};
  tolva_array *given[] = {wrap_floats(SHAPE(1, 2), x, 2), inputs[1]};
  // The first output overwrites the input.
  tolva_array *targets[] = {given[0], NULL};
  SUCCEEDS(tolva_model_run(model, given, 2, targets, 2, NULL));
  CHECK(targets[0] == given[0] && x[0] == 4 && x[1] == 0);
  // An earlier output serves as well.
  const void *memory = tolva_array_data(targets[1]);
  SUCCEEDS(tolva_model_run(model, given, 2, targets, 2, NULL));
  HOLDS(targets[1], 8, 0);
  CHECK(tolva_array_data(targets[1]) == memory);
  release_arrays(targets, 2);
}

static void test_arrays_that_cannot_take_an_output_are_refused(void) {
  enum { FITS, LONGER, INTEGERS, TEXT, COUNT };
  tolva_array *arrays[COUNT] = {FLOATS(SHAPE(1, 2), 0, 0), FLOATS(SHAPE(1, 3), 0, 0, 0)};
  SUCCEEDS(tolva_array_wrap(TOLVA_INT8, &SHAPE(1, 2), (int8_t[2]){0}, 2, &arrays[INTEGERS]));
  SUCCEEDS(tolva_array_of_strings(&SHAPE(1, 2), NAMES("a", "b"), NULL, 2, &arrays[TEXT]));
  for (int index = 0; index < COUNT; index++) {
    tolva_array *targets[] = {index == FITS ? arrays[FITS] : NULL, arrays[index]};
    FAILS(tolva_model_run(model, inputs, 2, targets, 2, NULL), INPUT, index == FITS ? "overlap" : "'z'");
    CHECK(targets[1] == arrays[index] && (index == FITS || !targets[0]));
  }
  release_arrays(arrays, COUNT);
}

static void test_wrong_arguments_are_explained(void) {
  tolva_array *three[] = {inputs[0], inputs[1], inputs[1]};
  FAILS(tolva_model_run(NULL, inputs, 2, outputs, 2, NULL), INPUT, "'model' is NULL");
  FAILS(tolva_model_run(model, NULL, 2, outputs, 2, NULL), INPUT, "'inputs' is NULL");
  FAILS(tolva_model_run(model, inputs, 2, NULL, 2, NULL), INPUT, "'outputs' is NULL");
  FAILS(tolva_model_run(model, inputs, 1, outputs, 2, NULL), INPUT, "lacks 1 input ('scale')");
  FAILS(tolva_model_run(model, (tolva_array *[]){NULL, inputs[1]}, 2, outputs, 2, NULL), INPUT, "lacks");
  FAILS(tolva_model_run(model, three, 3, outputs, 2, NULL), INPUT, "but got 3");
  FAILS(tolva_model_run(model, inputs, 2, outputs, 1, NULL), INPUT, "room for 1");
  FAILS(tolva_model_run(model, &three[1], 2, outputs, 2, NULL), INPUT, "input 'x': expected rank 2");
  FAILS(run(OPTIONS(.input_names = NAMES("x", "scael"))), INPUT, "did you mean 'scale'");
  FAILS(run(OPTIONS(.input_names = NAMES("x", "x"))), INPUT, "given twice");
  FAILS(run(OPTIONS(.input_names = NAMES("x", NULL))), INPUT, "'input_names[1]' is NULL");
  FAILS(run(OPTIONS(.output_names = NAMES("y", "produkt"))), INPUT, "did you mean 'product'");
  FAILS(run(OPTIONS(.output_names = NAMES("y", NULL))), INPUT, "'output_names[1]' is NULL");
  FAILS(run(OPTIONS(.timeout = NAN)), INPUT, "timeout");
  FAILS(run(&(tolva_run_options){.timeout = 1}), CONFIG, "sizeof");
  SUCCEEDS(tolva_array_wrap(TOLVA_FLOAT64, &SHAPE(1), &(double){2}, sizeof(double), &three[1]));
  FAILS(tolva_model_run(model, three, 2, outputs, 2, NULL), INPUT, "expected float32 (1,), but got float64");
  tolva_array_release(three[1]);
  three[1] = FLOATS(SHAPE(2), 1, 2);
  FAILS(tolva_model_run(model, three, 2, outputs, 2, NULL), INPUT, "tolva_model_resize in C");
  tolva_array_release(three[1]);
  CHECK(!outputs[0] && !outputs[1]);
}

static void test_options_of_an_older_header_end_at_their_size(void) {
  SUCCEEDS(run(&(tolva_run_options){.size = offsetof(tolva_run_options, timeout), .timeout = -1}));
  FAILS(run(OPTIONS(.timeout = -1)), STOPPED, "timeout");
}

static bool look_before(void *count, const tolva_step *step) {
  tolva_array *operands[3] = {NULL};
  CHECK_EQUAL(step->index, ++*(int *)count / 2);
  FAILS(tolva_step_input(step, step->input_count, &operands[0]), INPUT, "has no input");
  if (strcmp(step->name, "product") == 0) {
    SUCCEEDS(tolva_step_input(step, 0, &operands[0]));
    SUCCEEDS(tolva_step_input(step, 1, &operands[1]));
    SUCCEEDS(tolva_step_output(step, 0, &operands[2]));
    HOLDS(operands[0], 1, 1);
    HOLDS(operands[1], 1, 2, 3, 4);
    CHECK(same_shape(tolva_array_shape(operands[2]), SHAPE(1, 2)) && !tolva_array_data(operands[2]));
    // Such an array feeds no run.
    FAILS(tolva_model_run(model, (tolva_array *[]){operands[2], inputs[1]}, 2, (tolva_array *[2]){NULL}, 2,
                          NULL),
          INPUT, "without data");
  }
  release_arrays(operands, 3);
  return true;
}

static bool look_after(void *count, const tolva_step *step) {
  tolva_array *operand = NULL;
  ++*(int *)count;
  FAILS(tolva_step_input(step, 0, &operand), INPUT, "only in `before`");
  FAILS(tolva_step_output(NULL, 0, &operand), INPUT, "'step' is NULL");
  SUCCEEDS(tolva_step_output(step, 0, &operand));
  CHECK(strcmp(step->type, "Add") != 0 || has_floats(operand, (const float[]){4, -4}, 2));
  tolva_array_release(operand);
  return true;
}

static void test_hooks_see_each_step_and_its_operands(void) {
  int count = 0;
  SUCCEEDS(run(OPTIONS(.before = look_before, .after = look_after, .user = &count)));
  CHECK_EQUAL(count, 8);
  HOLDS(outputs[1], 8, 0);
}

static bool stop_at(void *name, const tolva_step *step) {
  return strcmp(step->name, name) != 0;
}

static void test_a_hook_stops_a_run_and_the_error_tells_where(void) {
  for (int is_after = 0; is_after < 2; is_after++) {
    tolva_error *error =
        run(OPTIONS(.before = is_after ? NULL : stop_at, .after = is_after ? stop_at : NULL, .user = "sum"));
    CHECK(tolva_error_step(error) && tolva_error_step(error)->index == 1 && !outputs[0] && !outputs[1]);
    FAILS(error, STOPPED, is_after ? "after step 'sum'" : "before step 'sum'");
  }
  SUCCEEDS(run(NULL));
}

static void test_an_error_tells_its_step_after_the_model_has_gone(void) {
  message graph = {0};
  add_input(&graph, "index", tensor_type(TOLVA_INT64, "1"));
  add_weights(&graph, "table", "2", (const float[]){1, 2});
  add_node(&graph, "picked", "Gather", "table index", NULL, 0);
  add_output(&graph, "picked");
  tolva_model *lookup = load(NULL, model_of(graph), NULL);
  tolva_array *arrays[2] = {NULL};
  SUCCEEDS(tolva_array_wrap(TOLVA_INT64, &SHAPE(1), &(int64_t){5}, sizeof(int64_t), &arrays[0]));
  tolva_error *error = tolva_model_run(lookup, &arrays[0], 1, &arrays[1], 1, NULL);
  tolva_model_release(lookup);
  CHECK_TEXT(tolva_error_step(error) ? tolva_error_step(error)->name : NULL, "picked");
  FAILS(error, RUN, "5");
  release_arrays(arrays, 2);
}

static bool refuse(void *count) {
  ++*(int *)count;
  return false;
}

static void test_a_long_run_is_cancelled_or_times_out(void) {
  enum { SIDE = 1024, PRODUCTS = 400 };
  message graph = {0};
  add_input(&graph, "0", tensor_type(TOLVA_FLOAT32, "1024 1024"));
  char name[16];
  for (int index = 0; index < PRODUCTS; index++) {
    char operands[32];
    (void)snprintf(operands, sizeof operands, "%d 0", index);
    (void)snprintf(name, sizeof name, "%d", index + 1);
    add_node(&graph, name, "MatMul", operands, NULL, 0);
  }
  add_output(&graph, name);
  tolva_runtime *runtime = NULL;
  SUCCEEDS(tolva_runtime_create(SIZED(tolva_runtime_options, .threads = 2), &runtime));
  tolva_model *powers = load(runtime, model_of(graph), NULL);
  static float zeros[SIDE * SIDE];
  tolva_array *arrays[2] = {wrap_floats(SHAPE(SIDE, SIDE), zeros, SIDE * SIDE)};
  int questions = 0;
  FAILS(tolva_model_run(powers, &arrays[0], 1, &arrays[1], 1,
                        OPTIONS(.keep_going = refuse, .user = &questions)),
        STOPPED, "terminate");
  CHECK_EQUAL(questions, 1);
  FAILS(tolva_model_run(powers, &arrays[0], 1, &arrays[1], 1, OPTIONS(.timeout = 0.01)), STOPPED, "timeout");
  release_arrays(arrays, 2);
  tolva_model_release(powers);
  tolva_runtime_release(runtime);
}

int main(void) {
  model = load(NULL, dense_file(), SIZED(tolva_model_options, .unoptimized = true));
  inputs[0] = FLOATS(SHAPE(1, 2), 1, 1);
  inputs[1] = FLOATS(SHAPE(1), 2);
  RUN(test_inputs_and_outputs_go_by_position);
  RUN(test_names_feed_defaults_and_ask_for_inner_tensors);
  RUN(test_outputs_are_written_into_given_arrays);
  RUN(test_arrays_that_cannot_take_an_output_are_refused);
  RUN(test_wrong_arguments_are_explained);
  RUN(test_options_of_an_older_header_end_at_their_size);
  RUN(test_hooks_see_each_step_and_its_operands);
  RUN(test_a_hook_stops_a_run_and_the_error_tells_where);
  RUN(test_an_error_tells_its_step_after_the_model_has_gone);
  RUN(test_a_long_run_is_cancelled_or_times_out);
  release_arrays(inputs, 2);
  release_arrays(outputs, 2);
  tolva_model_release(model);
  return check_report();
}
