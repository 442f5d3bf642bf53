#include "api/step.h"

#include <string.h>

#include "api/model.h"
#include "graph/detach.h"

bool tv_api_shows_operand(const tv_node *node, bool among_inputs, int place) {
  const tv_value *value = among_inputs ? node->inputs[place].value : node->outputs[place];
  return value || strcmp(tv_op_domain(node->op), TV_DOMAIN) != 0;
}

static size_t count_shown(const tv_node *node, bool among_inputs) {
  size_t count = 0;
  for (int place = 0; place < (among_inputs ? node->input_count : node->output_count); place++) {
    count += tv_api_shows_operand(node, among_inputs, place);
  }
  return count;
}

// Turns `*complete` false for lack of memory.
static const char *copy_text(tv_region *region, const char *text, bool *complete) {
  const char *copy = tv_region_text(region, text, strlen(text));
  *complete = *complete && copy;
  return copy;
}

tv_status tv_api_show_step(const tv_step_info *info, tv_region *region, tolva_step **out_step) {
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
  return tv_api_show_step(step, &owned->region, &owned->steps[index]);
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

tv_status tv_api_profiled_steps(const tv_profile *profile, tolva_plan **out_plan) {
  tolva_plan *plan = NULL;
  tv_status status = tv_api_plan(profile->steps.count, &plan);
  for (size_t index = 0; !status && index < profile->steps.count; index++) {
    status = tv_api_plan_set(plan, index, &profile->steps.items[index].info);
  }
  if (status) {
    tolva_plan_release(plan);
    return status;
  }
  *out_plan = plan;
  return TV_OK;
}
