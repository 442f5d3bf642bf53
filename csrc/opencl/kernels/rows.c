// Reductions, softmax and the normalisations.
#include "base/checked.h"
#include "opencl/kernels/common.h"
#include "ops/movement.h"
#include "ops/reduce.h"

#define GROUP_SIZE 64  // The source's MAX_GROUP_SIZE.
// A lane takes at least this many elements before sharing a row pays for the barriers.
#define MIN_LANE_ELEMENTS 4
// Rows that lie side by side are read this many at once: a memory transaction's worth.
#define ADJACENT_ROWS 16

enum { Y, X, SCALE, BIAS, OPERAND_COUNT };

typedef struct rows_state {
  tv_cl_state base;
  const char *definitions;
} rows_state;

static tv_status prepare_rows(tv_prepare *prepare) {
  return tv_cl_prepare(prepare, tv_cl_rows_source, ((const rows_state *)prepare->state)->definitions);
}

// The part of the operands that runs along the axes in `mask`. All are of X's rank, or NULL.
static tv_cl_space space_along(const tv_tensor *const *operands, uint32_t mask) {
  tv_tensor views[OPERAND_COUNT];
  const tv_tensor *present[OPERAND_COUNT] = {0};
  const tv_tensor *x = operands[X];
  for (int operand = 0; operand < OPERAND_COUNT; operand++) {
    if (operand != X && operands[operand] == NULL) {
      continue;
    }
    tv_tensor *view = &views[operand];
    *view = *operands[operand];
    for (int axis = 0; axis < x->rank; axis++) {
      view->strides[axis] = view->dims[axis] == 1 ? 0 : view->strides[axis];
      view->dims[axis] = (mask >> axis) & 1 ? x->dims[axis] : 1;
    }
    present[operand] = view;
  }
  return tv_cl_space_of(present, OPERAND_COUNT);
}

static tv_status plan_rows(tv_resize *resize, const tv_tensor *const *operands, uint32_t row_axes) {
  tv_cl_rows_arguments *rows = resize->plan;
  const tv_cl_kernel *kernel = ((const rows_state *)resize->state)->base.kernel;
  rows->rows = space_along(operands, ~row_axes);
  rows->row = space_along(operands, row_axes);
  rows->epsilon = tv_node_float(resize->node, "epsilon");
  rows->lanes_adjacent = rows->rows.count <= 1 || rows->rows.strides[X][rows->rows.rank - 1] != 1;
  const int64_t most =
      (int64_t)tv_cl_group_size(kernel, GROUP_SIZE) / (rows->lanes_adjacent ? 1 : ADJACENT_ROWS);
  rows->lanes = 1;
  while ((int64_t)rows->lanes * 2 <= tv_min(most, rows->row.count / MIN_LANE_ELEMENTS)) {
    rows->lanes *= 2;
  }
  return TV_OK;
}

static tv_status resize_reduction(tv_resize *resize) {
  const tv_tensor *x = resize->inputs[0];
  const uint32_t reduced = tv_reduced_axes(resize->infer);
  tv_tensor y = *x;
  for (int axis = 0; axis < x->rank; axis++) {
    y.dims[axis] = (reduced >> axis) & 1 ? 1 : x->dims[axis];
  }
  tv_tensor_set_order(&y, tv_order_row_major());
  resize->flops = (double)tv_tensor_count(x);
  return plan_rows(resize, (const tv_tensor *[]){&y, x, NULL, NULL}, reduced);
}

static tv_status resize_softmax(tv_resize *resize) {
  const tv_tensor *x = resize->inputs[0];
  tv_tensor_set_order(resize->outputs[0], tv_tensor_order(x));
  // Before opset 13, all later axes take part.
  const uint32_t axes = (resize->node->op->since < 13 ? UINT32_MAX : 1U)
                        << tv_node_axis(resize->node, x->rank);
  return plan_rows(resize, (const tv_tensor *[]){resize->outputs[0], x, NULL, NULL}, axes);
}

// Gives a parameter X's rank, with its own last axis at `last_axis`.
static const tv_tensor *align(const tv_resize *resize, int input, int last_axis, tv_tensor *view) {
  const tv_tensor *parameter = input < resize->input_count ? resize->inputs[input] : NULL;
  if (parameter == NULL) {
    return NULL;
  }
  *view = (tv_tensor){.dtype = parameter->dtype, .rank = resize->inputs[0]->rank};
  for (int axis = 0; axis < view->rank; axis++) {
    const int own = axis - last_axis + parameter->rank - 1;
    const bool present = own >= 0 && own < parameter->rank;
    view->dims[axis] = present ? parameter->dims[own] : 1;
    view->strides[axis] = present ? parameter->strides[own] : 0;
  }
  return view;
}

static tv_status resize_norm(tv_resize *resize) {
  const tv_tensor *x = resize->inputs[0];
  const bool per_channel = tv_op_is(resize->node->op, NULL, "InstanceNormalization");
  const int last_axis = per_channel ? 1 : x->rank - 1;
  tv_tensor scale;
  tv_tensor bias;
  tv_tensor_set_order(resize->outputs[0], tv_tensor_order(x));
  const tv_tensor *operands[] = {resize->outputs[0], x, align(resize, 1, last_axis, &scale),
                                 align(resize, 2, last_axis, &bias)};
  return plan_rows(resize, operands, UINT32_MAX << (per_channel ? 2 : tv_node_axis(resize->node, x->rank)));
}

static bool supports_group_norm(const tv_node *node) {
  const int rank = tv_node_input(node, 0)->fact.type.shape.rank;
  return rank >= 2 && rank < TV_MAX_RANK && tv_cl_is_uniform(node);
}

// Makes two axes of the channels: the groups, and the channels of each.
static void split_channels(tv_tensor *view, int64_t groups) {
  for (int axis = view->rank++; axis > 1; axis--) {
    view->dims[axis] = view->dims[axis - 1];
    view->strides[axis] = view->strides[axis - 1];
  }
  view->dims[1] = groups;
  view->dims[2] /= groups;
  view->strides[1] *= view->dims[2];
}

static tv_status resize_group_norm(tv_resize *resize) {
  tv_tensor_set_order(resize->outputs[0], tv_tensor_order(resize->inputs[0]));
  tv_tensor views[OPERAND_COUNT] = {[Y] = *resize->outputs[0], [X] = *resize->inputs[0]};
  const tv_tensor *operands[] = {&views[Y], &views[X], align(resize, 1, 1, &views[SCALE]),
                                 align(resize, 2, 1, &views[BIAS])};
  for (int operand = 0; operand < OPERAND_COUNT; operand++) {
    split_channels(&views[operand], tv_node_int(resize->node, "num_groups"));
  }
  return plan_rows(resize, operands, UINT32_MAX << 2);
}

static tv_status run_rows(const tv_call *call) {
  const tv_cl_rows_arguments *rows = call->plan;
  const tv_cl_kernel *kernel = ((const rows_state *)call->state)->base.kernel;
  const bool normalizes = tv_op_attribute(call->node->op, "epsilon") != NULL;
  const tv_tensor *operands[] = {call->outputs[0], call->inputs[0], normalizes ? call->inputs[1] : NULL,
                                 normalizes ? tv_call_input(call, 2) : NULL};
  const size_t group_size = tv_cl_group_size(kernel, GROUP_SIZE);
  const int64_t rows_per_group = (int64_t)group_size / rows->lanes;
  return tv_cl_enqueue(
      &(tv_cl_launch){.kernel = kernel,
                      .arguments = rows,
                      .argument_bytes = sizeof *rows,
                      .operands = operands,
                      .operand_count = OPERAND_COUNT,
                      .groups = tv_round_up(rows->rows.count, rows_per_group) / rows_per_group,
                      .group_size = group_size});
}

// clang-format off
#define ROWS_IF(supports_function, operator, source_definitions, resize_function)                             \
  {.op = (operator), .name = "rows", .dtypes = TV_CL_FLOATS, .supports = (supports_function),                 \
   .strided_inputs = TV_ALL_INPUTS, .state_size = sizeof(rows_state), .plan_size = sizeof(tv_cl_rows_arguments), \
   .data = &(const rows_state){.definitions = (source_definitions)}, .prepare = prepare_rows,                 \
   .resize = (resize_function), .run = run_rows}
#define ROWS(...) ROWS_IF(tv_cl_is_uniform, __VA_ARGS__)
#define REDUCTION(operator, definitions, conclusion) \
  ROWS(operator, definitions "\n#define CONCLUDE(total, count) " conclusion "\n", resize_reduction)
#define SUM(operator, term, conclusion) REDUCTION(operator, "#define TERM(x) " term, conclusion)
#define FOLD(operator, start, combine) \
  REDUCTION(operator, "#define START " start "\n#define COMBINE(a, b) " combine, "total")
#define MAXIMUM(operator) FOLD(operator, "-INFINITY", "GREATEST(a, b)")
// clang-format on

static const tv_kernel kernels[] = {
    SUM("ReduceSum", "x", "total"),
    SUM("ReduceMean", "x", "(total / count)"),
    SUM("GlobalAveragePool", "x", "(total / count)"),
    SUM("ReduceL1", "fabs(x)", "total"),
    SUM("ReduceL2", "square(x)", "sqrt(total)"),
    SUM("ReduceSumSquare", "square(x)", "total"),
    SUM("ReduceLogSum", "x", "log(total)"),
    MAXIMUM("ReduceMax"),
    MAXIMUM("GlobalMaxPool"),
    FOLD("ReduceMin", "INFINITY", "LEAST(a, b)"),
    FOLD("ReduceProd", "1", "((a) * (b))"),
    ROWS("Softmax", "#define SOFTMAX\n", resize_softmax),
    ROWS("LogSoftmax", "#define LOG_SOFTMAX\n", resize_softmax),
    ROWS("LayerNormalization", "#define NORMALIZE\n#define CENTRED\n", resize_norm),
    ROWS("InstanceNormalization", "#define NORMALIZE\n#define CENTRED\n", resize_norm),
    ROWS_IF(supports_group_norm, "GroupNormalization", "#define NORMALIZE\n#define CENTRED\n",
            resize_group_norm),
    ROWS("RMSNormalization", "#define NORMALIZE\n", resize_norm),
};

TV_CL_DEFINE_KERNELS(rows, kernels);
