// Fails each allocation of a program in turn. It must end with the right results or with TOLVA_ERROR_LIMIT,
// and leave nothing behind.
#include "api/language_model.h"
#include "api/support.h"
#include "base/memory.h"

#define TRY(call)                \
  do {                           \
    tolva_error *error = (call); \
    if (error) {                 \
      return error;              \
    }                            \
  } while (0)

enum { ARRAYS = 8, REPLIES = 4 };

// What a program has made so far.
typedef struct objects {
  tolva_allocator *allocator;
  tolva_runtime *runtime;
  tolva_model *models[2];
  tolva_state *states[2];
  tolva_reply *replies[REPLIES];
  tolva_plan *plan;
  tolva_array *arrays[ARRAYS];
  float numbers[2];
} objects;

// It is made only once, since compiling its model for every allocation would take minutes under a sanitizer.
static tolva_generator *generator;

static void release_objects(objects *made) {
  tolva_allocator_release(made->allocator);
  tolva_runtime_release(made->runtime);
  for (int index = 0; index < 2; index++) {
    tolva_model_release(made->models[index]);
    tolva_state_release(made->states[index]);
  }
  for (int index = 0; index < REPLIES; index++) {
    tolva_reply_release(made->replies[index]);
  }
  SUCCEEDS(generator ? tolva_generator_forget(generator) : NULL);
  tolva_plan_release(made->plan);
  release_arrays(made->arrays, ARRAYS);
}

static void fail_each_allocation(tolva_error *(*program)(objects *, const message *), message file) {
  // The first use makes what the process keeps for good.
  objects made = {.numbers = {1, 1}};
  SUCCEEDS(program(&made, &file));
  release_objects(&made);
  const int64_t blocks = tv_memory_live_blocks();
  int64_t failures = 0;
  for (int64_t count = 0, left = -1; left < 0; count++) {
    check_context("allocation %lld", (long long)count);
    made = (objects){.numbers = {1, 1}};
    tv_memory_fail_after(count);
    tolva_error *error = program(&made, &file);
    left = tv_memory_fail_after(-1);
    failures += error && FAILS(error, LIMIT, "memory");
    release_objects(&made);
    CHECK_EQUAL(tv_memory_live_blocks(), blocks);
  }
  CHECK(failures > 5);
}

static tolva_error *open_model(objects *made, const message *file, const tolva_model_options *options) {
  TRY(tolva_allocator_create(0, 0, &made->allocator));
  TRY(tolva_runtime_create(SIZED(tolva_runtime_options, .threads = 1, .allocator = made->allocator),
                           &made->runtime));
  TRY(tolva_model_load_bytes(made->runtime, file->bytes, file->size, options, &made->models[0]));
  return tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(1, 2), made->numbers, sizeof made->numbers, &made->arrays[0]);
}

static bool read_operand(void *unused, const tolva_step *step) {
  (void)unused;
  tolva_array *operand = NULL;
  tolva_error_release(tolva_step_input(step, step->input_count - 1, &operand));
  tolva_array_release(operand);
  return true;
}

static tolva_error *use_a_model(objects *made, const message *file) {
  TRY(open_model(made, file,
                 SIZED(tolva_model_options, .outputs = NAMES("y"), .output_count = 1,
                       .config_text = "[execution_plan]\nproduct=data_type:float16")));
  TRY(tolva_model_resize(made->models[0], SIZED(tolva_input_shape, .shape = SHAPE(1, 2)), 1,
                         &made->models[1]));
  TRY(tolva_model_run(
      made->models[1], made->arrays, 1, &made->arrays[1], 2,
      SIZED(tolva_run_options, .output_names = NAMES("y", "product"), .before = read_operand)));
  HOLDS(made->arrays[1], 4, 0);
  HOLDS(made->arrays[2], 4, 6);
  return tolva_model_plan(made->models[1], &made->plan);
}

static tolva_error *use_a_state(objects *made, const message *file) {
  TRY(open_model(made, file, NULL));
  TRY(tolva_state_create(made->models[0], NULL, &made->states[0]));
  TRY(tolva_state_get(made->states[0], "present.0.key", &made->arrays[1]));
  TRY(tolva_state_run(made->states[0], made->models[0], made->arrays, 1, &made->arrays[2], 1, NULL));
  TRY(tolva_state_copy(made->states[0], &made->states[1]));
  TRY(tolva_state_truncate(made->states[1], 1));
  TRY(tolva_state_run(made->states[1], made->models[0], made->arrays, 1, &made->arrays[3], 2,
                      SIZED(tolva_run_options, .output_names = NAMES("sum", "present.0.key"))));
  HOLDS(made->arrays[3], 3);
  HOLDS(made->arrays[4], 1, 1, 1);
  return tolva_state_set(made->states[0], made->models[0], "present.0.key", made->arrays[4]);
}

// Only one allocation fails, so a second attempt has to succeed, and with the right tokens.
static void advance_at_last(objects *made) {
  tolva_error *error = tolva_generator_advance(generator, made->replies, REPLIES, 0, NULL);
  if (error && FAILS(error, LIMIT, "memory")) {
    SUCCEEDS(tolva_generator_advance(generator, made->replies, REPLIES, 0, NULL));
  }
}

static tolva_error *use_a_generator(objects *made, const message *unused) {
  (void)unused;
  const tolva_request *requests[REPLIES] = {
      SIZED(tolva_request, .prompt = TOKENS(1, 0, 0), .max_tokens = 4, .alternatives = 2),
      SIZED(tolva_request, .prompt = TOKENS(1, 0, 0), .max_tokens = 3, .beams = 3, .logprobs = true),
      SIZED(tolva_request, .prompt = TOKENS(1, 0, 2), .end_tokens = TOKENS(5), .temperature = 1, .top_k = 1),
      SIZED(tolva_request, .prompt = TOKENS(1, 0, 0, 1, 2, 4, 1, 1), .max_tokens = 2),
  };
  for (int index = 0; index < REPLIES; index++) {
    TRY(tolva_reply_create(generator, requests[index], &made->replies[index]));
  }
  advance_at_last(made);
  SAYS(made->replies[0], 1, 2, 4, 1);
  SAYS(made->replies[1], 1, 2, 4);
  SAYS(made->replies[2], 3, 6, 5);
  SAYS(made->replies[3], 3, 6);
  CHECK_EQUAL(tolva_reply_logprobs(made->replies[0], 3)->token, 1);
  return NULL;
}

static tolva_error *use_fixed_inputs(objects *made, const message *unused) {
  (void)unused;
  TRY(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(1, 1, 1), made->numbers, sizeof(float), &made->arrays[1]));
  TRY(tolva_reply_create(generator,
                         SIZED(tolva_request, .prompt = TOKENS(0), .max_tokens = 2, .beams = 2,
                               .input_names = NAMES("turn"), .inputs = &made->arrays[1], .input_count = 1),
                         &made->replies[0]));
  TRY(tolva_generator_advance(generator, made->replies, 1, 0, NULL));
  SAYS(made->replies[0], 1, 2);
  return NULL;
}

static tolva_error *use_collections(objects *made, const message *unused) {
  (void)unused;
  TRY(tolva_array_of_strings(&SHAPE(2), NAMES("a", "b"), NULL, 2, &made->arrays[0]));
  TRY(tolva_array_wrap(TOLVA_FLOAT32, &SHAPE(2), made->numbers, sizeof made->numbers, &made->arrays[1]));
  TRY(tolva_array_of_pairs(made->arrays[0], made->arrays[1], &made->arrays[2]));
  TRY(tolva_array_of_items(&made->arrays[2], 1, &made->arrays[3]));
  TRY(tolva_array_item(made->arrays[3], 0, &made->arrays[4]));
  TRY(tolva_array_item(made->arrays[4], 0, &made->arrays[5]));
  CHECK_TEXT(tolva_array_string(made->arrays[5], 1, NULL), "b");
  return NULL;
}

static void test_loading_resizing_and_running(void) {
  fail_each_allocation(use_a_model, dense_file());
}

static void test_states(void) {
  fail_each_allocation(use_a_state, decoder_file());
}

static void test_generators(void) {
  for (int turned = 0; turned < 2; turned++) {
    tolva_model *model = load(NULL, language_model_file(turned), NULL);
    SUCCEEDS(tolva_generator_create(model, SIZED(tolva_generator_options, .max_sequences = 4, .chunk = 2),
                                    &generator));
    fail_each_allocation(turned ? use_fixed_inputs : use_a_generator, (message){0});
    tolva_generator_release(generator);
    generator = NULL;
    tolva_model_release(model);
  }
}

static void test_collections(void) {
  fail_each_allocation(use_collections, (message){0});
}

int main(void) {
  RUN(test_loading_resizing_and_running);
  RUN(test_states);
  RUN(test_generators);
  RUN(test_collections);
  return check_report();
}
