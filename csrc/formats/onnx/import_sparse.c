// SparseTensorProtos. Each becomes a recipe that spreads its values over a tensor of zeros.
#include <inttypes.h>
#include <string.h>

#include "formats/onnx/import.h"

typedef struct sparse_tensor {
  tv_constant *values;   // [count]
  tv_constant *indices;  // Row-major positions, [count]; or coordinates, [count, rank].
} sparse_tensor;

static tv_status position_of(const tv_tensor *indices, int64_t entry, const tv_tensor *dense,
                             int64_t *out_position) {
  int axes = indices->rank == 1 ? 1 : dense->rank;
  *out_position = 0;
  for (int axis = 0; axis < axes; axis++) {
    int64_t size = indices->rank == 1 ? tv_tensor_count(dense) : dense->dims[axis];
    int64_t index = tv_tensor_get_int(indices, entry * axes + axis);
    if (index < 0 || index >= size) {
      return tv_fail(TV_MODEL_ERROR, "a sparse tensor of %s has the index %" PRId64 ", which is out of range",
                     tv_tensor_phrase(dense).text, index);
    }
    *out_position = *out_position * size + index;
  }
  return TV_OK;
}

static tv_status spread(const tv_tensor *values, const tv_tensor *indices, tv_tensor *dense) {
  TV_TRY(tv_tensor_allocate(dense, NULL));
  memset(dense->data, 0, tv_tensor_bytes(dense));
  size_t size = tv_dtype_size(dense->dtype);
  for (int64_t entry = 0; entry < values->dims[0]; entry++) {
    int64_t position = 0;
    TV_TRY(position_of(indices, entry, dense, &position));
    memcpy((char *)dense->data + (size_t)position * size, (char *)values->data + (size_t)entry * size, size);
  }
  return TV_OK;
}

static tv_status load_sparse(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const sparse_tensor *sparse = context;
  tv_tensor values = {0};
  tv_tensor indices = {0};
  tv_tensor dense = *description;
  tv_status status = tv_constant_load(sparse->values, &values);
  if (!status && sparse->indices) {
    status = tv_constant_load(sparse->indices, &indices);
  }
  if (!status) {
    status = spread(&values, &indices, &dense);
  }
  if (!status) {
    // So far the strings belong to `values`.
    status = (dense.dtype == TV_STRING ? tv_tensor_clone : tv_tensor_keep)(&dense, NULL, out_tensor);
  }
  tv_tensor_release(&dense);
  tv_tensor_release(&indices);
  tv_tensor_release(&values);
  return status;
}

static tv_status detach_sparse(void *context) {
  const sparse_tensor *sparse = context;
  TV_TRY(tv_constant_detach(sparse->values));
  return sparse->indices ? tv_constant_detach(sparse->indices) : TV_OK;
}

static void release_sparse(void *context) {
  sparse_tensor *sparse = context;
  tv_constant_release(sparse->values);
  tv_constant_release(sparse->indices);
  tv_free(sparse);
}

static tv_status import_part(tv_importer *importer, const tv_message *sparse, int field,
                             tv_constant **out_part) {
  tv_message part;
  TV_TRY(tv_message_parse(tv_message_bytes(sparse, field), "a sparse tensor", &part));
  return tv_import_tensor(importer, &part, out_part);
}

static tv_status read_sparse(tv_importer *importer, const tv_message *message, sparse_tensor *sparse,
                             tv_tensor *out_description) {
  TV_TRY(import_part(importer, message, ONNX_SPARSE_VALUES, &sparse->values));
  const tv_tensor *values = &sparse->values->tensor;
  TV_TRY(tv_import_description(message, ONNX_SPARSE_DIMS, values->dtype, out_description));
  TV_TRY(tv_import_charge(importer, tv_import_resident_bytes(out_description)));
  if (values->rank == 1 && values->dims[0] == 0) {
    return TV_OK;
  }
  TV_TRY(import_part(importer, message, ONNX_SPARSE_INDICES, &sparse->indices));
  const tv_tensor *indices = &sparse->indices->tensor;
  bool shaped = indices->rank == 1 || (indices->rank == 2 && indices->dims[1] == out_description->rank);
  if (values->rank != 1 || !shaped || indices->dims[0] != values->dims[0] ||
      !tv_dtypes_have(TV_SIGNED, indices->dtype)) {
    return tv_fail(TV_MODEL_ERROR, "a sparse tensor of %s cannot have values of %s and indices of %s",
                   tv_tensor_phrase(out_description).text, tv_tensor_phrase(values).text,
                   tv_tensor_phrase(indices).text);
  }
  return TV_OK;
}

tv_status tv_import_sparse_tensor(tv_importer *importer, const tv_message *sparse,
                                  tv_constant **out_constant) {
  sparse_tensor *parts = tv_allocate(1, sizeof *parts);
  if (!parts) {
    return tv_out_of_memory();
  }
  tv_tensor description;
  tv_status status = read_sparse(importer, sparse, parts, &description);
  if (status) {
    release_sparse(parts);
    return status;
  }
  tv_recipe recipe = {
      .load = load_sparse, .release = release_sparse, .context = parts, .depth = 1, .detach = detach_sparse};
  recipe.detached_bytes = tv_constant_detached_bytes(parts->values) +
                          (parts->indices ? tv_constant_detached_bytes(parts->indices) : 0);
  return tv_constant_create_lazy(&description, recipe, 0, out_constant);
}
