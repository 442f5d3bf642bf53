// The operators of ai.onnx.ml that look keys up, or that take or make maps.
#include <inttypes.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/movement.h"
#include "cpu/common/ranking.h"
#include "cpu/common/vocabulary.h"
#include "ops/ml.h"
#include "tensor/collection.h"
#include "tensor/strings.h"

enum { MAP_KEYS, MAP_VALUES };

// Converting a value, perhaps to or from text, or making a map, in simple operations.
enum { ENTRY_COST = 128 };

typedef struct table_state {
  tv_tensor keys;  // Of no dtype if they are 0, 1, 2...; and so are the values.
  tv_tensor values;
  tv_vocabulary vocabulary;
  tv_any_element fallback;
} table_state;

static void *element(const tv_tensor *tensor, int64_t index) {
  return (char *)tensor->data + (size_t)index * tv_dtype_size(tensor->dtype);
}

static tv_status read_keys(tv_prepare *prepare, const tv_attribute *keys) {
  table_state *state = prepare->state;
  TV_TRY(tv_prepare_list(prepare, keys, &state->keys));
  return tv_vocabulary_create(&state->keys, prepare->region, &state->vocabulary);
}

static void release_table(void *state) {
  tv_vocabulary_free(&((table_state *)state)->vocabulary);
}

static const tv_type *input_type(const tv_node *node) {
  return &tv_node_input(node, 0)->fact.type;
}

static tv_status prepare_table(tv_prepare *prepare) {
  table_state *state = prepare->state;
  const tv_ml_table table = tv_ml_table_of(prepare->node, input_type(prepare->node)->dtype);
  tv_tensor fallback;
  TV_TRY(tv_prepare_list(prepare, table.values, &state->values));
  TV_TRY(tv_prepare_list(prepare, table.fallback, &fallback));
  tv_tensor target = fallback;
  target.dtype = table.values ? state->values.dtype : TV_INT64;
  target.data = &state->fallback;
  tv_tensor_copy(&fallback, &target, NULL);
  return read_keys(prepare, table.keys);
}

static tv_status run_table(const tv_call *call) {
  const table_state *state = call->state;
  const tv_tensor *input = call->inputs[0];
  const tv_tensor *output = call->outputs[0];
  const int64_t size = tv_max(tv_tensor_count(&state->keys), tv_tensor_count(&state->values));
  const int64_t count = tv_tensor_count(input);
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < count && !tv_vocabulary_stops(&pace, input, index); index++) {
    const int64_t position = state->keys.dtype ? tv_vocabulary_find(&state->vocabulary, input, index)
                                               : tv_tensor_get_int(input, index);
    const void *value = &state->fallback;
    if (position >= 0 && position < size) {
      value = state->values.dtype ? element(&state->values, position) : (const void *)&position;
    }
    tv_move_block(element(output, index), value, tv_dtype_size(output->dtype));
  }
  return TV_OK;
}

static tv_status prepare_one_hot(tv_prepare *prepare) {
  const bool strings = input_type(prepare->node)->dtype == TV_STRING;
  return read_keys(prepare, tv_ml_list(prepare->node, strings ? "cats_strings" : "cats_int64s"));
}

static tv_status run_one_hot(const tv_call *call) {
  const table_state *state = call->state;
  const tv_tensor *input = call->inputs[0];
  const int64_t count = tv_tensor_count(input);
  int64_t number = 0;
  const tv_tensor whole = {.dtype = TV_INT64, .data = &number};
  tv_fill_with(call->outputs[0], NULL, call->team);
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < count && !tv_vocabulary_stops(&pace, input, index); index++) {
    int64_t position = 0;
    if (input->dtype == TV_STRING) {
      position = tv_vocabulary_find(&state->vocabulary, input, index);
    } else {
      tv_dtype_convert(1, input->dtype, element(input, index), 1, TV_INT64, &number, 1);
      position = tv_vocabulary_find(&state->vocabulary, &whole, 0);
    }
    if (position >= 0) {
      ((float *)call->outputs[0]->data)[index * state->keys.dims[0] + position] = 1;
    } else if (!tv_node_int(call->node, "zeros")) {
      const tv_phrase value =
          input->dtype == TV_STRING
              ? tv_phrase_format("'%s'", tv_string_bytes(((const tv_string *const *)input->data)[index]))
              : tv_phrase_format("%" PRId64, number);
      return tv_fail(TV_RUN_ERROR, "element %" PRId64 " is %s, which is no known category", index,
                     value.text);
    }
  }
  return TV_OK;
}

static tv_status prepare_dict_vectorizer(tv_prepare *prepare) {
  const bool strings = input_type(prepare->node)->key_dtype == TV_STRING;
  return read_keys(prepare, tv_ml_list(prepare->node, strings ? "string_vocabulary" : "int64_vocabulary"));
}

static tv_status run_dict_vectorizer(const tv_call *call) {
  const table_state *state = call->state;
  const tv_tensor *map = tv_collection_of(call->inputs[0])->items;
  const tv_tensor *output = call->outputs[0];
  tv_fill_with(output, NULL, call->team);
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < map[MAP_KEYS].dims[0] && !tv_vocabulary_stops(&pace, &map[MAP_KEYS], index);
       index++) {
    const int64_t position = tv_vocabulary_find(&state->vocabulary, &map[MAP_KEYS], index);
    if (position >= 0) {
      tv_move_block(element(output, position), element(&map[MAP_VALUES], index),
                    tv_dtype_size(output->dtype));
    }
  }
  return TV_OK;
}

static tv_status cast_value(const tv_call *call, const tv_tensor *values, int64_t index, int64_t position) {
  const tv_tensor *output = call->outputs[0];
  void *target = element(output, position);
  if (values->dtype == output->dtype) {
    tv_move_block(target, element(values, index), tv_dtype_size(output->dtype));
  } else if (output->dtype == TV_STRING) {
    const tv_phrase digits = tv_phrase_format("%f", tv_tensor_get_float(values, index));
    *(const tv_string **)target = tv_string_create(call->strings, digits.text, strlen(digits.text));
    return *(const tv_string **)target ? TV_OK : tv_out_of_memory();
  } else if (values->dtype == TV_STRING) {
    const char *text = tv_string_bytes(((const tv_string *const *)values->data)[index]);
    char *end = NULL;
    if (output->dtype == TV_INT64) {
      *(int64_t *)target = strtoll(text, &end, 10);
    } else {
      *(float *)target = (float)tv_read_number(text, &end);
    }
    return end != text ? TV_OK : tv_fail(TV_RUN_ERROR, "cannot read the string '%.60s' as a number", text);
  } else {
    tv_dtype_convert(1, values->dtype, element(values, index), 1, output->dtype, target, 1);
  }
  return TV_OK;
}

static tv_status cast_in_order(const tv_call *call, const tv_tensor *map, tv_ranked *order) {
  const int64_t count = map[MAP_KEYS].dims[0];
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < count && !tv_pace_stops(&pace, 1); index++) {
    order[index].index = index;
    tv_ranking_keys(map[MAP_KEYS].dtype, element(&map[MAP_KEYS], index), 1, 1, &order[index].key);
  }
  tv_ranking_sort(order, order + count, count, &pace);
  TV_TRY(tv_call_allocate(call, 0, 2, (const int64_t[]){1, count}));
  for (int64_t place = 0; place < count && !tv_pace_stops(&pace, ENTRY_COST); place++) {
    TV_TRY(cast_value(call, &map[MAP_VALUES], order[place].index, place));
  }
  return TV_OK;
}

static tv_status cast_at_keys(const tv_call *call, const tv_tensor *map) {
  const tv_tensor *output = call->outputs[0];
  const tv_string *zero = tv_string_create(call->strings, "0", 1);
  if (!zero) {
    return tv_out_of_memory();
  }
  tv_fill_with(output, output->dtype == TV_STRING ? (const void *)&zero : NULL, call->team);
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < map[MAP_KEYS].dims[0] && !tv_pace_stops(&pace, ENTRY_COST); index++) {
    const int64_t key = tv_tensor_get_int(&map[MAP_KEYS], index);
    if (key < 0) {
      return tv_fail(TV_RUN_ERROR, "the key %" PRId64 " is negative, and so has no place in a sparse map",
                     key);
    }
    TV_TRY(key < output->dims[1] ? cast_value(call, &map[MAP_VALUES], index, key) : TV_OK);
  }
  return TV_OK;
}

static tv_status run_cast_map(const tv_call *call) {
  const tv_tensor *map = tv_collection_of(call->inputs[0])->items;
  if (tv_node_text_is(call->node, "map_form", "SPARSE")) {
    return cast_at_keys(call, map);
  }
  tv_ranked *order = tv_allocate((size_t)map[MAP_KEYS].dims[0], 2 * sizeof *order);
  tv_status status = order ? cast_in_order(call, map, order) : tv_out_of_memory();
  tv_free(order);
  return status;
}

static tv_status prepare_zip_map(tv_prepare *prepare) {
  return tv_prepare_list(prepare, tv_ml_list(prepare->node, "classlabels_"), prepare->state);
}

static tv_status resize_zip_map(tv_resize *resize) {
  resize->scratch_bytes =
      (size_t)(resize->inputs[0]->rank == 1 ? 1 : resize->inputs[0]->dims[0]) * sizeof(tv_tensor);
  return TV_OK;
}

// All the maps share one copy of the labels, and one of the scores.
static tv_status run_zip_map(const tv_call *call) {
  const tv_tensor *labels = call->state;
  const int64_t rows = tv_tensor_count(call->inputs[0]) / labels->dims[0];
  tv_tensor *maps = call->scratch;
  tv_tensor keys = {0};
  tv_tensor scores = {0};
  tv_status status = tv_tensor_clone(labels, call->allocator, &keys);
  status = status ? status : tv_tensor_clone(call->inputs[0], call->allocator, &scores);
  int64_t made = 0;
  tv_pace pace = {.team = call->team};
  while (status == TV_OK && made < rows && !tv_pace_stops(&pace, ENTRY_COST)) {
    tv_tensor pair[] = {keys, *labels};
    pair[MAP_VALUES].dtype = TV_FLOAT32;
    pair[MAP_VALUES].data = element(&scores, made * labels->dims[0]);
    pair[MAP_VALUES].storage = scores.storage;
    status = tv_collection_create(TV_MAP, TV_FLOAT32, pair, 2, call->allocator, NULL, &maps[made]);
    made += status == TV_OK;
  }
  status = status ? status : tv_team_outcome(call->team);
  status = status ? status
                  : tv_collection_create(TV_SEQUENCE, TV_FLOAT32, maps, rows, call->allocator, call->team,
                                         call->outputs[0]);
  for (int64_t row = 0; row < made; row++) {
    tv_tensor_release(&maps[row]);
  }
  tv_tensor_release(&keys);
  tv_tensor_release(&scores);
  return status;
}

#define ML(name) .op = (name), .domain = TV_ML_DOMAIN
#define LOOKS_UP(name) ML(name), .state_size = sizeof(table_state), .release = release_table

static const tv_kernel kernels[] = {
    {LOOKS_UP("LabelEncoder"), .prepare = prepare_table, .run = run_table},
    {LOOKS_UP("CategoryMapper"), .prepare = prepare_table, .run = run_table},
    {LOOKS_UP("OneHotEncoder"), .prepare = prepare_one_hot, .run = run_one_hot},
    {LOOKS_UP("DictVectorizer"), .prepare = prepare_dict_vectorizer, .run = run_dict_vectorizer},
    {ML("CastMap"), .run = run_cast_map},
    {ML("ZipMap"), .state_size = sizeof(tv_tensor), .prepare = prepare_zip_map, .resize = resize_zip_map,
     .run = run_zip_map},
};

TV_DEFINE_KERNELS(encoders, kernels);
