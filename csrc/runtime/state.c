#include "runtime/state.h"

// Enough for the caches of most models, which then never reach the heap.
#define PASSING_BYTES 4096

static tv_state *allocate_state(size_t count) {
  tv_state *state = tv_allocate(1, sizeof(tv_state) + count * sizeof(tv_carried));
  if (state) {
    atomic_init(&state->references, 1);
    state->count = count;
  }
  return state;
}

static bool may_grow(const tv_carried *item) {
  return item->axis != TV_NO_AXIS && !tv_succession_keeps(item->succession);
}

static tv_succession succession_in(const tv_graph *graph, tv_state_link link, int *out_axis) {
  return tv_succession_of(graph->inputs.items[link.input], graph->outputs.items[link.output].value, out_axis);
}

static void describe_carried(const tv_variant *variant, tv_state_link link, int guessed_axis,
                             tv_carried *item) {
  item->succession = succession_in(tv_program_graph(variant->program), link, &item->axis);
  // The compiled graph has the shapes, but a delegate's partition may hide its branches.
  int unproved = TV_NO_AXIS;
  const tv_succession as_written = succession_in(variant->graph, link, &unproved);
  if (item->succession == TV_COMPUTED && tv_succession_keeps(as_written)) {
    item->succession = as_written;
  }
  item->axis = item->axis != TV_NO_AXIS ? item->axis : guessed_axis;
  item->is_cache = may_grow(item);
}

tv_status tv_state_create(const tv_variant *variant, size_t count, const tv_state_link *links,
                          const int *guessed_axes, tv_state **out_state) {
  *out_state = allocate_state(count);
  for (size_t index = 0; *out_state && index < count; index++) {
    describe_carried(variant, links[index], guessed_axes[index], &(*out_state)->items[index]);
  }
  return *out_state ? TV_OK : tv_out_of_memory();
}

// The same record, for values that are yet to be given.
static tv_status copy_record(const tv_state *state, tv_state **out_state) {
  *out_state = allocate_state(state->count);
  for (size_t index = 0; *out_state && index < state->count; index++) {
    tv_carried *item = &(*out_state)->items[index];
    *item = state->items[index];
    item->value.data = NULL;
    item->value.storage = NULL;
    item->capacity = 0;
  }
  return *out_state ? TV_OK : tv_out_of_memory();
}

tv_state *tv_state_retain(tv_state *state) {
  atomic_fetch_add(&state->references, 1);
  return state;
}

void tv_state_release(tv_state *state) {
  if (state && atomic_fetch_sub(&state->references, 1) == 1) {
    for (size_t index = 0; index < state->count; index++) {
      tv_tensor_release(&state->items[index].value);
    }
    tv_free(state);
  }
}

tv_status tv_state_share(const tv_state *state, tv_state **out_state) {
  *out_state = allocate_state(state->count);
  for (size_t index = 0; *out_state && index < state->count; index++) {
    (*out_state)->items[index] = state->items[index];
    tv_blob_retain(state->items[index].value.storage);
  }
  return *out_state ? TV_OK : tv_out_of_memory();
}

tv_status tv_state_copy(const tv_state *state, tv_state **out_state) {
  tv_state *copy = NULL;
  TV_TRY(copy_record(state, &copy));
  tv_status status = TV_OK;
  for (size_t index = 0; !status && index < state->count; index++) {
    const tv_carried *item = &state->items[index];
    if (item->value.data) {
      // Only memory with room to spare is ever written again.
      status =
          (item->capacity ? tv_tensor_clone : tv_tensor_keep)(&item->value, NULL, &copy->items[index].value);
    }
  }
  if (status) {
    tv_state_release(copy);
    return status;
  }
  *out_state = copy;
  return TV_OK;
}

tv_status tv_state_restore(const tv_state *state, size_t index, const tv_carried *saved,
                           tv_state **out_next) {
  tv_carried item = *saved;
  item.capacity = 0;
  TV_TRY(saved->value.data ? tv_tensor_clone(&saved->value, NULL, &item.value) : TV_OK);
  tv_status status = tv_state_share(state, out_next);
  if (status) {
    tv_tensor_release(&item.value);
    return status;
  }
  tv_tensor_release(&(*out_next)->items[index].value);
  (*out_next)->items[index] = item;
  return TV_OK;
}

typedef struct stateful_run {
  const tv_state *state;
  const tv_graph *graph;
  const tv_state_link *links;
  tv_tensor *inputs;
  tv_tensor *outputs;
  tv_kv_cache *caches;
  tv_past *pasts;
  bool grows;
} stateful_run;

static tv_status feed_carried(stateful_run *work, size_t index) {
  const tv_carried *item = &work->state->items[index];
  const tv_state_link link = work->links[index];
  const tv_value *declared = work->graph->inputs.items[link.input];
  tv_tensor *input = &work->inputs[link.input];
  const bool fed = input->data != NULL;
  work->pasts[index] = (tv_past){input, fed};
  if (!fed && !item->value.data) {
    return tv_fail(TV_INPUT_ERROR, "the state has no value for input '%s'", declared->name);
  }
  if (!fed) {
    *input = item->value;
    tv_blob_retain(input->storage);
    TV_TRY(tv_input_check(declared, input));  // The model may have been resized.
  }
  if (may_grow(item) && item->axis < input->rank) {
    work->caches[link.input] = (tv_kv_cache){item->axis, link.output, .capacity = fed ? 0 : item->capacity};
    work->grows = true;
  }
  return TV_OK;
}

static tv_status check_carried(const stateful_run *work, const tv_carried *item, tv_state_link link) {
  tv_tensor *output = &work->outputs[link.output];
  tv_status status = tv_input_check(work->graph->inputs.items[link.input], output);
  if (!status && may_grow(item) && item->axis >= output->rank) {
    status = tv_fail(TV_INPUT_ERROR, "it is %s, without the axis that grows", tv_tensor_phrase(output).text);
  }
  return tv_status_context(status, "output '%s' cannot be carried",
                           work->graph->outputs.items[link.output].name);
}

static tv_status take_carried(const stateful_run *work, size_t index, tv_carried *item) {
  const tv_state_link link = work->links[index];
  const tv_kv_cache *cache = &work->caches[link.input];
  tv_tensor *output = &work->outputs[link.output];
  if (item->succession == TV_PLACEHOLDER && tv_tensor_count(output) == 0) {
    tv_tensor_release(output);
    const tv_past *past = &work->pasts[index];
    return (past->was_fed ? tv_tensor_clone : tv_tensor_keep)(past->value, NULL, &item->value);
  }
  TV_TRY(check_carried(work, item, link));
  item->value = *output;
  item->capacity = cache->extended ? cache->capacity : 0;
  output->data = NULL;
  output->storage = NULL;
  return TV_OK;
}

static tv_status run_into(stateful_run *work, tv_program *program, tv_run *run, tv_state *next) {
  for (size_t index = 0; index < work->graph->inputs.count; index++) {
    work->caches[index].axis = TV_NO_AXIS;
  }
  for (size_t index = 0; index < next->count; index++) {
    TV_TRY(feed_carried(work, index));
  }
  TV_TRY(
      tv_program_run_growing(program, run, work->inputs, work->grows ? work->caches : NULL, work->outputs));
  tv_status status = TV_OK;
  for (size_t index = 0; !status && index < next->count; index++) {
    status = take_carried(work, index, &next->items[index]);
  }
  for (size_t index = 0; status && index < work->graph->outputs.count; index++) {
    tv_tensor_release(&work->outputs[index]);
  }
  TV_TRY(status);
  tv_state_record(next, work->pasts);
  return TV_OK;
}

tv_status tv_state_run(const tv_state *state, const tv_variant *variant, const tv_state_link *links,
                       tv_run *run, tv_tensor *inputs, tv_tensor *outputs, tv_state **out_next) {
  tv_state *next = NULL;
  TV_TRY(copy_record(state, &next));
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  stateful_run work = {.state = state,
                       .graph = variant->graph,
                       .links = links,
                       .inputs = inputs,
                       .outputs = outputs,
                       .caches = TV_REGION_NEW(&passing, tv_kv_cache, variant->graph->inputs.count),
                       .pasts = TV_REGION_NEW(&passing, tv_past, state->count)};
  tv_status status =
      work.caches && work.pasts ? run_into(&work, variant->program, run, next) : tv_out_of_memory();
  tv_region_free(&passing);
  if (status) {
    tv_state_release(next);
    return status;
  }
  *out_next = next;
  return TV_OK;
}

typedef struct rehearsal {
  tv_state *start;
  const tv_variant *variant;
  const tv_state_link *links;
  tv_run *run;
  const tv_tensor *given;
  tv_tensor *inputs;
  tv_tensor *outputs;
} rehearsal;

// A cache without room has just moved into larger memory, which in real use then serves many runs. Starting
// from there keeps that move out of the times.
static void inherit_room(tv_carried *item, const tv_carried *next) {
  if (item->value.data && item->succession == TV_APPENDED && next->capacity > item->capacity) {
    const int64_t length = item->value.dims[item->axis];
    tv_tensor_release(&item->value);
    item->value = next->value;
    item->value.dims[item->axis] = length;
    item->capacity = next->capacity;
    tv_blob_retain(item->value.storage);
  }
}

static tv_status rehearse(void *context) {
  const rehearsal *job = context;
  tv_state *next = NULL;
  tv_status status =
      tv_state_run(job->start, job->variant, job->links, job->run, job->inputs, job->outputs, &next);
  for (size_t index = 0; index < job->start->count; index++) {
    const int place = job->links[index].input;
    if (!job->given[place].data) {
      tv_tensor_release(&job->inputs[place]);
      if (next) {
        inherit_room(&job->start->items[index], &next->items[index]);
      }
    }
  }
  for (size_t index = 0; index < job->variant->graph->outputs.count; index++) {
    tv_tensor_release(&job->outputs[index]);
  }
  tv_state_release(next);
  return status;
}

tv_status tv_state_profile(const tv_state *state, const tv_variant *variant, const tv_state_link *links,
                           tv_run *run, const tv_tensor *inputs, tv_tensor *outputs, int runs,
                           tv_profile *profile) {
  tv_region region = {0};
  tv_tensor *lent = tv_region_copy(&region, inputs, variant->graph->inputs.count, sizeof *inputs);
  rehearsal job = {NULL, variant, links, run, inputs, lent, outputs};
  tv_status status = lent ? tv_state_share(state, &job.start) : tv_out_of_memory();
  status = status ? status : rehearse(&job);  // Every run that is observed then has the same layouts.
  status = status ? status : tv_profile_work(run, rehearse, &job, runs, profile);
  tv_state_release(job.start);
  tv_region_free(&region);
  return status;
}
