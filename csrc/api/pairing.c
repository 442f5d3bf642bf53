// Pairs outputs with inputs, by a caller's list or by the names that exporters give to caches.
#include "api/pairing.h"

#include <string.h>

// What follows the prefix, or NULL if the text starts otherwise.
static const char *after(const char *prefix, const char *text) {
  return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

// What a cache's two names share: ".0.key" of `past_key_values.0.key` and `present.0.key`. NULL unless the
// name starts with that tense.
static const char *stem_of(const char *name, const char *tense) {
  const char *stem = after(tense, name);
  const char *layer = after("_key_value", stem);
  if (!layer) {
    return stem;
  }
  layer += *layer == 's';
  return (layer[0] == '.' || layer[0] == '_') && layer[1] >= '0' && layer[1] <= '9' ? layer : stem;
}

const tolva_port *tv_usual_past(const tolva_model *model, const char *present) {
  const char *wanted = stem_of(present, "present");
  for (size_t index = 0; wanted && index < tolva_model_input_count(model); index++) {
    const char *stem = stem_of(model->inputs[index].name, "past");
    if (stem && strcmp(stem, wanted) == 0) {
      return &model->inputs[index];
    }
  }
  return NULL;
}

static tv_phrase type_without_shape(tv_type type) {
  type.shape.rank = TV_UNKNOWN_RANK;
  return tv_type_phrase(&type);
}

static bool is_plain_tensor(const tolva_port *port) {
  return port->kind == TOLVA_KIND_TENSOR && !port->optional;
}

static bool carries_output(const tv_pairing *pairing, size_t output) {
  for (size_t pair = 0; pair < pairing->count; pair++) {
    if ((size_t)pairing->links[pair].output == output) {
      return true;
    }
  }
  return false;
}

static tv_status add_pair(tv_pairing *pairing, const tolva_model *model, const tolva_port *present,
                          const tolva_port *past) {
  bool *is_carried = &pairing->is_carried[model->declaration.ports.items[past->index]];
  if (*is_carried) {
    return tv_fail(TV_INPUT_ERROR, "two outputs are carried to input '%s'", past->name);
  }
  if (carries_output(pairing, present->index)) {
    return tv_fail(TV_INPUT_ERROR, "output '%s' is carried to two inputs", present->name);
  }
  if (!is_plain_tensor(past) || !is_plain_tensor(present) || past->dtype != present->dtype) {
    return tv_fail(
        TV_INPUT_ERROR,
        "output '%s' is %s and input '%s' is %s, but only a tensor can be carried, to one of its own "
        "type",
        present->name, type_without_shape(model->main->output_types[present->index]).text, past->name,
        type_without_shape(model->main->graph->inputs.items[past->index]->fact.type).text);
  }
  const tolva_carry names = {tv_region_format(&pairing->region, "%s", present->name),
                             tv_region_format(&pairing->region, "%s", past->name)};
  *is_carried = true;
  pairing->links[pairing->count] = (tv_state_link){.input = (int)past->index, .output = (int)present->index};
  pairing->pairs[pairing->count++] = (tv_pair){.names = names, .dtype = past->dtype};
  return names.output && names.input ? TV_OK : tv_out_of_memory();
}

static tv_status add_usual_pairs(tv_pairing *pairing, const tolva_model *model) {
  for (size_t index = 0; index < tolva_model_output_count(model); index++) {
    const tolva_port *present = &model->outputs[index];
    const tolva_port *past = tv_usual_past(model, present->name);
    // A graph may list one output twice.
    if (past && tolva_model_output_named(model, present->name) == present) {
      TV_TRY(add_pair(pairing, model, present, past));
    }
  }
  if (pairing->count > 0) {
    return TV_OK;
  }
  return tv_fail(
      TV_INPUT_ERROR,
      "no output named present* has an input named past*, so say what to carry, from output to input; "
      "the model gives %s, and takes %s",
      tv_ports_phrase(model->outputs, tolva_model_output_count(model), "output").text,
      tv_ports_phrase(model->inputs, tolva_model_input_count(model), "input").text);
}

static tv_status refuse_output(const tolva_model *model, const char *name) {
  tv_suggestion nearest = {.wanted = name};
  for (size_t index = 0; index < tolva_model_output_count(model); index++) {
    tv_suggestion_offer(&nearest, model->outputs[index].name);
  }
  return tv_fail(TV_INPUT_ERROR, "the model has no output '%s'%s", name,
                 tolva_model_input_named(model, name) ? "; carry goes from outputs to inputs"
                                                      : tv_suggestion_phrase(&nearest).text);
}

static tv_status add_named_pair(tv_pairing *pairing, const tolva_model *model, const tolva_carry *carry) {
  TV_REQUIRE(carry->output);
  TV_REQUIRE(carry->input);
  const tolva_port *present = tolva_model_output_named(model, carry->output);
  const tolva_port *past = tolva_model_input_named(model, carry->input);
  if (!present) {
    return refuse_output(model, carry->output);
  }
  if (!past) {
    size_t input = 0;
    return tv_declared_inputs_find(&model->declaration, carry->input, &input)
               ? tv_fail(TV_INPUT_ERROR, "input '%s' has a default, so nothing can be carried to it",
                         carry->input)
               : tv_refuse_input_name(model->source, model->declaration.ports, carry->input);
  }
  return add_pair(pairing, model, present, past);
}

static tv_status list_other_ports(tv_pairing *pairing, const tolva_model *model) {
  const tv_input_list ports = model->declaration.ports;
  size_t *inputs = TV_REGION_NEW(&pairing->region, size_t, ports.count);
  pairing->outputs = TV_REGION_NEW(&pairing->region, size_t, tolva_model_output_count(model));
  if (!inputs || !pairing->outputs) {
    return tv_out_of_memory();
  }
  pairing->inputs.items = inputs;
  for (size_t index = 0; index < ports.count; index++) {
    if (!pairing->is_carried[ports.items[index]]) {
      inputs[pairing->inputs.count++] = ports.items[index];
    }
  }
  for (size_t index = 0; index < tolva_model_output_count(model); index++) {
    if (!carries_output(pairing, tolva_model_output_named(model, model->outputs[index].name)->index)) {
      pairing->outputs[pairing->output_count++] = index;
    }
  }
  return TV_OK;
}

static tv_status make_blank(tv_pairing *pairing, const tolva_model *model) {
  int *named_axes = TV_REGION_NEW(&pairing->region, int, pairing->count);
  if (!named_axes) {
    return tv_out_of_memory();
  }
  for (size_t pair = 0; pair < pairing->count; pair++) {
    named_axes[pair] = tv_pair_named_axis(pairing, model, pair);
  }
  TV_TRY(tv_state_create(model->main, pairing->count, pairing->links, named_axes, &pairing->blank));
  for (size_t pair = 0; pair < pairing->count; pair++) {
    pairing->pairs[pair].first_shape = tv_pair_first_shape(pairing, model, pair, NULL);
  }
  return TV_OK;
}

static tv_status pair_up(tv_pairing *pairing, const tolva_model *model, const tolva_carry *carries,
                         size_t count) {
  const size_t most = tolva_model_input_count(model);
  pairing->pairs = TV_REGION_NEW(&pairing->region, tv_pair, most);
  pairing->links = TV_REGION_NEW(&pairing->region, tv_state_link, most);
  pairing->is_carried = TV_REGION_NEW(&pairing->region, bool, model->source->inputs.count);
  if (!pairing->pairs || !pairing->links || !pairing->is_carried) {
    return tv_out_of_memory();
  }
  TV_TRY(carries ? TV_OK : add_usual_pairs(pairing, model));
  for (size_t index = 0; carries && index < count; index++) {
    TV_TRY(add_named_pair(pairing, model, &carries[index]));
  }
  TV_TRY(list_other_ports(pairing, model));
  return make_blank(pairing, model);
}

tv_status tv_pairing_create(const tolva_model *model, const tolva_carry *carries, size_t count,
                            tv_pairing **out_pairing) {
  tv_pairing *pairing = tv_allocate(1, sizeof *pairing);
  if (!pairing) {
    return tv_out_of_memory();
  }
  atomic_init(&pairing->references, 1);
  pairing->family = model->family;
  tv_status status = pair_up(pairing, model, carries, count);
  if (status) {
    tv_pairing_release(pairing);
    return status;
  }
  *out_pairing = pairing;
  return TV_OK;
}

tv_pairing *tv_pairing_retain(tv_pairing *pairing) {
  atomic_fetch_add(&pairing->references, 1);
  return pairing;
}

void tv_pairing_release(tv_pairing *pairing) {
  if (pairing && atomic_fetch_sub(&pairing->references, 1) == 1) {
    tv_state_release(pairing->blank);
    tv_region_free(&pairing->region);
    tv_free(pairing);
  }
}
