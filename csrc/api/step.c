#include "api/step.h"

#include <string.h>

#include "api/model.h"
#include "backend/transfer.h"
#include "graph/detach.h"

struct tolva_operands {
  const tv_node *node;
  const tv_tensor *const *inputs;  // NULL once the step has run.
  const tv_tensor *const *outputs;
};

// An absent operand keeps its place, but not in the engine's own operators: no user knows their places.
static bool is_shown(const tv_node *node, bool among_inputs, int place) {
  const tv_value *value = among_inputs ? node->inputs[place].value : node->outputs[place];
  return value || strcmp(tv_op_domain(node->op), TV_DOMAIN) != 0;
}

static size_t count_shown(const tv_node *node, bool among_inputs) {
  size_t count = 0;
  for (int place = 0; place < (among_inputs ? node->input_count : node->output_count); place++) {
    count += is_shown(node, among_inputs, place);
  }
  return count;
}

// Turns `*complete` false for lack of memory.
static const char *copy_text(tv_region *region, const char *text, bool *complete) {
  const char *copy = tv_region_text(region, text, strlen(text));
  *complete = *complete && copy;
  return copy;
}

// The result refers to nothing but the region, so a plan or an error keeps no weights alive.
static tv_status show_step(const tv_step_info *info, tv_region *region, tolva_step **out_step) {
  const tv_node *node = info->node;
  size_t node_count = 0;
  for (const tv_source *source = node->sources; source; source = source->next) {
    node_count++;
  }
  const char **nodes = TV_REGION_NEW(region, const char *, node_count);
  tolva_step *step = *out_step = TV_REGION_NEW(region, tolva_step, 1);
  if (!nodes || !step) {
    return tv_out_of_memory();
  }
  *step = (tolva_step){.size = sizeof *step,
                       .index = (size_t)info->index,
                       .nodes = nodes,
                       .dtype = info->dtype,
                       .flops = info->flops,
                       .bytes = info->bytes,
                       .input_count = count_shown(node, true),
                       .output_count = count_shown(node, false)};
  bool complete = true;
  step->name = copy_text(region, node->name, &complete);
  step->type = copy_text(region, node->op->name, &complete);
  step->device = copy_text(region, info->device, &complete);
  step->kernel = copy_text(region, info->kernel, &complete);
  step->reason = copy_text(region, info->reason, &complete);
  for (const tv_source *source = node->sources; source; source = source->next) {
    nodes[step->node_count++] = copy_text(region, source->name, &complete);
  }
  return complete ? TV_OK : tv_out_of_memory();
}

// Plans.

typedef struct owned_plan {
  tolva_plan shown;
  tv_region region;
  tolva_step *steps[];
} owned_plan;

tv_status tv_api_plan(size_t step_count, tolva_plan **out_plan) {
  owned_plan *plan = tv_allocate(1, sizeof *plan + step_count * sizeof(tolva_step *));
  if (!plan) {
    return tv_out_of_memory();
  }
  plan->shown = (tolva_plan){
      .size = sizeof plan->shown, .steps = (const tolva_step *const *)plan->steps, .step_count = step_count};
  *out_plan = &plan->shown;
  return TV_OK;
}

tv_status tv_api_plan_set(tolva_plan *plan, size_t index, const tv_step_info *step) {
  owned_plan *owned = (owned_plan *)plan;
  return show_step(step, &owned->region, &owned->steps[index]);
}

void tolva_plan_release(tolva_plan *plan) {
  if (plan) {
    tv_region_free(&((owned_plan *)plan)->region);
    tv_free(plan);
  }
}

static tv_status show_plan(const tv_model *model, const tv_plan_summary *summary, tolva_plan **out_plan) {
  TV_TRY(tv_api_plan((size_t)summary->step_count, out_plan));
  tolva_plan *plan = *out_plan;
  plan->arena_bytes = summary->arena_bytes;
  plan->live_bytes = summary->live_bytes;
  plan->weight_bytes = tv_weights_bytes(model->options.weights);
  plan->original_bytes = tv_graph_detached_bytes(model->source);
  for (size_t index = 0; index < plan->step_count; index++) {
    TV_TRY(tv_api_plan_set(plan, index, &summary->steps[index]));
  }
  return TV_OK;
}

typedef struct planning {
  const tv_variant *variant;
  tolva_plan *plan;
} planning;

static tv_status describe_plan(void *context) {
  planning *job = context;
  tv_plan_summary summary;
  TV_TRY(tv_program_describe(job->variant->program, NULL, &summary));
  tv_status status = show_plan(job->variant->model, &summary, &job->plan);
  tv_free(summary.steps);
  return status;
}

tolva_error *tolva_model_plan(const tolva_model *model, tolva_plan **out_plan) {
  TV_REQUIRE_OUT(out_plan);
  TV_REQUIRE(model);
  planning job = {.variant = model->main};
  tv_status status = tv_on_large_stack(describe_plan, &job);
  if (status) {
    tolva_plan_release(job.plan);
    return status;
  }
  *out_plan = job.plan;
  return TV_OK;
}

// Errors, which hold their step as a plan of one.

static void release_blamed(void *plan) {
  tolva_plan_release(plan);
}

tv_status tv_api_blame_step(tv_status status, const tv_step_info *step) {
  tolva_plan *plan = NULL;
  tv_status lack = tv_api_plan(1, &plan);
  lack = lack ? lack : tv_api_plan_set(plan, 0, step);
  if (lack) {
    tv_status_free(lack);
    tolva_plan_release(plan);
    return status;
  }
  return tv_status_attach(status, plan, release_blamed);
}

const tolva_step *tolva_error_step(const tolva_error *error) {
  const tolva_plan *plan = tv_status_payload((tv_status)error, release_blamed);
  return plan ? plan->steps[0] : NULL;
}

// Hooks.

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

static tv_status call_hook(hook_call call, const tv_step_info *info, struct tolva_operands operands) {
  _Alignas(16) char buffer[1024];  // Enough for most steps, which then never reach the heap.
  tv_region region = tv_region_over(buffer, sizeof buffer);
  tv_status status = show_step(info, &region, &call.step);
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
  return call_hook((hook_call){options->before, options->user, .moment = "before"}, step,
                   (struct tolva_operands){step->node, inputs, outputs});
}

static tv_status after_step(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                            const tv_tensor *const *outputs) {
  (void)inputs;
  const tolva_run_options *options = context;
  return call_hook((hook_call){options->after, options->user, .moment = "after"}, step,
                   (struct tolva_operands){step->node, NULL, outputs});
}

tv_observer tv_api_observer(const tolva_run_options *options) {
  return (tv_observer){.before = options->before ? before_step : NULL,
                       .after = options->after ? after_step : NULL,
                       .context = (void *)options};
}

// Operands.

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

static tv_status show_operand(const tolva_step *step, bool is_input, size_t index, tolva_array **out_array) {
  TV_REQUIRE_OUT(out_array);
  TV_REQUIRE(step);
  const struct tolva_operands *operands = step->operands;
  if (!operands || (is_input && !operands->inputs)) {
    return tv_fail(TV_INPUT_ERROR, "a step's %s",
                   is_input ? "inputs can be read only in `before`" : "outputs can be read only in a hook");
  }
  const tv_node *node = operands->node;
  const size_t count = count_shown(node, is_input);
  if (index >= count) {
    return tv_fail(TV_INPUT_ERROR, "step '%s' has no %s %zu among its %zu", node->name,
                   is_input ? "input" : "output", index, count);
  }
  int place = 0;
  while (!is_shown(node, is_input, place) || index-- > 0) {
    place++;
  }
  copying job = {.tensor = (is_input ? operands->inputs : operands->outputs)[place],
                 .constant = is_input ? tv_value_constant(node->inputs[place].value) : NULL};
  tv_status status = tv_on_large_stack(copy_operand, &job);
  if (status) {
    tv_tensor_release(&job.copy);
    return status;
  }
  return tv_api_array(&job.copy, out_array);
}

tolva_error *tolva_step_input(const tolva_step *step, size_t index, tolva_array **out_array) {
  return show_operand(step, true, index, out_array);
}

tolva_error *tolva_step_output(const tolva_step *step, size_t index, tolva_array **out_array) {
  return show_operand(step, false, index, out_array);
}
