#include "graph/fact.h"

#include "base/checked.h"

void tv_fact_from_tensor(tv_fact *fact, const tv_tensor *tensor) {
  tv_type *type = &fact->type;
  type->optional = tensor->kind == TV_NOTHING;
  type->kind = type->optional ? TV_TENSOR : tensor->kind;
  type->dtype = tensor->dtype;
  type->key_dtype = TV_UNDEFINED;
  type->format = TV_AXES_ND;
  tv_shape_set_known(&type->shape, tensor->kind == TV_TENSOR ? tensor->rank : TV_UNKNOWN_RANK, tensor->dims);
  fact->data = tensor->data != NULL && tensor->device == NULL ? tensor : NULL;
  fact->elements = NULL;
}

int64_t tv_fact_count(const tv_fact *fact) {
  const tv_shape *shape = &fact->type.shape;
  if (!tv_shape_is_static(shape)) {
    return -1;
  }
  tv_dim count = tv_shape_product(NULL, shape, 0, shape->rank);
  return tv_dim_is_known(count) ? count.value : -1;
}

tv_dim tv_fact_element(const tv_fact *fact, int64_t index) {
  tv_dtype dtype = fact->type.dtype;
  if (fact->type.kind != TV_TENSOR || !(dtype == TV_BOOL || tv_dtype_is_integer(dtype)) || index < 0) {
    return tv_dim_unknown();
  }
  if (fact->data != NULL && index < tv_tensor_count(fact->data)) {
    int64_t value = tv_tensor_get_int(fact->data, index);
    return dtype == TV_UINT64 && value < 0 ? tv_dim_unknown() : tv_dim_of(value);
  }
  return fact->elements != NULL && index < tv_fact_count(fact) ? fact->elements[index] : tv_dim_unknown();
}

tv_phrase tv_type_phrase(const tv_type *type) {
  const char *dtype = type->dtype != TV_UNDEFINED ? tv_dtype_name(type->dtype) : "unknown type";
  const char *optional = type->optional ? "optional " : "";
  const char *sequence = type->kind == TV_SEQUENCE ? "sequence of " : "";
  if (type->kind == TV_MAP || type->key_dtype != TV_UNDEFINED) {
    return tv_phrase_format("%s%smap from %s to %s", optional, sequence, tv_dtype_name(type->key_dtype),
                            dtype);
  }
  if (!tv_shape_has_rank(&type->shape)) {
    return tv_phrase_format("%s%s%s", optional, sequence, dtype);
  }
  return tv_phrase_format("%s%s%s %s", optional, sequence, dtype, tv_shape_phrase(&type->shape).text);
}
