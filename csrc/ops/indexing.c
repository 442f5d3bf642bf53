// Operators that read or write at the places that a tensor of indices names. The indices' values are the
// kernels' to check; their shapes are checked here.
#include <inttypes.h>

#include "ops/movement.h"
#include "ops/registry.h"

static tv_status append_axes(tv_shape *shape, const tv_shape *source, int begin, int end) {
  for (int axis = begin; axis < end; axis++) {
    TV_TRY(tv_shape_append(shape, source->dims[axis]));
  }
  return TV_OK;
}

static tv_status infer_gather(tv_infer *infer) {
  const tv_shape *data = tv_infer_shape(infer, 0);
  const tv_shape *indices = tv_infer_shape(infer, 1);
  if (!tv_shape_has_rank(data)) {
    return TV_OK;
  }
  int axis = 0;
  TV_TRY(tv_infer_axis(infer, data->rank, &axis));
  if (!tv_shape_has_rank(indices)) {
    return TV_OK;
  }
  tv_shape *output = tv_infer_output_shape(infer, 0);
  output->rank = 0;
  TV_TRY(append_axes(output, data, 0, axis));
  TV_TRY(append_axes(output, indices, 0, indices->rank));
  return append_axes(output, data, axis + 1, data->rank);
}

static void track_gather(const tv_infer *infer, int output, tv_dim *out_elements) {
  tv_tensor data;
  if (!tv_fact_describe(infer->inputs[0], &data)) {
    return;
  }
  const int axis = tv_node_axis(infer->node, data.rank);
  const int64_t size = data.dims[axis];
  const int64_t inner = tv_dims_product(data.dims, axis + 1, data.rank);
  const int64_t picks = tv_fact_count(infer->inputs[1]);
  for (int64_t position = 0; position < tv_fact_count(&infer->outputs[output]); position++) {
    const int64_t block = position / inner;
    const tv_dim index = tv_fact_element(infer->inputs[1], block % picks);
    if (tv_dim_is_known(index) && index.value >= -size && index.value < size) {
      const int64_t source = block / picks * size + (index.value + size) % size;
      out_elements[position] = tv_fact_element(infer->inputs[0], source * inner + position % inner);
    }
  }
}

// Each index of GatherElements or ScatterElements shares its other coordinates with an element of the data.
static tv_status check_element_indices(const tv_infer *infer) {
  const tv_shape *data = tv_infer_shape(infer, 0);
  const tv_shape *indices = tv_infer_shape(infer, 1);
  if (!tv_shape_has_rank(data)) {
    return TV_OK;
  }
  int indexed = 0;
  TV_TRY(tv_infer_axis(infer, data->rank, &indexed));
  TV_TRY(tv_infer_check_rank(infer, 1, data->rank, data->rank));
  for (int axis = 0; axis < indices->rank; axis++) {
    if (axis != indexed && tv_dim_lower_bound(indices->dims[axis]) > tv_dim_upper_bound(data->dims[axis])) {
      return tv_fail(TV_SHAPE_ERROR, "indices of shape %s reach past data of shape %s on axis %d",
                     tv_shape_phrase(indices).text, tv_shape_phrase(data).text, axis);
    }
  }
  return TV_OK;
}

static tv_status infer_gather_elements(tv_infer *infer) {
  *tv_infer_output_shape(infer, 0) = *tv_infer_shape(infer, 1);
  return check_element_indices(infer);
}

// The shape of all that the tuples of GatherND or ScatterND address.
static tv_status addressed_shape(const tv_infer *infer, int64_t batch_rank, tv_shape *out_shape) {
  const tv_shape *data = tv_infer_shape(infer, 0);
  const tv_shape *indices = tv_infer_shape(infer, 1);
  TV_TRY(tv_infer_check_rank(infer, 0, 1, TV_MAX_RANK));
  TV_TRY(tv_infer_check_rank(infer, 1, 1, TV_MAX_RANK));
  const tv_dim depth = tv_shape_dim(indices, -1);
  out_shape->rank = TV_UNKNOWN_RANK;
  if (!tv_shape_has_rank(data) || !tv_dim_is_known(depth)) {
    return TV_OK;
  }
  if (batch_rank < 0 || batch_rank >= indices->rank || depth.value > data->rank - batch_rank) {
    return tv_fail(TV_SHAPE_ERROR,
                   "indices of shape %s cannot address data of shape %s after %" PRId64 " batch axes",
                   tv_shape_phrase(indices).text, tv_shape_phrase(data).text, batch_rank);
  }
  for (int axis = 0; axis < batch_rank; axis++) {
    TV_TRY(tv_infer_check_dim(infer, 1, axis, data->dims[axis]));
  }
  out_shape->rank = 0;
  TV_TRY(append_axes(out_shape, indices, 0, indices->rank - 1));
  return append_axes(out_shape, data, (int)(batch_rank + depth.value), data->rank);
}

static tv_status infer_gather_nd(tv_infer *infer) {
  return addressed_shape(infer, tv_node_int(infer->node, "batch_dims"), tv_infer_output_shape(infer, 0));
}

static tv_status check_reduction(const tv_infer *infer) {
  const tv_node *node = infer->node;
  tv_dtypes allowed = TV_ANY;
  if (tv_node_text_is(node, "reduction", "add") || tv_node_text_is(node, "reduction", "mul")) {
    allowed = TV_NUMBERS | TV_ONLY(TV_BOOL) | TV_COMPLEXES;
  } else if (tv_node_text_is(node, "reduction", "max") || tv_node_text_is(node, "reduction", "min")) {
    allowed = TV_NUMBERS | TV_ONLY(TV_BOOL);
  } else if (tv_node_text_is(node, "reduction", "mean")) {
    allowed = TV_NUMBERS;
  }
  const tv_dtype dtype = infer->inputs[0]->type.dtype;
  if (!tv_dtypes_have(allowed, dtype)) {
    return tv_fail(TV_MODEL_ERROR, "reduction '%s' has no meaning for %s", tv_node_text(node, "reduction"),
                   tv_dtype_name(dtype));
  }
  return TV_OK;
}

static tv_status infer_scatter(tv_infer *infer, const tv_shape *addressed) {
  TV_TRY(check_reduction(infer));
  const tv_shape *updates = tv_infer_shape(infer, 2);
  bool fits =
      !tv_shape_has_rank(addressed) || !tv_shape_has_rank(updates) || addressed->rank == updates->rank;
  for (int axis = 0; fits && axis < addressed->rank; axis++) {
    fits = !tv_dim_differ(addressed->dims[axis], tv_shape_dim(updates, axis));
  }
  if (!fits) {
    return tv_fail(TV_SHAPE_ERROR, "the indices address %s elements, but updates has shape %s",
                   tv_shape_phrase(addressed).text, tv_shape_phrase(updates).text);
  }
  return tv_infer_same(infer);
}

static tv_status infer_scatter_elements(tv_infer *infer) {
  TV_TRY(check_element_indices(infer));
  return infer_scatter(infer, tv_infer_shape(infer, 1));
}

static tv_status infer_scatter_nd(tv_infer *infer) {
  tv_shape addressed;
  TV_TRY(addressed_shape(infer, 0, &addressed));
  return infer_scatter(infer, &addressed);
}

static tv_status infer_tensor_scatter(tv_infer *infer) {
  const tv_shape *cache = tv_infer_shape(infer, 0);
  TV_TRY(tv_infer_same(infer));
  if (!tv_shape_has_rank(cache)) {
    return TV_OK;
  }
  int sequence_axis = 0;
  TV_TRY(tv_infer_axis(infer, cache->rank, &sequence_axis));
  if (sequence_axis == 0) {
    return tv_fail(TV_SHAPE_ERROR, "the axis cannot be 0, which is the batch");
  }
  TV_TRY(tv_infer_check_rank(infer, 1, cache->rank, cache->rank));
  for (int axis = 0; axis < cache->rank; axis++) {
    if (axis != sequence_axis) {
      TV_TRY(tv_infer_check_dim(infer, 1, axis, cache->dims[axis]));
    }
  }
  const tv_shape *update = tv_infer_shape(infer, 1);
  if (tv_dim_lower_bound(tv_shape_dim(update, sequence_axis)) >
      tv_dim_upper_bound(cache->dims[sequence_axis])) {
    return tv_fail(TV_SHAPE_ERROR, "an update of shape %s is longer than the cache of shape %s",
                   tv_shape_phrase(update).text, tv_shape_phrase(cache).text);
  }
  TV_TRY(tv_infer_check_rank(infer, 2, 1, 1));
  return tv_infer_check_dim(infer, 2, 0, cache->dims[0]);
}

#define DATA(name) TV_PORT(name, TV_CLASSIC, 'T', 0)
#define INDICES TV_PORT("indices", TV_INDICES, 'I', 0)
#define REDUCTION TV_TEXT("reduction", "none"), .choices = "none|add|mul|max|min|mean", .since = 16
#define CACHE_DTYPES (TV_MOVABLE & ~(TV_ONLY(TV_INT2) | TV_ONLY(TV_UINT2)))

static const tv_op ops[] = {
    {.name = "Gather",
     .since = 1,
     .summary = "Takes the slices that `indices` names along an axis.",
     .inputs = TV_PORTS(DATA("data"), INDICES),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}),
     .infer = infer_gather,
     .track = track_gather},
    {.name = "GatherElements",
     .since = 11,
     .summary = "Takes one element for each index, which replaces its coordinate on an axis.",
     .inputs = TV_PORTS(DATA("data"), INDICES),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}),
     .infer = infer_gather_elements},
    {.name = "GatherND",
     .since = 11,
     .summary = "Takes the slices that tuples of indices name.",
     .inputs = TV_PORTS(DATA("data"), INDICES),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_INT("batch_dims", 0), .since = 12}),
     .infer = infer_gather_nd},
    {.name = "Scatter",
     .since = 9,
     .until = 10,
     .summary = "The earlier name of ScatterElements.",
     .inputs = TV_PORTS(TV_PORT("data", TV_CLASSIC_BEFORE_13, 'T', 0), INDICES,
                        TV_PORT("updates", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}),
     .infer = infer_scatter_elements},
    {.name = "ScatterElements",
     .since = 11,
     .summary = "Updates one element for each index, which replaces its coordinate on an axis.",
     .inputs = TV_PORTS(DATA("data"), INDICES, DATA("updates")),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}, {REDUCTION}),
     .infer = infer_scatter_elements},
    {.name = "ScatterND",
     .since = 11,
     .summary = "Updates the slices that tuples of indices name.",
     .inputs = TV_PORTS(DATA("data"), INDICES, DATA("updates")),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({REDUCTION}),
     .infer = infer_scatter_nd},
    {.name = "TensorScatter",
     .since = 24,
     .summary = "Writes an update into a cache, at a position for each batch entry.",
     .inputs = TV_PORTS(TV_PORT("past_cache", CACHE_DTYPES, 'T', 0), TV_PORT("update", CACHE_DTYPES, 'T', 0),
                        TV_PORT("write_indices", TV_ONLY(TV_INT64), 0, TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("present_cache", CACHE_DTYPES, 'T', 0)),
     .attributes =
         TV_ATTRIBUTES({TV_INT("axis", -2)}, {TV_TEXT("mode", "linear"), .choices = "linear|circular"}),
     .infer = infer_tensor_scatter},
};

TV_DEFINE_OPS(indexing, ops);
