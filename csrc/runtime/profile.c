#include "runtime/profile.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"

static tv_status note_time(tv_profile *profile) {
  return TV_ARRAY_PUSH(&profile->times, tv_clock_now());
}

static double total_bytes(const tv_tensor *const *tensors, int count) {
  double bytes = 0;
  for (int index = 0; index < count; index++) {
    bytes +=
        tensors[index] && tensors[index]->kind == TV_TENSOR ? (double)tv_tensor_bytes(tensors[index]) : 0;
  }
  return bytes;
}

// Plans count whole operands. But a lookup reads no more than it writes, and a packed weight may be narrower.
static double unread_bytes(tv_weights *weights, const tv_node *node, const tv_tensor *const *inputs,
                           const tv_tensor *const *outputs) {
  if (strncmp(node->op->name, "Gather", strlen("Gather")) == 0) {
    return fmax(0, total_bytes(inputs, 1) - total_bytes(outputs, 1));
  }
  double bytes = 0;
  for (int input = 0; input < node->input_count; input++) {
    const tv_constant *constant = tv_value_constant(tv_node_input(node, input));
    size_t packed = constant && !inputs[input]->data ? tv_weights_packed_bytes(weights, constant) : 0;
    bytes += packed ? fmax(0, total_bytes(&inputs[input], 1) - (double)packed) : 0;
  }
  return bytes;
}

tv_profiled_step tv_profile_describe(tv_weights *weights, const tv_step_info *step,
                                     const tv_tensor *const *inputs, const tv_tensor *const *outputs) {
  const tv_node *node = step->node;
  tv_profiled_step noted = {.info = *step, .result = {.rank = TV_UNKNOWN_RANK}};
  if (node->output_count > 0 && outputs[0] && outputs[0]->kind == TV_TENSOR) {
    noted.result = *outputs[0];
  }
  if (step->dynamic && strcmp(step->kernel, "view") != 0) {
    noted.info.bytes = total_bytes(inputs, node->input_count) + total_bytes(outputs, node->output_count);
  }
  noted.info.bytes = fmax(0, noted.info.bytes - unread_bytes(weights, node, inputs, outputs));
  return noted;
}

const tv_device_memory *tv_profile_timer(const tv_step_info *step) {
  return step->node->device ? step->node->device->memory : NULL;
}

static tv_status note_step(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                           const tv_tensor *const *outputs) {
  tv_profile *profile = context;
  profile->timer = profile->timer ? profile->timer : tv_profile_timer(step);
  return TV_ARRAY_PUSH(&profile->steps, tv_profile_describe(profile->weights, step, inputs, outputs));
}

static tv_status note_start(void *context) {
  return note_time(context);
}

static tv_status note_end(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                          const tv_tensor *const *outputs) {
  (void)step;
  (void)inputs;
  (void)outputs;
  tv_profile *profile = context;
  if (profile->timer) {
    TV_TRY(TV_ARRAY_PUSH(&profile->device_times, profile->timer->stop_timing()));
    profile->timer->start_timing();
  }
  return note_time(profile);
}

static tv_status run_once(tv_run *run, tv_work work, void *context) {
  TV_TRY(work(context));
  tv_region_free(&run->strings);
  return tv_team_check(run->team);
}

static tv_status time_run(tv_run *run, tv_work work, void *context, tv_profile *profile) {
  TV_TRY(note_time(profile));
  if (profile->timer) {
    profile->timer->start_timing();
  }
  tv_status status = run_once(run, work, context);
  if (profile->timer) {
    profile->timer->stop_timing();
  }
  return status ? status : note_time(profile);
}

tv_status tv_profile_work(tv_run *run, tv_work work, void *context, int runs, tv_profile *profile) {
  tv_observer observer = {.after = note_step, .context = profile};
  run->observer = &observer;
  tv_status status = run_once(run, work, context);
  observer = (tv_observer){.start = note_start, .after = note_end, .context = profile};
  for (int index = 0; index < runs && !status; index++) {
    status = time_run(run, work, context, profile);
  }
  run->observer = NULL;
  return status;
}

typedef struct plain_run {
  tv_program *program;
  tv_run *run;
  const tv_tensor *inputs;
  tv_tensor *outputs;
} plain_run;

static tv_status run_and_discard(void *context) {
  const plain_run *job = context;
  TV_TRY(tv_program_run(job->program, job->run, job->inputs, job->outputs));
  for (size_t index = 0; index < tv_program_graph(job->program)->outputs.count; index++) {
    tv_tensor_release(&job->outputs[index]);
  }
  return TV_OK;
}

tv_status tv_program_profile(tv_program *program, tv_run *run, const tv_tensor *inputs, int runs,
                             tv_profile *profile) {
  tv_tensor *outputs = tv_allocate(tv_program_graph(program)->outputs.count, sizeof *outputs);
  if (!outputs) {
    return tv_out_of_memory();
  }
  plain_run job = {program, run, inputs, outputs};
  tv_status status = tv_profile_work(run, run_and_discard, &job, runs, profile);
  tv_free(outputs);
  return status;
}

void tv_profile_free(tv_profile *profile) {
  tv_free(profile->steps.items);
  tv_free(profile->times.items);
  tv_free(profile->device_times.items);
}
