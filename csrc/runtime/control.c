#include "runtime/control.h"

#include <inttypes.h>

#include "ops/control.h"
#include "ops/movement.h"
#include "tensor/collection.h"

void tv_body_feed_captures(const tv_body *body, const tv_node *node, const tv_tensor *const *inputs,
                           tv_tensor *feed) {
  for (int capture = 0; capture < node->capture_count; capture++) {
    feed[body->input_count - node->capture_count + capture] = *inputs[node->input_count + capture];
  }
}

static tv_status in_body(const tv_body *body, tv_status status) {
  return status ? tv_status_context(status, "in '%s'", body->name) : TV_OK;
}

static tv_status check_compiled(const tv_body *body) {
  return body->program ? TV_OK : in_body(body, tv_fail(TV_SHAPE_ERROR, "%s", body->misfit));
}

tv_status tv_body_run(const tv_body *body, const tv_call *call, const tv_tensor *feed, tv_tensor *results) {
  TV_TRY(check_compiled(body));
  call->run->depth++;
  tv_status status = tv_program_run(body->program, call->run, feed, results);
  call->run->depth--;
  return in_body(body, status);
}

tv_status tv_body_foresee(const tv_body *body, tv_team *team, const tv_tensor *feed, tv_tensor *out_results,
                          double *flops) {
  TV_TRY(check_compiled(body));
  return in_body(body, tv_program_foresee(body->program, team, feed, out_results, flops));
}

void tv_release_all(tv_tensor *tensors, int count) {
  for (int index = 0; index < count; index++) {
    tv_tensor_release(&tensors[index]);
  }
}

// As for the main graph, weights are packed now if the shapes are known, and need their file no longer.
static tv_status plan_if_static(const tv_body *body, const tv_graph *graph) {
  tv_tensor *tensors = tv_allocate((size_t)body->input_count + (size_t)body->output_count, sizeof(tv_tensor));
  if (!tensors) {
    return tv_out_of_memory();
  }
  bool is_static = true;
  for (int index = 0; is_static && index < body->input_count; index++) {
    is_static = tv_fact_describe(&graph->inputs.items[index]->fact, &tensors[index]);
  }
  tv_status status =
      is_static ? tv_program_foresee(body->program, NULL, tensors, tensors + body->input_count, NULL) : TV_OK;
  tv_free(tensors);
  return status;
}

static tv_status compile_body(const tv_prepare *prepare, const char *name, tv_body *body) {
  tv_graph *graph = tv_node_body(prepare->node, name);
  *body = (tv_body){
      .name = name, .input_count = (int)graph->inputs.count, .output_count = (int)graph->outputs.count};
  tv_compile_options options = *prepare->compile;
  options.decoding = NULL;  // It names the main graph's inputs and outputs.
  TV_TRY(tv_program_compile(graph, &options, &body->program));
  return plan_if_static(body, graph);
}

static tv_status prepare_body(tv_prepare *prepare) {
  tv_body *body = prepare->state;
  return in_body(body, compile_body(prepare, "body", body));
}

static void release_body(void *state) {
  tv_body *body = state;
  tv_program_destroy(body->program);
  body->program = NULL;
}

// A branch that does not fit the shapes is an error only once it is taken.
static tv_status prepare_if(tv_prepare *prepare) {
  tv_body *branches = prepare->state;
  for (int condition = 0; condition < 2; condition++) {
    tv_body *branch = &branches[condition];
    tv_status status = compile_body(prepare, tv_if_branch_name(condition), branch);
    if (status && tv_status_code(status) == TV_SHAPE_ERROR) {
      release_body(branch);
      branch->misfit = tv_region_format(prepare->region, "%s", tv_status_message(status));
      tv_status_free(status);
      status = branch->misfit ? TV_OK : tv_out_of_memory();
    }
    TV_TRY(in_body(branch, status));
  }
  return TV_OK;
}

static void release_if(void *state) {
  tv_body *branches = state;
  release_body(&branches[false]);
  release_body(&branches[true]);
}

static tv_status choose_branch(const tv_body *branches, const tv_tensor *condition,
                               const tv_body **out_branch) {
  if (tv_tensor_count(condition) != 1) {
    return tv_fail(TV_SHAPE_ERROR, "its condition is %s, but must have one element",
                   tv_tensor_phrase(condition).text);
  }
  *out_branch = &branches[*(const uint8_t *)condition->data != 0];
  return TV_OK;
}

static tv_status size_outputs(tv_resize *resize, const tv_body *branch, tv_region *passing) {
  tv_tensor *feed = TV_REGION_NEW(passing, tv_tensor, branch->input_count + branch->output_count);
  if (!feed) {
    return tv_out_of_memory();
  }
  tv_tensor *results = feed + branch->input_count;
  tv_body_feed_captures(branch, resize->node, (const tv_tensor *const *)resize->inputs, feed);
  TV_TRY(tv_body_foresee(branch, resize->team, feed, results, &resize->flops));
  for (int output = 0; output < resize->output_count; output++) {
    if (resize->outputs[output] && !resize->node->outputs[output]->fact.type.optional &&
        results[output].rank != TV_UNKNOWN_RANK) {
      *resize->outputs[output] = results[output];
    }
  }
  return TV_OK;
}

// Where shapes decide the condition, the branch's plan sizes the outputs, and the steps after the If are
// planned like any others.
static tv_status resize_if(tv_resize *resize) {
  const tv_tensor *condition = resize->infer->inputs[0]->data;
  if (!condition) {
    return TV_OK;
  }
  const tv_body *branch = NULL;
  TV_TRY(choose_branch(resize->state, condition, &branch));
  resize->algorithm = branch->name;
  _Alignas(TV_ALIGNMENT) char buffer[TV_BODY_STACK_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  tv_status status = size_outputs(resize, branch, &passing);
  tv_region_free(&passing);
  return status;
}

static tv_status run_branch(const tv_call *call, tv_region *passing) {
  const tv_body *branch = NULL;
  TV_TRY(choose_branch(call->state, call->inputs[0], &branch));
  tv_tensor *feed = TV_REGION_NEW(passing, tv_tensor, branch->input_count + branch->output_count);
  if (!feed) {
    return tv_out_of_memory();
  }
  tv_tensor *results = feed + branch->input_count;
  tv_body_feed_captures(branch, call->node, call->inputs, feed);
  for (int output = 0; output < call->output_count; output++) {
    if (call->outputs[output] && call->outputs[output]->data) {
      results[output] = *call->outputs[output];
      results[output].storage = NULL;
    }
  }
  tv_status status = tv_body_run(branch, call, feed, results);
  for (int output = 0; !status && output < call->output_count; output++) {
    if (call->outputs[output] && !call->outputs[output]->data) {
      status = tv_call_give(call, output, &results[output]);
    }
  }
  tv_release_all(results, branch->output_count);
  return status;
}

static tv_status run_if(const tv_call *call) {
  _Alignas(TV_ALIGNMENT) char buffer[TV_BODY_STACK_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  tv_status status = run_branch(call, &passing);
  tv_region_free(&passing);
  return status;
}

// `results` has a row of the body's outputs for each item, and `column` room for one output of all items.
static tv_status map_items(const tv_call *call, int64_t count, tv_tensor *feed, tv_tensor *results,
                           tv_tensor *column) {
  const tv_body *body = call->state;
  tv_body_feed_captures(body, call->node, call->inputs, feed);
  for (int64_t item = 0; item < count; item++) {
    for (int input = 0; input < call->input_count; input++) {
      const tv_tensor *given = call->inputs[input];
      feed[input] = given->kind == TV_SEQUENCE ? tv_collection_of(given)->items[item] : *given;
    }
    TV_TRY(tv_body_run(body, call, feed, &results[item * body->output_count]));
    TV_TRY(tv_team_check(call->team));
  }
  for (int output = 0; output < call->output_count; output++) {
    for (int64_t item = 0; item < count; item++) {
      column[item] = results[item * body->output_count + output];
    }
    tv_tensor *target = call->outputs[output];
    TV_TRY(target ? tv_collection_create(TV_SEQUENCE, target->dtype, column, count, call->allocator,
                                         call->team, target)
                  : TV_OK);
  }
  return TV_OK;
}

static tv_status run_sequence_map(const tv_call *call) {
  const tv_body *body = call->state;
  int64_t count = tv_collection_of(call->inputs[0])->count;
  for (int input = 1; input < call->input_count; input++) {
    const tv_tensor *given = call->inputs[input];
    if (given->kind == TV_SEQUENCE && tv_collection_of(given)->count != count) {
      return tv_fail(TV_RUN_ERROR, "its sequences must have one length, but have %" PRId64 " and %" PRId64,
                     count, tv_collection_of(given)->count);
    }
  }
  tv_tensor *feed =
      tv_allocate((size_t)(body->input_count + count * (body->output_count + 1)), sizeof(tv_tensor));
  if (!feed) {
    return tv_out_of_memory();
  }
  tv_tensor *column = feed + body->input_count;
  tv_tensor *results = column + count;
  tv_status status = map_items(call, count, feed, results, column);
  for (int64_t item = 0; item < count; item++) {
    tv_release_all(&results[item * body->output_count], body->output_count);
  }
  tv_free(feed);
  return status;
}

#define ONE_BODY .state_size = sizeof(tv_body), .prepare = prepare_body, .release = release_body

static const tv_kernel kernels[] = {
    {.op = "If",
     .state_size = 2 * sizeof(tv_body),
     .prepare = prepare_if,
     .resize = resize_if,
     .run = run_if,
     .release = release_if},
    {.op = "Loop", ONE_BODY, .run = tv_run_loop},
    {.op = "Scan", ONE_BODY, .run = tv_run_scan},
    {.op = "SequenceMap", ONE_BODY, .run = run_sequence_map},
};

const tv_kernel *tv_control_kernel(const tv_node *node) {
  return tv_kernel_family_find(&(tv_kernel_family){kernels, TV_COUNT_OF(kernels)}, node);
}
