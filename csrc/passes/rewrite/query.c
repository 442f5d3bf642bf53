#include "passes/rewrite/query.h"

#include <math.h>
#include <string.h>

#include "graph/precision.h"

bool tv_shape_is_determined(const tv_shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++) {
    if (!tv_dim_is_determined(shape->dims[axis])) {
      return false;
    }
  }
  return tv_shape_has_rank(shape);
}

tv_status tv_value_describe(const tv_value *value, tv_tensor *out_tensor) {
  const tv_shape *shape = tv_value_shape(value);
  int64_t dims[TV_MAX_RANK];
  for (int axis = 0; axis < shape->rank; axis++) {
    dims[axis] = shape->dims[axis].value;
  }
  return tv_tensor_init(out_tensor, tv_value_dtype(value), shape->rank, dims);
}

bool tv_node_is_plain(const tv_node *node) {
  return !node->sealed && node->control_inputs.count == 0 && node->control_use_count == 0;
}

bool tv_node_has_op(const tv_node *node, const char *op) {
  return strcmp(node->op->name, op) == 0 &&
         (tv_op_domain(node->op)[0] == '\0' || strcmp(node->op->domain, TV_DOMAIN) == 0);
}

bool tv_node_is(const tv_node *node, const char *op) {
  return node != NULL && tv_node_has_op(node, op) && tv_node_is_plain(node);
}

bool tv_node_is_added_cast(const tv_node *node) {
  return node != NULL && node->sources == NULL && tv_node_is(node, "Cast");
}

bool tv_nodes_can_fuse(const tv_node *a, const tv_node *b) {
  return a->group == b->group && a->device == b->device;
}

bool tv_products_can_merge(const tv_node *a, const tv_node *b) {
  return tv_nodes_can_fuse(a, b) && tv_node_is_int8(a) == tv_node_is_int8(b);
}

bool tv_node_is_unused(const tv_node *node) {
  for (int index = 0; index < node->output_count; index++) {
    if (tv_value_is_used(node->outputs[index])) {
      return false;
    }
  }
  return node->control_inputs.count == 0 && node->control_use_count == 0;
}

bool tv_value_is_float(const tv_value *value) {
  return value != NULL && value->fact.type.kind == TV_TENSOR && !value->fact.type.optional &&
         tv_dtypes_have(TV_FLOATS, tv_value_dtype(value));
}

bool tv_value_is_used(const tv_value *value) {
  return value != NULL && (value->use_count > 0 || value->output_count > 0);
}

tv_node *tv_value_only_user(const tv_value *value) {
  return value != NULL && value->use_count == 1 && value->output_count == 0 ? value->uses->node : NULL;
}

bool tv_value_number(const tv_value *value, double *out_number) {
  const tv_constant *constant = tv_value_constant(value);
  if (constant == NULL || tv_tensor_count(&constant->tensor) != 1 ||
      !tv_dtypes_have(TV_NUMBERS | TV_ONLY(TV_BOOL), constant->tensor.dtype)) {
    return false;
  }
  *out_number = tv_tensor_get_float(&constant->tensor, 0);
  return true;
}

static double relative_rounding(tv_dtype dtype) {
  switch (dtype) {
    case TV_BFLOAT16:
      return 0x1p-8;
    case TV_FLOAT16:
      return 0x1p-11;
    case TV_FLOAT32:
      return 1e-6;
    default:
      return 0;
  }
}

bool tv_value_is_about(const tv_value *value, double number) {
  double actual = 0;
  if (!tv_value_number(value, &actual)) {
    return false;
  }
  // Every dtype holds a small multiple of a half exactly, so a neighbour of one is another number.
  const bool exact = number * 2 == floor(number * 2);
  const tv_dtype stored =
      value->constant->stored != NULL ? value->constant->encoding.dtype : tv_value_dtype(value);
  return actual == number || (!exact && fabs(actual - number) <= fabs(number) * relative_rounding(stored));
}

bool tv_node_known_ints(const tv_node *node, int input, const char *attribute, tv_known_ints *out_ints) {
  const tv_value *value = input >= 0 ? tv_node_input(node, input) : NULL;
  const tv_ints given = value == NULL && attribute != NULL ? tv_node_ints(node, attribute) : (tv_ints){0};
  const int64_t count = value != NULL ? tv_fact_count(&value->fact) : given.count;
  if (count < 0 || count > TV_MAX_TRACKED) {
    return false;
  }
  out_ints->count = (int)count;
  for (int index = 0; index < count; index++) {
    const tv_dim item = value != NULL ? tv_fact_element(&value->fact, index) : tv_dim_of(given.items[index]);
    if (!tv_dim_is_known(item)) {
      return false;
    }
    out_ints->items[index] = item.value;
  }
  return true;
}

bool tv_node_permutation(const tv_node *node, tv_known_ints *out_axes) {
  const int rank = tv_value_shape(tv_node_input(node, 0))->rank;
  if (rank == TV_UNKNOWN_RANK || !tv_node_known_ints(node, -1, "perm", out_axes)) {
    return false;
  }
  for (int axis = 0; axis < rank; axis++) {
    const int64_t from = out_axes->count == 0 ? rank - 1 - axis : out_axes->items[axis];
    out_axes->items[axis] = from < 0 ? from + rank : from;
  }
  out_axes->count = rank;
  return true;
}

bool tv_node_works_on_last_axis(const tv_node *node) {
  const int64_t axis = tv_node_int(node, "axis");
  const int rank = tv_value_shape(tv_node_input(node, 0))->rank;
  return axis == -1 || (rank > 0 && axis == rank - 1);
}
