// Takes a caller's entries for the outputs, and refuses arrays that cannot be written into.
#include "api/invocation.h"

// Whether the ranges of memory in which two tensors lie meet. Strided ones may still share no element.
static bool may_overlap(const tv_tensor *a, const tv_tensor *b) {
  const tv_tensor *both[] = {a, b};
  uintptr_t begin[2];
  uintptr_t end[2];
  for (int side = 0; side < 2; side++) {
    const tv_tensor *tensor = both[side];
    if (!tv_api_has_numbers(tensor) || !tensor->data || tv_tensor_count(tensor) == 0) {
      return false;
    }
    const int64_t size = (int64_t)tv_dtype_size(tensor->dtype);
    begin[side] = (uintptr_t)tensor->data;
    end[side] = begin[side] + (uintptr_t)size;
    for (int axis = 0; axis < tensor->rank; axis++) {
      const int64_t reach = (tensor->dims[axis] - 1) * tensor->strides[axis] * size;
      *(reach < 0 ? &begin[side] : &end[side]) += (uintptr_t)reach;
    }
  }
  return begin[0] < end[1] && begin[1] < end[0];
}

static tv_status write_into(tv_invocation *call, size_t place, const tv_tensor *destination) {
  const tv_graph *graph = call->variant->graph;
  const char *name = graph->outputs.items[place].name;
  if (!tv_api_has_numbers(destination)) {
    return tv_fail(TV_INPUT_ERROR, "output '%s' can be written only into a tensor of numbers or bools", name);
  }
  const tv_dtype dtype = call->variant->output_types[place].dtype;
  if (dtype != TV_UNDEFINED && dtype != destination->dtype) {
    return tv_fail(TV_INPUT_ERROR, "output '%s' needs an array of %s, not of %s", name, tv_dtype_name(dtype),
                   tv_dtype_name(destination->dtype));
  }
  for (size_t other = 0; other < graph->outputs.count; other++) {
    const tv_tensor *taken = &call->outputs[other];
    if (may_overlap(taken, destination) && tv_tensor_is_dense(taken) && tv_tensor_is_dense(destination)) {
      return tv_fail(TV_INPUT_ERROR, "the arrays for outputs '%s' and '%s' overlap",
                     graph->outputs.items[other].name, name);
    }
  }
  // An input that would change during the run is copied.
  for (size_t input = 0; input < graph->inputs.count; input++) {
    if (may_overlap(&call->inputs[input], destination)) {
      const tv_tensor borrowed = call->inputs[input];
      TV_TRY(tv_tensor_clone(&borrowed, NULL, &call->inputs[input]));
    }
  }
  call->outputs[place] = *destination;
  call->outputs[place].storage = NULL;
  return TV_OK;
}

tv_status tv_invocation_aim(tv_invocation *call, tolva_array **outputs, const size_t *places,
                            size_t output_count) {
  TV_REQUIRE_LIST(outputs, output_count);
  call->targets = outputs;
  call->places = places;
  call->fresh = TV_REGION_NEW(&call->region, tolva_array *, output_count);
  if (!call->fresh) {
    return tv_out_of_memory();
  }
  call->target_count = output_count;
  for (size_t index = 0; index < output_count; index++) {
    if (!outputs[index]) {
      TV_TRY(tv_api_array(&(tv_tensor){0}, &call->fresh[index]));
    } else if (outputs[index]->value.data) {
      TV_TRY(write_into(call, places ? places[index] : index, &outputs[index]->value));
    }
  }
  return TV_OK;
}
