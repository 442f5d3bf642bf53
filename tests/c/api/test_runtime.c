// The library as a whole, allocators and runtimes.
#include "api/support.h"

static void test_the_library_has_the_headers_version(void) {
  CHECK_TEXT(tolva_version(), TOLVA_VERSION);
}

static void test_null_handles_give_nothing(void) {
  CHECK_EQUAL(tolva_error_code(NULL), 0);
  CHECK_TEXT(tolva_error_message(NULL), "");
  CHECK(!tolva_error_step(NULL));
  CHECK_EQUAL(tolva_allocator_bytes(NULL, TOLVA_BYTES_LIMIT), 0);
  CHECK_EQUAL(tolva_runtime_threads(NULL), 0);
  CHECK(!tolva_runtime_missing(NULL, 0));
  CHECK_EQUAL(tolva_array_kind(NULL), TOLVA_KIND_NOTHING);
  CHECK(!tolva_array_dtype(NULL) && !tolva_array_count(NULL) && !tolva_array_data(NULL));
  CHECK(!tolva_array_string(NULL, 0, NULL));
  CHECK_EQUAL(tolva_array_shape(NULL).rank, TOLVA_UNKNOWN);
  CHECK(!tolva_model_retain(NULL) && !tolva_model_input_count(NULL) && !tolva_model_output_count(NULL));
  CHECK(!tolva_model_input(NULL, 0) && !tolva_model_output(NULL, 0) && !tolva_model_metadata(NULL, "author"));
  CHECK(!tolva_model_input_named(NULL, "x") && !tolva_model_output_named(NULL, "y"));
  CHECK(!tolva_state_carry_count(NULL) && !tolva_state_carry(NULL, 0));
  tolva_allocator_trim(NULL);
  tolva_allocator_release(NULL);
  tolva_array_release(NULL);
  tolva_error_release(NULL);
  tolva_model_release(NULL);
  tolva_plan_release(NULL);
  tolva_runtime_release(NULL);
  tolva_state_release(NULL);
}

static int compilations;

static void count_compilations(int32_t level, const char *text) {
  compilations += level == TOLVA_LOG_INFO && strstr(text, "compiled 'test'");
}

static void test_messages_go_to_the_logger_while_it_is_set(void) {
  tolva_set_logger(count_compilations);
  tolva_model_release(load(NULL, dense_file(), NULL));
  tolva_set_logger(NULL);
  tolva_model_release(load(NULL, dense_file(), NULL));
  CHECK_EQUAL(compilations, 1);
}

// tests/api/test_installed.py loads real ones.
static void test_what_is_no_plugin_is_refused(void) {
  FAILS(tolva_load_plugin(NULL), INPUT, "'path' is NULL");
  FAILS(tolva_load_plugin("absent.so"), SYSTEM, "absent.so");
  FAILS(tolva_load_plugin("Makefile"), CONFIG, "plugin 'Makefile'");
}

static void test_a_runtime_has_the_threads_that_it_was_asked_for(void) {
  tolva_runtime *runtime = NULL;
  SUCCEEDS(tolva_runtime_create(SIZED(tolva_runtime_options, .threads = 3, .parallel = true), &runtime));
  CHECK_EQUAL(tolva_runtime_threads(runtime), 3);
  tolva_runtime_release(runtime);
  SUCCEEDS(tolva_runtime_create(SIZED(tolva_runtime_options, .affinity = TOLVA_BIG_CORES), &runtime));
  CHECK(tolva_runtime_threads(runtime) >= 1);
  tolva_runtime_release(runtime);
}

static void test_wrong_runtime_options_are_refused(void) {
  tolva_runtime *runtime = NULL;
#define CREATE(...) tolva_runtime_create(SIZED(tolva_runtime_options, __VA_ARGS__), &runtime)
  FAILS(tolva_runtime_create(NULL, NULL), INPUT, "'out_runtime' is NULL");
  FAILS(CREATE(.threads = -1), CONFIG, "threads");
  FAILS(CREATE(.threads = INT32_MAX), CONFIG, "threads");
  FAILS(CREATE(.affinity = -1), CONFIG, "no affinity");
  FAILS(CREATE(.core_count = 1), INPUT, "cores' is NULL");
  FAILS(CREATE(.cores = (const int32_t[]){-1}, .core_count = 1), CONFIG, "a core is");
  FAILS(CREATE(.device_count = 1), INPUT, "devices' is NULL");
  FAILS(CREATE(.devices = SIZED(tolva_device, .name = NULL), .device_count = 1), INPUT, "name' is NULL");
  FAILS(CREATE(.devices = SIZED(tolva_device, .name = "tpu"), .device_count = 1), CONFIG, "not 'tpu'");
  FAILS(CREATE(.devices = &(tolva_device){.name = "cpu"}, .device_count = 1), CONFIG, "'size' is 0");
#undef CREATE
  CHECK(!runtime);
}

static void test_structs_of_older_and_newer_headers_are_read(void) {
  tolva_runtime *runtime = NULL;
  // On the heap, where a sanitizer sees a read past the end.
  const size_t older_size = offsetof(tolva_runtime_options, affinity);
  void *older = malloc(older_size);
  memcpy(older, &(tolva_runtime_options){.size = older_size, .threads = 2}, older_size);
  SUCCEEDS(tolva_runtime_create(older, &runtime));
  CHECK_EQUAL(tolva_runtime_threads(runtime), 2);
  tolva_runtime_release(runtime);
  free(older);

  struct {
    tolva_runtime_options known;
    int64_t later;
  } newer = {{.size = sizeof newer, .threads = 2}, 0};
  SUCCEEDS(tolva_runtime_create(&newer.known, &runtime));
  CHECK_EQUAL(tolva_runtime_threads(runtime), 2);
  tolva_runtime_release(runtime);
  newer.later = 1;
  FAILS(tolva_runtime_create(&newer.known, &runtime), UNSUPPORTED, "upgrade tolva");
  FAILS(tolva_runtime_create(&(tolva_runtime_options){.threads = 2}, &runtime), CONFIG, "sizeof");
}

// Two layers over `rows` rows, so that there is a tensor between them for the arena to hold.
static tolva_error *run_rows(tolva_runtime *runtime, int64_t rows) {
  message graph = {0};
  add_input(&graph, "x", tensor_type(TOLVA_FLOAT32, "rows 2"));
  add_node(&graph, "soft", "Softmax", "x", NULL, 0);
  add_node(&graph, "y", "ReduceMax", "soft", NULL, 0);
  add_output(&graph, "y");
  tolva_model *model = load(runtime, model_of(graph), NULL);
  float *zeros = calloc((size_t)rows, 2 * sizeof(float));
  tolva_array *arrays[2] = {wrap_floats(SHAPE(rows, 2), zeros, 2 * (size_t)rows)};
  tolva_error *error = tolva_model_run(model, &arrays[0], 1, &arrays[1], 1, NULL);
  CHECK(error || has_floats(arrays[1], &(float){0.5F}, 1));
  release_arrays(arrays, 2);
  free(zeros);
  tolva_model_release(model);
  return error;
}

static void test_models_share_an_allocator_and_keep_to_its_limit(void) {
  enum { ROWS = 40000, BYTES = ROWS * 2 * sizeof(float), LIMIT = 1 << 20 };
  tolva_allocator *allocator = NULL;
  tolva_runtime *runtime = NULL;
  FAILS(tolva_allocator_create(0, 0, NULL), INPUT, "NULL");
  SUCCEEDS(tolva_allocator_create(LIMIT, 0, &allocator));
  SUCCEEDS(
      tolva_runtime_create(SIZED(tolva_runtime_options, .threads = 1, .allocator = allocator), &runtime));
  SUCCEEDS(run_rows(runtime, ROWS));
  SUCCEEDS(run_rows(runtime, ROWS));
  const size_t peak = tolva_allocator_bytes(allocator, TOLVA_BYTES_PEAK);
  CHECK(peak >= BYTES && peak < 2 * BYTES);
  CHECK_EQUAL(tolva_allocator_bytes(allocator, TOLVA_BYTES_IN_USE), 0);
  CHECK(tolva_allocator_bytes(allocator, TOLVA_BYTES_RESERVED) >= BYTES);
  tolva_allocator_trim(allocator);
  CHECK_EQUAL(tolva_allocator_bytes(allocator, TOLVA_BYTES_RESERVED), 0);
  CHECK_EQUAL(tolva_allocator_bytes(allocator, TOLVA_BYTES_LIMIT), LIMIT);
  CHECK_EQUAL(tolva_allocator_bytes(allocator, 99) + tolva_allocator_bytes(allocator, -1), 0);
  tolva_allocator_release(allocator);
  FAILS(run_rows(runtime, 4 * ROWS), LIMIT, "limit");
  tolva_runtime_release(runtime);
}

static void test_a_missing_device_leaves_its_work_to_the_cpu_unless_strict(void) {
  setenv("TOLVA_OPENCL_LIBRARY", "absent.so",
         1);  // A real driver is slow to start, and keeps memory for good.
  const tolva_device devices[] = {{.size = sizeof(tolva_device), .name = "opencl"},
                                  {.size = sizeof(tolva_device), .name = "cpu"}};
  tolva_runtime_options options = {.size = sizeof options, .devices = devices, .device_count = 2};
  tolva_runtime *runtime = NULL;
  SUCCEEDS(tolva_runtime_create(&options, &runtime));
  CHECK(tolva_runtime_missing(runtime, 0) && strstr(tolva_runtime_missing(runtime, 0), "opencl"));
  CHECK(!tolva_runtime_missing(runtime, 1) && !tolva_runtime_missing(runtime, 2));
  SUCCEEDS(run_rows(runtime, 3));
  tolva_runtime_release(runtime);
  options.strict = true;
  FAILS(tolva_runtime_create(&options, &runtime), DEVICE, "opencl is not available");
}

int main(void) {
  RUN(test_the_library_has_the_headers_version);
  RUN(test_null_handles_give_nothing);
  RUN(test_messages_go_to_the_logger_while_it_is_set);
  RUN(test_what_is_no_plugin_is_refused);
  RUN(test_a_runtime_has_the_threads_that_it_was_asked_for);
  RUN(test_wrong_runtime_options_are_refused);
  RUN(test_structs_of_older_and_newer_headers_are_read);
  RUN(test_models_share_an_allocator_and_keep_to_its_limit);
  RUN(test_a_missing_device_leaves_its_work_to_the_cpu_unless_strict);
  return check_report();
}
