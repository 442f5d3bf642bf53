// Reads the shapes that a caller declares for a graph's inputs, and finds inputs by name.
#include <inttypes.h>

#include "api/model.h"

tv_phrase tv_input_list_phrase(const tv_graph *source, tv_input_list inputs) {
  tv_name_list names = {0};
  for (size_t index = 0; index < inputs.count; index++) {
    tv_name_list_add(&names, source->inputs.items[inputs.items[index]]->name);
  }
  return tv_name_list_phrase(&names, "input");
}

bool tv_declared_inputs_find(const tv_declared_inputs *declaration, const char *name, size_t *out_input) {
  const tv_input_choice *choice = tv_map_get_name(&declaration->by_name, name);
  *out_input = choice ? (size_t)(choice - declaration->choices) : 0;
  return choice != NULL;
}

tv_status tv_refuse_input_name(const tv_graph *source, tv_input_list expected, const char *name) {
  tv_suggestion nearest = {.wanted = name};
  for (size_t index = 0; index < source->inputs.count; index++) {
    tv_suggestion_offer(&nearest, source->inputs.items[index]->name);
  }
  return tv_fail(TV_INPUT_ERROR, "the model has no input '%s'; it takes %s%s", name,
                 tv_input_list_phrase(source, expected).text, tv_suggestion_phrase(&nearest).text);
}

static tv_status declare(tv_declared_inputs *declaration, size_t input, const tv_shape *shape) {
  declaration->choices[input].shape = tv_region_copy(&declaration->region, shape, 1, sizeof *shape);
  return declaration->choices[input].shape ? tv_dims_status(declaration->dims) : tv_out_of_memory();
}

static tv_status start(tv_declared_inputs *declaration, const tv_graph *source,
                       const tv_declared_inputs *earlier) {
  declaration->choices = TV_REGION_NEW(&declaration->region, tv_input_choice, source->inputs.count);
  size_t *ports = TV_REGION_NEW(&declaration->region, size_t, source->inputs.count);
  if (!declaration->choices || !ports) {
    return tv_out_of_memory();
  }
  declaration->ports.items = ports;
  TV_TRY(tv_dims_create(&declaration->dims));
  for (size_t index = 0; index < source->inputs.count; index++) {
    const tv_value *input = source->inputs.items[index];
    TV_TRY(tv_map_put_name(&declaration->by_name, input->name, &declaration->choices[index]));
    if (!input->constant) {
      ports[declaration->ports.count++] = index;
    }
    if (earlier && earlier->choices[index].shape) {
      tv_shape shape = *earlier->choices[index].shape;
      tv_shape_import(declaration->dims, &shape);
      TV_TRY(declare(declaration, index, &shape));
    }
  }
  return TV_OK;
}

static tv_status read_shape(const tolva_input_shape *given, tv_dims *dims, tv_shape *out_shape) {
  if (given->shape.rank < TOLVA_UNKNOWN || given->shape.rank > TOLVA_MAX_RANK) {
    return tv_fail(TV_SHAPE_ERROR, "a rank is from 0 to %d, or TOLVA_UNKNOWN, not %" PRId32, TOLVA_MAX_RANK,
                   given->shape.rank);
  }
  *out_shape = (tv_shape){.rank = given->shape.rank};
  for (int axis = 0; axis < out_shape->rank; axis++) {
    const int64_t size = given->shape.dims[axis];
    const char *symbol = given->symbols[axis];
    if (size < TOLVA_UNKNOWN) {
      return tv_fail(TV_SHAPE_ERROR, "a size is from 0 up, or TOLVA_UNKNOWN, not %" PRId64, size);
    }
    const bool is_named = symbol && *symbol;
    out_shape->dims[axis] = size >= 0  ? tv_dim_of(size)
                            : is_named ? tv_dim_symbol(dims, symbol)
                                       : tv_dim_unknown();
  }
  return TV_OK;
}

tv_status tv_declared_inputs_read(tv_declared_inputs *declaration, const tv_graph *source,
                                  const tv_declared_inputs *earlier, const tolva_input_shape *shapes,
                                  size_t shape_count) {
  TV_REQUIRE_LIST(shapes, shape_count);
  TV_TRY(start(declaration, source, earlier));
  for (size_t index = 0; index < shape_count; index++) {
    tolva_input_shape given;
    TV_TRY(tv_struct_read_item(shapes, index, &given, sizeof given));
    if (!given.name && index >= declaration->ports.count) {
      return tv_fail(TV_INPUT_ERROR, "the model takes %s, but got %zu shapes",
                     tv_input_list_phrase(source, declaration->ports).text, shape_count);
    }
    size_t input = given.name ? 0 : declaration->ports.items[index];
    if (given.name && !tv_declared_inputs_find(declaration, given.name, &input)) {
      return tv_refuse_input_name(source, declaration->ports, given.name);
    }
    tv_shape shape;
    TV_TRY(tv_status_context(read_shape(&given, declaration->dims, &shape), "the shape of input '%s'",
                             source->inputs.items[input]->name));
    TV_TRY(declare(declaration, input, &shape));
  }
  return TV_OK;
}

void tv_declared_inputs_free(tv_declared_inputs *declaration) {
  tv_map_free(&declaration->by_name);
  tv_dims_release(declaration->dims);
  tv_region_free(&declaration->region);
}
