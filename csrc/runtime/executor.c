#include "runtime/executor.h"

#include "backend/transfer.h"
#include "graph/precision.h"
#include "runtime/poisoning.h"

// Enough for the passing needs of nearly every dynamic step, which then never reach the heap.
#define PASSING_BYTES 8192
// Between steps, the caller looks for a deadline or a signal after about this much work.
#define COST_BETWEEN_CHECKS 1e6
// A step counts for this much more, since its cost may lie in what it reads of its model or its strings.
#define LEAST_STEP_COST (COST_BETWEEN_CHECKS / 16)

static void tell_if_not_int8(tv_step_info *info, const char *reason) {
  if (reason != NULL) {
    info->dtype = TV_FLOAT32;
    info->reason = *info->reason ? info->reason : reason;
  }
}

tv_step_info tv_step_describe(const tv_schedule *schedule, int index, const tv_action *action) {
  const tv_step *step = &schedule->steps[index];
  const tv_value *result =
      step->node->op->flags & TV_OP_WIDENS ? tv_node_input(step->node, 0) : tv_node_output(step->node, 0);
  tv_step_info info = {.index = index,
                       .node = step->node,
                       .device = step->backend->name,
                       .dtype = result ? result->fact.type.dtype : TV_UNDEFINED,
                       .kernel = step->kernel->name ? step->kernel->name : step->kernel->op,
                       .reason = step->node->reason ? step->node->reason : "",
                       .dynamic = action && action->kind == TV_ACTION_DYNAMIC};
  info.dtype = tv_node_is_int8(step->node) ? TV_INT8 : info.dtype;
  const tv_dtype users_dtype = step->node->sealed ? step->kernel->floats_as : TV_UNDEFINED;
  if (users_dtype != TV_UNDEFINED && tv_dtype_is_float(info.dtype) && users_dtype != info.dtype) {
    info.dtype = users_dtype;
    info.reason = *info.reason ? info.reason : "no kernel is registered for the node's own type";
  }
  if (action && !info.dynamic) {
    info.kernel = action->algorithm;
    info.flops = action->flops;
    info.bytes = action->bytes;
  }
  tell_if_not_int8(&info, action ? action->not_int8 : NULL);
  return info;
}

static tv_status run_copies(const tv_frame *frame, const tv_step *step, const tv_copy *copy, tv_team *team) {
  for (; copy; copy = copy->next) {
    TV_TRY(tv_transfer(step->backend, &frame->tensors[copy->source], &frame->tensors[copy->target], team));
  }
  return TV_OK;
}

static tv_status run_planned(const tv_frame *frame, int index, tv_run *run, tv_team *team) {
  const tv_step *step = &frame->plan->schedule->steps[index];
  const tv_action *action = &frame->plan->actions[index];
  TV_TRY(run_copies(frame, step, action->copies_before, team));
  TV_TRY(tv_team_outcome(team));
  if (action->kind == TV_ACTION_RUN) {
    char *scratch = action->scratch == TV_NO_SLOT ? NULL : frame->tensors[action->scratch].data;
    tv_tensor *const *arguments = &frame->operands[action->arguments];
    tv_call call = {.node = step->node,
                    .state = step->state,
                    .plan = action->kernel_plan,
                    .input_count = step->node->input_count,
                    .inputs = (const tv_tensor *const *)arguments,
                    .output_count = step->node->output_count,
                    .outputs = arguments + step->input_count,
                    .team = team,
                    .scratch = scratch,
                    .worker_scratch = scratch ? scratch + action->scratch_bytes : NULL,
                    .worker_scratch_stride = action->worker_scratch_bytes,
                    .allocator = run->allocator,
                    .strings = &run->strings,
                    .run = run,
                    .paged = run->paged};
    TV_TRY(step->kernel->run(&call));
  }
  return run_copies(frame, step, action->copies_after, team);
}

// Shows a step to the observer before it runs: `outputs` without their data, and in the node's own dtypes.
static tv_status announce(const tv_frame *frame, const tv_step_info *info, tv_tensor *const *outputs,
                          const tv_observer *observer, tv_region *passing) {
  const tv_node *node = info->node;
  tv_tensor *blanks = TV_REGION_NEW(passing, tv_tensor, node->output_count);
  const tv_tensor **present = TV_REGION_NEW(passing, const tv_tensor *, node->output_count);
  if (!blanks || !present) {
    return tv_out_of_memory();
  }
  for (int output = 0; output < node->output_count; output++) {
    if (outputs[output]) {
      blanks[output] = *outputs[output];
      blanks[output].dtype = node->outputs[output]->fact.type.dtype;
      blanks[output].data = NULL;
      blanks[output].storage = NULL;
      blanks[output].device = NULL;
      present[output] = &blanks[output];
    }
  }
  tv_tensor *const *inputs = &frame->operands[frame->plan->actions[info->index].values];
  return observer->before(observer->context, info, (const tv_tensor *const *)inputs, present);
}

static void release_finished(const tv_frame *frame, int index) {
  const tv_plan *plan = frame->plan;
  const tv_step *step = &plan->schedule->steps[index];
  for (int operand = 0; operand < step->input_count + step->node->output_count; operand++) {
    int slot = plan->operands.items[plan->actions[index].values + operand];
    if (slot != TV_NO_SLOT && plan->slots.items[slot].home == TV_DYNAMIC && plan->last_steps[slot] == index) {
      tv_tensor_release(&frame->tensors[slot]);
    }
  }
}

// The long way through a step: for one that is dynamic, or observed, or both.
static tv_status run_in_full(const tv_frame *frame, int index, tv_run *run, tv_region *passing) {
  const tv_step *step = &frame->plan->schedule->steps[index];
  const tv_action *action = &frame->plan->actions[index];
  const tv_observer *observer = run->observer;
  tv_tensor *const *values = &frame->operands[action->values];
  tv_tensor *const *outputs = values + step->input_count;
  tv_step_info info = tv_step_describe(frame->plan->schedule, index, action);
  bool dynamic = action->kind == TV_ACTION_DYNAMIC;
  tv_fit fit = {0};
  if (dynamic) {
    TV_TRY(tv_node_context(
        step->node, tv_step_fit_in_plan(step, (const tv_tensor *const *)values, step->setting->weights, NULL,
                                        run->team, passing, passing, &fit)));
    info.kernel = fit.idle ? "view" : fit.algorithm;
    info.flops = fit.flops;
    tell_if_not_int8(&info, fit.not_int8);
  }
  if (observer && observer->before) {
    TV_TRY(announce(frame, &info, dynamic ? fit.outputs : outputs, observer, passing));
  }
  // A node's bodies are its own business: the observer sees the node as one step.
  run->observer = NULL;
  tv_status status = dynamic ? tv_frame_run_dynamic(frame, index, &fit, run, passing)
                             : run_planned(frame, index, run, run->team);
  run->observer = observer;
  TV_TRY(tv_node_context(step->node, status));
  TV_TRY(tv_team_check(run->team));
  if (observer && observer->after) {
    TV_TRY(observer->after(observer->context, &info, (const tv_tensor *const *)values,
                           (const tv_tensor *const *)outputs));
  }
  release_finished(frame, index);
  return TV_OK;
}

static tv_status run_step(const tv_frame *frame, int index, tv_run *run) {
  if (!run->observer && frame->plan->actions[index].kind != TV_ACTION_DYNAMIC) {
    tv_status status = run_planned(frame, index, run, run->team);
    return status ? tv_node_context(frame->plan->schedule->steps[index].node, status) : TV_OK;
  }
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  tv_status status = run_in_full(frame, index, run, &passing);
  tv_region_free(&passing);
  return status;
}

typedef struct wave {
  const tv_frame *frame;
  tv_run *run;
  int first;
  _Atomic(tv_status) failure;
} wave;

static void run_wave_member(void *context, int64_t member, int worker) {
  (void)worker;
  wave *shared = context;
  int index = shared->first + (int)member;
  tv_team alone = tv_team_of_one(shared->run->team);
  tv_status status = run_planned(shared->frame, index, shared->run, &alone);
  tv_team_disband(&alone);
  if (status) {
    status = tv_node_context(shared->frame->plan->schedule->steps[index].node, status);
    tv_status_free(atomic_exchange(&shared->failure, status));
  }
}

static tv_status run_wave(const tv_frame *frame, int first, int count, tv_run *run) {
  wave shared = {.frame = frame, .run = run, .first = first};
  tv_parallel_for(run->team, count, run_wave_member, &shared);
  return atomic_load(&shared.failure);
}

static tv_status run_steps(const tv_frame *frame, int first, int count, tv_run *run) {
  if (TV_POISONS) {
    tv_poison_steps(frame, first, count, true);
  }
  tv_status status = count > 1 ? run_wave(frame, first, count, run) : run_step(frame, first, run);
  if (TV_POISONS) {
    tv_poison_steps(frame, first, count, false);
  }
  return status;
}

tv_status tv_frame_execute(const tv_frame *frame, tv_run *run) {
  const tv_plan *plan = frame->plan;
  if (run->observer && run->observer->start) {
    TV_TRY(run->observer->start(run->observer->context));
  }
  double unchecked = 0;
  for (int index = 0; index < plan->schedule->step_count;) {
    const tv_action *action = &plan->actions[index];
    int count = action->side_by_side > 1 && !run->observer ? action->side_by_side : 1;
    tv_status status = run_steps(frame, index, count, run);
    unchecked += action->flops + action->bytes + LEAST_STEP_COST;
    if (run->team && (run->team->interruption || (!status && unchecked > COST_BETWEEN_CHECKS))) {
      tv_status_free(status);  // What an interrupted step says of its unfinished work means nothing.
      status = tv_team_check(run->team);
      unchecked = 0;
    }
    if (status) {
      run->failed_step = tv_step_describe(plan->schedule, index, action);
      return status;
    }
    index += count;
  }
  return TV_OK;
}
