#include "cpu/common/vocabulary.h"

#include "cpu/common/ranking.h"
#include "ops/generator.h"
#include "tensor/strings.h"

// The bytes by which an element is known. A number's are put in `room`.
static const void *spell(const tv_tensor *tensor, int64_t index, uint64_t *room, size_t *out_length) {
  if (tensor->dtype == TV_STRING) {
    const tv_string *string = ((const tv_string *const *)tensor->data)[index];
    *out_length = tv_string_length(string);
    return tv_string_bytes(string);
  }
  tv_ranking_keys(tensor->dtype, (const char *)tensor->data + (size_t)index * tv_dtype_size(tensor->dtype), 1,
                  1, room);
  *out_length = sizeof *room;
  return room;
}

tv_status tv_vocabulary_create(const tv_tensor *keys, tv_region *region, tv_vocabulary *out_vocabulary) {
  const int64_t count = tv_tensor_count(keys);
  uint64_t *spellings = TV_REGION_NEW(region, uint64_t, count);
  int64_t *numbers = TV_REGION_NEW(region, int64_t, count);
  if (!spellings || !numbers) {
    return tv_out_of_memory();
  }
  for (int64_t index = 0; index < count; index++) {
    size_t length = 0;
    const void *bytes = spell(keys, index, &spellings[index], &length);
    numbers[index] = index;
    TV_TRY(tv_map_put(&out_vocabulary->positions, bytes, length, &numbers[index]));
  }
  return TV_OK;
}

void tv_vocabulary_free(tv_vocabulary *vocabulary) {
  tv_map_free(&vocabulary->positions);
}

int64_t tv_vocabulary_find(const tv_vocabulary *vocabulary, const tv_tensor *tensor, int64_t index) {
  uint64_t room = 0;
  size_t length = 0;
  const void *bytes = spell(tensor, index, &room, &length);
  const int64_t *position = tv_map_get(&vocabulary->positions, bytes, length);
  return position ? *position : -1;
}

bool tv_vocabulary_stops(tv_pace *pace, const tv_tensor *tensor, int64_t index) {
  enum { LOOKUP_COST = 32 };
  const tv_string *string =
      tensor->dtype == TV_STRING ? ((const tv_string *const *)tensor->data)[index] : NULL;
  return tv_pace_stops(pace, LOOKUP_COST + (int64_t)tv_string_length(string));
}

tv_status tv_prepare_list(const tv_prepare *prepare, const tv_attribute *attribute, tv_tensor *out_list) {
  *out_list = (tv_tensor){.rank = 1};
  if (!attribute) {
    return TV_OK;
  }
  tv_attribute_describe(attribute, out_list);
  if (attribute->type == TV_ATTRIBUTE_STRING) {
    const tv_string *text = tv_string_create(prepare->region, attribute->text, (size_t)attribute->count);
    out_list->data = tv_region_copy(prepare->region, (const void *)&text, 1, sizeof(const tv_string *));
    return text && out_list->data ? TV_OK : tv_out_of_memory();
  }
  if (attribute->type == TV_ATTRIBUTE_TENSOR && !out_list->data) {
    const tv_tensor *loaded = NULL;
    TV_TRY(tv_weights_get(prepare->weights, attribute->tensor, out_list->dtype, &loaded));
    *out_list = *loaded;
  }
  return TV_OK;
}
