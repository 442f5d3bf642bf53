// Running sums and products along an axis.
#include "ops/movement.h"
#include "ops/registry.h"

tv_dim tv_cumulative_axis(const tv_infer *infer) {
  const tv_fact *given = tv_infer_input(infer, 1);
  return given ? tv_fact_element(given, 0) : tv_dim_of(tv_node_int(infer->node, "axis"));
}

static tv_status infer_cumulative(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 1, TV_MAX_RANK));
  TV_TRY(tv_infer_check_scalar(infer, 1));
  const tv_shape *input = tv_infer_shape(infer, 0);
  const tv_dim axis = tv_cumulative_axis(infer);
  if (tv_shape_has_rank(input) && tv_dim_is_known(axis)) {
    int normalized = 0;
    TV_TRY(tv_axis_normalize(axis.value, input->rank, &normalized));
  }
  return tv_infer_same(infer);
}

#define WIDE_NUMBERS (TV_FLOATS | TV_INDICES | TV_ONLY(TV_UINT32) | TV_ONLY(TV_UINT64))
#define CUMULATIVE(dtypes)                                                                                 \
  .inputs = TV_PORTS(TV_PORT("x", dtypes, 'T', 0), TV_PORT("axis", TV_INDICES, 'I', TV_SHAPING)),          \
  .outputs = TV_PORTS(TV_PORT("y", dtypes, 'T', 0)),                                                       \
  .attributes =                                                                                            \
      TV_ATTRIBUTES({TV_INT("exclusive", 0), .choices = "0|1"}, {TV_INT("reverse", 0), .choices = "0|1"}), \
  .flags = TV_OP_SENSITIVE, .infer = infer_cumulative

static const tv_op ops[] = {
    {.name = "CumSum", .since = 11, .summary = "Adds elements up along an axis.", CUMULATIVE(WIDE_NUMBERS)},
    {.name = "CumProd",
     .since = 26,
     .summary = "Multiplies elements up along an axis.",
     CUMULATIVE(WIDE_NUMBERS)},
    {.name = "LogCumSumExp",
     .since = 29,
     .summary = "Takes the logarithm of a running sum of exponentials, without overflow.",
     .inputs = TV_PORTS(TV_PORT("X", TV_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_FLOATS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_cumulative},
};

TV_DEFINE_OPS(cumulative, ops);
