// Loading, describing, resizing and releasing models.
#include <unistd.h>

#include "api/support.h"

#define DIGITS "python/tolva/data/digits.onnx"

static tolva_error *try_load(const tolva_model_options *options) {
  const message file = dense_file();
  tolva_model *model = NULL;
  tolva_error *error = tolva_model_load_bytes(NULL, file.bytes, file.size, options, &model);
  CHECK(!error != !model);
  tolva_model_release(model);
  return error;
}

// Runs two rows through the dense model.
static tolva_error *try_run(tolva_model *model) {
  tolva_array *arrays[4] = {FLOATS(SHAPE(2, 2), 1, 1, 2, 2), FLOATS(SHAPE(1), 2)};
  tolva_error *error = tolva_model_run(model, arrays, 2, &arrays[2], 2, NULL);
  CHECK(error || has_floats(arrays[3], (const float[]){8, 0, 16, 4}, 4));
  release_arrays(arrays, 4);
  return error;
}

static void test_ports_are_found_by_position_and_by_name(void) {
  tolva_model *model = load(NULL, dense_file(), NULL);
  CHECK(tolva_model_input_count(model) == 2 && tolva_model_output_count(model) == 2);
  const tolva_port *x = tolva_model_input(model, 0);
  CHECK_TEXT(x->name, "x");
  CHECK(x->size == sizeof *x && x->kind == TOLVA_KIND_TENSOR && x->dtype == TOLVA_FLOAT32 && !x->optional);
  CHECK(same_shape(x->shape, SHAPE(TOLVA_UNKNOWN, 2)) && !x->symbols[1]);
  CHECK_TEXT(tolva_model_output(model, 1)->symbols[0], "batch");
  CHECK_EQUAL(tolva_model_input_named(model, "scale")->index, 1);
  CHECK(tolva_model_output_named(model, "z") == tolva_model_output(model, 1));
  CHECK(!tolva_model_input(model, 2) && !tolva_model_output(model, SIZE_MAX));
  CHECK(!tolva_model_input_named(model, "y") && !tolva_model_output_named(model, NULL));
  CHECK_TEXT(tolva_model_metadata(model, "author"), "tests");
  CHECK(!tolva_model_metadata(model, "title") && !tolva_model_metadata(model, NULL));
  tolva_model_release(model);
}

static void test_a_path_is_read_or_mapped(void) {
  for (int mapped = 0; mapped < 2; mapped++) {
    tolva_model *model = NULL;
    SUCCEEDS(tolva_model_load(NULL, DIGITS, SIZED(tolva_model_options, .mmap = mapped), &model));
    CHECK(same_shape(tolva_model_output(model, 0)->shape, SHAPE(TOLVA_UNKNOWN, 10)));
    tolva_model_release(model);
  }
}

static void test_a_model_needs_its_bytes_only_while_it_loads(void) {
  const message file = dense_file();
  // At an odd address, as bytes within an archive may be.
  unsigned char *memory = malloc(file.size + 1);
  memcpy(memory + 1, file.bytes, file.size);
  tolva_model *model = NULL;
  tolva_model *resized = NULL;
  SUCCEEDS(tolva_model_load_bytes(NULL, memory + 1, file.size, NULL, &model));
  CHECK(memcmp(memory + 1, file.bytes, file.size) == 0);
  explicit_bzero(memory, file.size + 1);
  free(memory);
  SUCCEEDS(tolva_model_resize(model, SIZED(tolva_input_shape, .shape = SHAPE(2, 2)), 1, &resized));
  SUCCEEDS(try_run(model));
  SUCCEEDS(try_run(resized));
  tolva_model_release(model);
  tolva_model_release(resized);
}

static void test_what_is_no_model_is_refused(void) {
  tolva_model *model = NULL;
  FAILS(tolva_model_load(NULL, "absent.onnx", NULL, &model), SYSTEM, "absent.onnx");
  FAILS(tolva_model_load(NULL, "Makefile", NULL, &model), MODEL, "Makefile");
  FAILS(tolva_model_load(NULL, NULL, NULL, &model), INPUT, "'path' is NULL");
  FAILS(tolva_model_load(NULL, DIGITS, NULL, NULL), INPUT, "'out_model' is NULL");
  FAILS(tolva_model_load_bytes(NULL, NULL, 5, NULL, &model), INPUT, "'bytes' is NULL");
  FAILS(tolva_model_load_bytes(NULL, "", 0, NULL, &model), MODEL, "");
  CHECK(!model);
}

static void test_damaged_bytes_give_a_model_or_an_error(void) {
  const message file = dense_file();
  tolva_runtime *runtime = NULL;
  SUCCEEDS(tolva_runtime_create(SIZED(tolva_runtime_options, .threads = 1), &runtime));
  size_t refused = 0;
  for (size_t trial = 0; trial < 2 * file.size; trial++) {
    const bool is_cut = trial < file.size;
    const size_t size = is_cut ? trial + 1 : file.size;
    unsigned char *bytes = memcpy(malloc(size), file.bytes, size);
    bytes[trial % file.size] ^= is_cut ? 0 : 1 << trial % 8;
    tolva_model *model = NULL;
    tolva_error *error = tolva_model_load_bytes(runtime, bytes, size, NULL, &model);
    CHECK(error ? !model && *tolva_error_message(error) : model != NULL);
    refused += error != NULL;
    tolva_error_release(error);
    tolva_model_release(model);
    free(bytes);
  }
  CHECK(refused > file.size);
  tolva_runtime_release(runtime);
}

static void test_wrong_options_are_refused(void) {
#define LOAD(...) try_load(SIZED(tolva_model_options, __VA_ARGS__))
  FAILS(try_load(&(tolva_model_options){.unoptimized = true}), CONFIG, "sizeof");
  FAILS(LOAD(.mmap = true), CONFIG, "needs the path");
  FAILS(LOAD(.weights = "int3"), CONFIG, "int3");
  FAILS(LOAD(.weights_rule_count = 1), INPUT, "weights_rules' is NULL");
  FAILS(LOAD(.weights_rules = &(tolva_precision_rule){"prodcut", "int8"}, .weights_rule_count = 1), CONFIG,
        "'product'");
  FAILS(LOAD(.weights_rules = &(tolva_precision_rule){"product", "int3"}, .weights_rule_count = 1), CONFIG,
        "int3");
  FAILS(LOAD(.weights_rules = &(tolva_precision_rule){"product", NULL}, .weights_rule_count = 1), INPUT,
        "NULL");
  FAILS(LOAD(.precision = "float17"), CONFIG, "float17");
  FAILS(LOAD(.rule_count = 1), INPUT, "rules' is NULL");
  FAILS(LOAD(.rules = &(tolva_precision_rule){"prodcut", "float16"}, .rule_count = 1), CONFIG, "'product'");
  FAILS(LOAD(.rules = &(tolva_precision_rule){"product", NULL}, .rule_count = 1), INPUT, "NULL");
  FAILS(LOAD(.config_path = "absent.ini"), SYSTEM, "absent.ini");
  FAILS(LOAD(.config_text = "[execution_plan]\nproduct=data_type:float17"), CONFIG, "line 2");
  FAILS(LOAD(.output_count = 1), INPUT, "'outputs' is NULL");
  FAILS(LOAD(.outputs = NAMES("produkt"), .output_count = 1), INPUT, "did you mean 'product'");
  FAILS(LOAD(.shape_count = 1), INPUT, "'shapes' is NULL");
#undef LOAD
}

static void test_a_model_may_be_cut_at_an_inner_tensor(void) {
  tolva_model *model =
      load(NULL, dense_file(), SIZED(tolva_model_options, .outputs = NAMES("product"), .output_count = 1));
  CHECK(tolva_model_input_count(model) == 1 && tolva_model_output_count(model) == 1);
  tolva_array *arrays[2] = {FLOATS(SHAPE(1, 2), 1, 1)};
  SUCCEEDS(tolva_model_run(model, &arrays[0], 1, &arrays[1], 1, NULL));
  HOLDS(arrays[1], 4, 6);
  release_arrays(arrays, 2);
  tolva_model_release(model);
}

static tolva_dtype dtype_of_product(const tolva_model_options *options) {
  tolva_model *model = load(NULL, dense_file(), options);
  tolva_plan *plan = NULL;
  SUCCEEDS(tolva_model_plan(model, &plan));
  tolva_dtype dtype = 0;
  for (size_t index = 0; index < plan->step_count; index++) {
    dtype = strstr(plan->steps[index]->type, "MatMul") ? plan->steps[index]->dtype : dtype;
  }
  SUCCEEDS(dtype != TOLVA_INT8 ? try_run(model) : NULL);  // It expects exact results.
  tolva_plan_release(plan);
  tolva_model_release(model);
  return dtype;
}

static void count_warning(void *count, const char *text) {
  *(int *)count += strstr(text, "other") != NULL;
}

static void test_precision_comes_from_rules_and_config_files(void) {
  static const char config[] = "[other]\na=b\n[execution_plan]\nproduct=data_type:float16\n";
  const tolva_precision_rule rule = {"product", "bfloat16"};
  char path[] = "/tmp/tolva-config-XXXXXX";
  const int file = mkstemp(path);
  CHECK_EQUAL(write(file, config, strlen(config)), strlen(config));
  close(file);
  int warnings = 0;
#define DTYPE(...) dtype_of_product(SIZED(tolva_model_options, __VA_ARGS__))
  CHECK_EQUAL(dtype_of_product(NULL), TOLVA_FLOAT32);
  CHECK_EQUAL(DTYPE(.precision = "float16"), TOLVA_FLOAT16);
  CHECK_EQUAL(DTYPE(.rules = &rule, .rule_count = 1), TOLVA_BFLOAT16);
  CHECK_EQUAL(DTYPE(.config_text = config), TOLVA_FLOAT16);
  CHECK_EQUAL(DTYPE(.config_path = path, .warn = count_warning, .user = &warnings), TOLVA_FLOAT16);
  CHECK_EQUAL(DTYPE(.config_path = path, .rules = &rule, .rule_count = 1), TOLVA_BFLOAT16);
  // Its sums are so short that only a name makes it int8.
  CHECK_EQUAL(DTYPE(.precision = "int8"), TOLVA_FLOAT32);
  CHECK_EQUAL(DTYPE(.rules = &(tolva_precision_rule){"product", "int8"}, .rule_count = 1), TOLVA_INT8);
  CHECK_EQUAL(DTYPE(.config_text = "[execution_plan]\ntype:MatMul=data_type:i8"), TOLVA_INT8);
#undef DTYPE
  CHECK_EQUAL(warnings, 1);
  unlink(path);
}

static size_t weight_bytes(const tolva_model_options *options) {
  static float weights[64 * 64];
  for (size_t index = 0; index < 64 * 64; index++) {
    weights[index] = check_random();
  }
  message graph = {0};
  add_input(&graph, "x", tensor_type(TOLVA_FLOAT32, "1 64"));
  add_weights(&graph, "weights", "64 64", weights);
  add_node(&graph, "y", "MatMul", "x weights", NULL, 0);
  add_output(&graph, "y");
  tolva_model *model = load(NULL, model_of(graph), options);
  tolva_plan *plan = NULL;
  SUCCEEDS(tolva_model_plan(model, &plan));
  const size_t bytes = plan->weight_bytes;
  tolva_plan_release(plan);
  tolva_model_release(model);
  return bytes;
}

static void test_narrow_weights_take_less_memory(void) {
  CHECK(3 * weight_bytes(SIZED(tolva_model_options, .weights = "int8")) < weight_bytes(NULL));
  CHECK(3 * weight_bytes(SIZED(tolva_model_options, .precision = "int8")) < weight_bytes(NULL));
}

static void test_a_plan_shows_the_steps_and_outlives_its_model(void) {
  tolva_plan *plans[2] = {NULL};
  for (int plain = 0; plain < 2; plain++) {
    tolva_model *model = load(NULL, dense_file(), SIZED(tolva_model_options, .unoptimized = plain));
    SUCCEEDS(try_run(model));
    FAILS(tolva_model_plan(model, NULL), INPUT, "NULL");
    SUCCEEDS(tolva_model_plan(model, &plans[plain]));
    tolva_model_release(model);
  }
  CHECK(plans[0]->step_count < 4 && plans[0]->steps[0]->node_count > 1);
  CHECK_EQUAL(plans[1]->step_count, 4);
  const tolva_step *first = plans[1]->steps[0];
  CHECK_TEXT(first->type, "MatMul");
  CHECK_TEXT(first->nodes[0], "product");
  CHECK_TEXT(first->device, "cpu");
  CHECK(first->flops == 16 && first->input_count == 2 && first->output_count == 1);
  tolva_array *operand = NULL;
  FAILS(tolva_step_output(first, 0, &operand), INPUT, "only in a hook");
  tolva_plan_release(plans[0]);
  tolva_plan_release(plans[1]);
  FAILS(tolva_model_plan(NULL, &plans[0]), INPUT, "'model' is NULL");
}

static void test_fixed_shapes_are_planned_before_any_run(void) {
  tolva_model *model = NULL;
  tolva_plan *plan = NULL;
  const tolva_input_shape *shape = SIZED(tolva_input_shape, .shape = SHAPE(1, 1, 8, 8));
  SUCCEEDS(
      tolva_model_load(NULL, DIGITS, SIZED(tolva_model_options, .shapes = shape, .shape_count = 1), &model));
  SUCCEEDS(tolva_model_plan(model, &plan));
  CHECK(plan->live_bytes > 0 && plan->live_bytes <= plan->arena_bytes);
  tolva_plan_release(plan);
  tolva_model_release(model);
}

static void test_resizing_gives_a_second_model(void) {
  tolva_model *one_row = load(
      NULL, dense_file(),
      SIZED(tolva_model_options, .shapes = SIZED(tolva_input_shape, .shape = SHAPE(1, 2)), .shape_count = 1));
  tolva_model *freed = NULL;
  const tolva_input_shape *rows =
      SIZED(tolva_input_shape, .name = "x", .shape = SHAPE(TOLVA_UNKNOWN, 2), .symbols = {"rows"});
  SUCCEEDS(tolva_model_resize(one_row, rows, 1, &freed));
  FAILS(try_run(one_row), INPUT, "expected shape (1, 2), but got (2, 2)");
  tolva_model_release(one_row);
  CHECK_TEXT(tolva_model_output(freed, 0)->symbols[0], "rows");
  SUCCEEDS(try_run(freed));

  tolva_model *never = NULL;
#define RESIZE(...) tolva_model_resize(freed, SIZED(tolva_input_shape, __VA_ARGS__), 1, &never)
  FAILS(RESIZE(.shape = SHAPE(1, 3)), SHAPE, "'product'");
  FAILS(RESIZE(.shape = SHAPE(-2, 2)), SHAPE, "not -2");
  FAILS(RESIZE(.shape.rank = 13), SHAPE, "not 13");
  FAILS(RESIZE(.name = "scal"), INPUT, "did you mean 'scale'");
#undef RESIZE
  FAILS(tolva_model_resize(freed, (tolva_input_shape[]){*rows, *rows, {.size = sizeof *rows}}, 3, &never),
        INPUT, "3 shapes");
  FAILS(tolva_model_resize(NULL, rows, 1, &never), INPUT, "'model' is NULL");
  CHECK(!never);
  tolva_model_release(freed);
}

static void test_objects_are_released_in_any_order(void) {
  enum { ALLOCATOR, RUNTIME, MODEL, REFERENCE, STATE, KINDS, ORDERS = 5 * 4 * 3 * 2 };
  const message file = decoder_file();
  for (int order = 0; order < ORDERS; order++) {
    tolva_allocator *allocator = NULL;
    tolva_runtime *runtime = NULL;
    tolva_state *state = NULL;
    SUCCEEDS(tolva_allocator_create(0, 0, &allocator));
    SUCCEEDS(
        tolva_runtime_create(SIZED(tolva_runtime_options, .threads = 1, .allocator = allocator), &runtime));
    tolva_model *model = load(runtime, file, NULL);
    tolva_model *reference = tolva_model_retain(model);
    tolva_array *arrays[2] = {FLOATS(SHAPE(1, 2), 1, 2)};
    SUCCEEDS(tolva_state_create(model, NULL, &state));
    SUCCEEDS(tolva_state_run(state, model, &arrays[0], 1, &arrays[1], 1, NULL));
    int kinds[KINDS] = {ALLOCATOR, RUNTIME, MODEL, REFERENCE, STATE};
    for (int left = KINDS, choice = order; left > 0; choice /= left--) {
      const int kind = kinds[choice % left];
      kinds[choice % left] = kinds[left - 1];
      tolva_allocator_release(kind == ALLOCATOR ? allocator : NULL);
      tolva_runtime_release(kind == RUNTIME ? runtime : NULL);
      tolva_model_release(kind == MODEL ? model : kind == REFERENCE ? reference : NULL);
      tolva_state_release(kind == STATE ? state : NULL);
    }
    HOLDS(arrays[1], 3);
    release_arrays(arrays, 2);
  }
}

int main(void) {
  RUN(test_ports_are_found_by_position_and_by_name);
  RUN(test_a_path_is_read_or_mapped);
  RUN(test_a_model_needs_its_bytes_only_while_it_loads);
  RUN(test_what_is_no_model_is_refused);
  RUN(test_damaged_bytes_give_a_model_or_an_error);
  RUN(test_wrong_options_are_refused);
  RUN(test_a_model_may_be_cut_at_an_inner_tensor);
  RUN(test_precision_comes_from_rules_and_config_files);
  RUN(test_narrow_weights_take_less_memory);
  RUN(test_a_plan_shows_the_steps_and_outlives_its_model);
  RUN(test_fixed_shapes_are_planned_before_any_run);
  RUN(test_resizing_gives_a_second_model);
  RUN(test_objects_are_released_in_any_order);
  return check_report();
}
