#include "generate/reader.h"

#include "plan/sizes.h"

static const struct {
  const char *name;
  tv_input_role role;
} NAMED_ROLES[] = {
    {"input_ids", TV_ROLE_TOKENS},
    {"decoder_input_ids", TV_ROLE_TOKENS},
    {"attention_mask", TV_ROLE_MASK},
    {"decoder_attention_mask", TV_ROLE_MASK},
    {"position_ids", TV_ROLE_POSITIONS},
    {"decoder_position_ids", TV_ROLE_POSITIONS},
    {"cache_position", TV_ROLE_SHARED_POSITIONS},
    {"use_cache_branch", TV_ROLE_BRANCH},
    {"num_logits_to_keep", TV_ROLE_LOGITS_TO_KEEP},
    {"logits_to_keep", TV_ROLE_LOGITS_TO_KEEP},
};

static tv_input_role role_by_name(const char *name) {
  for (size_t index = 0; index < TV_COUNT_OF(NAMED_ROLES); index++) {
    if (strcmp(name, NAMED_ROLES[index].name) == 0) {
      return NAMED_ROLES[index].role;
    }
  }
  return TV_ROLE_FIXED;
}

bool tv_model_is_merged(const tolva_model *model) {
  for (size_t index = 0; index < tolva_model_input_count(model); index++) {
    if (role_by_name(model->inputs[index].name) == TV_ROLE_BRANCH) {
      return true;
    }
  }
  return false;
}

const tolva_port *tv_reader_find(const tv_reader *reader, tv_input_role role) {
  for (size_t index = 0; index < tolva_model_input_count(reader->model); index++) {
    if (reader->inputs[index].role == role) {
      return &reader->model->inputs[index];
    }
  }
  return NULL;
}

static void assign_roles(const tv_reader *reader, const tolva_model *main) {
  const tolva_model *model = reader->model;
  for (size_t index = 0; index < tolva_model_input_count(model); index++) {
    const tolva_port *namesake = tolva_model_input_named(main, model->inputs[index].name);
    reader->inputs[index] =
        (tv_reader_input){role_by_name(model->inputs[index].name),
                          .place = namesake ? namesake->index : tolva_model_input_count(main) + index};
  }
  for (size_t pair = 0; reader->pairing && pair < reader->pairing->count; pair++) {
    tv_reader_input *input = &reader->inputs[reader->pairing->links[pair].input];
    const bool is_kept = tv_succession_keeps(reader->pairing->blank->items[pair].succession);
    input->role = reader->decoding.cache_count == 0 ? TV_ROLE_CARRIED
                  : is_kept                         ? TV_ROLE_FIXED
                                                    : TV_ROLE_PAGED;
    input->pair = pair;
  }
}

static tv_status check_ports(const tv_reader *reader) {
  const tolva_model *model = reader->model;
  if (!tv_reader_find(reader, TV_ROLE_TOKENS)) {
    return tv_fail(TV_MODEL_ERROR, "a decoder needs an input 'input_ids', and this model takes %s",
                   tv_ports_phrase(model->inputs, tolva_model_input_count(model), "input").text);
  }
  if (!tolva_model_output_named(model, reader->decoding.logits)) {
    return tv_fail(TV_MODEL_ERROR, "a decoder needs an output 'logits', and this model gives %s",
                   tv_ports_phrase(model->outputs, tolva_model_output_count(model), "output").text);
  }
  for (size_t index = 0; index < tolva_model_input_count(model); index++) {
    const tolva_port *port = &model->inputs[index];
    if (reader->inputs[index].role != TV_ROLE_FIXED &&
        (port->kind != TOLVA_KIND_TENSOR || port->optional || port->dtype == TOLVA_TEXT)) {
      return tv_fail(TV_MODEL_ERROR, "a decoder's input '%s' must be a tensor of numbers", port->name);
    }
  }
  return TV_OK;
}

tv_status tv_reader_compile(tv_reader *reader, const tolva_model *main) {
  const tolva_model *model = reader->model;
  tv_input_choice *choices = tv_region_copy(&reader->region, model->declaration.choices,
                                            model->source->inputs.count, sizeof *choices);
  reader->inputs = TV_REGION_NEW(&reader->region, tv_reader_input, tolva_model_input_count(model));
  if (!choices || !reader->inputs) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < model->declaration.ports.count; index++) {
    choices[model->declaration.ports.items[index]].fed = true;
  }
  assign_roles(reader, main);
  tv_decoding *decoding = &reader->decoding;
  const tolva_port *branch = tv_reader_find(reader, TV_ROLE_BRANCH);
  decoding->branch = branch ? branch->name : NULL;
  decoding->logits = "logits";
  TV_TRY(check_ports(reader));
  const bool is_paged = decoding->cache_count > 0;
  reader->logits = is_paged ? 0 : tolva_model_output_named(model, decoding->logits)->index;
  const tv_variant_spec spec = {choices, is_paged ? &decoding->logits : NULL, is_paged, decoding};
  return tv_variant_create(model->main->model, &spec, &reader->variant);
}

void tv_reader_free(tv_reader *reader) {
  tv_variant_release(reader->variant);
  tv_region_free(&reader->region);
  *reader = (tv_reader){0};
}

// The shape of an input that follows from the lengths. A fixed or a carried one has none.
static tolva_shape shape_for(const tv_reader *reader, size_t index, const tv_paged_batch *batch) {
  const tv_reader_input *input = &reader->inputs[index];
  switch (input->role) {
    case TV_ROLE_TOKENS:
    case TV_ROLE_POSITIONS:
      return (tolva_shape){2, {batch->count, batch->fresh}};
    case TV_ROLE_MASK:
      return (tolva_shape){2, {batch->count, batch->longest + batch->fresh}};
    case TV_ROLE_SHARED_POSITIONS:
      return (tolva_shape){1, {batch->fresh}};
    case TV_ROLE_BRANCH:
    case TV_ROLE_LOGITS_TO_KEEP:
      return (tolva_shape){reader->model->inputs[index].shape.rank > 0, {1}};
    case TV_ROLE_PAGED: {
      const int64_t *empty = reader->pairing->pairs[input->pair].first_shape.dims;
      return (tolva_shape){4, {batch->count, empty[1], batch->longest, empty[3]}};
    }
    default:
      return (tolva_shape){.rank = TOLVA_UNKNOWN};
  }
}

static int64_t element_for(const tv_reader *reader, const tv_reading *reading, tv_input_role role,
                           int64_t row, int64_t column) {
  const tv_paged_batch *batch = &reading->batch;
  switch (role) {
    case TV_ROLE_TOKENS:
      return reading->tokens[row * batch->fresh + column];
    case TV_ROLE_MASK:
      return column >= batch->longest - batch->sequences[row].past;
    case TV_ROLE_POSITIONS:
    case TV_ROLE_SHARED_POSITIONS:
      return batch->sequences[row].past + column;
    case TV_ROLE_BRANCH:
      return reader->decoding.has_past;
    default:
      return 1;
  }
}

static tv_status fill(const tv_reader *reader, const tv_reading *reading, tv_input_role role,
                      tv_region *region, tv_tensor *tensor) {
  const int64_t count = tv_tensor_count(tensor);
  const int64_t columns = tensor->rank > 0 ? tensor->dims[tensor->rank - 1] : 1;
  int64_t *elements = TV_REGION_NEW(region, int64_t, 2 * count);
  if (!elements) {
    return tv_out_of_memory();
  }
  for (int64_t row = 0; row < count / columns; row++) {
    for (int64_t column = 0; column < columns; column++) {
      elements[row * columns + column] = element_for(reader, reading, role, row, column);
    }
  }
  tensor->data = elements + count;
  tv_dtype_convert(count, TV_INT64, elements, 1, tensor->dtype, tensor->data, 1);
  return TV_OK;
}

// All but the carried inputs.
static tv_status feed(const tv_reader *reader, const tv_reading *reading, size_t index, tv_region *region,
                      tv_tensor *out_tensor) {
  static _Alignas(TV_ALIGNMENT) char nowhere[TV_ALIGNMENT];
  const tolva_port *port = &reader->model->inputs[index];
  const tv_reader_input *input = &reader->inputs[index];
  const tolva_shape shape = shape_for(reader, index, &reading->batch);
  if (input->role == TV_ROLE_FIXED) {
    if (!reading->fixed[input->place].data) {
      return tv_fail(TV_INPUT_ERROR, "the decoder needs input '%s', which nothing gave", port->name);
    }
    *out_tensor = reading->fixed[input->place];
    out_tensor->storage = tv_blob_retain(out_tensor->storage);
    if (out_tensor->dtype != (tv_dtype)port->dtype) {
      return tv_fail(TV_INPUT_ERROR, "the decoder's input '%s' must be %s, but it is %s", port->name,
                     tv_dtype_name(port->dtype), tv_tensor_phrase(out_tensor).text);
    }
  } else {
    TV_TRY(tv_tensor_init(out_tensor, port->dtype, shape.rank, shape.dims));
    out_tensor->data = nowhere;
    TV_TRY(input->role == TV_ROLE_PAGED ? TV_OK : fill(reader, reading, input->role, region, out_tensor));
  }
  return tv_input_check(reader->variant->graph->inputs.items[index], out_tensor);
}

static tv_status feed_all(const tv_reader *reader, const tv_reading *reading, tv_region *region,
                          tv_tensor *inputs) {
  const tolva_model *model = reader->model;
  const tolva_array **given = TV_REGION_NEW(region, const tolva_array *, model->source->inputs.count);
  if (!given) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < tolva_model_input_count(model); index++) {
    if (reader->inputs[index].role != TV_ROLE_CARRIED) {
      TV_TRY(feed(reader, reading, index, region, &inputs[index]));
      given[model->declaration.ports.items[index]] = (const tolva_array *)&inputs[index];
    }
  }
  for (size_t index = 0; index < tolva_model_input_count(model); index++) {
    const size_t pair = reader->inputs[index].pair;
    if (reader->inputs[index].role == TV_ROLE_CARRIED &&
        !(reading->state && reading->state->items[pair].value.data)) {
      const tolva_shape shape = tv_pair_first_shape(reader->pairing, model, pair, given);
      TV_TRY(tv_pair_zeros(&reader->pairing->pairs[pair], &shape, &inputs[index]));
      TV_TRY(tv_input_check(reader->variant->graph->inputs.items[index], &inputs[index]));
    }
  }
  return TV_OK;
}

// Pages grow as caches do, so their lengths are left out of the plan.
static tv_status run_paged(const tv_reader *reader, const tv_reading *reading, tv_run *run, tv_region *region,
                           const tv_tensor *inputs, tv_tensor *outputs) {
  const size_t count = tolva_model_input_count(reader->model);
  tv_kv_cache *caches = TV_REGION_NEW(region, tv_kv_cache, count);
  if (!caches) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < count; index++) {
    caches[index].axis = reader->inputs[index].role == TV_ROLE_PAGED ? 2 : TV_NO_AXIS;
  }
  run->paged = &reading->batch;
  tv_status status = tv_program_run_growing(reader->variant->program, run, inputs, caches, outputs);
  run->paged = NULL;
  return status;
}

tv_status tv_reader_run(const tv_reader *reader, const tv_reading *reading, tv_run *run, tv_tensor *outputs,
                        tv_state **out_next) {
  const size_t count = tolva_model_input_count(reader->model);
  tv_region region = {0};
  tv_tensor *inputs = TV_REGION_NEW(&region, tv_tensor, count);
  tv_status status = inputs ? feed_all(reader, reading, &region, inputs) : tv_out_of_memory();
  if (!status && reading->state) {
    status =
        tv_state_run(reading->state, reader->variant, reader->pairing->links, run, inputs, outputs, out_next);
  } else if (!status) {
    status = reader->decoding.cache_count > 0
                 ? run_paged(reader, reading, run, &region, inputs, outputs)
                 : tv_program_run(reader->variant->program, run, inputs, outputs);
  }
  for (size_t index = 0; inputs && index < count; index++) {
    tv_tensor_release(&inputs[index]);
  }
  tv_region_free(&region);
  return status;
}

// A fixed input is taken to have the batch first, and any other size that it has not fixed.
static tolva_shape likely_shape(const tolva_port *port, int64_t batch) {
  enum { ANY_SIZE = 7 };
  tolva_shape shape = port->shape;
  for (int axis = 0; axis < shape.rank; axis++) {
    shape.dims[axis] = axis == 0 ? batch : shape.dims[axis] == TOLVA_UNKNOWN ? ANY_SIZE : shape.dims[axis];
  }
  return shape;
}

static bool is_declared(const tolva_port *port, const tolva_shape *shape) {
  bool fits = shape->rank != TOLVA_UNKNOWN && shape->rank == port->shape.rank;
  for (int axis = 0; fits && axis < shape->rank; axis++) {
    fits = port->shape.dims[axis] == TOLVA_UNKNOWN || port->shape.dims[axis] == shape->dims[axis];
  }
  return fits;
}

static tv_status try_shapes(const tv_reader *reader, const tv_paged_batch *batch, tv_tensor *inputs,
                            int64_t *sizes, bool *out_accepts) {
  *out_accepts = true;
  for (size_t index = 0; *out_accepts && index < tolva_model_input_count(reader->model); index++) {
    const tolva_port *port = &reader->model->inputs[index];
    const tv_input_role role = reader->inputs[index].role;
    const tolva_shape shape =
        role == TV_ROLE_FIXED ? likely_shape(port, batch->count) : shape_for(reader, index, batch);
    *out_accepts = is_declared(port, &shape);
    TV_TRY(*out_accepts ? tv_tensor_init(&inputs[index], port->dtype, shape.rank, shape.dims) : TV_OK);
  }
  *out_accepts =
      *out_accepts && tv_sizes_evaluate(tv_program_graph(reader->variant->program), inputs, NULL, sizes);
  return TV_OK;
}

tv_status tv_reader_accepts(const tv_reader *reader, const tv_paged_batch *batch, bool *out_accepts) {
  tv_tensor *inputs = tv_allocate(tolva_model_input_count(reader->model), sizeof *inputs);
  int64_t *sizes =
      tv_allocate(tv_dims_count(tv_program_graph(reader->variant->program)->dims), sizeof *sizes);
  tv_status status =
      inputs && sizes ? try_shapes(reader, batch, inputs, sizes, out_accepts) : tv_out_of_memory();
  tv_free(inputs);
  tv_free(sizes);
  return status;
}
