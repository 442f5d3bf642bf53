// Sequences and optionals. A sequence is immutable and shares its tensors, so changing one copies no data.
#include "ops/sequence.h"

#include <inttypes.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "tensor/collection.h"

// Describing one item or setting up its copy, in simple operations.
#define ITEM_COST 64

// Frees `items`, which may be NULL for want of memory.
static tv_status give_sequence(const tv_call *call, tv_tensor *items, int64_t count) {
  tv_tensor *output = call->outputs[0];
  tv_status status = items ? tv_team_outcome(call->team) : tv_out_of_memory();
  status = status ? status
                  : tv_collection_create(TV_SEQUENCE, output->dtype, items, count, call->allocator,
                                         call->team, output);
  tv_free(items);
  return status;
}

static tv_status run_construct(const tv_call *call) {
  tv_tensor *items = tv_allocate((size_t)call->input_count, sizeof(tv_tensor));
  for (int input = 0; items && input < call->input_count; input++) {
    items[input] = *call->inputs[input];
  }
  return give_sequence(call, items, call->input_count);
}

// Reads a position from -count through `last`, which is also the default.
static tv_status find_position(const tv_call *call, int input, int64_t last, int64_t *out_position) {
  int64_t count = tv_collection_of(call->inputs[0])->count;
  const tv_tensor *given = tv_call_input(call, input);
  int64_t position = given ? tv_tensor_get_int(given, 0) : last;
  if (position < -count || position > last || last < 0) {
    return tv_fail(TV_RUN_ERROR, "position %" PRId64 " is out of range for a sequence of length %" PRId64,
                   position, count);
  }
  *out_position = position < 0 ? position + count : position;
  return TV_OK;
}

static tv_status run_insert(const tv_call *call) {
  const tv_collection *old = tv_collection_of(call->inputs[0]);
  int64_t position = 0;
  TV_TRY(find_position(call, 2, old->count, &position));
  if (position == old->count) {
    return tv_sequence_append(call->inputs[0], call->inputs[1], call->allocator, call->team,
                              call->outputs[0]);
  }
  tv_tensor *items = tv_allocate((size_t)old->count + 1, sizeof(tv_tensor));
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; items && index <= old->count && !tv_pace_stops(&pace, ITEM_COST); index++) {
    items[index] = index == position ? *call->inputs[1] : old->items[index - (index > position)];
  }
  return give_sequence(call, items, old->count + 1);
}

static tv_status run_erase(const tv_call *call) {
  const tv_collection *old = tv_collection_of(call->inputs[0]);
  int64_t position = 0;
  TV_TRY(find_position(call, 1, old->count - 1, &position));
  tv_tensor *items = tv_allocate((size_t)old->count, sizeof(tv_tensor));
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; items && index < old->count - 1 && !tv_pace_stops(&pace, ITEM_COST); index++) {
    items[index] = old->items[index + (index >= position)];
  }
  return give_sequence(call, items, old->count - 1);
}

static tv_status run_at(const tv_call *call) {
  const tv_collection *sequence = tv_collection_of(call->inputs[0]);
  int64_t position = 0;
  TV_TRY(find_position(call, 1, sequence->count - 1, &position));
  return tv_call_give(call, 0, &sequence->items[position]);
}

static tv_status run_length(const tv_call *call) {
  *(int64_t *)call->outputs[0]->data = tv_collection_of(call->inputs[0])->count;
  return TV_OK;
}

static tv_tensor part_of(const tv_tensor *whole, int axis, int64_t start, int64_t size) {
  tv_tensor part = *whole;
  part.dims[axis] = size;
  if (tv_tensor_count(&part) > 0) {
    part.data = (char *)whole->data + start * whole->strides[axis] * (int64_t)tv_dtype_size(whole->dtype);
  }
  return part;
}

static void drop_axis(tv_tensor *tensor, int axis) {
  for (tensor->rank--; axis < tensor->rank; axis++) {
    tensor->dims[axis] = tensor->dims[axis + 1];
    tensor->strides[axis] = tensor->strides[axis + 1];
  }
}

static tv_status check_sizes(const tv_tensor *split, int64_t length) {
  int64_t rest = length;
  for (int64_t index = 0; index < split->dims[0] && rest >= 0; index++) {
    int64_t size = tv_tensor_get_int(split, index);
    rest = size < 0 ? -1 : rest - size;
  }
  return rest == 0
             ? TV_OK
             : tv_fail(TV_RUN_ERROR, "the sizes in 'split' must not be negative, and must add up to %" PRId64,
                       length);
}

static tv_status run_split(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const tv_tensor *split = tv_call_input(call, 1);
  tv_cuts cuts;
  tv_fact sizes;
  if (split) {
    tv_fact_from_tensor(&sizes, split);
  }
  TV_TRY(tv_sequence_cuts(call->node, split ? &sizes : NULL, input->rank, &cuts));
  int64_t length = input->dims[cuts.axis];
  bool listed = split && split->rank == 1;
  int64_t chunk = split && !listed ? tv_tensor_get_int(split, 0) : 1;
  if (chunk < 1) {
    return tv_fail(TV_RUN_ERROR, "'split' is %" PRId64 ", but must be positive", chunk);
  }
  TV_TRY(listed ? check_sizes(split, length) : TV_OK);
  int64_t count = listed ? split->dims[0] : tv_divide_up(length, chunk);
  TV_TRY(tv_allocator_check(call->allocator, (size_t)count * sizeof(tv_tensor)));
  tv_tensor *items = tv_allocate((size_t)count, sizeof(tv_tensor));
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0, start = 0; items && index < count && !tv_pace_stops(&pace, ITEM_COST); index++) {
    int64_t size = listed ? tv_tensor_get_int(split, index) : tv_min(chunk, length - start);
    items[index] = part_of(input, cuts.axis, start, size);
    start += size;
    if (cuts.drops_axis) {
      drop_axis(&items[index], cuts.axis);
    }
  }
  return give_sequence(call, items, count);
}

// The shape of the result, if all the tensors agree with the first.
static tv_status joined_shape(const tv_collection *sequence, int axis, bool stacks, int64_t *out_dims) {
  const tv_tensor *first = &sequence->items[0];
  for (int source = 0; source < first->rank; source++) {
    out_dims[source + (stacks && source >= axis)] = first->dims[source];
  }
  out_dims[axis] = 0;
  for (int64_t index = 0; index < sequence->count; index++) {
    const tv_tensor *item = &sequence->items[index];
    bool agrees = item->rank == first->rank;
    for (int other = 0; agrees && other < first->rank; other++) {
      agrees = item->dims[other] == first->dims[other] || (!stacks && other == axis);
    }
    if (!agrees || !tv_checked_add(out_dims[axis], stacks ? 1 : item->dims[axis], &out_dims[axis])) {
      return tv_fail(TV_SHAPE_ERROR, "tensor %" PRId64 " is %s, which cannot be joined to %s on axis %d",
                     index, tv_tensor_phrase(item).text, tv_tensor_phrase(first).text, axis);
    }
  }
  return TV_OK;
}

static tv_status run_concat(const tv_call *call) {
  const tv_collection *sequence = tv_collection_of(call->inputs[0]);
  if (sequence->count == 0) {
    return tv_fail(TV_RUN_ERROR, "the sequence is empty, so the result has no shape");
  }
  bool stacks = tv_node_int(call->node, "new_axis");
  int rank = sequence->items[0].rank + stacks;
  int axis = 0;
  int64_t dims[TV_MAX_RANK + 1];
  TV_TRY(tv_axis_normalize(tv_node_int(call->node, "axis"), rank, &axis));
  TV_TRY(joined_shape(sequence, axis, stacks, dims));
  TV_TRY(tv_call_allocate(call, 0, rank, dims));
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0, start = 0; index < sequence->count; index++) {
    const tv_tensor *item = &sequence->items[index];
    if (tv_pace_stops(&pace, ITEM_COST + tv_tensor_count(item))) {
      break;
    }
    tv_tensor place = part_of(call->outputs[0], axis, start, stacks ? 1 : item->dims[axis]);
    start += place.dims[axis];
    if (stacks) {
      drop_axis(&place, axis);
    }
    tv_tensor_copy(item, &place, call->team);
  }
  return tv_call_adopt_strings(call, call->outputs[0]);
}

static tv_status run_optional(const tv_call *call) {
  const tv_tensor *content = tv_call_input(call, 0);
  return tv_call_give(call, 0,
                      content ? content : &(tv_tensor){.kind = TV_NOTHING, .dtype = call->outputs[0]->dtype});
}

static tv_status run_get(const tv_call *call) {
  return call->inputs[0]->kind == TV_NOTHING ? tv_fail(TV_RUN_ERROR, "the optional is empty")
                                             : tv_call_give(call, 0, call->inputs[0]);
}

static tv_status run_has(const tv_call *call) {
  const tv_tensor *input = tv_call_input(call, 0);
  *(uint8_t *)call->outputs[0]->data = input && input->kind != TV_NOTHING;
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "SequenceEmpty", .run = run_construct},
    {.op = "SequenceConstruct", .strided_inputs = TV_ALL_INPUTS, .run = run_construct},
    {.op = "SequenceInsert", .strided_inputs = TV_ALL_INPUTS, .run = run_insert},
    {.op = "SequenceErase", .run = run_erase},
    {.op = "SequenceAt", .run = run_at},
    {.op = "SequenceLength", .run = run_length},
    {.op = "SplitToSequence", .strided_inputs = TV_ALL_INPUTS, .run = run_split},
    {.op = "ConcatFromSequence", .run = run_concat},
    {.op = "Optional", .run = run_optional},
    {.op = "OptionalGetElement", .run = run_get},
    {.op = "OptionalHasElement", .run = run_has},
};

TV_DEFINE_KERNELS(sequence, kernels);
