// States: their life, and reading, assigning and cutting their values. state_run.c runs them.
#include "api/state.h"

#include <string.h>

#include "api/binding.h"
#include "api/invocation.h"

enum { CHANGING = -1 };

static tv_status refuse_sharing(void) {
  return tv_fail(TV_RUN_ERROR, "the state is in the middle of a run; give each thread its own copy");
}

tv_status tv_api_state_take(tolva_state *state) {
  TV_REQUIRE(state);
  return atomic_compare_exchange_strong(&state->users, &(int){0}, CHANGING) ? TV_OK : refuse_sharing();
}

void tv_api_state_give_back(tolva_state *state, tv_state *next) {
  if (next) {
    tv_state_release(state->values);
    state->values = next;
    atomic_store_explicit(&state->length, tv_state_length(next), memory_order_relaxed);
  }
  atomic_store(&state->users, 0);
}

tv_status tv_api_state_check_model(const tv_pairing *pairing, const tolva_model *model) {
  return model->family == pairing->family ? TV_OK
                                          : tv_fail(TV_INPUT_ERROR, "the state was made for another model");
}

// Readers count themselves in a state that is otherwise constant to them.
static atomic_int *users_of(const tolva_state *state) {
  return (atomic_int *)&state->users;
}

static tv_status begin_reading(const tolva_state *state) {
  TV_REQUIRE(state);
  for (int users = atomic_load(users_of(state)); users != CHANGING;) {
    if (atomic_compare_exchange_weak(users_of(state), &users, users + 1)) {
      return TV_OK;
    }
  }
  return refuse_sharing();
}

static void end_reading(const tolva_state *state) {
  atomic_fetch_sub(users_of(state), 1);
}

// Takes over the values, also on failure.
static tv_status wrap(tv_pairing *pairing, tv_state *values, tolva_state **out_state) {
  *out_state = tv_allocate(1, sizeof **out_state);
  if (!*out_state) {
    tv_state_release(values);
    return tv_out_of_memory();
  }
  (*out_state)->pairing = tv_pairing_retain(pairing);
  (*out_state)->values = values;
  atomic_init(&(*out_state)->length, tv_state_length(values));
  return TV_OK;
}

typedef struct creation {
  const tolva_model *model;
  tolva_state_options options;
  tv_pairing *pairing;
} creation;

static tv_status create_pairing(void *context) {
  creation *job = context;
  return tv_pairing_create(job->model, job->options.carries, job->options.carry_count, &job->pairing);
}

tolva_error *tolva_state_create(const tolva_model *model, const tolva_state_options *options,
                                tolva_state **out_state) {
  TV_REQUIRE_OUT(out_state);
  TV_REQUIRE(model);
  creation job = {.model = model};
  TV_TRY(tv_api_read_options(options, &job.options, sizeof job.options));
  TV_TRY(job.options.carries || job.options.carry_count == 0 ? TV_OK : tv_api_null("carries"));
  TV_TRY(tv_on_large_stack(create_pairing, &job));
  tv_status status = wrap(job.pairing, tv_state_retain(job.pairing->blank), out_state);
  tv_pairing_release(job.pairing);
  return status;
}

tolva_error *tolva_state_copy(const tolva_state *state, tolva_state **out_state) {
  TV_REQUIRE_OUT(out_state);
  TV_TRY(begin_reading(state));
  tv_state *values = NULL;
  tv_status status = tv_state_copy(state->values, &values);
  end_reading(state);
  return status ? status : wrap(state->pairing, values, out_state);
}

tv_status tv_api_state_snapshot(const tolva_state *state, tolva_state **out_state) {
  TV_TRY(begin_reading(state));
  tv_state *values = tv_state_retain(state->values);
  end_reading(state);
  return wrap(state->pairing, values, out_state);
}

void tolva_state_release(tolva_state *state) {
  if (state) {
    tv_state_release(state->values);
    tv_pairing_release(state->pairing);
    tv_free(state);
  }
}

size_t tolva_state_carry_count(const tolva_state *state) {
  return state ? state->pairing->count : 0;
}

const tolva_carry *tolva_state_carry(const tolva_state *state, size_t index) {
  return index < tolva_state_carry_count(state) ? &state->pairing->pairs[index].names : NULL;
}

static tv_status find_pair(const tv_pairing *pairing, const char *name, size_t *out_pair) {
  TV_REQUIRE(name);
  for (*out_pair = 0; *out_pair < pairing->count; ++*out_pair) {
    const tolva_carry *names = &pairing->pairs[*out_pair].names;
    if (strcmp(name, names->input) == 0 || strcmp(name, names->output) == 0) {
      return TV_OK;
    }
  }
  tv_name_list inputs = {0};
  tv_suggestion nearest = {.wanted = name};
  for (size_t pair = 0; pair < pairing->count; pair++) {
    tv_name_list_add(&inputs, pairing->pairs[pair].names.input);
    tv_suggestion_offer(&nearest, pairing->pairs[pair].names.input);
  }
  return tv_fail(TV_INPUT_ERROR, "the state has no value '%s'; it carries %s%s", name,
                 tv_name_list_phrase(&inputs, "input").text, tv_suggestion_phrase(&nearest).text);
}

static tv_status copy_value(const tolva_state *state, const char *name, tv_tensor *out_value) {
  size_t index = 0;
  TV_TRY(find_pair(state->pairing, name, &index));
  const tv_pair *pair = &state->pairing->pairs[index];
  const tv_tensor *value = &state->values->items[index].value;
  return value->data ? tv_tensor_clone(value, NULL, out_value)
                     : tv_pair_zeros(pair, &pair->first_shape, out_value);
}

tolva_error *tolva_state_get(const tolva_state *state, const char *name, tolva_array **out_array) {
  TV_REQUIRE_OUT(out_array);
  TV_TRY(begin_reading(state));
  tv_tensor value;
  tv_status status = copy_value(state, name, &value);
  end_reading(state);
  return status ? status : tv_api_array(&value, out_array);
}

static tv_status assign(const tolva_state *state, const tolva_model *model, const char *name,
                        const tolva_array *array, tv_state **out_next) {
  TV_REQUIRE(model);
  TV_REQUIRE(array);
  TV_TRY(tv_api_state_check_model(state->pairing, model));
  size_t index = 0;
  TV_TRY(find_pair(state->pairing, name, &index));
  const tv_value *input = model->main->graph->inputs.items[state->pairing->links[index].input];
  tv_tensor value = {0};
  tv_status status = tv_api_feed(input, array, &value);
  status = status ? status : tv_state_assign(state->values, index, &value, out_next);
  tv_tensor_release(&value);
  return status;
}

tolva_error *tolva_state_set(tolva_state *state, const tolva_model *model, const char *name,
                             const tolva_array *array) {
  TV_TRY(tv_api_state_take(state));
  tv_state *next = NULL;
  tv_status status = assign(state, model, name, array, &next);
  tv_api_state_give_back(state, next);
  return status;
}

tv_status tv_api_state_save(const tolva_state *state, size_t index, tv_carried *out_saved) {
  TV_TRY(begin_reading(state));
  const tv_carried *item = &state->values->items[index];
  *out_saved = *item;
  out_saved->value = (tv_tensor){0};
  tv_status status = item->value.data ? tv_tensor_clone(&item->value, NULL, &out_saved->value) : TV_OK;
  end_reading(state);
  return status;
}

tv_status tv_api_state_restore(tolva_state *state, size_t index, const tv_carried *saved) {
  const int lowest_axis = saved->is_cache ? 0 : TV_NO_AXIS;
  if (index >= state->pairing->count || saved->axis < lowest_axis || saved->axis >= TV_MAX_RANK ||
      (saved->value.data && saved->value.dtype != state->pairing->pairs[index].dtype)) {
    return tv_fail(TV_INPUT_ERROR, "the saved state does not fit its model");
  }
  TV_TRY(tv_api_state_take(state));
  tv_state *next = NULL;
  tv_status status = tv_state_restore(state->values, index, saved, &next);
  tv_api_state_give_back(state, next);
  return status;
}

int64_t tolva_state_length(const tolva_state *state) {
  return state ? atomic_load_explicit(&state->length, memory_order_relaxed) : 0;
}

tolva_error *tolva_state_truncate(tolva_state *state, int64_t length) {
  TV_TRY(tv_api_state_take(state));
  tv_state *next = NULL;
  int culprit = -1;
  tv_status status = tv_state_truncate(state->values, length, &culprit, &next);
  tv_api_state_give_back(state, next);
  return culprit < 0
             ? status
             : tv_status_context(status, "carried value '%s'", state->pairing->pairs[culprit].names.input);
}

tolva_error *tolva_state_reset(tolva_state *state) {
  TV_TRY(tv_api_state_take(state));
  tv_api_state_give_back(state, tv_state_retain(state->pairing->blank));
  return TV_OK;
}
