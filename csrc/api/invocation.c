// An invocation's life, and its computing. invocation_inputs.c and invocation_outputs.c have the stages that
// check its values.
#include "api/invocation.h"

#include <math.h>

#include "api/hooks.h"
#include "api/step.h"
#include "base/clock.h"

// A question in the middle of a parallel loop holds up the workers, so it waits this long for the loop's end.
#define SECONDS_OF_GRACE 0.01

tv_status tv_invocation_begin(tv_invocation *call, tolva_model *model, const tolva_run_options *options) {
  call->model = model;
  call->variant = NULL;
  call->inputs = NULL;
  call->target_count = 0;
  call->region = tv_region_over(call->buffer, sizeof call->buffer);
  TV_REQUIRE(model);
  TV_TRY(tv_api_read_options(options, &call->options, sizeof call->options));
  if (isnan(call->options.timeout)) {
    return tv_fail(TV_INPUT_ERROR, "the timeout is not a number");
  }
  return TV_OK;
}

static tv_status ask_to_keep_going(void *context) {
  const tolva_run_options *options = context;
  return options->keep_going(options->user) ? TV_OK : tv_fail(TV_STOPPED, "the run was told to terminate");
}

static tv_status poll(void *context) {
  tv_invocation *call = context;
  tv_team *team = &call->session.team;
  const double now = tv_clock_now();
  if (call->options.timeout != 0 && now >= call->deadline) {
    return tv_fail(TV_STOPPED, "the run took longer than its timeout of %g seconds",
                   fmax(call->options.timeout, 0));
  }
  // The first poll only starts the clock, which a short run then never reads.
  if (call->next_question == 0) {
    call->next_question = now + TV_SECONDS_BETWEEN_QUESTIONS;
  }
  if (!call->options.keep_going || now < call->next_question + (team->is_sharing ? SECONDS_OF_GRACE : 0)) {
    return TV_OK;
  }
  // The callback is any code. It may switch coroutines, which lends the stack that the workers read to
  // another.
  tv_team_pause(team);
  tv_status status = tv_on_own_stack(ask_to_keep_going, &call->options);
  tv_team_resume(team);
  call->next_question = tv_clock_now() + TV_SECONDS_BETWEEN_QUESTIONS;
  return status;
}

tv_status tv_invocation_compute(tv_invocation *call, tv_work work, void *context) {
  const tolva_run_options *options = &call->options;
  tv_session *session = &call->session;
  call->deadline = options->timeout != 0 ? tv_clock_now() + options->timeout : 0;
  call->next_question = 0;
  tv_session_begin(session, call->variant->model);
  if (options->timeout != 0 || options->keep_going) {
    session->team.poll = poll;
    session->team.poll_context = call;
  }
  tv_observer observer;
  if (options->before || options->after) {
    observer = tv_api_observer(options);
    session->run.observer = &observer;
  }
  tv_status status = work(context);
  session->run.observer = NULL;
  tv_session_end(session);
  return status && session->run.failed_step.node ? tv_api_blame_step(status, &session->run.failed_step)
                                                 : status;
}

static void deliver(tv_invocation *call, size_t index) {
  tolva_array **target = &call->targets[index];
  *target = *target ? *target : call->fresh[index];
  if (!(*target)->value.data) {
    tv_tensor *output = &call->outputs[call->places ? call->places[index] : index];
    (*target)->value = *output;
    output->storage = NULL;
  }
}

tv_status tv_invocation_end(tv_invocation *call, tv_status status) {
  for (size_t index = 0; index < call->target_count; index++) {
    if (status) {
      tolva_array_release(call->fresh[index]);
    } else {
      deliver(call, index);
    }
  }
  if (call->inputs) {
    const tv_graph *graph = call->variant->graph;
    for (size_t index = 0; index < graph->inputs.count + graph->outputs.count; index++) {
      tv_tensor_release(&call->inputs[index]);  // The outputs follow the inputs.
    }
  }
  if (call->variant && call->variant != call->model->main) {
    tv_variant_release(call->variant);
  }
  tv_region_free(&call->region);
  return status;
}
