#include "runtime/state.h"

#include <inttypes.h>

#include "base/checked.h"

// Enough for the caches of most models, which then never reach the heap.
#define PASSING_BYTES 4096

tv_status tv_state_create(size_t count, tv_state **out_state) {
  *out_state = tv_allocate(1, sizeof(tv_state) + count * sizeof(tv_carried));
  if (!*out_state) {
    return tv_out_of_memory();
  }
  (*out_state)->count = count;
  return TV_OK;
}

void tv_state_destroy(tv_state *state) {
  for (size_t index = 0; state && index < state->count; index++) {
    tv_tensor_release(&state->items[index].value);
  }
  tv_free(state);
}

tv_status tv_state_copy(const tv_state *state, tv_state **out_state) {
  tv_state *copy = NULL;
  TV_TRY(tv_state_create(state->count, &copy));
  tv_status status = TV_OK;
  for (size_t index = 0; !status && index < state->count; index++) {
    const tv_carried *item = &state->items[index];
    copy->items[index].axis = item->axis;
    if (item->value.data) {
      // Only memory with room to spare is ever written again.
      status =
          (item->capacity ? tv_tensor_clone : tv_tensor_keep)(&item->value, NULL, &copy->items[index].value);
    }
  }
  if (status) {
    tv_state_destroy(copy);
    return status;
  }
  *out_state = copy;
  return TV_OK;
}

static int64_t length_of(const tv_carried *item) {
  return item->value.data ? item->value.dims[item->axis] : 0;
}

tv_status tv_state_truncate(tv_state *state, int64_t length) {
  int64_t shortest = INT64_MAX;
  for (size_t index = 0; index < state->count; index++) {
    if (state->items[index].axis != TV_NO_AXIS) {
      shortest = tv_min(shortest, length_of(&state->items[index]));
    }
  }
  if (shortest == INT64_MAX) {
    return tv_fail(TV_INPUT_ERROR,
                   "nothing in this state grows, so it cannot be truncated; use reset or copy");
  }
  if (length < 0 || length > shortest) {
    return tv_fail(TV_INPUT_ERROR, "the state has length %" PRId64 ", so it cannot be truncated to %" PRId64,
                   shortest, length);
  }
  for (size_t index = 0; index < state->count; index++) {
    if (state->items[index].axis != TV_NO_AXIS) {
      state->items[index].value.dims[state->items[index].axis] = length;
    }
  }
  return TV_OK;
}

typedef struct stateful_run {
  tv_state *state;
  const tv_graph *graph;
  const tv_link *links;
  tv_tensor *inputs;
  tv_tensor *outputs;
  tv_cache *caches;
  bool grows;
} stateful_run;

static tv_status feed_carried(stateful_run *work, const tv_carried *item, tv_link link) {
  const tv_value *declared = work->graph->inputs.items[link.input];
  tv_tensor *input = &work->inputs[link.input];
  bool fed = input->data != NULL;
  if (!fed && !item->value.data) {
    return tv_fail(TV_INPUT_ERROR, "the state has no value for input '%s'", declared->name);
  }
  if (!fed) {
    *input = item->value;
    tv_blob_retain(input->storage);
    TV_TRY(tv_input_check(declared, input));  // The model may have been resized.
  }
  if (item->axis != TV_NO_AXIS && item->axis < input->rank) {
    work->caches[link.input] = (tv_cache){item->axis, link.output, .capacity = fed ? 0 : item->capacity};
    work->grows = true;
  }
  return TV_OK;
}

static tv_status check_carried(const stateful_run *work, const tv_carried *item, tv_link link) {
  tv_tensor *output = &work->outputs[link.output];
  tv_status status = tv_input_check(work->graph->inputs.items[link.input], output);
  if (!status && item->axis >= output->rank) {
    status = tv_fail(TV_INPUT_ERROR, "it is %s, without the axis that grows", tv_tensor_phrase(output).text);
  }
  return tv_status_context(status, "output '%s' cannot be carried",
                           work->graph->outputs.items[link.output].name);
}

static void commit(const stateful_run *work) {
  for (size_t index = 0; index < work->state->count; index++) {
    tv_carried *item = &work->state->items[index];
    const tv_cache *cache = &work->caches[work->links[index].input];
    tv_tensor *output = &work->outputs[work->links[index].output];
    tv_tensor_release(&item->value);
    item->value = *output;
    item->capacity = cache->extended ? cache->capacity : 0;
    output->data = NULL;
    output->storage = NULL;
  }
}

static tv_status run_and_commit(stateful_run *work, tv_program *program, tv_run *run) {
  const tv_state *state = work->state;
  for (size_t index = 0; index < work->graph->inputs.count; index++) {
    work->caches[index].axis = TV_NO_AXIS;
  }
  for (size_t index = 0; index < state->count; index++) {
    TV_TRY(feed_carried(work, &state->items[index], work->links[index]));
  }
  TV_TRY(
      tv_program_run_growing(program, run, work->inputs, work->grows ? work->caches : NULL, work->outputs));
  tv_status status = TV_OK;
  for (size_t index = 0; !status && index < state->count; index++) {
    status = check_carried(work, &state->items[index], work->links[index]);
  }
  for (size_t index = 0; status && index < work->graph->outputs.count; index++) {
    tv_tensor_release(&work->outputs[index]);
  }
  TV_TRY(status);
  commit(work);
  return TV_OK;
}

tv_status tv_state_run(tv_state *state, const tv_variant *variant, const tv_link *links, tv_run *run,
                       tv_tensor *inputs, tv_tensor *outputs) {
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  stateful_run work = {.state = state,
                       .graph = variant->graph,
                       .links = links,
                       .inputs = inputs,
                       .outputs = outputs,
                       .caches = TV_REGION_NEW(&passing, tv_cache, variant->graph->inputs.count)};
  tv_status status = work.caches ? run_and_commit(&work, variant->program, run) : tv_out_of_memory();
  tv_region_free(&passing);
  return status;
}
