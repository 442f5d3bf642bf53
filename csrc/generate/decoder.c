// Finds out how a model can decode. Its caches lie in pages if attention is all that reads them. Otherwise
// each sequence has a state, and runs alone.
#include "base/log.h"
#include "generate/decoder_parts.h"
#include "ops/paged_attention.h"
#include "passes/precision/nbits.h"

// Each weight then serves enough rows, and a layer's activations still fit the caches.
enum { USUAL_CHUNK = 512 };

static bool has_integer_weights(const tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    const tv_constant *weights = tv_value_constant(tv_node_input(node, 1));
    if (tv_node_is_nbits(node) || (weights && weights->encoding.block > 0)) {
      return true;
    }
  }
  return false;
}

// TV_UNDEFINED stands for no choice.
static tv_status parse_cache(const char *text, tv_dtype *out_dtype) {
  static const tv_dtype CHOICES[] = {TV_FLOAT32, TV_FLOAT16, TV_BFLOAT16, TV_INT8};
  *out_dtype = TV_UNDEFINED;
  for (size_t index = 0; text && index < TV_COUNT_OF(CHOICES); index++) {
    *out_dtype = strcmp(text, tv_dtype_name(CHOICES[index])) == 0 ? CHOICES[index] : *out_dtype;
  }
  return text && *out_dtype == TV_UNDEFINED
             ? tv_fail(TV_CONFIG_ERROR,
                       "the cache must be 'float32', 'float16', 'bfloat16' or 'int8', not '%s'", text)
             : TV_OK;
}

// Whether a cache is (batch, heads, length, depth), with sizes that its input or its output has fixed.
static bool has_fixed_heads(const tolva_model *model, tv_state_link link) {
  const tolva_shape *past = &model->inputs[link.input].shape;
  const tolva_shape *present = &model->outputs[link.output].shape;
  bool has = past->rank == 4 && past->dims[2] == TOLVA_UNKNOWN;
  for (int axis = 1; has && axis < 4; axis += 2) {
    has = past->dims[axis] > 0 || (present->rank == 4 && present->dims[axis] > 0);
  }
  return has;
}

// A model in 16 bits has casts around its caches.
static int count_readers(const tv_value *value) {
  int count = 0;
  for (const tv_use *use = value->uses; use; use = use->next) {
    count += tv_op_is(use->node->op, NULL, "Cast") ? count_readers(use->node->outputs[0])
                                                   : !tv_op_is(use->node->op, NULL, "Shape");
  }
  return count;
}

// Pages keep what attention reads, so that must be what the model gives as its present.
static bool is_appended_once(const tolva_model *model, tv_state_link link) {
  return count_readers(tv_program_graph(model->main->program)->inputs.items[link.input]) == 1;
}

// Returns how many there are, or 0 if the model carries something else as well.
static size_t list_caches(const tv_decoder *decoder, const char **names) {
  const tv_pairing *pairing = decoder->pairing;
  size_t count = 0;
  for (size_t pair = 0; pair < pairing->count; pair++) {
    const tv_succession succession = pairing->blank->items[pair].succession;
    if (succession == TV_APPENDED && has_fixed_heads(decoder->model, pairing->links[pair]) &&
        is_appended_once(decoder->model, pairing->links[pair])) {
      names[count++] = pairing->pairs[pair].names.input;
    } else if (!tv_succession_keeps(succession) || !decoder->opening.variant) {
      return 0;
    }
  }
  return count;
}

static size_t input_of_cache(const tv_decoder *decoder, int64_t cache) {
  return tolva_model_input_named(decoder->model, decoder->main.decoding.caches[cache])->index;
}

// `usual` is the dtype for a cache that the graph has in float32.
static void add_layer(tv_decoder *decoder, const tv_node *node, tv_dtype asked, tv_dtype usual) {
  const tv_layer_inputs inputs = {tv_node_int(node, "keys"),
                                  input_of_cache(decoder, tv_node_int(node, "keys")),
                                  input_of_cache(decoder, tv_node_int(node, "values"))};
  const tv_pair *keys = &decoder->pairing->pairs[decoder->main.inputs[inputs.keys].pair];
  const tv_pair *values = &decoder->pairing->pairs[decoder->main.inputs[inputs.values].pair];
  const tv_dtype own = tv_dtype_size(keys->dtype) == 2 ? keys->dtype : usual;
  tv_page_store *store = &decoder->store;
  tv_page_layer *layer = &store->layers[inputs.layer];
  *layer =
      (tv_page_layer){asked != TV_UNDEFINED ? asked : own, keys->first_shape.dims[1],
                      keys->first_shape.dims[3], values->first_shape.dims[3], (int64_t)store->page_bytes};
  store->page_bytes += (size_t)(layer->heads * tv_tile_bytes(layer));
  decoder->layer_inputs[decoder->layer_count++] = inputs;
}

// Beside weights that are rounded to integers, the rounding of float16 is nothing.
static tv_status lay_out_pages(tv_decoder *decoder, tv_dtype asked) {
  const tv_graph *graph = tv_program_graph(decoder->main.variant->program);
  const tv_dtype usual = has_integer_weights(graph) ? TV_FLOAT16 : TV_FLOAT32;
  const size_t count = decoder->main.decoding.cache_count;
  decoder->store.layers = TV_REGION_NEW(&decoder->region, tv_page_layer, count);
  decoder->layer_inputs = TV_REGION_NEW(&decoder->region, tv_layer_inputs, count);
  if (!decoder->store.layers || !decoder->layer_inputs) {
    return tv_out_of_memory();
  }
  TV_FOR_EACH_NODE (node, graph) {
    if (node->op == &tv_paged_attention) {
      add_layer(decoder, node, asked, usual);
      TV_TRY(tv_memory_check(decoder->store.page_bytes));
    }
  }
  return TV_OK;
}

// Tries a few shapes, since a graph that is compiled again for others might lose its attention.
static tv_status probe(tv_decoder *decoder) {
  const tv_reader *reader = &decoder->main;
  bool decodes = false;
  bool reads_prompts = decoder->opening.variant != NULL;
  bool goes_on = reads_prompts;
  TV_TRY(tv_reader_accepts(reader, &(tv_paged_batch){.count = 1, .fresh = 1, .longest = 5}, &decodes));
  TV_TRY(
      tv_reader_accepts(reader, &(tv_paged_batch){.count = 2, .fresh = 1, .longest = 5}, &decoder->batches));
  if (!decoder->opening.variant) {
    const int64_t fresh = tv_min(decoder->chunk, 3);
    TV_TRY(tv_reader_accepts(reader, &(tv_paged_batch){.count = 1, .fresh = fresh}, &reads_prompts));
    TV_TRY(tv_reader_accepts(reader, &(tv_paged_batch){.count = 1, .fresh = fresh, .longest = 5}, &goes_on));
  }
  return decodes && reads_prompts && goes_on ? TV_OK
                                             : tv_fail(TV_UNSUPPORTED, "its sizes do not follow its inputs'");
}

// A decoder that only ever follows another was traced with one token, and may have no causal mask.
static bool takes_one_token(const tv_decoder *decoder) {
  return decoder->opening.variant || tv_reader_find(&decoder->main, TV_ROLE_TOKENS)->shape.dims[1] == 1;
}

static tv_status compile_main(tv_decoder *decoder, const char *const *caches, size_t cache_count) {
  decoder->main = (tv_reader){.model = decoder->model,
                              .pairing = decoder->pairing,
                              .decoding = {.has_past = true, .caches = caches, .cache_count = cache_count}};
  TV_TRY(tv_reader_compile(&decoder->main, decoder->model));
  decoder->chunk = takes_one_token(decoder) ? 1 : decoder->chunk;
  return TV_OK;
}

static tv_status try_pages(tv_decoder *decoder, tv_dtype asked) {
  const char **caches = TV_REGION_NEW(&decoder->region, const char *, decoder->pairing->count);
  if (!caches) {
    return tv_out_of_memory();
  }
  const size_t count = list_caches(decoder, caches);
  if (count == 0) {
    return tv_fail(TV_UNSUPPORTED, "it carries more than keys and values that are appended to");
  }
  TV_TRY(compile_main(decoder, caches, count));
  TV_TRY(probe(decoder));
  return lay_out_pages(decoder, asked);
}

static tv_status choose_cache(tv_decoder *decoder, tv_dtype asked) {
  tv_status status = try_pages(decoder, asked);
  if (!status || (tv_status_code(status) != TV_UNSUPPORTED && tv_status_code(status) != TV_SHAPE_ERROR)) {
    return status;
  }
  if (asked != TV_UNDEFINED && asked != decoder->pairing->pairs[0].dtype) {
    return tv_status_context(status, "the cache of this model cannot be kept in %s", tv_dtype_name(asked));
  }
  tv_log(TV_LOG_INFO, "each sequence of '%s' runs alone, with a state: %s", decoder->model->source->name,
         tolva_error_message(status));
  tv_status_free(status);
  tv_reader_free(&decoder->main);
  decoder->batches = false;
  return compile_main(decoder, NULL, 0);
}

static tv_status heed_liberties(tv_decoder *decoder) {
  const char *name = decoder->model->source->name;
  TV_TRY(tv_find_liberties(&decoder->main, &decoder->liberties));
  if (decoder->batches && !decoder->liberties.pads) {
    tv_log(TV_LOG_INFO, "only sequences of one length share a run of '%s', which would count padding", name);
  }
  if (!tv_decoder_shares_prefixes(decoder)) {
    tv_log(TV_LOG_INFO, "'%s' reads each prompt whole, since its keys depend on what follows them", name);
    decoder->chunk = INT64_MAX;
  }
  decoder->needs_trial =
      decoder->liberties.splits && !decoder->liberties.is_causal && !takes_one_token(decoder);
  return TV_OK;
}

static tv_status find_vocabulary(tv_decoder *decoder) {
  const tv_type *type = &decoder->main.variant->output_types[decoder->main.logits];
  const tv_dim size = tv_shape_dim(&type->shape, -1);
  if (type->kind != TV_TENSOR || !tv_dtype_is_float(type->dtype) || type->shape.rank < 2 ||
      !tv_dim_is_known(size) || size.value < 1 || size.value > INT32_MAX) {
    return tv_fail(TV_MODEL_ERROR, "the logits are %s, which does not tell the size of the vocabulary",
                   tv_type_phrase(type).text);
  }
  decoder->vocabulary = size.value;
  return TV_OK;
}

static tv_status build(tv_decoder *decoder, const char *cache) {
  tv_dtype asked = TV_UNDEFINED;
  TV_TRY(parse_cache(cache, &asked));
  TV_TRY(tv_status_context(tv_pairing_create(decoder->model, NULL, 0, &decoder->pairing),
                           "a decoder needs a cache"));
  decoder->fixed_count = tolva_model_input_count(decoder->model) + tolva_model_input_count(decoder->first);
  if (decoder->first || tv_model_is_merged(decoder->model)) {
    decoder->opening.model = decoder->first ? decoder->first : decoder->model;
    decoder->opening.pairing = decoder->first ? NULL : decoder->pairing;
    TV_TRY(tv_reader_compile(&decoder->opening, decoder->model));
  }
  TV_TRY(choose_cache(decoder, asked));
  TV_TRY(heed_liberties(decoder));
  return find_vocabulary(decoder);
}

tv_status tv_decoder_create(tolva_model *model, const tv_decoder_options *options, tv_decoder **out_decoder) {
  tv_decoder *decoder = tv_allocate(1, sizeof *decoder);
  if (!decoder) {
    return tv_out_of_memory();
  }
  decoder->model = tolva_model_retain(model);
  decoder->first = tolva_model_retain(options->first);
  decoder->chunk = options->chunk > 0 ? options->chunk : USUAL_CHUNK;
  tv_status status = build(decoder, options->cache);
  if (status) {
    tv_decoder_destroy(decoder);
    return status;
  }
  *out_decoder = decoder;
  return TV_OK;
}

void tv_decoder_destroy(tv_decoder *decoder) {
  if (decoder) {
    tv_decoder_drop_stack(decoder);
    tv_free((void *)decoder->stacked_parts.items);
    tv_weight_memory_free(&decoder->store.memory);
    tv_reader_free(&decoder->main);
    tv_reader_free(&decoder->opening);
    tv_pairing_release(decoder->pairing);
    tolva_model_release(decoder->first);
    tolva_model_release(decoder->model);
    tv_region_free(&decoder->region);
    tv_free(decoder);
  }
}

int64_t tv_decoder_vocabulary(const tv_decoder *decoder) {
  return decoder->vocabulary;
}

bool tv_decoder_shares_prefixes(const tv_decoder *decoder) {
  return decoder->liberties.splits || takes_one_token(decoder);
}

static tv_status keep_input(const tv_decoder *decoder, const char *name, const tolva_array *array,
                            tv_fixed_inputs *fixed) {
  const tv_reader *readers[] = {&decoder->main, &decoder->opening};
  for (size_t index = 0; index < TV_COUNT_OF(readers); index++) {
    const tolva_port *port = tolva_model_input_named(readers[index]->model, name);
    const tv_reader_input *input = port ? &readers[index]->inputs[port->index] : NULL;
    if (input && input->role != TV_ROLE_FIXED) {
      return tv_fail(TV_INPUT_ERROR, "input '%s' is the generator's own to feed", name);
    }
    if (input) {
      if (!tv_api_has_numbers(&array->value)) {
        return tv_fail(TV_INPUT_ERROR, "input '%s' must be a tensor of numbers", name);
      }
      tv_tensor_release(&fixed->items[input->place]);
      return tv_tensor_clone(&array->value, NULL, &fixed->items[input->place]);
    }
  }
  return TV_OK;
}

tv_status tv_slot_create(tv_decoder *decoder, const char *const *names, tolva_array *const *arrays,
                         size_t count, tv_sequence_slot **out_slot) {
  tv_sequence_slot *slot = tv_allocate(1, sizeof *slot);
  if (!slot) {
    return tv_out_of_memory();
  }
  slot->rewinds = decoder->opening.variant == NULL;
  slot->state = decoder->layer_count == 0 ? tv_state_retain(decoder->pairing->blank) : NULL;
  tv_status status = tv_fixed_inputs_create(decoder->fixed_count, NULL, &slot->fixed);
  for (size_t index = 0; !status && index < count; index++) {
    status = keep_input(decoder, names[index], arrays[index], slot->fixed);
  }
  if (status) {
    tv_slot_release(slot);
    return status;
  }
  *out_slot = slot;
  return TV_OK;
}
