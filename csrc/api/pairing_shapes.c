// What the names of a carried value's sizes tell: which axis grows, and how large the first value is.
#include <string.h>

#include "api/pairing.h"

static bool is_same_symbol(const char *a, const char *b) {
  return a && b && strcmp(a, b) == 0;
}

// The last axis of the port that has this symbol, or TV_NO_AXIS.
static int axis_named(const tolva_port *port, const char *symbol) {
  int axis = port->shape.rank - 1;
  while (axis >= 0 && !is_same_symbol(port->symbols[axis], symbol)) {
    axis--;
  }
  return axis >= 0 ? axis : TV_NO_AXIS;
}

// Whether an input that is not carried has this symbol, so that each run's caller decides it.
static bool is_fed(const tv_pairing *pairing, const tolva_model *model, const char *symbol) {
  for (size_t port = 0; port < tolva_model_input_count(model); port++) {
    if (!pairing->is_carried[model->declaration.ports.items[port]] &&
        axis_named(&model->inputs[port], symbol) != TV_NO_AXIS) {
      return true;
    }
  }
  return false;
}

// The output that follows a carried input, or the input itself if the output's rank tells nothing.
static const tolva_port *successor(const tolva_model *model, tv_state_link link) {
  const tolva_port *past = &model->inputs[link.input];
  const tolva_port *present = &model->outputs[link.output];
  return present->shape.rank == past->shape.rank ? present : past;
}

int tv_pair_named_axis(const tv_pairing *pairing, const tolva_model *model, size_t pair) {
  const tolva_port *past = &model->inputs[pairing->links[pair].input];
  const tolva_port *present = successor(model, pairing->links[pair]);
  for (int axis = 0; axis < past->shape.rank; axis++) {
    const char *before = past->symbols[axis];
    const char *after = present->symbols[axis];
    if (before && !is_fed(pairing, model, before) &&
        (strstr(before, "past") ||
         (after && !is_same_symbol(before, after) && !is_fed(pairing, model, after)))) {
      return axis;
    }
  }
  return TV_NO_AXIS;
}

// A port's size, if it is fixed or a given array has its symbol. Otherwise TOLVA_UNKNOWN.
static int64_t told_size(const tolva_model *model, const tolva_array *const *given, const tolva_port *port,
                         int axis) {
  int64_t size = port->shape.dims[axis];
  for (size_t other = 0; given && other < tolva_model_input_count(model); other++) {
    const tolva_array *array = given[model->declaration.ports.items[other]];
    const int same = array ? axis_named(&model->inputs[other], port->symbols[axis]) : TV_NO_AXIS;
    if (same != TV_NO_AXIS && same < tolva_array_shape(array).rank) {
      size = array->value.dims[same];
    }
  }
  return size;
}

static int64_t batch_size(const tv_pairing *pairing, const tolva_array *const *given) {
  for (size_t index = 0; given && index < pairing->inputs.count; index++) {
    const tolva_shape shape = tolva_array_shape(given[pairing->inputs.items[index]]);
    if (shape.rank > 0) {
      return shape.dims[0];
    }
  }
  return 1;
}

tolva_shape tv_pair_first_shape(const tv_pairing *pairing, const tolva_model *model, size_t pair,
                                const tolva_array *const *given) {
  const tolva_port *past = &model->inputs[pairing->links[pair].input];
  const tolva_port *present = successor(model, pairing->links[pair]);
  tolva_shape shape = {.rank = past->shape.rank};
  for (int axis = 0; axis < shape.rank; axis++) {
    int64_t size = axis == pairing->blank->items[pair].axis ? 0 : told_size(model, given, past, axis);
    size = size != TOLVA_UNKNOWN ? size : told_size(model, given, present, axis);
    shape.dims[axis] = size != TOLVA_UNKNOWN ? size : batch_size(pairing, given);
  }
  return shape;
}

tv_status tv_pair_zeros(const tv_pair *pair, const tolva_shape *shape, tv_tensor *out_value) {
  if (shape->rank == TOLVA_UNKNOWN) {
    return tv_fail(TV_INPUT_ERROR, "the rank of '%s' is unknown, so the first feed must give it",
                   pair->names.input);
  }
  tv_status status = tv_tensor_init(out_value, pair->dtype, shape->rank, shape->dims);
  status = status ? status : tv_tensor_allocate(out_value, NULL);
  if (!status) {
    memset(out_value->data, 0, tv_tensor_bytes(out_value));  // For strings too: NULL is the empty one.
  }
  return tv_status_context(status, "the first value of '%s'", pair->names.input);
}
