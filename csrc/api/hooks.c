#include "api/hooks.h"

#include "api/binding.h"
#include "api/step.h"
#include "backend/transfer.h"

typedef struct hook_call {
  tolva_hook hook;
  void *user;
  const char *moment;
  tolva_step *step;
} hook_call;

static tv_status ask_hook(void *context) {
  const hook_call *call = context;
  return call->hook(call->user, call->step) ? TV_OK
                                            : tv_fail(TV_STOPPED, "a hook stopped the run %s step '%s' (%s)",
                                                      call->moment, call->step->name, call->step->type);
}

static tv_status call_hook(hook_call call, struct tolva_operands operands) {
  _Alignas(16) char buffer[1024];  // Enough for most steps, which then never reach the heap.
  tv_region region = tv_region_over(buffer, sizeof buffer);
  tv_status status = tv_api_show_step(operands.info, &region, &call.step);
  if (!status) {
    call.step->operands = &operands;
    status = tv_on_own_stack(ask_hook, &call);
  }
  tv_region_free(&region);
  return status;
}

static tv_status before_step(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                             const tv_tensor *const *outputs) {
  const tolva_run_options *options = context;
  return call_hook((hook_call){options->before, options->user, .moment = "before"},
                   (struct tolva_operands){step, inputs, outputs, .has_run = false});
}

static tv_status after_step(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                            const tv_tensor *const *outputs) {
  const tolva_run_options *options = context;
  return call_hook((hook_call){options->after, options->user, .moment = "after"},
                   (struct tolva_operands){step, inputs, outputs, .has_run = true});
}

tv_observer tv_api_observer(const tolva_run_options *options) {
  return (tv_observer){.before = options->before ? before_step : NULL,
                       .after = options->after ? after_step : NULL,
                       .context = (void *)options};
}

typedef struct copying {
  const tv_tensor *tensor;
  const tv_constant *constant;  // Has the contents of a weight that only its kernel holds, packed.
  tv_tensor copy;
} copying;

static tv_status copy_operand(void *context) {
  copying *job = context;
  const tv_tensor *tensor = job->tensor;
  if (!tensor || tensor->rank == TV_UNKNOWN_RANK || (tensor->kind != TV_TENSOR && !tensor->data)) {
    job->copy.kind = TV_NOTHING;
    return TV_OK;
  }
  if (!tensor->data && job->constant) {
    tv_tensor loaded;
    TV_TRY(tv_constant_load(job->constant, &loaded));
    tv_status status = tv_tensor_clone(&loaded, NULL, &job->copy);
    tv_tensor_release(&loaded);
    return status;
  }
  if (tensor->data && !tensor->device) {
    return tv_tensor_clone(tensor, NULL, &job->copy);
  }
  TV_TRY(tv_tensor_init(&job->copy, tensor->dtype, tensor->rank, tensor->dims));
  if (!tensor->data) {
    return TV_OK;
  }
  TV_TRY(tv_tensor_allocate(&job->copy, NULL));
  return tv_transfer(NULL, tensor, &job->copy, NULL);
}

static int place_of(const tv_node *node, bool is_input, size_t index) {
  int place = 0;
  while (!tv_api_shows_operand(node, is_input, place) || index-- > 0) {
    place++;
  }
  return place;
}

static tv_status deliver_copy(copying job, tolva_array **out_array) {
  tv_status status = tv_on_large_stack(copy_operand, &job);
  if (status) {
    tv_tensor_release(&job.copy);
    return status;
  }
  return tv_api_array(&job.copy, out_array);
}

static tv_status show_operand(const tolva_step *step, bool is_input, size_t index, tolva_array **out_array) {
  TV_REQUIRE_OUT(out_array);
  TV_REQUIRE(step);
  const struct tolva_operands *operands = step->operands;
  if (!operands || (is_input && operands->has_run)) {
    return tv_fail(TV_INPUT_ERROR, "a step's %s",
                   is_input ? "inputs can be read only in `before`" : "outputs can be read only in a hook");
  }
  const tv_node *node = operands->info->node;
  const size_t count = is_input ? step->input_count : step->output_count;
  if (index >= count) {
    return tv_fail(TV_INPUT_ERROR, "step '%s' has no %s %zu among its %zu", node->name,
                   is_input ? "input" : "output", index, count);
  }
  const int place = place_of(node, is_input, index);
  return deliver_copy((copying){.tensor = (is_input ? operands->inputs : operands->outputs)[place],
                                .constant = is_input ? tv_value_constant(node->inputs[place].value) : NULL},
                      out_array);
}

tv_constant *tv_api_packed_input(const tolva_step *step, size_t index) {
  const tv_node *node = step->operands->info->node;
  const int place = place_of(node, true, index);
  const tv_tensor *tensor = step->operands->inputs[place];
  return tensor && !tensor->data ? tv_value_constant(node->inputs[place].value) : NULL;
}

tv_status tv_api_copy_packed(const tv_constant *constant, tolva_array **out_array) {
  const tv_tensor shape = {.rank = constant->tensor.rank};
  return deliver_copy((copying){.tensor = &shape, .constant = constant}, out_array);
}

tolva_error *tolva_step_input(const tolva_step *step, size_t index, tolva_array **out_array) {
  return show_operand(step, true, index, out_array);
}

tolva_error *tolva_step_output(const tolva_step *step, size_t index, tolva_array **out_array) {
  return show_operand(step, false, index, out_array);
}
