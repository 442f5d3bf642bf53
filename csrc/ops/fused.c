#include "ops/fused.h"

tv_status tv_fused_check(const tv_infer *infer) {
  const int64_t activation = tv_node_int(infer->node, "activation");
  if (activation < 0 || activation >= TV_ACTIVATION_COUNT) {
    return tv_fail(TV_MODEL_ERROR, "there is no activation %lld", (long long)activation);
  }
  const tv_shape *output = tv_infer_output_shape(infer, 0);
  if (tv_shape_has_rank(output)) {
    TV_TRY(tv_infer_check_rank(infer, TV_FUSED_RESIDUAL, output->rank, output->rank));
  }
  for (int axis = 0; axis < output->rank; axis++) {
    TV_TRY(tv_infer_check_dim(infer, TV_FUSED_RESIDUAL, axis, output->dims[axis]));
  }
  return TV_OK;
}

tv_epilogue tv_fused_epilogue(const tv_node *node) {
  if (tv_node_attribute(node, "activation") == NULL) {
    return TV_EPILOGUE_NONE;
  }
  const tv_activation activation = {(tv_activation_kind)tv_node_int(node, "activation"),
                                    tv_node_float(node, "alpha"), tv_node_float(node, "beta")};
  return (tv_epilogue){activation, tv_node_float(node, "post_scale"), tv_node_float(node, "post_shift")};
}
