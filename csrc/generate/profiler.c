#include "generate/profiler.h"

#include "api/hooks.h"
#include "api/step.h"
#include "base/clock.h"

static void free_series(tv_series *series) {
  tv_free(series->steps.items);
  tv_free(series->times.items);
  tv_free(series->device_times.items);
  tv_region_free(&series->region);
  *series = (tv_series){0};
}

void tv_profiler_free(tv_profiler *profiler) {
  for (size_t index = 0; index < profiler->series.count; index++) {
    free_series(&profiler->series.items[index]);
  }
  tv_free(profiler->series.items);
}

void tv_profiler_begin(tv_profiler *profiler) {
  profiler->run_start = tv_clock_now() - profiler->stopped_for;
}

void tv_profiler_stop_clock(tv_profiler *profiler) {
  profiler->stopped_at = tv_clock_now();
}

void tv_profiler_start_clock(tv_profiler *profiler) {
  profiler->stopped_for += tv_clock_now() - profiler->stopped_at;
}

static double stopped_time(const tv_profiler *profiler) {
  return profiler->stopped_at - profiler->stopped_for;
}

static double stop_timer(tv_profiler *profiler) {
  const tv_device_memory *timer = profiler->timer;
  profiler->timer = NULL;
  return timer ? timer->stop_timing() : 0;
}

static bool has_same_steps(const tv_series *a, const tv_series *b) {
  bool same = a->reads_prompt == b->reads_prompt && a->steps.count == b->steps.count;
  for (size_t index = 0; same && index < a->steps.count; index++) {
    const tolva_step *first = a->steps.items[index].step;
    const tolva_step *second = b->steps.items[index].step;
    same = strcmp(first->name, second->name) == 0 && strcmp(first->kernel, second->kernel) == 0;
  }
  return same;
}

static tv_status append_readings(tv_series *series, const tv_series *run) {
  for (size_t index = 0; index < run->times.count; index++) {
    TV_TRY(TV_ARRAY_PUSH(&series->times, run->times.items[index]));
  }
  for (size_t index = 0; index < run->device_times.count; index++) {
    TV_TRY(TV_ARRAY_PUSH(&series->device_times, run->device_times.items[index]));
  }
  return TV_OK;
}

static tv_status join(tv_series *series, const tv_series *run) {
  tv_status status = append_readings(series, run);
  if (status) {
    series->times.count = series->runs * run->times.count;
    series->device_times.count = series->runs * run->device_times.count;
    return status;
  }
  series->runs++;
  for (size_t index = 0; index < run->steps.count; index++) {
    tolva_step *mean = series->steps.items[index].step;
    const tolva_step *latest = run->steps.items[index].step;
    mean->flops += (latest->flops - mean->flops) / (double)series->runs;
    mean->bytes += (latest->bytes - mean->bytes) / (double)series->runs;
  }
  return TV_OK;
}

static tv_status file_run(tv_profiler *profiler) {
  tv_series *run = &profiler->run;
  if (run->steps.count == 0) {
    return TV_OK;
  }
  profiler->run_start = stopped_time(profiler);
  TV_TRY(TV_ARRAY_PUSH(&run->times, profiler->run_start));
  for (size_t index = 0; index < profiler->series.count; index++) {
    if (has_same_steps(&profiler->series.items[index], run)) {
      return join(&profiler->series.items[index], run);
    }
  }
  run->runs = 1;
  TV_TRY(TV_ARRAY_PUSH(&profiler->series, *run));
  *run = (tv_series){0};
  return TV_OK;
}

tv_status tv_profiler_end_run(tv_profiler *profiler, tv_status status) {
  stop_timer(profiler);
  status = status ? status : file_run(profiler);
  free_series(&profiler->run);
  return status;
}

tv_status tv_profiler_before(tv_profiler *profiler, const tolva_step *step, bool reads_prompt) {
  tv_series *run = &profiler->run;
  if (step->index == 0) {
    TV_TRY(tv_profiler_end_run(profiler, TV_OK));
    run->reads_prompt = reads_prompt;
    TV_TRY(TV_ARRAY_PUSH(&run->times, profiler->run_start));
    TV_TRY(TV_ARRAY_PUSH(&run->times, stopped_time(profiler)));
  }
  profiler->timer = tv_profile_timer(step->operands->info);
  if (profiler->timer) {
    profiler->timer->start_timing();
  }
  return TV_OK;
}

tv_status tv_profiler_after(tv_profiler *profiler, const tolva_step *step, tv_weights *weights) {
  tv_series *run = &profiler->run;
  const struct tolva_operands *seen = step->operands;
  const double device_time = stop_timer(profiler);
  if (device_time > 0) {
    tv_profiler_stop_clock(profiler);  // The wait for the device is part of the step.
  }
  const tv_profiled_step described = tv_profile_describe(weights, seen->info, seen->inputs, seen->outputs);
  tv_timed_step timed = {.result = described.result};
  TV_TRY(tv_api_show_step(&described.info, &run->region, &timed.step));
  TV_TRY(TV_ARRAY_PUSH(&run->steps, timed));
  TV_TRY(TV_ARRAY_PUSH(&run->device_times, device_time));
  return TV_ARRAY_PUSH(&run->times, stopped_time(profiler));
}
