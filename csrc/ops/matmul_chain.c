#include "ops/matmul_chain.h"

#include "ops/attention.h"
#include "ops/fused.h"
#include "ops/registry.h"

// Gives the shape the length that its rows have after that product. The bias follows the weights among the
// inputs, and the offsets follow the factors.
static tv_status apply_weights(const tv_infer *infer, int weights, int factors, const char *transposed,
                               tv_shape *shape) {
  const int summed = tv_node_int(infer->node, transposed) != 0;
  TV_TRY(tv_infer_check_rank(infer, weights, 2, 2));
  TV_TRY(tv_infer_check_dim(infer, weights, summed, tv_shape_dim(shape, -1)));
  const tv_shape row = {1, {tv_shape_dim(shape, -1)}};
  TV_TRY(tv_infer_check_shape(infer, factors, &row));
  TV_TRY(tv_infer_check_shape(infer, factors + 1, &row));
  const tv_dim columns = tv_shape_dim(tv_infer_shape(infer, weights), 1 - summed);
  TV_TRY(tv_infer_check_shape(infer, weights + 1, &(tv_shape){1, {columns}}));
  shape->dims[shape->rank - 1] = columns;
  return TV_OK;
}

static tv_status infer_chain(tv_infer *infer) {
  tv_shape shape = *tv_infer_shape(infer, TV_CHAINED_DATA);
  TV_TRY(tv_infer_check_rank(infer, TV_CHAINED_DATA, 1, TV_MAX_RANK));
  if (infer->node->output_count > TV_CHAINED_NORMALIZED) {
    *tv_infer_output_shape(infer, TV_CHAINED_NORMALIZED) = shape;
  }
  if (!tv_shape_has_rank(&shape)) {
    return tv_shape_set_unknown(tv_infer_output_shape(infer, 0), TV_UNKNOWN_RANK);
  }
  const tv_shape row = {1, {tv_shape_dim(&shape, -1)}};
  TV_TRY(tv_infer_check_shape(infer, TV_CHAINED_SCALE, &row));
  TV_TRY(tv_infer_check_shape(infer, TV_CHAINED_SHIFT, &row));
  if (tv_infer_input(infer, TV_CHAINED_INNER_WEIGHTS) != NULL) {
    TV_TRY(apply_weights(infer, TV_CHAINED_INNER_WEIGHTS, TV_CHAINED_INNER_FACTORS, "inner_transB", &shape));
    tv_dim *columns = &shape.dims[shape.rank - 1];
    *columns = tv_dim_floor_divide(infer->dims, *columns, tv_dim_of(1 + tv_node_int(infer->node, "gated")));
  }
  TV_TRY(apply_weights(infer, TV_CHAINED_WEIGHTS, TV_CHAINED_FACTORS, "transB", &shape));
  *tv_infer_output_shape(infer, 0) = shape;
  if (tv_node_int(infer->node, "adds_normalized") != 0) {
    TV_TRY(tv_infer_check_dim(infer, TV_CHAINED_DATA, -1, tv_shape_dim(&shape, -1)));
  }
  const int64_t activation = tv_node_int(infer->node, "inner_activation");
  if (activation < 0 || activation >= TV_ACTIVATION_COUNT) {
    return tv_fail(TV_MODEL_ERROR, "there is no activation %lld", (long long)activation);
  }
  return tv_fused_check(infer);
}

#define FLOATS(name, flags) TV_PORT(name, TV_ONLY(TV_FLOAT32), 'T', flags)

static const tv_op ops[] = {
    {.name = "MatMulChain",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary =
         "A FusedMatMul in int8, after any of a norm, another such product, and a factor for each channel.",
     .infer = infer_chain,
     .inputs = TV_PORTS(
         FLOATS("X", 0), FLOATS("W", 0), FLOATS("Bias", TV_OPTIONAL), FLOATS("Residual", TV_OPTIONAL),
         FLOATS("Factors", TV_OPTIONAL), FLOATS("Offsets", TV_OPTIONAL), FLOATS("InnerW", TV_OPTIONAL),
         FLOATS("InnerBias", TV_OPTIONAL), FLOATS("InnerFactors", TV_OPTIONAL),
         FLOATS("InnerOffsets", TV_OPTIONAL), FLOATS("Scale", TV_OPTIONAL), FLOATS("Shift", TV_OPTIONAL)),
     .outputs = TV_PORTS(FLOATS("Y", 0), FLOATS("Normalized", TV_OPTIONAL)),
     // With `adds_normalized`, the norm's result is the residual.
     .attributes =
         TV_ATTRIBUTES(TV_FUSED_ATTRIBUTES, {TV_INT("transB", 0)}, {TV_INT("inner_transB", 0)},
                       {TV_INT("inner_activation", 0)}, {TV_FLOAT("inner_alpha", 0.0F)},
                       {TV_FLOAT("inner_beta", 0.0F)}, {TV_INT("gated", 0), .choices = "0|1"},
                       {TV_INT("centered", 0)}, {TV_FLOAT("epsilon", 0.0F)}, {TV_INT("adds_normalized", 0)})},
};

TV_DEFINE_OPS(matmul_chain, ops);
