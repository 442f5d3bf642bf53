#include "runtime/program.h"

#include "base/lock.h"
#include "plan/sizes.h"
#include "runtime/compile.h"
#include "runtime/executor.h"

// Enough for the handful of shapes that a service alternates between. A stream of ever new ones, as in
// decoding, just cycles through.
#define CACHED_PLANS 16

// Enough for the symbolic sizes of most graphs, which then never reach the heap.
#define PASSING_BYTES 2048

// What a plan is wanted for.
typedef struct request {
  const tv_tensor *inputs;
  const uint32_t *loose_axes;  // May be NULL.
  bool cautious;               // The loose sizes are known to break an assumption.
} request;

typedef struct cached_plan {
  tv_plan *plan;
  bool cautious;  // As in its request.
  // All under the program's lock.
  int references;
  uint64_t last_used;
  tv_frame *idle_frames;
} cached_plan;

struct tv_program {
  atomic_long references;
  tv_graph *source;
  tv_compile_options options;
  tv_schedule *bold;
  _Atomic(tv_schedule *) cautious;  // Compiled on first need.
  tv_lock lock;
  uint64_t clock;
  cached_plan *plans[CACHED_PLANS];
};

tv_status tv_program_compile(tv_graph *source, const tv_compile_options *options, tv_program **out_program) {
  tv_program *program = tv_allocate(1, sizeof *program);
  if (!program) {
    return tv_out_of_memory();
  }
  atomic_init(&program->references, 1);
  program->source = tv_graph_retain(source);
  program->options = *options;
  tv_weights_retain(options->weights);
  tv_status status = tv_compile(source, &program->options, TV_BOLD, &program->bold);
  if (status) {
    tv_program_release(program);
    return status;
  }
  *out_program = program;
  return TV_OK;
}

tv_program *tv_program_retain(tv_program *program) {
  atomic_fetch_add(&program->references, 1);
  return program;
}

static void cached_plan_destroy(cached_plan *cached) {
  if (!cached) {
    return;
  }
  while (cached->idle_frames) {
    tv_frame *frame = cached->idle_frames;
    cached->idle_frames = frame->next;
    tv_frame_destroy(frame);
  }
  tv_plan_destroy(cached->plan);
  tv_free(cached);
}

void tv_program_release(tv_program *program) {
  if (!program || atomic_fetch_sub(&program->references, 1) != 1) {
    return;
  }
  for (int index = 0; index < CACHED_PLANS; index++) {
    cached_plan_destroy(program->plans[index]);
  }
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
    if (!atomic_compare_exchange_strong(&program->cautious, &none, compiled)) {
      tv_schedule_destroy(compiled);
    }
  }
  *out_schedule = atomic_load(&program->cautious);
  return TV_OK;
}

static tv_status make_plan(tv_program *program, const request *wanted, tv_plan **out_plan) {
  TV_TRY(wanted->cautious ? TV_OK
                          : tv_plan_create(program->bold, wanted->inputs, wanted->loose_axes, out_plan));
  if (*out_plan) {
    return TV_OK;
  }
  const tv_schedule *cautious = NULL;
  TV_TRY(get_cautious(program, &cautious));
  TV_TRY(tv_plan_create(cautious, wanted->inputs, wanted->loose_axes, out_plan));
  return *out_plan ? TV_OK
                   : tv_fail(TV_SHAPE_ERROR, "the inputs' shapes contradict sizes that the graph fixes");
}

static bool serves(const cached_plan *cached, const request *wanted) {
  return cached->cautious == wanted->cautious &&
         tv_plan_serves(cached->plan, wanted->inputs, wanted->loose_axes);
}

// A cached plan, held for one caller, and one of its idle frames if it has any.
typedef struct lease {
  cached_plan *cached;
  tv_frame *frame;
} lease;

// Without a request, finds the plan used last.
static lease lease_cached(tv_program *program, const request *wanted) {
  lease found = {0};
  tv_lock_acquire(&program->lock);
  for (int index = 0; index < CACHED_PLANS && !found.cached; index++) {
    cached_plan *cached = program->plans[index];
    if (cached && (wanted ? serves(cached, wanted) : cached->last_used == program->clock)) {
      found = (lease){cached, cached->idle_frames};
      cached->idle_frames = found.frame ? found.frame->next : NULL;
      cached->references++;
      cached->last_used = ++program->clock;
    }
  }
  tv_lock_release(&program->lock);
  return found;
}

static void end_lease(tv_program *program, lease held) {
  if (!held.cached) {
    return;
  }
  tv_lock_acquire(&program->lock);
  if (held.frame) {
    held.frame->next = held.cached->idle_frames;
    held.cached->idle_frames = held.frame;
  }
  bool last = --held.cached->references == 0;
  tv_lock_release(&program->lock);
  if (last) {
    cached_plan_destroy(held.cached);
  }
}

// Caches the plan in place of the one that has gone unused for longest.
static void insert(tv_program *program, cached_plan *added) {
  tv_lock_acquire(&program->lock);
  int oldest = 0;
  for (int index = 1; index < CACHED_PLANS && program->plans[oldest]; index++) {
    if (!program->plans[index] || program->plans[index]->last_used < program->plans[oldest]->last_used) {
      oldest = index;
    }
  }
  cached_plan *evicted = program->plans[oldest];
  added->references++;
  added->last_used = ++program->clock;
  program->plans[oldest] = added;
  tv_lock_release(&program->lock);
  end_lease(program, (lease){evicted, NULL});
}

static tv_status lease_plan(tv_program *program, const request *wanted, lease *out_lease) {
  *out_lease = lease_cached(program, wanted);
  if (out_lease->cached) {
    return TV_OK;
  }
  cached_plan *added = tv_allocate(1, sizeof *added);
  if (!added) {
    return tv_out_of_memory();
  }
  tv_status status = make_plan(program, wanted, &added->plan);
  if (status) {
    tv_free(added);
    return status;
  }
  added->references = 1;
  added->cautious = wanted->cautious;
  insert(program, added);
  out_lease->cached = added;
  return TV_OK;
}

static tv_status run_request(tv_program *program, tv_run *run, const request *wanted, const int64_t *sizes,
                             tv_cache *caches, tv_tensor *outputs) {
  lease held;
  TV_TRY(lease_plan(program, wanted, &held));
  tv_status status = held.frame ? TV_OK : tv_frame_create(held.cached->plan, &held.frame);
  if (!status) {
    held.frame->sizes = sizes;
    held.frame->caches = caches;
    status = tv_frame_run(held.frame, run, wanted->inputs, outputs);
  }
  end_lease(program, held);
  return status;
}

tv_status tv_program_run(tv_program *program, tv_run *run, const tv_tensor *inputs, tv_tensor *outputs) {
  return run_request(program, run, &(request){.inputs = inputs}, NULL, NULL, outputs);
}

tv_status tv_program_run_growing(tv_program *program, tv_run *run, const tv_tensor *inputs,
                                 const uint32_t *loose_axes, tv_cache *caches, tv_tensor *outputs) {
  const tv_graph *graph = program->bold->graph;
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  int64_t *sizes = TV_REGION_NEW(&passing, int64_t, tv_dims_count(graph->dims));
  if (!sizes) {
    return tv_out_of_memory();
  }
  // The cautious compilation has no symbols, so it never reads the sizes.
  request wanted = {inputs, loose_axes, .cautious = !tv_sizes_evaluate(graph, inputs, NULL, sizes)};
  tv_status status = run_request(program, run, &wanted, sizes, caches, outputs);
  tv_region_free(&passing);
  return status;
}

tv_status tv_program_foresee(tv_program *program, const tv_tensor *inputs, tv_tensor *out_outputs,
                             double *flops) {
  lease held;
  TV_TRY(lease_plan(program, &(request){.inputs = inputs}, &held));
  const tv_plan *plan = held.cached->plan;
  for (size_t index = 0; index < plan->schedule->graph->outputs.count; index++) {
    const tv_slot *slot = &plan->slots.items[plan->outputs[index]];
    tv_tensor *output = &out_outputs[index];
    *output = slot->tensor;
    output->data = NULL;
    output->storage = NULL;
    if (slot->home == TV_LATE || output->dtype == TV_STRING) {
      output->rank = TV_UNKNOWN_RANK;
    }
    tv_tensor_set_order(output, tv_order_row_major());
  }
  for (int index = 0; flops && index < plan->schedule->step_count; index++) {
    *flops += plan->actions[index].flops;
  }
  end_lease(program, held);
  return TV_OK;
}

tv_status tv_program_describe(tv_program *program, const tv_tensor *inputs, tv_plan_summary *out_summary) {
  lease held;
  if (inputs || program->source->inputs.count == 0) {
    TV_TRY(lease_plan(program, &(request){.inputs = inputs}, &held));
  } else {
    held = lease_cached(program, NULL);
  }
  const tv_plan *plan = held.cached ? held.cached->plan : NULL;
  const tv_schedule *schedule = plan ? plan->schedule : program->bold;
  *out_summary = (tv_plan_summary){.steps = tv_allocate((size_t)schedule->step_count, sizeof(tv_step_info)),
                                   .step_count = schedule->step_count,
                                   .arena_bytes = plan ? plan->arena.bytes : 0,
                                   .live_bytes = plan ? plan->arena.live_bytes : 0};
  for (int index = 0; out_summary->steps && index < schedule->step_count; index++) {
    out_summary->steps[index] = tv_step_describe(schedule, index, plan ? &plan->actions[index] : NULL);
  }
  end_lease(program, held);
  return out_summary->steps ? TV_OK : tv_out_of_memory();
}
