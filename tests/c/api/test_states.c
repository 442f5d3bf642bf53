// States. tests/runtime/test_state.py has the many kinds of cache; this has what only C can get wrong.
#include "api/support.h"

#define OPTIONS(...) SIZED(tolva_run_options, __VA_ARGS__)
#define PAST "past_key_values.0.key"
#define PRESENT "present.0.key"
#define CARRIES(state, name, ...)                         \
  do {                                                    \
    tolva_array *carried = NULL;                          \
    SUCCEEDS(tolva_state_get((state), (name), &carried)); \
    HOLDS(carried, __VA_ARGS__);                          \
    tolva_array_release(carried);                         \
  } while (0)

static tolva_model *decoder;

static tolva_state *create(void) {
  tolva_state *state = NULL;
  SUCCEEDS(tolva_state_create(decoder, NULL, &state));
  return state;
}

// Appends the number, and gives the total.
static float append(tolva_state *state, tolva_model *model, float number) {
  tolva_array *arrays[2] = {FLOATS(SHAPE(1, 1), number)};
  const bool ran = SUCCEEDS(tolva_state_run(state, model, &arrays[0], 1, &arrays[1], 1, NULL));
  const float total = ran ? *(const float *)tolva_array_data(arrays[1]) : NAN;
  release_arrays(arrays, 2);
  return total;
}

static tolva_shape carried_shape(const tolva_state *state, const char *name) {
  tolva_array *value = NULL;
  SUCCEEDS(tolva_state_get(state, name, &value));
  const tolva_shape shape = tolva_array_shape(value);
  tolva_array_release(value);
  return shape;
}

static void test_the_usual_names_are_paired_and_the_cache_grows_from_nothing(void) {
  tolva_state *state = create();
  CHECK(tolva_state_carry_count(state) == 1 && !tolva_state_carry(state, 1));
  CHECK_TEXT(tolva_state_carry(state, 0)->output, PRESENT);
  CHECK_TEXT(tolva_state_carry(state, 0)->input, PAST);
  CHECK(same_shape(carried_shape(state, PAST), SHAPE(1, 0)));
  for (int count = 1; count <= 300; count++) {
    CHECK_EQUAL(append(state, decoder, (float)count), count * (count + 1) / 2);
  }
  CHECK(same_shape(carried_shape(state, PRESENT), SHAPE(1, 300)));
  tolva_state_release(state);
}

static void test_copies_go_their_own_ways_and_truncating_goes_back(void) {
  tolva_state *state = create();
  tolva_state *beam = NULL;
  append(state, decoder, 1);
  append(state, decoder, 2);
  SUCCEEDS(tolva_state_copy(state, &beam));
  FAILS(tolva_state_truncate(state, 3), INPUT, "has length 2");
  FAILS(tolva_state_truncate(state, -1), INPUT, "has length 2");
  SUCCEEDS(tolva_state_truncate(state, 1));
  CHECK_EQUAL(append(state, decoder, 10), 11);
  SUCCEEDS(tolva_state_reset(state));
  CHECK_EQUAL(append(state, decoder, 5), 5);
  tolva_state_release(state);
  CHECK_EQUAL(append(beam, decoder, 3), 6);
  CARRIES(beam, PAST, 1, 2, 3);
  tolva_state_release(beam);
}

static void test_the_length_follows_runs_copies_and_truncations(void) {
  tolva_state *state = create();
  tolva_state *beam = NULL;
  CHECK_EQUAL(tolva_state_length(state), 0);
  append(state, decoder, 1);
  append(state, decoder, 2);
  SUCCEEDS(tolva_state_copy(state, &beam));
  SUCCEEDS(tolva_state_truncate(state, 1));
  CHECK(tolva_state_length(state) == 1 && tolva_state_length(beam) == 2);
  SUCCEEDS(tolva_state_reset(state));
  CHECK(tolva_state_length(state) == 0 && tolva_state_length(NULL) == 0);
  tolva_state_release(state);
  tolva_state_release(beam);
}

static void test_a_value_that_is_set_is_checked_and_copied(void) {
  tolva_state *state = create();
  tolva_model *other = load(NULL, decoder_file(), NULL);
  float past[] = {5, 6, 7};
  tolva_array *arrays[3] = {wrap_floats(SHAPE(1, 3), past, 3), FLOATS(SHAPE(3), 1, 2, 3)};
  SUCCEEDS(tolva_array_of_strings(&SHAPE(1, 1), NAMES("a"), NULL, 1, &arrays[2]));
  append(state, decoder, 1);
  SUCCEEDS(tolva_state_set(state, decoder, PRESENT, arrays[0]));
  past[0] = 0;
  FAILS(tolva_state_set(state, decoder, PAST, arrays[1]), INPUT, "expected rank 2");
  FAILS(tolva_state_set(state, decoder, PAST, arrays[2]), INPUT, "expected float32");
  FAILS(tolva_state_set(state, decoder, "new", arrays[0]), INPUT, "has no value 'new'");
  FAILS(tolva_state_set(state, other, PAST, arrays[0]), INPUT, "another model");
  FAILS(tolva_state_set(NULL, decoder, PAST, arrays[0]), INPUT, "'state' is NULL");
  FAILS(tolva_state_set(state, NULL, PAST, arrays[0]), INPUT, "'model' is NULL");
  FAILS(tolva_state_set(state, decoder, NULL, arrays[0]), INPUT, "'name' is NULL");
  FAILS(tolva_state_set(state, decoder, PAST, NULL), INPUT, "'array' is NULL");
  CHECK_EQUAL(tolva_state_length(state), 3);
  SUCCEEDS(tolva_state_truncate(state, 2));
  CHECK_EQUAL(append(state, decoder, 10), 21);
  CHECK_EQUAL(past[2], 7);
  release_arrays(arrays, 3);
  tolva_model_release(other);
  tolva_state_release(state);
}

static void test_by_name_a_carried_value_is_given_and_asked_for(void) {
  tolva_state *state = create();
  float past[] = {5, 6};
  tolva_array *inputs[] = {FLOATS(SHAPE(1, 1), 7), wrap_floats(SHAPE(1, 2), past, 2), FLOATS(SHAPE(1), 2)};
  tolva_array *outputs[3] = {NULL};
  SUCCEEDS(tolva_state_run(
      state, decoder, inputs, 3, outputs, 2,
      OPTIONS(.input_names = NAMES("new", PAST, "gain"), .output_names = NAMES("total", PRESENT))));
  HOLDS(outputs[0], 36);
  HOLDS(outputs[1], 5, 6, 7);
  // The state keeps neither the caller's input nor the caller's output.
  past[0] = *(float *)tolva_array_data(outputs[1]) = 0;
  release_arrays(outputs, 2);
  SUCCEEDS(tolva_state_run(state, decoder, inputs, 1, outputs, 3,
                           OPTIONS(.output_names = NAMES(PRESENT, "sum", PRESENT))));
  HOLDS(outputs[0], 5, 6, 7, 7);
  HOLDS(outputs[1], 25);
  HOLDS(outputs[2], 5, 6, 7, 7);
  release_arrays(outputs, 3);
  SUCCEEDS(tolva_state_run(state, decoder, inputs, 1, NULL, 0, OPTIONS(.output_names = NAMES(NULL))));
  CARRIES(state, PAST, 5, 6, 7, 7, 7);
  release_arrays(inputs, 3);
  tolva_state_release(state);
}

static void test_a_carried_output_is_written_into_an_array_that_fits(void) {
  tolva_state *state = create();
  append(state, decoder, 1);
  tolva_array *arrays[] = {FLOATS(SHAPE(1, 1), 2), FLOATS(SHAPE(1, 2), 0, 0)};
  const tolva_run_options *options = OPTIONS(.output_names = NAMES(PRESENT));
  SUCCEEDS(tolva_state_run(state, decoder, &arrays[0], 1, &arrays[1], 1, options));
  HOLDS(arrays[1], 1, 2);
  FAILS(tolva_state_run(state, decoder, &arrays[0], 1, &arrays[1], 1, options), INPUT, "float32 (1, 3)");
  *(float *)tolva_array_data(arrays[1]) = 9;
  CARRIES(state, PAST, 1, 2);
  release_arrays(arrays, 2);
  tolva_state_release(state);
}

static bool meddle_and_stop(void *state, const tolva_step *step) {
  tolva_state *copy = NULL;
  tolva_array *value = NULL;
  FAILS(tolva_state_run(state, decoder, NULL, 0, &value, 1, NULL), RUN, "middle of a run");
  FAILS(tolva_state_copy(state, &copy), RUN, "middle of a run");
  FAILS(tolva_state_get(state, PAST, &value), RUN, "middle of a run");
  FAILS(tolva_state_truncate(state, 0), RUN, "middle of a run");
  FAILS(tolva_state_set(state, decoder, PAST, value), RUN, "middle of a run");
  CHECK_EQUAL(tolva_state_length(state), 1);
  FAILS(tolva_state_reset(state), RUN, "middle of a run");
  return strcmp(step->type, "ReduceSum") != 0;
}

static void test_a_failed_run_leaves_the_state_as_it_was(void) {
  tolva_state *state = create();
  tolva_array *arrays[3] = {FLOATS(SHAPE(1, 1), 9), FLOATS(SHAPE(2, 1), 9, 9)};
  append(state, decoder, 1);
  FAILS(tolva_state_run(state, decoder, arrays, 1, &arrays[2], 1,
                        OPTIONS(.after = meddle_and_stop, .user = state)),
        STOPPED, "ReduceSum");
  FAILS(tolva_state_run(state, decoder, &arrays[1], 1, &arrays[2], 1, NULL), SHAPE, "Concat");
  FAILS(tolva_state_run(state, decoder, arrays, 2, &arrays[2], 1, NULL), INPUT, "takes 1 input ('new')");
  FAILS(tolva_state_run(state, decoder, arrays, 1, &arrays[2], 0, NULL), INPUT, "1 output ('total')");
  FAILS(tolva_state_run(state, decoder, arrays, 1, &arrays[2], 1, OPTIONS(.output_names = NAMES(NULL))),
        INPUT, "NULL");
  FAILS(tolva_state_run(state, NULL, arrays, 1, &arrays[2], 1, NULL), INPUT, "'model' is NULL");
  CHECK_EQUAL(append(state, decoder, 2), 3);
  release_arrays(arrays, 3);
  tolva_state_release(state);
}

static void test_a_state_serves_its_model_and_those_resized_from_it(void) {
  tolva_model *first = load(NULL, decoder_file(), NULL);
  tolva_model *resized = NULL;
  tolva_state *state = NULL;
  SUCCEEDS(tolva_state_create(first, NULL, &state));
  append(state, first, 1);
  SUCCEEDS(
      tolva_model_resize(first, SIZED(tolva_input_shape, .name = "new", .shape = SHAPE(1, 1)), 1, &resized));
  tolva_model_release(first);
  CHECK_EQUAL(append(state, resized, 2), 3);
  tolva_model_release(resized);
  FAILS(tolva_state_run(state, decoder, NULL, 0, NULL, 0, NULL), INPUT, "another model");
  CARRIES(state, PAST, 1, 2);
  tolva_state_release(state);
}

static void test_a_recurrent_value_starts_as_zeros_sized_by_the_inputs(void) {
  message graph = {0};
  add_input(&graph, "x", tensor_type(TOLVA_FLOAT32, "rows columns"));
  add_input(&graph, "hidden", tensor_type(TOLVA_FLOAT32, "unnamed columns"));
  add_input(&graph, "label", tensor_type(TOLVA_TEXT, "columns"));
  add_node(&graph, "next", "Add", "hidden x", NULL, 0);
  add_output(&graph, "next");
  add_output(&graph, "label");
  tolva_model *model = load(NULL, model_of(graph), NULL);
  tolva_state *state = NULL;
  FAILS(tolva_state_create(model, NULL, &state), INPUT, "say what to carry");
  const tolva_carry carries[] = {{.output = "next", .input = "hidden"},
                                 {.output = "label", .input = "label"}};
  SUCCEEDS(
      tolva_state_create(model, SIZED(tolva_state_options, .carries = carries, .carry_count = 2), &state));
  tolva_array *arrays[2] = {FLOATS(SHAPE(2, 3), 1, 2, 3, 4, 5, 6)};
  SUCCEEDS(tolva_state_run(state, model, arrays, 1, NULL, 0, NULL));
  SUCCEEDS(tolva_state_run(state, model, arrays, 1, NULL, 0, NULL));
  CARRIES(state, "hidden", 2, 4, 6, 8, 10, 12);
  SUCCEEDS(tolva_state_get(state, "label", &arrays[1]));
  CHECK_TEXT(tolva_array_string(arrays[1], 2, NULL), "");
  FAILS(tolva_state_truncate(state, 0), INPUT, "nothing in this state grows");
  release_arrays(arrays, 2);
  tolva_state_release(state);
  tolva_model_release(model);
}

static void test_wrong_pairs_and_arguments_are_explained(void) {
  tolva_state *state = NULL;
  tolva_array *value = NULL;
#define CREATE(...)                                                                            \
  tolva_state_create(decoder,                                                                  \
                     SIZED(tolva_state_options, .carries = (const tolva_carry[]){__VA_ARGS__}, \
                           .carry_count = COUNT_OF(tolva_carry, __VA_ARGS__)),                 \
                     &state)
  FAILS(CREATE({PAST, PRESENT}), INPUT, "from outputs to inputs");
  FAILS(CREATE({"totla", PAST}), INPUT, "did you mean 'total'");
  FAILS(CREATE({PRESENT, "past"}), INPUT, "did you mean '" PAST "'");
  FAILS(CREATE({"total", "gain"}), INPUT, "has a default");
  FAILS(CREATE({PRESENT, PAST}, {"total", PAST}), INPUT, "two outputs");
  FAILS(CREATE({PRESENT, PAST}, {PRESENT, "new"}), INPUT, "two inputs");
  FAILS(CREATE({PRESENT, NULL}), INPUT, "NULL");
#undef CREATE
  FAILS(tolva_state_create(decoder, SIZED(tolva_state_options, .carry_count = 1), &state), INPUT,
        "'carries' is NULL");
  FAILS(tolva_state_create(decoder, &(tolva_state_options){0}, &state), CONFIG, "sizeof");
  FAILS(tolva_state_create(NULL, NULL, &state), INPUT, "'model' is NULL");
  FAILS(tolva_state_create(decoder, NULL, NULL), INPUT, "'out_state' is NULL");
  FAILS(tolva_state_run(NULL, decoder, NULL, 0, NULL, 0, NULL), INPUT, "'state' is NULL");
  FAILS(tolva_state_copy(NULL, &state), INPUT, "'state' is NULL");
  FAILS(tolva_state_get(NULL, PAST, &value), INPUT, "'state' is NULL");
  FAILS(tolva_state_truncate(NULL, 0), INPUT, "'state' is NULL");
  FAILS(tolva_state_reset(NULL), INPUT, "'state' is NULL");
  state = create();
  FAILS(tolva_state_get(state, "past", &value), INPUT, "did you mean '" PAST "'");
  FAILS(tolva_state_get(state, NULL, &value), INPUT, "'name' is NULL");
  tolva_state_release(state);
}

int main(void) {
  decoder = load(NULL, decoder_file(), NULL);
  RUN(test_the_usual_names_are_paired_and_the_cache_grows_from_nothing);
  RUN(test_copies_go_their_own_ways_and_truncating_goes_back);
  RUN(test_the_length_follows_runs_copies_and_truncations);
  RUN(test_a_value_that_is_set_is_checked_and_copied);
  RUN(test_by_name_a_carried_value_is_given_and_asked_for);
  RUN(test_a_carried_output_is_written_into_an_array_that_fits);
  RUN(test_a_failed_run_leaves_the_state_as_it_was);
  RUN(test_a_state_serves_its_model_and_those_resized_from_it);
  RUN(test_a_recurrent_value_starts_as_zeros_sized_by_the_inputs);
  RUN(test_wrong_pairs_and_arguments_are_explained);
  tolva_model_release(decoder);
  return check_report();
}
