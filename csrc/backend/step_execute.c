// Executes a step with no plan behind it: every copy, output and scratch area is allocated on the spot.
#include "backend/step.h"
#include "backend/transfer.h"

// Points the kernel's description of each input at the input, or at a copy that the description then owns.
static tv_status fill_inputs(const tv_step *step, const tv_fit *fit, const tv_tensor *const *inputs,
                             const tv_workplace *place) {
  for (int input = 0; input < step->input_count; input++) {
    const tv_tensor *given =
        step->constants[input].converted ? step->constants[input].converted : inputs[input];
    tv_tensor *wanted = fit->inputs[input];
    if (!given || tv_step_has_taken(step, input) || tv_step_input_is(step, input, TV_SHAPE_ONLY)) {
      continue;
    }
    if (tv_fit_accepts(fit, input, given)) {
      wanted->data = given->data;
      wanted->storage = tv_blob_retain(given->storage);
    } else {
      TV_TRY(tv_transfer_allocate(wanted, place->allocator));
      TV_TRY(tv_transfer(step->backend, given, wanted, place->team));
    }
  }
  return TV_OK;
}

// Replaces a tensor by a dense copy of it in the same order of axes.
static tv_status materialize(const tv_step *step, tv_tensor *tensor, tv_dtype dtype,
                             const tv_workplace *place) {
  tv_tensor copy;
  TV_TRY(tv_tensor_init(&copy, dtype, tensor->rank, tensor->dims));
  tv_tensor_set_order(&copy, tv_tensor_order(tensor));
  copy.device = tensor->device;
  TV_TRY(tv_transfer_allocate(&copy, place->allocator));
  tv_status status = tv_transfer(step->backend, tensor, &copy, place->team);
  tv_tensor_release(tensor);
  *tensor = copy;
  return status;
}

static tv_status fill_output(const tv_step *step, const tv_fit *fit, int output, const tv_workplace *place) {
  tv_tensor *tensor = fit->outputs[output];
  const tv_output_alias *alias = &fit->aliases[output];
  if (!tensor || tensor->rank == TV_UNKNOWN_RANK || tensor->data) {
    return TV_OK;
  }
  if (alias->mode != TV_VIEW || tv_tensor_count(tensor) == 0) {
    return tv_transfer_allocate(tensor, place->allocator);
  }
  const tv_tensor *viewed = fit->inputs[alias->input];
  tensor->data = (char *)viewed->data + alias->offset * (int64_t)tv_dtype_size(viewed->dtype);
  tensor->storage = tv_blob_retain(viewed->storage);
  // Borrowed memory may be reused while the view is still needed, and a device's may be borrowed.
  return tensor->storage && !tensor->device ? TV_OK : materialize(step, tensor, tensor->dtype, place);
}

static tv_status run_kernel(const tv_step *step, const tv_fit *fit, const tv_workplace *place) {
  size_t bytes = fit->scratch_bytes + fit->worker_scratch_bytes * (size_t)tv_team_size(place->team);
  tv_blob *scratch = NULL;
  if (bytes) {
    TV_TRY(tv_allocator_lease(place->allocator, bytes, &scratch));
  }
  tv_call call = {.node = step->node,
                  .state = step->state,
                  .plan = fit->plan,
                  .input_count = step->node->input_count,
                  .inputs = (const tv_tensor *const *)fit->inputs,
                  .output_count = step->node->output_count,
                  .outputs = fit->outputs,
                  .team = place->team,
                  .scratch = scratch ? scratch->data : NULL,
                  .worker_scratch = scratch ? (char *)scratch->data + fit->scratch_bytes : NULL,
                  .worker_scratch_stride = fit->worker_scratch_bytes,
                  .allocator = place->allocator,
                  .strings = place->strings,
                  .run = place->run,
                  .paged = place->paged};
  tv_status status = step->kernel->run(&call);
  tv_blob_release(scratch);
  return status;
}

static tv_status compute(const tv_step *step, const tv_fit *fit, const tv_tensor *const *inputs,
                         const tv_workplace *place) {
  const tv_node *node = step->node;
  TV_TRY(fill_inputs(step, fit, inputs, place));
  for (int output = 0; output < node->output_count; output++) {
    TV_TRY(fill_output(step, fit, output, place));
  }
  TV_TRY(tv_team_outcome(place->team));
  if (!fit->idle) {
    TV_TRY(run_kernel(step, fit, place));
    TV_TRY(tv_team_outcome(place->team));
  }
  for (int output = 0; output < node->output_count; output++) {
    tv_tensor *tensor = fit->outputs[output];
    if (tensor && tensor->kind == TV_TENSOR && tensor->dtype != node->outputs[output]->fact.type.dtype) {
      TV_TRY(materialize(step, tensor, node->outputs[output]->fact.type.dtype, place));
    }
  }
  return TV_OK;
}

tv_status tv_step_execute(const tv_step *step, const tv_fit *fit, const tv_tensor *const *inputs,
                          const tv_workplace *place, tv_tensor *outputs) {
  tv_status status = compute(step, fit, inputs, place);
  for (int input = 0; input < step->input_count; input++) {
    if (fit->inputs[input]) {
      tv_tensor_release(fit->inputs[input]);
    }
  }
  for (int output = 0; output < step->node->output_count; output++) {
    if (fit->outputs[output] && status) {
      tv_tensor_release(fit->outputs[output]);
    } else if (fit->outputs[output]) {
      outputs[output] = *fit->outputs[output];
    }
  }
  return status;
}
