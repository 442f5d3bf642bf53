// Many threads on one model, each with a small stack. The harness is not thread-safe, so they only count.
#include <pthread.h>
#include <stdatomic.h>

#include "api/support.h"

enum { THREADS = 4, ROUNDS = 100, STACK_BYTES = 256 << 10 };

static tolva_model *model;
static tolva_state *shared;
static tolva_array *inputs[2];
static atomic_int successes;

static void run_threads(void *(*work)(void *)) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_t threads[THREADS];
  successes = 0;
  for (intptr_t index = 0; index < THREADS; index++) {
    CHECK_EQUAL(pthread_create(&threads[index], &attributes, work, (void *)index), 0);
  }
  for (int index = 0; index < THREADS; index++) {
    pthread_join(threads[index], NULL);
  }
  pthread_attr_destroy(&attributes);
}

// There are more lists of outputs than the model keeps compiled, so threads drop each other's.
static void *ask_for_other_outputs(void *thread) {
  static const char *const names[] = {"product", "sum", "y", "z"};
  static const float expected[][2] = {{4, 6}, {4, -4}, {4, 0}, {8, 0}};
  for (intptr_t round = (intptr_t)thread; round < (intptr_t)thread + ROUNDS; round++) {
    const intptr_t first = round % 4;
    const intptr_t second = round / 4 % 4;
    tolva_array *outputs[2] = {NULL};
    tolva_error_release(
        tolva_model_run(model, inputs, 2, outputs, 2,
                        SIZED(tolva_run_options, .output_names = NAMES(names[first], names[second]))));
    successes += has_floats(outputs[0], expected[first], 2) && has_floats(outputs[1], expected[second], 2);
    release_arrays(outputs, 2);
  }
  return NULL;
}

static void test_threads_share_a_model_and_its_inputs(void) {
  model = load(NULL, dense_file(), NULL);
  inputs[0] = FLOATS(SHAPE(1, 2), 1, 1);
  inputs[1] = FLOATS(SHAPE(1), 2);
  run_threads(ask_for_other_outputs);
  CHECK_EQUAL(successes, THREADS * ROUNDS);
  release_arrays(inputs, 2);
  tolva_model_release(model);
}

static void *decode_a_copy(void *unused) {
  tolva_state *state = NULL;
  tolva_error_release(tolva_state_copy(shared, &state));
  for (int round = 0; round < ROUNDS; round++) {
    tolva_array *total = NULL;
    tolva_error_release(tolva_state_run(state, model, inputs, 1, &total, 1, NULL));
    successes += has_floats(total, &(float){(float)round + 2}, 1);
    tolva_array_release(total);
  }
  tolva_state_release(state);
  return unused;
}

static void *decode_the_shared_state(void *unused) {
  for (int round = 0; round < ROUNDS; round++) {
    tolva_array *arrays[2] = {NULL};
    tolva_error_release(tolva_state_run(shared, model, inputs, 1, &arrays[0], 1, NULL));
    tolva_error_release(tolva_state_get(shared, "present.0.key", &arrays[1]));
    successes += arrays[0] != NULL;
    release_arrays(arrays, 2);
  }
  return unused;
}

static void test_threads_copy_one_state_and_lose_no_run_if_they_share_it(void) {
  model = load(NULL, decoder_file(), NULL);
  inputs[0] = FLOATS(SHAPE(1, 1), 1);
  SUCCEEDS(tolva_state_create(model, NULL, &shared));
  SUCCEEDS(tolva_state_run(shared, model, inputs, 1, &inputs[1], 1, NULL));
  run_threads(decode_a_copy);
  CHECK_EQUAL(successes, THREADS * ROUNDS);
  run_threads(decode_the_shared_state);
  SUCCEEDS(tolva_state_run(shared, model, inputs, 1, &inputs[1], 1, NULL));
  HOLDS(inputs[1], (float)successes + 2);
  release_arrays(inputs, 2);
  tolva_state_release(shared);
  tolva_model_release(model);
}

int main(void) {
  RUN(test_threads_share_a_model_and_its_inputs);
  RUN(test_threads_copy_one_state_and_lose_no_run_if_they_share_it);
  return check_report();
}
