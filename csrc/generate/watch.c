#include "generate/watch.h"

#include <math.h>

#include "api/invocation.h"
#include "base/clock.h"

tv_status tv_watch_begin(tv_watch *watch, const tolva_model *model, const tolva_run_options *options,
                         tv_profiler *profiler) {
  *watch = (tv_watch){.profiler = profiler, .weights = model->main->model->options.weights};
  TV_TRY(tv_api_read_options(options, &watch->given, sizeof watch->given));
  if (watch->given.input_names || watch->given.output_names) {
    return tv_fail(TV_INPUT_ERROR, "a generator chooses its own inputs and outputs, and takes no names");
  }
  if (isnan(watch->given.timeout)) {
    return tv_fail(TV_INPUT_ERROR, "the timeout is not a number");
  }
  const double now = tv_clock_now();
  watch->deadline = watch->given.timeout != 0 ? now + watch->given.timeout : INFINITY;
  watch->next_question = now + TV_SECONDS_BETWEEN_QUESTIONS;
  if (profiler) {
    tv_profiler_begin(profiler);
  }
  return TV_OK;
}

static tv_status time_is_up(const tv_watch *watch) {
  return tv_fail(TV_STOPPED, "the generation took longer than its timeout of %g seconds",
                 fmax(watch->given.timeout, 0));
}

static tv_status ask_to_keep_going(void *context) {
  const tolva_run_options *given = context;
  return given->keep_going(given->user) ? TV_OK : tv_fail(TV_STOPPED, "the generation was told to terminate");
}

// A token's run is too short to ask on its own.
tv_status tv_watch_check(tv_watch *watch) {
  const double now = tv_clock_now();
  if (now >= watch->deadline) {
    return time_is_up(watch);
  }
  if (!watch->given.keep_going || now < watch->next_question) {
    return TV_OK;
  }
  tv_status status = tv_on_own_stack(ask_to_keep_going, &watch->given);
  watch->next_question = tv_clock_now() + TV_SECONDS_BETWEEN_QUESTIONS;
  return status;
}

// With a profiler, the caller's callbacks are called from these.

static bool keep_going(void *context) {
  const tv_watch *watch = context;
  return watch->given.keep_going(watch->given.user);
}

static bool before_step(void *context, const tolva_step *step) {
  tv_watch *watch = context;
  tv_profiler_stop_clock(watch->profiler);
  const bool goes_on = !watch->given.before || watch->given.before(watch->given.user, step);
  watch->failure = tv_profiler_before(watch->profiler, step, watch->reads_prompt);
  tv_profiler_start_clock(watch->profiler);
  return goes_on && !watch->failure;
}

static bool after_step(void *context, const tolva_step *step) {
  tv_watch *watch = context;
  tv_profiler_stop_clock(watch->profiler);
  watch->failure = tv_profiler_after(watch->profiler, step, watch->weights);
  const bool goes_on =
      !watch->failure && (!watch->given.after || watch->given.after(watch->given.user, step));
  tv_profiler_start_clock(watch->profiler);
  return goes_on;
}

static tv_status end_profiled_run(tv_watch *watch, tv_status status) {
  if (watch->failure) {
    tv_status_free(status);
    status = watch->failure;
    watch->failure = TV_OK;
  }
  tv_profiler_stop_clock(watch->profiler);
  status = tv_profiler_end_run(watch->profiler, status);
  tv_profiler_start_clock(watch->profiler);
  return status;
}

tv_status tv_watch_read(tv_watch *watch, tv_decoder *decoder, const tv_watched_read *reading) {
  TV_TRY(tv_watch_check(watch));
  tolva_run_options options = watch->given;
  options.size = sizeof options;
  if (options.timeout != 0) {
    const double left = watch->deadline - tv_clock_now();
    options.timeout = left > 0 ? left : -1;
  }
  if (watch->profiler) {
    watch->reads_prompt = reading->is_prompt;
    options.before = before_step;
    options.after = after_step;
    options.keep_going = options.keep_going ? keep_going : NULL;
    options.user = watch;
  }
  tv_status status = tv_decoder_read(decoder, reading->slots, reading->count, reading->tokens, reading->each,
                                     &options, reading->out_logits);
  status = watch->profiler ? end_profiled_run(watch, status) : status;
  if (status && tv_status_code(status) == TV_STOPPED && tv_clock_now() >= watch->deadline) {
    tv_status_free(status);  // It has only the time that was left for its run.
    return time_is_up(watch);
  }
  return status;
}
