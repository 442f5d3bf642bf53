// Pooling: over a sliding window, or over all spatial axes at once.
#include <inttypes.h>

#include "ops/registry.h"
#include "ops/window.h"

static tv_status check_exponent(const tv_node *node) {
  const tv_attribute *p = tv_node_attribute(node, "p");
  if (p != NULL && p->integer < 1) {
    return tv_fail(TV_MODEL_ERROR, "p is %" PRId64 ", but must be 1 or more", p->integer);
  }
  return TV_OK;
}

static tv_status infer_pool(tv_infer *infer) {
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(check_exponent(infer->node));
  TV_TRY(tv_window_infer(infer, NULL, false, tv_shape_dim(tv_infer_shape(infer, 0), 1), output));
  if (infer->output_count > 1) {
    *tv_infer_output_shape(infer, 1) = *output;
  }
  return TV_OK;
}

static tv_status infer_global_pool(tv_infer *infer) {
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(check_exponent(infer->node));
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  *output = *tv_infer_shape(infer, 0);
  for (int axis = 2; axis < output->rank; axis++) {
    output->dims[axis] = tv_dim_of(1);
  }
  return TV_OK;
}

// clang-format off
#define FLOAT_PORTS .inputs = TV_PORTS(TV_PORT("X", TV_FLOATS, 'T', 0)), .outputs = TV_PORTS(TV_PORT("Y", TV_FLOATS, 'T', 0))
#define WINDOW TV_WINDOW_ATTRIBUTES, {TV_REQUIRED("kernel_shape", INTS)}
#define CEIL_MODE(opset) {TV_INT("ceil_mode", 0), .choices = "0|1", .since = (opset)}
#define DILATIONS(opset) {TV_MAYBE("dilations", INTS), .since = (opset)}
#define ORDERED (TV_FLOATS | TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8))
// clang-format on

static const char max_pool_summary[] = "Takes the largest element of each window.";

static const tv_op ops[] = {
    {.name = "MaxPool",
     .since = 1,
     .summary = max_pool_summary,
     .flags = TV_OP_SPATIAL,
     .inputs = TV_PORTS(TV_PORT("X", TV_IEEE_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_IEEE_FLOATS, 'T', 0)),
     .attributes = TV_ATTRIBUTES(WINDOW),
     .infer = infer_pool},
    {.name = "MaxPool",
     .since = 8,
     .summary = max_pool_summary,
     .flags = TV_OP_SPATIAL,
     .inputs = TV_PORTS(TV_PORT("X", ORDERED, 'T', 0)),
     .outputs =
         TV_PORTS(TV_PORT("Y", ORDERED, 'T', 0), TV_PORT("Indices", TV_ONLY(TV_INT64), 0, TV_OPTIONAL)),
     .attributes =
         TV_ATTRIBUTES(WINDOW, {TV_INT("storage_order", 0), .choices = "0|1"}, CEIL_MODE(10), DILATIONS(10)),
     .infer = infer_pool},
    {.name = "AveragePool",
     .since = 1,
     .summary = "Takes the mean of each window.",
     .flags = TV_OP_SPATIAL,
     FLOAT_PORTS,
     .attributes =
         TV_ATTRIBUTES(WINDOW, {TV_INT("count_include_pad", 0), .since = 7}, CEIL_MODE(10), DILATIONS(19)),
     .infer = infer_pool},
    {.name = "LpPool",
     .since = 2,
     .summary = "Takes the p-norm of each window.",
     .flags = TV_OP_SPATIAL | TV_OP_SENSITIVE,
     FLOAT_PORTS,
     .attributes = TV_ATTRIBUTES(WINDOW, {TV_INT("p", 2)}, CEIL_MODE(18), DILATIONS(18)),
     .infer = infer_pool},
    {.name = "GlobalMaxPool",
     .since = 1,
     .summary = "Takes the largest element of each channel.",
     .flags = TV_OP_SPATIAL,
     FLOAT_PORTS,
     .infer = infer_global_pool},
    {.name = "GlobalAveragePool",
     .since = 1,
     .summary = "Takes the mean of each channel.",
     .flags = TV_OP_SPATIAL,
     FLOAT_PORTS,
     .infer = infer_global_pool},
    {.name = "GlobalLpPool",
     .since = 2,
     .summary = "Takes the p-norm of each channel.",
     .flags = TV_OP_SPATIAL | TV_OP_SENSITIVE,
     FLOAT_PORTS,
     .attributes = TV_ATTRIBUTES({TV_INT("p", 2)}),
     .infer = infer_global_pool},
};

TV_DEFINE_OPS(pool, ops);
