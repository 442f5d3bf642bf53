// Arrays: the values that go into runs and come out of them.
#include "api/api.h"
#include "tensor/collection.h"
#include "tensor/strings.h"

tv_status tv_api_array(tv_tensor *value, tolva_array **out_array) {
  *out_array = tv_allocate(1, sizeof **out_array);
  if (!*out_array) {
    tv_tensor_release(value);
    return tv_out_of_memory();
  }
  (*out_array)->value = *value;
  return TV_OK;
}

static tv_status describe(tv_dtype dtype, const tolva_shape *shape, tv_tensor *out_tensor) {
  TV_REQUIRE(shape);
  if (shape->rank < 0 || shape->rank > TV_MAX_RANK) {
    return tv_fail(TV_SHAPE_ERROR, "an array's rank is from 0 to %d, not %d", TV_MAX_RANK, (int)shape->rank);
  }
  return tv_tensor_init(out_tensor, dtype, shape->rank, shape->dims);
}

tolva_error *tolva_array_wrap(tolva_dtype dtype, const tolva_shape *shape, void *data, size_t bytes,
                              tolva_array **out_array) {
  // The engine takes a tensor without data for one that has none yet, so empty ones point here.
  static _Alignas(TV_ALIGNMENT) char nowhere[TV_ALIGNMENT];
  TV_REQUIRE_OUT(out_array);
  if (dtype == TOLVA_TEXT) {
    return tv_fail(TV_INPUT_ERROR, "strings cannot be wrapped; use tolva_array_of_strings");
  }
  if (dtype == TV_UNDEFINED || !tv_dtype_is_valid(dtype)) {
    return tv_fail(TV_INPUT_ERROR, "%d is no dtype", (int)dtype);
  }
  tv_tensor tensor;
  TV_TRY(describe(dtype, shape, &tensor));
  const size_t needed = tv_tensor_bytes(&tensor);
  TV_REQUIRE_LIST(data, needed);
  if (bytes < needed) {
    return tv_fail(TV_INPUT_ERROR, "%s takes %zu bytes, but there are only %zu",
                   tv_tensor_phrase(&tensor).text, needed, bytes);
  }
  const size_t alignment = tv_dtype_size(dtype) / (tv_dtypes_have(TV_COMPLEXES, dtype) ? 2 : 1);
  if ((uintptr_t)data % alignment != 0) {
    return tv_fail(TV_INPUT_ERROR, "the data is not aligned to %zu bytes, as %s has to be", alignment,
                   tv_dtype_name(dtype));
  }
  tensor.data = data ? data : nowhere;
  return tv_api_array(&tensor, out_array);
}

static tv_status copy_strings(tv_tensor borrowed, const char *const *strings, const size_t *lengths,
                              tv_region *scratch, tv_tensor *out_tensor) {
  const size_t count = (size_t)tv_tensor_count(&borrowed);
  const tv_string **copies = TV_REGION_NEW(scratch, const tv_string *, count);
  TV_TRY(copies ? TV_OK : tv_out_of_memory());
  for (size_t index = 0; index < count; index++) {
    copies[index] =
        tv_string_create(scratch, strings[index], lengths ? lengths[index] : strlen(strings[index]));
    TV_TRY(copies[index] ? TV_OK : tv_out_of_memory());
  }
  borrowed.data = (void *)copies;
  return tv_tensor_clone(&borrowed, NULL, out_tensor);
}

tolva_error *tolva_array_of_strings(const tolva_shape *shape, const char *const *strings,
                                    const size_t *lengths, size_t count, tolva_array **out_array) {
  TV_REQUIRE_OUT(out_array);
  tv_tensor tensor;
  TV_TRY(describe(TV_STRING, shape, &tensor));
  if ((size_t)tv_tensor_count(&tensor) != count) {
    return tv_fail(TV_INPUT_ERROR, "%zu strings do not make the shape %s", count,
                   tv_ints_phrase(tensor.dims, tensor.rank).text);
  }
  TV_TRY(tv_api_check_names("strings", strings, count));
  tv_region scratch = {0};
  tv_status status = copy_strings(tensor, strings, lengths, &scratch, &tensor);
  tv_region_free(&scratch);
  return status ? status : tv_api_array(&tensor, out_array);
}

// A collection shares the items that own their memory. Numbers can be changed through their array, so they
// are passed off as borrowed, and thus copied.
static tv_status as_item(const tolva_array *array, tv_tensor *out_item) {
  TV_REQUIRE(array);
  *out_item = array->value;
  if (!out_item->data) {
    return tv_fail(TV_INPUT_ERROR, "it has no data");
  }
  out_item->storage = tv_api_has_numbers(out_item) ? NULL : out_item->storage;
  return TV_OK;
}

static tv_status collect(tolva_array *const *arrays, size_t count, tv_tensor *items,
                         tv_tensor *out_sequence) {
  for (size_t index = 0; index < count; index++) {
    const tv_tensor *item = &items[index];
    TV_TRY(tv_status_context(as_item(arrays[index], &items[index]), "item %zu", index));
    if (item->kind == TV_SEQUENCE || item->kind != items[0].kind || item->dtype != items[0].dtype) {
      return tv_fail(TV_INPUT_ERROR, "item %zu: a sequence holds tensors of one dtype, or maps", index);
    }
  }
  return tv_collection_create(TV_SEQUENCE, count ? items[0].dtype : TV_UNDEFINED, items, (int64_t)count, NULL,
                              NULL, out_sequence);
}

tolva_error *tolva_array_of_items(tolva_array *const *items, size_t count, tolva_array **out_sequence) {
  TV_REQUIRE_OUT(out_sequence);
  TV_REQUIRE_LIST(items, count);
  tv_tensor sequence;
  tv_tensor *values = tv_allocate(count, sizeof *values);
  tv_status status = values ? collect(items, count, values, &sequence) : tv_out_of_memory();
  tv_free(values);
  return status ? status : tv_api_array(&sequence, out_sequence);
}

tolva_error *tolva_array_of_pairs(const tolva_array *keys, const tolva_array *values, tolva_array **out_map) {
  TV_REQUIRE_OUT(out_map);
  tv_tensor vectors[2] = {0};
  TV_TRY(tv_status_context(as_item(keys, &vectors[0]), "the keys"));
  TV_TRY(tv_status_context(as_item(values, &vectors[1]), "the values"));
  if (vectors[0].rank != 1 || !tv_tensor_same_shape(&vectors[0], &vectors[1])) {
    return tv_fail(TV_INPUT_ERROR, "a map's keys and values are two vectors of one length");
  }
  tv_tensor map;
  TV_TRY(tv_collection_create(TV_MAP, vectors[1].dtype, vectors, 2, NULL, NULL, &map));
  return tv_api_array(&map, out_map);
}

void tolva_array_release(tolva_array *array) {
  if (array) {
    tv_tensor_release(&array->value);
    tv_free(array);
  }
}

tolva_kind tolva_array_kind(const tolva_array *array) {
  return array ? array->value.kind : TV_NOTHING;
}

tolva_dtype tolva_array_dtype(const tolva_array *array) {
  return array ? array->value.dtype : TV_UNDEFINED;
}

tolva_shape tolva_array_shape(const tolva_array *array) {
  tolva_shape shape = {.rank =
                           tolva_array_kind(array) == TOLVA_KIND_TENSOR ? array->value.rank : TOLVA_UNKNOWN};
  for (int axis = 0; axis < shape.rank; axis++) {
    shape.dims[axis] = array->value.dims[axis];
  }
  return shape;
}

size_t tolva_array_count(const tolva_array *array) {
  switch (tolva_array_kind(array)) {
    case TOLVA_KIND_NOTHING:
      return 0;
    case TOLVA_KIND_TENSOR:
      return (size_t)tv_tensor_count(&array->value);
    default:
      return (size_t)tv_collection_of(&array->value)->count;
  }
}

void *tolva_array_data(const tolva_array *array) {
  return array && tv_api_has_numbers(&array->value) ? array->value.data : NULL;
}

const char *tolva_array_string(const tolva_array *array, size_t index, size_t *out_length) {
  const bool exists = tolva_array_kind(array) == TOLVA_KIND_TENSOR && array->value.dtype == TV_STRING &&
                      array->value.data && index < tolva_array_count(array);
  const tv_string *string = exists ? ((const tv_string *const *)array->value.data)[index] : NULL;
  if (out_length) {
    *out_length = tv_string_length(string);
  }
  return exists ? tv_string_bytes(string) : NULL;
}

tolva_error *tolva_array_item(const tolva_array *array, size_t index, tolva_array **out_item) {
  TV_REQUIRE_OUT(out_item);
  TV_REQUIRE(array);
  if (array->value.kind != TV_SEQUENCE && array->value.kind != TV_MAP) {
    return tv_fail(TV_INPUT_ERROR, "only a sequence or a map has items");
  }
  if (index >= tolva_array_count(array)) {
    return tv_fail(TV_INPUT_ERROR, "there is no item %zu among %zu", index, tolva_array_count(array));
  }
  tv_tensor item;
  TV_TRY(tv_tensor_clone(&tv_collection_of(&array->value)->items[index], NULL, &item));
  return tv_api_array(&item, out_item);
}
