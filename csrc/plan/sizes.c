#include "plan/sizes.h"

bool tv_sizes_evaluate(const tv_graph *graph, const tv_tensor *inputs, const uint32_t *dynamic_axes,
                       int64_t *sizes) {
  bool agree = true;
  tv_dims_unbind(graph->dims, sizes);
  for (size_t index = 0; index < graph->inputs.count; index++) {
    const tv_type *type = &graph->inputs.items[index]->fact.type;
    int rank = type->kind == TV_TENSOR && !type->optional ? type->shape.rank : 0;
    for (int axis = 0; axis < rank && axis < inputs[index].rank; axis++) {
      if (!dynamic_axes || !((dynamic_axes[index] >> axis) & 1)) {
        agree &= tv_dim_bind(type->shape.dims[axis], inputs[index].dims[axis], sizes);
      }
    }
  }
  return tv_dims_evaluate(graph->dims, sizes) && agree;
}

tv_status tv_sizes_describe(const int64_t *sizes, const tv_type *type, tv_tensor *out_tensor) {
  int64_t dims[TV_MAX_RANK];
  bool settled = type->kind == TV_TENSOR && !type->optional && tv_shape_has_rank(&type->shape);
  for (int axis = 0; settled && axis < type->shape.rank; axis++) {
    settled = tv_dim_evaluate(type->shape.dims[axis], sizes, &dims[axis]) && dims[axis] >= 0;
  }
  if (settled) {
    return tv_tensor_init(out_tensor, type->dtype, type->shape.rank, dims);
  }
  *out_tensor = (tv_tensor){.dtype = type->dtype, .rank = TV_UNKNOWN_RANK};
  return TV_OK;
}

tv_status tv_sizes_fill(const int64_t *sizes, const tv_fact *fact, tv_region *region, tv_tensor *tensor) {
  int64_t count = tv_tensor_count(tensor);
  int64_t elements[TV_MAX_TRACKED] = {0};
  tensor->data = NULL;
  for (int64_t index = 0; index < count; index++) {
    if (!tv_dim_evaluate(fact->elements[index], sizes, &elements[index])) {
      return TV_OK;
    }
  }
  tensor->data = tv_region_allocate(region, 1, tv_tensor_bytes(tensor));
  if (!tensor->data) {
    return tv_out_of_memory();
  }
  tv_dtype_convert(count, TV_INT64, elements, 1, tensor->dtype, tensor->data, 1);
  return TV_OK;
}
