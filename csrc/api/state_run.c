// A run with a state, or its profile: the stages of run.c, with the carried values put in and taken out.
#include <string.h>

#include "api/binding.h"
#include "api/invocation.h"
#include "api/state.h"
#include "api/step.h"

// A carried output that the caller asked for. The state takes it over, so the caller gets a copy.
typedef struct shown_pair {
  size_t pair;
  tv_tensor destination;  // Without data, unless the caller gave an array to write into.
} shown_pair;

typedef struct stateful_call {
  const tv_pairing *pairing;
  const tv_state *values;
  const tv_state_link *links;  // In the call's variant.
  const size_t *places;        // Of the caller's outputs, among that variant's.
  shown_pair *shown;
  size_t shown_count;
  tv_state *next;
  tv_invocation call;
} stateful_call;

static size_t index_of(const char *name, const char *const *names, size_t count) {
  size_t index = 0;
  while (index < count && strcmp(names[index], name) != 0) {
    index++;
  }
  return index;
}

static tv_status choose_usual(stateful_call *job, size_t output_count) {
  const tv_pairing *pairing = job->pairing;
  if (output_count != pairing->output_count) {
    tv_name_list names = {0};
    for (size_t index = 0; index < pairing->output_count; index++) {
      tv_name_list_add(&names, job->call.model->outputs[pairing->outputs[index]].name);
    }
    return tv_fail(TV_INPUT_ERROR,
                   "besides what is carried, the model gives %s, but there is room for %zu; output_names can "
                   "choose some",
                   tv_name_list_phrase(&names, "output").text, output_count);
  }
  job->places = pairing->outputs;
  return tv_invocation_choose(&job->call, NULL, 0, pairing->is_carried);
}

// Whether the names are of the model's own outputs, each once, and leave out only carried ones. Then nothing
// has to be compiled for them.
static bool find_own_outputs(const stateful_call *job, const char *const *names, size_t count,
                             size_t *out_places) {
  const tolva_model *model = job->call.model;
  for (size_t index = 0; index < count; index++) {
    const tolva_port *port = tolva_model_output_named(model, names[index]);
    if (!port || index_of(names[index], names, index) < index) {
      return false;
    }
    out_places[index] = port->index;
  }
  for (size_t index = 0; index < job->pairing->output_count; index++) {
    if (index_of(model->outputs[job->pairing->outputs[index]].name, names, count) == count) {
      return false;
    }
  }
  return true;
}

// Unless the model's own outputs serve, the variant has the named ones, and then the other carried ones.
static tv_status choose_named(stateful_call *job, const char *const *names, size_t count,
                              tv_state_link *links) {
  const tv_pairing *pairing = job->pairing;
  TV_TRY(tv_api_check_names("output_names", names, count));
  size_t *places = TV_REGION_NEW(&job->call.region, size_t, count);
  const char **all = TV_REGION_NEW(&job->call.region, const char *, count + pairing->count);
  if (!places || !all) {
    return tv_out_of_memory();
  }
  job->places = places;
  if (find_own_outputs(job, names, count, places)) {
    return tv_invocation_choose(&job->call, NULL, 0, pairing->is_carried);
  }
  size_t total = 0;
  for (; total < count; total++) {
    all[total] = names[total];
    places[total] = total;
  }
  for (size_t pair = 0; pair < pairing->count; pair++) {
    const char *name = pairing->pairs[pair].names.output;
    size_t place = index_of(name, names, count);
    place = place < count ? place : total++;
    all[place] = name;
    links[pair].output = (int)place;
  }
  return tv_invocation_choose(&job->call, all, total, pairing->is_carried);
}

// Another variant may have more inputs than the main one, or fewer, but it has all that are carried. They
// mostly come in order, so each search goes on from where the last one ended.
static void find_carried_inputs(const stateful_call *job, tv_state_link *links) {
  const tv_graph *graph = job->call.variant->graph;
  for (size_t pair = 0, place = 0; pair < job->pairing->count; pair++) {
    while (strcmp(graph->inputs.items[place]->name, job->pairing->pairs[pair].names.input) != 0) {
      place = place + 1 < graph->inputs.count ? place + 1 : 0;
    }
    links[pair].input = (int)place;
  }
}

static tv_status choose(stateful_call *job, size_t output_count) {
  tv_invocation *call = &job->call;
  const char *const *names = call->options.output_names;
  tv_state_link *links =
      tv_region_copy(&call->region, job->pairing->links, job->pairing->count, sizeof *links);
  if (!links) {
    return tv_out_of_memory();
  }
  job->links = links;
  TV_TRY(names ? choose_named(job, names, output_count, links) : choose_usual(job, output_count));
  if (call->variant != call->model->main) {
    find_carried_inputs(job, links);
  }
  return TV_OK;
}

static tv_status feed_first_values(stateful_call *job) {
  const tv_invocation *call = &job->call;
  for (size_t pair = 0; pair < job->pairing->count; pair++) {
    const int place = job->links[pair].input;
    if (!job->values->items[pair].value.data && !call->inputs[place].data) {
      const tolva_shape shape = tv_pair_first_shape(job->pairing, call->model, pair, call->given);
      TV_TRY(tv_pair_zeros(&job->pairing->pairs[pair], &shape, &call->inputs[place]));
      TV_TRY(tv_input_check(call->variant->graph->inputs.items[place], &call->inputs[place]));
    }
  }
  return TV_OK;
}

// Keeps the engine from writing a carried value into the caller's memory.
static tv_status set_aside_shown(stateful_call *job, size_t output_count) {
  job->shown = TV_REGION_NEW(&job->call.region, shown_pair, output_count);
  if (!job->shown) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < output_count; index++) {
    tv_tensor *output = &job->call.outputs[job->places[index]];
    for (size_t pair = 0; pair < job->pairing->count; pair++) {
      if ((size_t)job->links[pair].output == job->places[index]) {
        job->shown[job->shown_count++] = (shown_pair){pair, *output};
        *output = (tv_tensor){0};
      }
    }
  }
  return TV_OK;
}

static tv_status copy_shown(const stateful_call *job, const shown_pair *shown) {
  const tv_tensor *value = &job->next->items[shown->pair].value;
  const tv_tensor *destination = &shown->destination;
  if (!destination->data) {
    return tv_tensor_clone(value, NULL, &job->call.outputs[job->links[shown->pair].output]);
  }
  if (destination->dtype != value->dtype || !tv_tensor_same_shape(destination, value)) {
    return tv_fail(TV_INPUT_ERROR, "output '%s' is %s, but the array for it is %s",
                   job->pairing->pairs[shown->pair].names.output, tv_tensor_phrase(value).text,
                   tv_tensor_phrase(destination).text);
  }
  tv_tensor_copy(value, destination, NULL);
  return TV_OK;
}

static tv_status run_program(void *context) {
  stateful_call *job = context;
  tv_invocation *call = &job->call;
  TV_TRY(tv_state_run(job->values, call->variant, job->links, &call->session.run, call->inputs, call->outputs,
                      &job->next));
  for (size_t index = 0; index < job->shown_count; index++) {
    TV_TRY(copy_shown(job, &job->shown[index]));
  }
  return TV_OK;
}

typedef struct request {
  tolva_state *state;
  tv_run_request run;
} request;

static tv_status prepare(stateful_call *job, const tv_run_request *asked) {
  tv_invocation *call = &job->call;
  TV_TRY(tv_invocation_begin(call, asked->model, asked->options));
  TV_TRY(tv_api_state_check_model(job->pairing, call->model));
  TV_TRY(tv_invocation_match(call, job->pairing->inputs, asked->inputs, asked->input_count));
  TV_TRY(choose(job, asked->output_count));
  return feed_first_values(job);
}

static tv_status run_stages(stateful_call *job, const tv_run_request *asked) {
  tv_invocation *call = &job->call;
  TV_TRY(prepare(job, asked));
  TV_TRY(tv_invocation_aim(call, asked->outputs, job->places, asked->output_count));
  TV_TRY(call->options.output_names ? set_aside_shown(job, asked->output_count) : TV_OK);
  return tv_invocation_compute(call, run_program, job);
}

static tv_status run(void *context) {
  const request *asked = context;
  TV_TRY(tv_api_state_take(asked->state));
  stateful_call job;  // Not zeroed, for the sake of the invocation's buffer.
  job.pairing = asked->state->pairing;
  job.values = asked->state->values;
  job.shown_count = 0;
  job.next = NULL;
  tv_status status = tv_invocation_end(&job.call, run_stages(&job, &asked->run));
  if (status) {
    tv_state_release(job.next);
  }
  tv_api_state_give_back(asked->state, status ? NULL : job.next);
  return status;
}

tolva_error *tolva_state_run(tolva_state *state, tolva_model *model, tolva_array *const *inputs,
                             size_t input_count, tolva_array **outputs, size_t output_count,
                             const tolva_run_options *options) {
  return tv_on_large_stack(run,
                           &(request){state, {model, inputs, input_count, outputs, output_count, options}});
}

typedef struct profiling {
  request asked;
  int runs;
  tv_profile *profile;
  tolva_plan **out_steps;
} profiling;

typedef struct profiled_call {
  stateful_call stateful;
  const profiling *job;
} profiled_call;

static tv_status profile_program(void *context) {
  stateful_call *stateful = &((profiled_call *)context)->stateful;
  const profiling *job = ((profiled_call *)context)->job;
  tv_invocation *call = &stateful->call;
  job->profile->weights = call->variant->model->options.weights;
  TV_TRY(tv_state_profile(stateful->values, call->variant, stateful->links, &call->session.run, call->inputs,
                          call->outputs, job->runs, job->profile));
  return tv_api_profiled_steps(job->profile, job->out_steps);
}

static tv_status run_profiled(void *context) {
  const profiling *job = context;
  tolva_state *state = job->asked.state;
  TV_TRY(tv_api_state_take(state));  // The runs write past the ends of its caches.
  profiled_call profiled = {{.pairing = state->pairing, .values = state->values}, job};
  tv_invocation *call = &profiled.stateful.call;
  tv_status status = prepare(&profiled.stateful, &job->asked.run);
  status = status ? status : tv_invocation_compute(call, profile_program, &profiled);
  status = tv_invocation_end(call, status);
  tv_api_state_give_back(state, NULL);
  return status;
}

tv_status tv_api_state_profile(tolva_state *state, tolva_model *model, tolva_array *const *inputs,
                               size_t input_count, const tolva_run_options *options, int runs,
                               tv_profile *profile, tolva_plan **out_steps) {
  const request asked = {state, {model, inputs, input_count, NULL, state->pairing->output_count, options}};
  return tv_on_large_stack(run_profiled, &(profiling){asked, runs, profile, out_steps});
}
