#include "runtime/program.h"

#include "base/log.h"
#include "plan/sizes.h"
#include "runtime/compile.h"
#include "runtime/plan_cache.h"

// Enough for the symbolic sizes of most graphs, which then never reach the heap.
#define PASSING_BYTES 4096
// A decoder has at least its keys and its values. One input that is appended to is more likely just data.
#define LEAST_DECODER_CACHES 2

struct tv_program {
  tv_graph *source;
  tv_compile_options options;
  tv_schedule *bold;
  _Atomic(tv_schedule *) cautious;  // Compiled on first need.
  tv_kv_cache *caches;              // For each input of a decoder; otherwise NULL.
  tv_plan_cache plans;
  // What was packed for a plan that a timeout cut short. The next attempt goes on from there, or else runs
  // with that timeout would never get past their planning.
  _Atomic(tv_weights *) unfinished;
};

static tv_status build(tv_program *program) {
  TV_TRY(tv_compile(program->source, &program->options, TV_SPECULATIVE, &program->bold));
  tv_plan_cache_init(&program->plans, program->bold->step_count);
  program->caches = tv_allocate(program->source->inputs.count, sizeof(tv_kv_cache));
  if (!program->caches) {
    return tv_out_of_memory();
  }
  if (tv_find_kv_caches(program->bold->graph, program->caches) < LEAST_DECODER_CACHES) {
    tv_free(program->caches);
    program->caches = NULL;
  }
  return TV_OK;
}

tv_status tv_program_compile(tv_graph *source, const tv_compile_options *options, tv_program **out_program) {
  tv_program *program = tv_allocate(1, sizeof *program);
  if (!program) {
    return tv_out_of_memory();
  }
  program->source = tv_graph_retain(source);
  program->options = *options;
  tv_weights_retain(options->weights);
  tv_status status = build(program);
  if (status) {
    tv_program_destroy(program);
    return status;
  }
  *out_program = program;
  return TV_OK;
}

void tv_program_destroy(tv_program *program) {
  if (!program) {
    return;
  }
  tv_plan_cache_free(&program->plans);
  tv_weights_release(program->unfinished);
  tv_free(program->caches);
  tv_schedule_destroy(program->bold);
  tv_schedule_destroy(program->cautious);
  tv_weights_release(program->options.weights);
  tv_graph_release(program->source);
  tv_free(program);
}

const tv_graph *tv_program_graph(const tv_program *program) {
  return program->bold->graph;
}

static tv_status get_cautious(tv_program *program, const tv_schedule **out_schedule) {
  if (!atomic_load(&program->cautious)) {
    tv_schedule *compiled = NULL;
    tv_schedule *none = NULL;
    TV_TRY(tv_compile(program->source, &program->options, TV_CAUTIOUS, &compiled));
    tv_log(TV_LOG_INFO,
           "sizes that '%s' seemed to keep equal differ, so it was compiled again with fewer fusions",
           program->source->name);
    if (!atomic_compare_exchange_strong(&program->cautious, &none, compiled)) {
      tv_schedule_destroy(compiled);
    }
  }
  *out_schedule = atomic_load(&program->cautious);
  return TV_OK;
}

static tv_status make_plan(tv_program *program, const tv_plan_request *wanted, tv_weights *weights,
                           tv_team *team, tv_plan **out_plan) {
  TV_TRY(wanted->cautious
             ? TV_OK
             : tv_plan_create(program->bold, wanted->inputs, wanted->dynamic_axes, weights, team, out_plan));
  if (*out_plan) {
    return TV_OK;
  }
  const tv_schedule *cautious = NULL;
  TV_TRY(get_cautious(program, &cautious));
  TV_TRY(tv_plan_create(cautious, wanted->inputs, wanted->dynamic_axes, weights, team, out_plan));
  return *out_plan ? TV_OK
                   : tv_fail(TV_SHAPE_ERROR, "the inputs' shapes contradict sizes that the graph fixes");
}

static tv_status lease_plan(tv_program *program, tv_plan_request wanted, tv_team *team,
                            tv_plan_lease *out_lease) {
  wanted.input_count = program->source->inputs.count;
  *out_lease = tv_plan_cache_find(&program->plans, &wanted);
  if (out_lease->plan) {
    return TV_OK;
  }
  tv_plan *plan = NULL;
  tv_weights *weights = atomic_exchange(&program->unfinished, NULL);
  TV_TRY(weights ? TV_OK : tv_weights_lease(program->options.weights, &weights));
  tv_status status = make_plan(program, &wanted, weights, team, &plan);
  tv_weights_release(tv_status_code(status) == TV_STOPPED ? atomic_exchange(&program->unfinished, weights)
                                                          : weights);
  TV_TRY(status);
  return tv_plan_cache_add(&program->plans, &wanted, plan, out_lease);
}

static tv_status run_request(tv_program *program, tv_run *run, tv_plan_request wanted, const int64_t *sizes,
                             tv_kv_cache *caches, tv_tensor *outputs) {
  tv_plan_lease held;
  TV_TRY(lease_plan(program, wanted, run->team, &held));
  tv_status status = held.frame ? TV_OK : tv_frame_create(held.plan, &held.frame);
  if (!status) {
    held.frame->sizes = sizes;
    held.frame->caches = caches;
    status = tv_frame_run(held.frame, run, wanted.inputs, outputs);
  }
  tv_plan_cache_return(&program->plans, held);
  return status;
}

// Without `extended`, the caches are the program's own, and the outputs are dense copies of them.
static tv_status run_loosely(tv_program *program, tv_run *run, const tv_tensor *inputs, tv_kv_cache *extended,
                             tv_tensor *outputs, tv_region *passing) {
  const tv_graph *graph = program->bold->graph;
  int64_t *sizes = TV_REGION_NEW(passing, int64_t, tv_dims_count(graph->dims));
  uint32_t *dynamic_axes = TV_REGION_NEW(passing, uint32_t, graph->inputs.count);
  if (!sizes || !dynamic_axes) {
    return tv_out_of_memory();
  }
  tv_plan_request wanted = {.inputs = inputs};
  // With an empty past, as for a prompt, nothing has begun to grow.
  if (tv_find_dynamic_axes(graph, extended ? extended : program->caches, inputs, dynamic_axes) > 0 ||
      extended) {
    wanted.dynamic_axes = dynamic_axes;
    // The cautious compilation has no symbols, so it never reads the sizes.
    wanted.cautious = !tv_sizes_evaluate(graph, inputs, NULL, sizes);
  }
  return run_request(program, run, wanted, sizes, extended, outputs);
}

tv_status tv_program_run_growing(tv_program *program, tv_run *run, const tv_tensor *inputs,
                                 tv_kv_cache *caches, tv_tensor *outputs) {
  if (!caches && !program->caches) {
    return run_request(program, run, (tv_plan_request){.inputs = inputs}, NULL, NULL, outputs);
  }
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  tv_status status = run_loosely(program, run, inputs, caches, outputs, &passing);
  tv_region_free(&passing);
  return status;
}

tv_status tv_program_run(tv_program *program, tv_run *run, const tv_tensor *inputs, tv_tensor *outputs) {
  return tv_program_run_growing(program, run, inputs, NULL, outputs);
}

tv_status tv_program_foresee(tv_program *program, tv_team *team, const tv_tensor *inputs,
                             tv_tensor *out_outputs, double *flops) {
  tv_plan_lease held;
  TV_TRY(lease_plan(program, (tv_plan_request){.inputs = inputs}, team, &held));
  const tv_plan *plan = held.plan;
  for (size_t index = 0; index < plan->schedule->graph->outputs.count; index++) {
    const tv_slot *slot = &plan->slots.items[plan->outputs[index]];
    tv_tensor *output = &out_outputs[index];
    *output = slot->tensor;
    output->data = NULL;
    output->storage = NULL;
    output->device = NULL;  // Results come back to the host.
    if (slot->home == TV_DYNAMIC || output->dtype == TV_STRING) {
      output->rank = TV_UNKNOWN_RANK;
    }
    tv_tensor_set_order(output, tv_order_row_major());
  }
  for (int index = 0; flops && index < plan->schedule->step_count; index++) {
    *flops += plan->actions[index].flops;
  }
  tv_plan_cache_return(&program->plans, held);
  return TV_OK;
}

tv_status tv_program_describe(tv_program *program, const tv_tensor *inputs, tv_plan_summary *out_summary) {
  tv_plan_lease held;
  if (inputs || program->source->inputs.count == 0) {
    TV_TRY(lease_plan(program, (tv_plan_request){.inputs = inputs}, NULL, &held));
  } else {
    held = tv_plan_cache_find(&program->plans, NULL);
  }
  const tv_plan *plan = held.plan;
  const tv_schedule *schedule = plan ? plan->schedule : program->bold;
  *out_summary = (tv_plan_summary){.steps = tv_allocate((size_t)schedule->step_count, sizeof(tv_step_info)),
                                   .step_count = schedule->step_count,
                                   .arena_bytes = plan ? plan->arena.bytes : 0,
                                   .live_bytes = plan ? plan->arena.live_bytes : 0};
  for (int index = 0; out_summary->steps && index < schedule->step_count; index++) {
    out_summary->steps[index] = tv_step_describe(schedule, index, plan ? &plan->actions[index] : NULL);
  }
  tv_plan_cache_return(&program->plans, held);
  return out_summary->steps ? TV_OK : tv_out_of_memory();
}
