#include "passes/rewrite/fold_parts.h"

#include <string.h>

#include "ops/movement.h"
#include "passes/rewrite/query.h"

static tv_recipe_part part_of(const tv_node *node, int input, int64_t offset, const int64_t *strides) {
  tv_recipe_part part = {.operand = node->inputs[input].value->constant, .offset = offset};
  memcpy(part.strides, strides, sizeof part.strides);
  return part;
}

static int find_joined(const tv_node *node, const tv_tensor *result, tv_recipe_part *out_parts) {
  const int axis = tv_node_axis(node, result->rank);
  int64_t offset = 0;
  for (int input = 0; input < node->input_count; input++) {
    out_parts[input] = part_of(node, input, offset, result->strides);
    offset += out_parts[input].operand->tensor.dims[axis] * result->strides[axis];
  }
  return node->input_count;
}

static tv_recipe_part find_transposed(const tv_node *node, const tv_tensor *result) {
  const tv_ints perm = tv_node_ints(node, "perm");
  int64_t strides[TV_MAX_RANK] = {0};
  for (int axis = 0; axis < result->rank; axis++) {
    strides[perm.count > 0 ? perm.items[axis] : result->rank - 1 - axis] = result->strides[axis];
  }
  return part_of(node, 0, 0, strides);
}

static bool keeps_order(const tv_node *node) {
  static const char *const OPERATORS[] = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"};
  for (size_t index = 0; index < TV_COUNT_OF(OPERATORS); index++) {
    if (tv_node_is(node, OPERATORS[index])) {
      return true;
    }
  }
  return false;
}

int tv_fold_find_parts(const tv_node *node, const tv_tensor *result, tv_recipe_part *out_parts) {
  if (tv_node_is(node, "Concat")) {
    return find_joined(node, result, out_parts);
  }
  if (tv_node_is(node, "Transpose")) {
    *out_parts = find_transposed(node, result);
    return 1;
  }
  if (keeps_order(node)) {
    *out_parts = part_of(node, 0, 0, node->inputs[0].value->constant->tensor.strides);
    return 1;
  }
  return 0;
}
