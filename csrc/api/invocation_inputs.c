// Matches a caller's arrays to inputs, chooses the variant that takes them, and refuses what does not fit.
#include "api/binding.h"
#include "api/invocation.h"
#include "tensor/bools.h"
#include "tensor/collection.h"

static tv_status match_names(tv_invocation *call, tv_input_list expected, tolva_array *const *inputs,
                             size_t input_count) {
  const tolva_model *model = call->model;
  const char *const *names = call->options.input_names;
  TV_TRY(tv_api_check_names("input_names", names, input_count));
  for (size_t index = 0; index < input_count; index++) {
    size_t input = 0;
    if (!tv_declared_inputs_find(&model->declaration, names[index], &input)) {
      return tv_refuse_input_name(model->source, expected, names[index]);
    }
    if (call->given[input]) {
      return tv_fail(TV_INPUT_ERROR, "input '%s' was given twice", names[index]);
    }
    call->given[input] = inputs[index];
  }
  return TV_OK;
}

tv_status tv_invocation_match(tv_invocation *call, tv_input_list positions, tolva_array *const *inputs,
                              size_t input_count) {
  const tv_graph *source = call->model->source;
  TV_REQUIRE_LIST(inputs, input_count);
  call->given = TV_REGION_NEW(&call->region, const tolva_array *, source->inputs.count);
  if (!call->given) {
    return tv_out_of_memory();
  }
  if (call->options.input_names) {
    return match_names(call, positions, inputs, input_count);
  }
  if (input_count > positions.count) {
    return tv_fail(TV_INPUT_ERROR, "the model takes %s, but got %zu",
                   tv_input_list_phrase(source, positions).text, input_count);
  }
  for (size_t index = 0; index < input_count; index++) {
    call->given[positions.items[index]] = inputs[index];
  }
  return TV_OK;
}

static bool overrides_a_default(const tv_invocation *call) {
  const tv_graph *source = call->model->source;
  for (size_t index = 0; index < source->inputs.count; index++) {
    if (call->given[index] && source->inputs.items[index]->constant) {
      return true;
    }
  }
  return false;
}

static tv_status find_variant(tv_invocation *call, const char *const *outputs, size_t output_count,
                              const bool *carried) {
  tolva_model *model = call->model;
  const tv_graph *source = model->source;
  if (outputs && tv_variant_has_outputs(model->main, outputs, output_count)) {
    outputs = NULL;
  }
  if (!outputs && !overrides_a_default(call)) {
    call->variant = model->main;
    return TV_OK;
  }
  tv_input_choice *choices =
      tv_region_copy(&call->region, model->declaration.choices, source->inputs.count, sizeof *choices);
  if (!choices) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < source->inputs.count; index++) {
    choices[index].fed = source->inputs.items[index]->constant ? call->given[index] != NULL
                                                               : outputs && carried && carried[index];
  }
  return tv_variant_cache_get(&model->others, model->main->model,
                              &(tv_variant_spec){choices, outputs, .output_count = output_count},
                              &call->variant);
}

static bool has_dtype(const tv_tensor *value, tv_dtype declared) {
  return value->dtype == declared || declared == TV_UNDEFINED;
}

static bool is_of_type(const tv_tensor *value, tv_kind kind, const tv_type *type) {
  if (value->kind != kind || !value->data) {
    return false;
  }
  if (kind == TV_TENSOR) {
    return has_dtype(value, type->dtype);
  }
  const tv_collection *collection = tv_collection_of(value);
  if (kind == TV_MAP) {
    return has_dtype(&collection->items[0], type->key_dtype) && has_dtype(&collection->items[1], type->dtype);
  }
  for (int64_t index = 0; index < collection->count; index++) {
    if (!is_of_type(&collection->items[index], type->key_dtype == TV_UNDEFINED ? TV_TENSOR : TV_MAP, type)) {
      return false;
    }
  }
  return true;
}

// The error only borrows the array. This function marks its payload as one.
static void forget_array(void *array) {
  (void)array;
}

static tv_status refuse_type(const tv_value *input, const tolva_array *given) {
  tv_fact fact = {0};
  tv_fact_from_tensor(&fact, &given->value);
  tv_status status = tv_fail(TV_INPUT_ERROR, "input '%s': expected %s, but got %s", input->name,
                             tv_type_phrase(&input->fact.type).text,
                             given->value.data ? tv_type_phrase(&fact.type).text : "an array without data");
  return tv_status_attach(status, (void *)given, forget_array);
}

const tolva_array *tv_api_refused_input(const tolva_error *error) {
  return tv_status_payload((tv_status)error, forget_array);
}

static bool has_other_bools(const tv_tensor *value) {
  if (value->kind == TV_TENSOR) {
    return value->dtype == TV_BOOL && !tv_bools_are_plain(value->data, tv_tensor_bytes(value));
  }
  const tv_collection *collection = tv_collection_of(value);
  for (int64_t index = 0; index < collection->count; index++) {
    if (has_other_bools(&collection->items[index])) {
      return true;
    }
  }
  return false;
}

tv_status tv_api_feed(const tv_value *input, const tolva_array *given, tv_tensor *out_fed) {
  const tv_tensor *value = &given->value;
  const tv_type *type = &input->fact.type;
  if (!is_of_type(value, type->kind, type)) {
    return refuse_type(input, given);
  }
  if (value->dtype == TV_BOOL && has_other_bools(value)) {
    return tv_fail(TV_INPUT_ERROR, "input '%s': a bool is a byte of 0 or 1", input->name);
  }
  *out_fed = *value;
  out_fed->dtype = value->dtype == TV_UNDEFINED ? type->dtype : value->dtype;  // An empty sequence has none.
  // The caller may change numbers after the run, so the engine is not to keep a reference to those.
  out_fed->storage = tv_api_has_numbers(value) ? NULL : tv_blob_retain(value->storage);
  return tv_input_check(input, out_fed);
}

static tv_status refuse_lack(const tv_invocation *call, const tv_name_list *lacking) {
  const tv_graph *source = call->model->source;
  tv_name_list present = {0};
  for (size_t index = 0; index < source->inputs.count; index++) {
    if (call->given[index]) {
      tv_name_list_add(&present, source->inputs.items[index]->name);
    }
  }
  return tv_fail(TV_INPUT_ERROR, "the feed lacks %s; it has %s", tv_name_list_phrase(lacking, "input").text,
                 tv_name_list_items(&present).text);
}

// The index in the source graph of the variant's input at `place`.
static size_t source_index(const tv_invocation *call, size_t place) {
  const tv_declared_inputs *declaration = &call->model->declaration;
  if (call->variant == call->model->main) {
    return declaration->ports.items[place];
  }
  size_t index = 0;
  (void)tv_declared_inputs_find(declaration, call->variant->graph->inputs.items[place]->name, &index);
  return index;
}

static tv_status feed_all(tv_invocation *call, const bool *carried) {
  const tv_graph *graph = call->variant->graph;
  tv_name_list lacking;  // Not zeroed, since every run comes this way.
  lacking.count = lacking.shown_count = 0;
  lacking.shown.text[0] = '\0';
  for (size_t place = 0; place < graph->inputs.count; place++) {
    const tv_value *input = graph->inputs.items[place];
    const size_t index = source_index(call, place);
    const tolva_array *given = call->given[index];
    if (input->fact.type.optional && (!given || given->value.kind == TV_NOTHING)) {
      call->inputs[place] = (tv_tensor){.kind = TV_NOTHING, .dtype = input->fact.type.dtype};
    } else if (given) {
      TV_TRY(tv_api_feed(input, given, &call->inputs[place]));
    } else if (!carried || !carried[index]) {
      tv_name_list_add(&lacking, input->name);
    }
  }
  return lacking.count > 0 ? refuse_lack(call, &lacking) : TV_OK;
}

tv_status tv_invocation_choose(tv_invocation *call, const char *const *outputs, size_t output_count,
                               const bool *carried) {
  TV_TRY(outputs ? tv_api_check_names("output_names", outputs, output_count) : TV_OK);
  TV_TRY(find_variant(call, outputs, output_count, carried));
  const tv_graph *graph = call->variant->graph;
  call->inputs = TV_REGION_NEW(&call->region, tv_tensor, graph->inputs.count + graph->outputs.count);
  if (!call->inputs) {
    return tv_out_of_memory();
  }
  call->outputs = call->inputs + graph->inputs.count;
  return feed_all(call, carried);
}
