#include "plan/planner.h"

// Enough for the passing needs of nearly every step, which then never reach the heap.
#define PASSING_BYTES 8192
// Steps run side by side only if that is worth waking a worker for.
#define MIN_SIDE_BY_SIDE_COST 20000.0

static tv_status add_inputs(tv_planner *planner, const tv_tensor *inputs) {
  const tv_graph *graph = planner->schedule->graph;
  const uint32_t *dynamic_axes = planner->plan->dynamic_axes;
  planner->contradicted = !tv_sizes_evaluate(graph, inputs, dynamic_axes, planner->sizes) && !dynamic_axes;
  for (size_t index = 0; index < graph->inputs.count; index++) {
    const tv_type *type = &graph->inputs.items[index]->fact.type;
    bool planned = type->kind == TV_TENSOR && !type->optional && !(dynamic_axes && dynamic_axes[index]);
    int slot = TV_NO_SLOT;
    TV_TRY(tv_planner_add_slot(planner, &inputs[index], planned ? TV_IN_INPUT : TV_DYNAMIC, &slot));
    if (planned) {
      tv_tensor_set_order(&tv_planner_slot(planner, slot)->tensor, tv_order_row_major());
      tv_planner_buffer(planner, slot)->index = (int)index;
    }
    tv_planner_define(planner, graph->inputs.items[index], slot);
  }
  return TV_OK;
}

bool tv_plan_serves(const tv_plan *plan, const tv_tensor *inputs, const uint32_t *dynamic_axes) {
  if (!dynamic_axes != !plan->dynamic_axes) {
    return false;
  }
  for (size_t index = 0; index < plan->schedule->graph->inputs.count; index++) {
    const tv_slot *slot = &plan->slots.items[index];
    uint32_t dynamic = dynamic_axes ? dynamic_axes[index] : 0;
    int rank = slot->home == TV_DYNAMIC && !dynamic ? 0 : slot->tensor.rank;
    if ((dynamic_axes && dynamic != plan->dynamic_axes[index]) ||
        (slot->home != TV_DYNAMIC && rank != inputs[index].rank)) {
      return false;
    }
    for (int axis = 0; axis < rank; axis++) {
      if (slot->tensor.dims[axis] != inputs[index].dims[axis] && !((dynamic >> axis) & 1)) {
        return false;
      }
    }
  }
  return true;
}

static tv_status add_steps(tv_planner *planner) {
  const tv_schedule *schedule = planner->schedule;
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  for (int index = 0; index < schedule->step_count && !planner->contradicted; index++) {
    TV_TRY(tv_team_stops(planner->team) ? tv_team_outcome(planner->team) : TV_OK);
    tv_region passing = tv_region_over(buffer, sizeof buffer);
    planner->wave = schedule->waves[index];
    tv_status status = tv_planner_add_step(planner, index, &passing);
    tv_region_free(&passing);
    TV_TRY(tv_node_context(schedule->steps[index].node, status));
  }
  return TV_OK;
}

// An output that is a whole buffer, row-major, is computed straight into the caller's array.
static tv_status add_outputs(tv_planner *planner) {
  const tv_graph *graph = planner->schedule->graph;
  planner->wave++;
  for (size_t index = 0; index < graph->outputs.count; index++) {
    int *slot = &planner->plan->outputs[index];
    const tv_tensor *constant = planner->schedule->constant_outputs[index];
    TV_TRY(constant ? tv_planner_add_slot(planner, constant, TV_KNOWN, slot)
                    : tv_planner_find(planner, graph->outputs.items[index].value, slot));
    tv_planner_touch(planner, *slot);
    tv_slot *result = tv_planner_slot(planner, *slot);
    if (result->home == TV_DYNAMIC) {
      result->index = (int)index;
    }
    tv_buffer *buffer = tv_planner_buffer(planner, *slot);
    if (buffer && buffer->home == TV_IN_ARENA && !buffer->device && result->offset == 0 &&
        result->tensor.dtype != TV_STRING && buffer->bytes == tv_tensor_bytes(&result->tensor) &&
        tv_tensor_is_dense(&result->tensor)) {
      buffer->home = TV_IN_OUTPUT;
      buffer->index = (int)index;
    }
  }
  return TV_OK;
}

// Gives the buffers in one memory their offsets.
static tv_status fill_arena(const tv_planner *planner, const tv_backend *device, tv_region *passing,
                            tv_arena_size *out_size) {
  tv_block *blocks = TV_REGION_NEW(passing, tv_block, planner->buffers.count);
  if (!blocks) {
    return tv_out_of_memory();
  }
  tv_buffer *buffers = planner->buffers.items;
  for (size_t index = 0; index < planner->buffers.count; index++) {
    if (buffers[index].home == TV_IN_ARENA && buffers[index].device == device && buffers[index].whole < 0) {
      blocks[buffers[index].earliest] = buffers[index].block;
    }
  }
  TV_TRY(tv_arena_place(blocks, (int)planner->buffers.count, out_size));
  for (size_t index = 0; index < planner->buffers.count; index++) {
    tv_buffer *buffer = &buffers[index];
    if (buffer->device == device && buffer->whole < 0) {
      buffer->block.offset = blocks[buffer->earliest].offset;
    }
    if (buffer->device == device && device) {
      buffer->home = TV_ON_DEVICE;
      buffer->index = planner->plan->device_count;
    }
  }
  return TV_OK;
}

static tv_status place_buffers(tv_planner *planner, tv_region *passing) {
  tv_plan *plan = planner->plan;
  tv_buffer *buffers = planner->buffers.items;
  TV_TRY(fill_arena(planner, NULL, passing, &plan->arena));
  for (size_t index = planner->buffers.count; index-- > 0;) {
    tv_buffer *buffer = &buffers[index];
    if (buffer->device && buffer->home == TV_IN_ARENA) {
      tv_device_arena *arena = &plan->device_arenas[plan->device_count];
      arena->device = buffer->device;
      TV_TRY(fill_arena(planner, arena->device, passing, &arena->size));
      plan->device_count++;
    }
    if (buffer->whole >= 0) {
      buffer->home = buffers[buffer->whole].home;
      buffer->index = buffers[buffer->whole].index;
      buffer->block.offset += buffers[buffer->whole].block.offset;
    }
  }
  for (size_t index = 0; buffers && index < planner->notes.count; index++) {
    int own = planner->notes.items[index].buffer;
    if (own >= 0) {
      plan->slots.items[index].home = buffers[own].home;
      plan->slots.items[index].index = buffers[own].index;
      plan->slots.items[index].offset += (int64_t)buffers[own].block.offset;
    }
  }
  return TV_OK;
}

static tv_status find_last_steps(tv_plan *plan) {
  const tv_schedule *schedule = plan->schedule;
  plan->last_steps = TV_REGION_NEW(&plan->region, int, plan->slots.count);
  if (!plan->last_steps) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < schedule->step_count; index++) {
    const tv_step *step = &schedule->steps[index];
    for (int operand = 0; operand < step->input_count + step->node->output_count; operand++) {
      int slot = plan->operands.items[plan->actions[index].values + operand];
      if (slot != TV_NO_SLOT) {
        plan->last_steps[slot] = index;
      }
    }
  }
  for (size_t index = 0; index < schedule->graph->outputs.count; index++) {
    plan->last_steps[plan->outputs[index]] = schedule->step_count;
  }
  return TV_OK;
}

// Dynamic steps, bodies and new strings draw on the run's own state, which only the caller's thread may
// touch.
static bool needs_the_caller(const tv_plan *plan, int index) {
  const tv_step *step = &plan->schedule->steps[index];
  const tv_node *node = step->node;
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output] && node->outputs[output]->fact.type.dtype == TV_STRING) {
      return true;
    }
  }
  return plan->actions[index].kind == TV_ACTION_DYNAMIC || step->has_subgraphs || step->kernel->runs_alone;
}

// A wave runs side by side if its largest step, on one thread, is not much more than a fair share of the
// wave. Otherwise the whole team does better on each step in turn.
static void choose_side_by_side(const tv_plan *plan) {
  const tv_schedule *schedule = plan->schedule;
  for (int first = 0, end = 0; first < schedule->step_count; first = end) {
    double total = 0;
    double largest = 0;
    bool possible = true;
    for (; end < schedule->step_count && schedule->waves[end] == schedule->waves[first]; end++) {
      double cost = plan->actions[end].flops + plan->actions[end].bytes;
      total += cost;
      largest = cost > largest ? cost : largest;
      possible = possible && !needs_the_caller(plan, end);
    }
    if (possible && total >= MIN_SIDE_BY_SIDE_COST && largest < total &&
        largest <= 1.25 * total / schedule->threads) {
      plan->actions[first].side_by_side = end - first;
    }
  }
}

static tv_status build(tv_planner *planner, const tv_tensor *inputs, const uint32_t *dynamic_axes,
                       tv_region *passing) {
  tv_plan *plan = planner->plan;
  const tv_graph *graph = planner->schedule->graph;
  planner->sizes = TV_REGION_NEW(passing, int64_t, tv_dims_count(graph->dims));
  planner->slot_of = TV_REGION_NEW(passing, int, graph->value_count);
  plan->actions = TV_REGION_NEW(&plan->region, tv_action, planner->schedule->step_count);
  plan->outputs = TV_REGION_NEW(&plan->region, int, graph->outputs.count);
  plan->dynamic_axes =
      dynamic_axes ? tv_region_copy(&plan->region, dynamic_axes, graph->inputs.count, sizeof *dynamic_axes)
                   : NULL;
  if (!planner->sizes || (dynamic_axes && !plan->dynamic_axes) || !planner->slot_of || !plan->actions ||
      !plan->outputs) {
    return tv_out_of_memory();
  }
  TV_TRY(add_inputs(planner, inputs));
  TV_TRY(add_steps(planner));
  if (planner->contradicted) {
    return TV_OK;
  }
  TV_TRY(add_outputs(planner));
  TV_TRY(place_buffers(planner, passing));
  choose_side_by_side(plan);
  return find_last_steps(plan);
}

tv_status tv_plan_create(const tv_schedule *schedule, const tv_tensor *inputs, const uint32_t *dynamic_axes,
                         tv_weights *weights, tv_team *team, tv_plan **out_plan) {
  *out_plan = NULL;
  tv_planner planner = {.plan = tv_allocate(1, sizeof(tv_plan)), .schedule = schedule, .team = team};
  if (!planner.plan) {
    return tv_out_of_memory();
  }
  planner.plan->schedule = schedule;
  planner.plan->weights = tv_weights_retain(weights);
  tv_region passing = {0};
  tv_status status = build(&planner, inputs, dynamic_axes, &passing);
  tv_region_free(&passing);
  tv_free(planner.buffers.items);
  tv_free(planner.notes.items);
  if (status || planner.contradicted) {
    tv_plan_destroy(planner.plan);
  } else {
    *out_plan = planner.plan;
  }
  return status;
}

void tv_plan_destroy(tv_plan *plan) {
  if (!plan) {
    return;
  }
  for (size_t index = 0; index < plan->known.count; index++) {
    tv_blob_release(plan->known.items[index]);
  }
  tv_weights_release(plan->weights);
  tv_free(plan->known.items);
  tv_free(plan->slots.items);
  tv_free(plan->operands.items);
  tv_region_free(&plan->region);
  tv_free(plan);
}
