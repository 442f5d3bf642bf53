#include "runtime/likely_shapes.h"

#include <string.h>

enum {
  USUAL_SIZE = 64,  // A fair length for text, and a side that image networks can halve five times.
  IMAGE_SIDE = 224,
};

static int64_t guess_size(tv_dim dim, int axis, bool is_image) {
  const tv_phrase name = tv_dim_phrase(dim);
  if (axis == 0 || strcasestr(name.text, "batch")) {
    return 1;
  }
  // With nothing in a KV cache, a mask over the past and the new tokens is as long as the new tokens.
  if (strncmp(name.text, "past", strlen("past")) == 0 && !strchr(name.text, '+')) {
    return 0;
  }
  return is_image ? IMAGE_SIDE : USUAL_SIZE;
}

void tv_shape_guess(tv_shape *shape) {
  const bool is_image = shape->rank == 4 && (tv_dim_is(shape->dims[1], 3) || tv_dim_is(shape->dims[3], 3));
  for (int axis = 0; axis < shape->rank; axis++) {
    if (!tv_dim_is_known(shape->dims[axis])) {
      shape->dims[axis] = tv_dim_of(guess_size(shape->dims[axis], axis, is_image));
    }
  }
}

// Returns whether there was anything to guess.
static bool guess_inputs(const tv_graph *source, tv_input_choice *choices, tv_shape *shapes) {
  bool guessed = false;
  for (size_t index = 0; index < source->inputs.count; index++) {
    const tv_value *input = source->inputs.items[index];
    shapes[index] = choices[index].shape ? *choices[index].shape : input->fact.type.shape;
    if (!input->constant && tv_shape_has_rank(&shapes[index]) && !tv_shape_is_static(&shapes[index])) {
      tv_shape_guess(&shapes[index]);
      choices[index].shape = &shapes[index];
      guessed = true;
    }
  }
  return guessed;
}

tv_status tv_variant_at_likely_shapes(tv_variant *variant, const tv_input_choice *choices,
                                      tv_variant **out_variant) {
  const tv_graph *source = variant->model->source;
  tv_region region = {0};
  tv_input_choice *likely = tv_region_copy(&region, choices, source->inputs.count, sizeof *choices);
  tv_shape *shapes = TV_REGION_NEW(&region, tv_shape, source->inputs.count);
  tv_status status = likely && shapes ? TV_OK : tv_out_of_memory();
  *out_variant = NULL;
  if (!status && guess_inputs(source, likely, shapes)) {
    status = tv_variant_create(variant->model, &(tv_variant_spec){.inputs = likely}, out_variant);
  }
  tv_region_free(&region);
  const tv_code code = tv_status_code(status);
  if (status && code != TV_SHAPE_ERROR && code != TV_RUN_ERROR && code != TV_LIMIT_ERROR) {
    return status;
  }
  tv_status_free(status);
  *out_variant = *out_variant ? *out_variant : tv_variant_retain(variant);
  return TV_OK;
}
