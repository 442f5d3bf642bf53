// LayerNormalization and RMSNormalization.
#include "cpu/kernels/families.h"
#include "cpu/kernels/real.h"
#include "ops/movement.h"
#include "tensor/walk.h"

enum { SCALE_INPUT = 1, BIAS_INPUT = 2 };

// What a row costs apart from its elements, in simple operations.
enum { ROW_COST = 48 };

typedef struct norm_plan {
  tv_layer_norm norm;  // Without its pointers.
  // Whether scale and bias are one row each. Otherwise they are broadcast in a pass of their own.
  bool by_rows;
} norm_plan;

static bool is_one_row(const tv_tensor *operand, const tv_tensor *x, int axis) {
  const int own_axis = operand->rank - (x->rank - axis);
  return tv_tensor_count(operand) == tv_dims_product(x->dims, axis, x->rank) &&
         tv_dims_product(operand->dims, 0, own_axis) == 1;
}

static tv_status resize_norm(tv_resize *resize) {
  norm_plan *plan = resize->plan;
  const tv_tensor *x = resize->inputs[0];
  const tv_tensor *bias = resize->input_count > BIAS_INPUT ? resize->inputs[BIAS_INPUT] : NULL;
  const int axis = tv_node_axis(resize->node, x->rank);
  plan->norm = (tv_layer_norm){.rows = tv_dims_product(x->dims, 0, axis),
                               .length = tv_dims_product(x->dims, axis, x->rank),
                               .centered = tv_op_is(resize->node->op, NULL, "LayerNormalization"),
                               .epsilon = tv_node_float(resize->node, "epsilon")};
  plan->by_rows =
      is_one_row(resize->inputs[SCALE_INPUT], x, axis) && (bias == NULL || is_one_row(bias, x, axis));
  tv_resize_may_overwrite(resize, 0, 0);
  return TV_OK;
}

static void *element_of(const tv_tensor *tensor, int64_t index) {
  return tensor != NULL ? tv_real_address(tensor->data, tensor->dtype, index) : NULL;
}

static void normalize_rows(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const norm_plan *plan = call->plan;
  tv_layer_norm norm = plan->norm;
  norm.rows = end - begin;
  norm.x = element_of(call->inputs[0], begin * norm.length);
  norm.y = element_of(call->outputs[0], begin * norm.length);
  norm.means = element_of(tv_call_output(call, 1), begin);
  norm.inverse_deviations = element_of(tv_call_output(call, 2), begin);
  if (plan->by_rows) {
    norm.scale = call->inputs[SCALE_INPUT]->data;
    norm.bias = element_of(tv_call_input(call, BIAS_INPUT), 0);
  }
  tv_normalize_functions(call->inputs[0]->dtype)->layer_norm(&norm);
}

static void scale_and_shift(void *context, int64_t count, void *const *data, const int64_t *strides) {
  const tv_call *call = context;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const bool has_bias = tv_call_input(call, BIAS_INPUT) != NULL;
  for (int64_t i = 0; i < count; i++) {
    const double scaled =
        tv_real_load(data[0], dtype, i * strides[0]) * tv_real_load(data[1], dtype, i * strides[1]);
    tv_real_store(data[0], dtype, i * strides[0],
                  has_bias ? scaled + tv_real_load(data[2], dtype, i * strides[2]) : scaled);
  }
}

static tv_status run_norm(const tv_call *call) {
  const norm_plan *plan = call->plan;
  tv_parallel_range(call->team, plan->norm.rows, plan->norm.length + ROW_COST, normalize_rows, (void *)call);
  if (!plan->by_rows) {
    const tv_tensor *operands[] = {call->outputs[0], call->inputs[SCALE_INPUT],
                                   tv_call_input(call, BIAS_INPUT)};
    void *data[] = {operands[0]->data, operands[1]->data, element_of(operands[2], 0)};
    tv_walk walk;
    tv_walk_init(&walk, operands, operands[2] != NULL ? 3 : 2);
    tv_walk_run(&walk, data, call->team, 4, scale_and_shift, (void *)call);
  }
  return TV_OK;
}

#define NORM(name) \
  TV_REAL_KERNELS(.op = (name), .plan_size = sizeof(norm_plan), .resize = resize_norm, .run = run_norm)

static const tv_kernel kernels[] = {NORM("LayerNormalization"), NORM("RMSNormalization")};

TV_DEFINE_KERNELS(layer_norm, kernels);
