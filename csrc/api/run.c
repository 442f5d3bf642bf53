// Running a model, and profiling it.
#include "api/binding.h"
#include "api/invocation.h"
#include "api/step.h"

static tv_status check_output_count(const tolva_model *model, size_t count) {
  if (count == tolva_model_output_count(model)) {
    return TV_OK;
  }
  return tv_fail(TV_INPUT_ERROR,
                 "the model gives %s, but there is room for %zu; output_names can choose some",
                 tv_ports_phrase(model->outputs, tolva_model_output_count(model), "output").text, count);
}

static tv_status prepare(tv_invocation *call, const tv_run_request *asked) {
  TV_TRY(tv_invocation_begin(call, asked->model, asked->options));
  const char *const *output_names = call->options.output_names;
  TV_TRY(output_names ? TV_OK : check_output_count(asked->model, asked->output_count));
  TV_TRY(tv_invocation_match(call, asked->model->declaration.ports, asked->inputs, asked->input_count));
  return tv_invocation_choose(call, output_names, asked->output_count, NULL);
}

static tv_status run_program(void *context) {
  tv_invocation *call = context;
  return tv_program_run(call->variant->program, &call->session.run, call->inputs, call->outputs);
}

static tv_status run(void *context) {
  const tv_run_request *asked = context;
  tv_invocation call;
  tv_status status = prepare(&call, asked);
  status = status ? status : tv_invocation_aim(&call, asked->outputs, NULL, asked->output_count);
  status = status ? status : tv_invocation_compute(&call, run_program, &call);
  return tv_invocation_end(&call, status);
}

tolva_error *tolva_model_run(tolva_model *model, tolva_array *const *inputs, size_t input_count,
                             tolva_array **outputs, size_t output_count, const tolva_run_options *options) {
  return tv_on_large_stack(run,
                           &(tv_run_request){model, inputs, input_count, outputs, output_count, options});
}

typedef struct profiling {
  tv_run_request asked;
  int runs;
  tv_profile *profile;
  tolva_plan **out_steps;
} profiling;

typedef struct profiled_call {
  tv_invocation call;
  profiling *job;
} profiled_call;

static tv_status profile_program(void *context) {
  tv_invocation *call = &((profiled_call *)context)->call;
  profiling *job = ((profiled_call *)context)->job;
  tv_profile *profile = job->profile;
  profile->weights = call->variant->model->options.weights;
  TV_TRY(tv_program_profile(call->variant->program, &call->session.run, call->inputs, job->runs, profile));
  return tv_api_profiled_steps(profile, job->out_steps);
}

static tv_status run_profiled(void *context) {
  profiled_call profiled = {.job = context};
  tv_status status = prepare(&profiled.call, &profiled.job->asked);
  status = status ? status : tv_invocation_compute(&profiled.call, profile_program, &profiled);
  return tv_invocation_end(&profiled.call, status);
}

tv_status tv_api_profile(tolva_model *model, tolva_array *const *inputs, size_t input_count,
                         const tolva_run_options *options, int runs, tv_profile *profile,
                         tolva_plan **out_steps) {
  const tv_run_request asked = {model, inputs, input_count, NULL, tolva_model_output_count(model), options};
  return tv_on_large_stack(run_profiled, &(profiling){asked, runs, profile, out_steps});
}
