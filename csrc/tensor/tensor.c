#include "tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "tensor/collection.h"

tv_status tv_tensor_init(tv_tensor *tensor, tv_dtype dtype, int rank, const int64_t *dims) {
  if (rank < 0 || rank > TV_MAX_RANK) {
    return tv_fail(TV_UNSUPPORTED, "a tensor has rank %d, but the most is %d", rank, TV_MAX_RANK);
  }
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; axis--) {
    if (dims[axis] < 0) {
      return tv_fail(TV_SHAPE_ERROR, "the shape %s has a negative size", tv_ints_phrase(dims, rank).text);
    }
    if (!tv_checked_multiply(stride, tv_max(dims[axis], 1), &stride) || stride > TV_MAX_ELEMENTS) {
      return tv_fail(TV_LIMIT_ERROR, "the shape %s has too many elements", tv_ints_phrase(dims, rank).text);
    }
  }
  // Field by field, since `dims` may be the tensor's own.
  for (int axis = 0; axis < TV_MAX_RANK; axis++) {
    tensor->dims[axis] = axis < rank ? dims[axis] : 0;
  }
  stride = 1;
  for (int axis = TV_MAX_RANK - 1; axis >= 0; axis--) {
    tensor->strides[axis] = axis < rank ? stride : 0;
    stride *= tv_max(tensor->dims[axis], 1);
  }
  tensor->kind = TV_TENSOR;
  tensor->dtype = dtype;
  tensor->rank = rank;
  tensor->data = NULL;
  tensor->storage = NULL;
  tensor->device = NULL;
  return TV_OK;
}

tv_status tv_tensor_allocate(tv_tensor *tensor, tv_allocator *allocator) {
  tv_blob *storage = NULL;
  TV_TRY(tv_allocator_lease(allocator, tv_tensor_bytes(tensor), &storage));
  tensor->storage = storage;
  tensor->data = storage->data;
  tensor->device = NULL;
  if (tensor->dtype == TV_STRING) {
    memset(tensor->data, 0, storage->size);
  }
  return TV_OK;
}

void tv_tensor_release(tv_tensor *tensor) {
  tv_blob *storage = tensor->storage;
  tensor->storage = NULL;
  tensor->data = NULL;
  tv_blob_release(storage);
}

bool tv_tensor_same_shape(const tv_tensor *a, const tv_tensor *b) {
  return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof a->dims[0]) == 0;
}

tv_phrase tv_tensor_phrase(const tv_tensor *tensor) {
  const char *name = tv_dtype_name(tensor->dtype);
  switch (tensor->kind) {
    case TV_SEQUENCE:
      return tv_phrase_format("a sequence of %s", name);
    case TV_MAP:
      return tv_phrase_format("a map to %s", name);
    case TV_NOTHING:
      return tv_phrase_format("an empty optional");
    default:
      return tv_phrase_format("%s %s", name, tv_ints_phrase(tensor->dims, tensor->rank).text);
  }
}

tv_order tv_order_row_major(void) {
  _Static_assert(TV_MAX_RANK == 12, "list every axis");
  return (tv_order){{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}};
}

tv_order tv_order_channels_last(int rank) {
  tv_order order = tv_order_row_major();
  for (int place = 1; place < rank; place++) {
    order.axes[place] = place + 1 < rank ? place + 1 : 1;
  }
  return order;
}

tv_order tv_tensor_order(const tv_tensor *tensor) {
  // An insertion sort of the axes that have a say, among the places that they hold.
  tv_order order = tv_order_row_major();
  int places[TV_MAX_RANK];
  int count = 0;
  for (int axis = 0; axis < tensor->rank; axis++) {
    int64_t stride = llabs(tensor->strides[axis]);
    if (tensor->dims[axis] == 1 || stride == 0) {
      continue;
    }
    int slot = count++;
    places[slot] = axis;
    for (; slot > 0 && llabs(tensor->strides[order.axes[places[slot - 1]]]) < stride; slot--) {
      order.axes[places[slot]] = order.axes[places[slot - 1]];
    }
    order.axes[places[slot]] = axis;
  }
  return order;
}

void tv_tensor_set_order(tv_tensor *tensor, tv_order order) {
  int64_t stride = 1;
  for (int place = tensor->rank - 1; place >= 0; place--) {
    tensor->strides[order.axes[place]] = stride;
    stride *= tv_max(tensor->dims[order.axes[place]], 1);
  }
}

bool tv_tensor_has_order(const tv_tensor *tensor, tv_order order) {
  bool dense = true;
  int64_t stride = 1;
  for (int place = tensor->rank - 1; place >= 0; place--) {
    int axis = order.axes[place];
    dense &= tensor->dims[axis] == 1 || tensor->strides[axis] == stride;
    stride *= tensor->dims[axis];
  }
  return dense || stride == 0;
}

bool tv_tensor_is_dense(const tv_tensor *tensor) {
  return tv_tensor_has_order(tensor, tv_order_row_major());
}

bool tv_tensor_same_layout(const tv_tensor *a, const tv_tensor *b) {
  for (int axis = 0; axis < a->rank; axis++) {
    if (a->dims[axis] != 1 && a->strides[axis] != b->strides[axis]) {
      return tv_tensor_count(a) == 0;
    }
  }
  return true;
}

static const void *element_at(const tv_tensor *tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor->rank - 1; axis >= 0 && index > 0; axis--) {
    offset += index % tensor->dims[axis] * tensor->strides[axis];
    index /= tensor->dims[axis];
  }
  return (const char *)tensor->data + offset * (int64_t)tv_dtype_size(tensor->dtype);
}

int64_t tv_tensor_get_int(const tv_tensor *tensor, int64_t index) {
  int64_t value = 0;
  tv_dtype_convert(1, tensor->dtype, element_at(tensor, index), 1, TV_INT64, &value, 1);
  return value;
}

double tv_tensor_get_float(const tv_tensor *tensor, int64_t index) {
  if (tensor->dtype == TV_FLOAT32) {
    return *(const float *)element_at(tensor, index);
  }
  double value = 0;
  tv_dtype_convert(1, tensor->dtype, element_at(tensor, index), 1, TV_FLOAT64, &value, 1);
  return value;
}

static size_t string_footprint(const tv_string *string) {
  if (string == NULL) {
    return 0;
  }
  return (size_t)tv_round_up((int64_t)(sizeof *string + string->length + 1), _Alignof(tv_string));
}

// Moves a dense tensor to new storage, in which its strings follow the pointers.
static tv_status adopt_strings(tv_tensor *tensor, tv_allocator *allocator) {
  const tv_string **strings = (const tv_string **)tensor->data;
  int64_t count = tv_tensor_count(tensor);
  size_t size = tv_tensor_bytes(tensor);
  for (int64_t i = 0; i < count; i++) {
    if (__builtin_add_overflow(size, string_footprint(strings[i]), &size)) {
      return tv_out_of_memory();
    }
  }
  tv_blob *storage = NULL;
  TV_TRY(tv_allocator_lease(allocator, size, &storage));
  const tv_string **copies = (const tv_string **)storage->data;
  char *next = (char *)(copies + count);
  for (int64_t i = 0; i < count; i++) {
    copies[i] =
        strings[i] == NULL ? NULL : memcpy(next, strings[i], sizeof(tv_string) + strings[i]->length + 1);
    next += string_footprint(strings[i]);
  }
  tv_tensor_release(tensor);
  tensor->storage = storage;
  tensor->data = storage->data;
  return TV_OK;
}

static bool holds_its_strings(const tv_tensor *tensor) {
  const tv_string *const *strings = (const tv_string *const *)tensor->data;
  for (int64_t i = tv_tensor_count(tensor) - 1; i >= 0; i--) {
    if (strings[i] != NULL &&
        (uintptr_t)strings[i] - (uintptr_t)tensor->storage->data >= tensor->storage->size) {
      return false;
    }
  }
  return true;
}

static tv_status share(const tv_tensor *source, tv_tensor *out_tensor) {
  tv_blob_retain(source->storage);
  *out_tensor = *source;
  return TV_OK;
}

tv_status tv_tensor_clone(const tv_tensor *source, tv_allocator *allocator, tv_tensor *out_tensor) {
  if (source->kind == TV_NOTHING || (source->kind != TV_TENSOR && source->storage != NULL)) {
    return share(source, out_tensor);
  }
  if (source->kind != TV_TENSOR) {
    const tv_collection *borrowed = tv_collection_of(source);
    return tv_collection_create(source->kind, source->dtype, borrowed->items, borrowed->count, allocator,
                                NULL, out_tensor);
  }
  if (source->device != NULL) {
    return tv_fail(TV_DEVICE_ERROR, "%s is not in the host's memory", tv_tensor_phrase(source).text);
  }
  tv_tensor clone;
  TV_TRY(tv_tensor_init(&clone, source->dtype, source->rank, source->dims));
  TV_TRY(tv_tensor_allocate(&clone, allocator));
  tv_tensor_copy(source, &clone, NULL);
  tv_status status = clone.dtype == TV_STRING ? adopt_strings(&clone, allocator) : TV_OK;
  if (status != TV_OK) {
    tv_tensor_release(&clone);
    return status;
  }
  *out_tensor = clone;
  return TV_OK;
}

tv_status tv_tensor_keep(const tv_tensor *source, tv_allocator *allocator, tv_tensor *out_tensor) {
  if (source->kind != TV_TENSOR || source->storage == NULL || !tv_tensor_is_dense(source) ||
      (source->dtype == TV_STRING && !holds_its_strings(source))) {
    return tv_tensor_clone(source, allocator, out_tensor);
  }
  TV_TRY(share(source, out_tensor));
  tv_tensor_set_order(out_tensor, tv_order_row_major());
  return TV_OK;
}

const tv_string *tv_string_create(tv_region *region, const char *bytes, size_t length) {
  tv_string *string =
      length < PTRDIFF_MAX ? tv_region_allocate(region, 1, sizeof *string + length + 1) : NULL;
  if (string != NULL && length > 0) {
    string->length = length;
    memcpy(string->bytes, bytes, length);
  }
  return string;
}
