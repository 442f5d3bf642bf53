// QuantizedNormalization. A few rows at a time go through the first formula, the normalisation and the second
// formula, in a buffer that stays in the first-level cache.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/elementwise/evaluator.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/normalize.h"
#include "ops/formula.h"
#include "ops/quantized_rows.h"

enum { OPERANDS = TV_QUANTIZED_NORM_OPERANDS };
enum { BLOCK_ELEMENTS = 3072, MOST_BLOCK_ROWS = 64, NORMALIZING_COST = 2 };

typedef struct norm_state {
  tv_evaluator before;  // Without terms where there is no such formula.
  tv_evaluator after;
  int before_count;
  bool is_softmax;
  bool centered;
  float epsilon;
  float variance_scale;
  float variance_zero_point;
} norm_state;

typedef struct norm_plan {
  int64_t rows;
  int64_t length;
  int64_t block_rows;
  int64_t row_strides[2 * TV_FORMULA_MAX_INPUTS];  // of each operand
} norm_plan;

static tv_status prepare_formula(const tv_node *node, const char *terms, const char *parameters, int inputs,
                                 tv_evaluator *evaluator) {
  if (tv_node_ints(node, terms).count > 0) {
    TV_TRY(tv_formula_read(node, terms, parameters, inputs, &evaluator->formula));
    tv_evaluator_init(evaluator, TV_FLOAT32);
  }
  return TV_OK;
}

static tv_status prepare_norm(tv_prepare *prepare) {
  norm_state *state = prepare->state;
  const tv_node *node = prepare->node;
  state->before_count = (int)tv_node_int(node, "before_count");
  state->is_softmax = tv_node_text_is(node, "kind", "softmax");
  state->centered = tv_node_text_is(node, "kind", "layer");
  state->epsilon = tv_node_float(node, "epsilon");
  state->variance_scale = tv_node_float(node, "variance_scale");
  state->variance_zero_point = tv_node_float(node, "variance_zero_point");
  TV_TRY(prepare_formula(node, "terms", "parameters", state->before_count, &state->before));
  return prepare_formula(node, "after_terms", "after_parameters",
                         1 + node->input_count - OPERANDS - state->before_count, &state->after);
}

static tv_status resize_norm(tv_resize *resize) {
  const norm_state *state = resize->state;
  norm_plan *plan = resize->plan;
  const tv_tensor *y = resize->outputs[0];
  if (tv_tensor_count(y) == 0) {
    return TV_OK;
  }
  plan->length = tv_size_from_end(y, 1);
  plan->rows = tv_tensor_count(y) / plan->length;
  plan->block_rows = tv_min(tv_max(BLOCK_ELEMENTS / plan->length, 1), MOST_BLOCK_ROWS);
  bool fits = plan->length <= TV_QUANTIZED_NORM_MAX_LENGTH &&
              (state->before.formula.term_count > 0 ||
               tv_tensor_count(resize->inputs[OPERANDS]) == tv_tensor_count(y));
  for (int input = OPERANDS; input < resize->input_count; input++) {
    const int64_t length = tv_size_from_end(resize->inputs[input], 1);
    const int64_t rows = tv_tensor_count(resize->inputs[input]) / length;
    fits &= rows == 1 || rows == plan->rows;
    plan->row_strides[input - OPERANDS] = rows > 1 ? length : 0;
  }
  resize->worker_scratch_bytes = (size_t)(plan->block_rows * plan->length) * sizeof(float);
  return fits ? TV_OK
              : tv_fail(TV_UNSUPPORTED, "rows must be short, and each operand must have all of them or one");
}

// Computes `block`, whose first `given` operands are set, and whose others are the inputs from `input` on.
static void apply_formula(const tv_call *call, const tv_evaluator *evaluator, int64_t first_row,
                          tv_walk_block block, tv_dtype result, int given, int input) {
  const norm_plan *plan = call->plan;
  tv_dtype dtypes[TV_WALK_MAX_OPERANDS] = {result, TV_FLOAT32};
  for (int at = given; at <= evaluator->formula.input_count; at++, input++) {
    const tv_tensor *operand = call->inputs[input];
    dtypes[at] = operand->dtype;
    block.row_strides[at] = plan->row_strides[input - OPERANDS];
    block.strides[at] = tv_stride_from_end(operand, 1);
    block.data[at] =
        (char *)operand->data + first_row * block.row_strides[at] * (int64_t)tv_dtype_size(operand->dtype);
  }
  tv_evaluator_run_block(evaluator, &block, dtypes);
}

// Finds each row's mean, and the factor that its quantised variance names.
static void measure_rows(const tv_call *call, const tv_layer_norm *norm) {
  const norm_state *state = call->state;
  const float *factors = call->inputs[TV_QUANTIZED_NORM_FACTORS]->data;
  for (int64_t row = 0; row < norm->rows; row++) {
    double mean = 0;
    double squares = 0;
    tv_micro_get()->normalize->moments((const float *)norm->x + row * norm->length,
                                       (tv_columns){norm->length, 1, 1}, &mean, &squares);
    const float variance = (float)(squares / (double)norm->length + (state->centered ? 0 : mean * mean));
    const float byte = rintf(variance / state->variance_scale) + state->variance_zero_point;
    ((float *)norm->means)[row] = state->centered ? (float)mean : 0;
    ((float *)norm->inverse_deviations)[row] = factors[byte > UINT8_MAX ? UINT8_MAX
                                                       : byte > 0       ? (int)byte
                                                                        : 0];
  }
}

static const void *data_of(const tv_call *call, int input) {
  return call->inputs[input] != NULL ? call->inputs[input]->data : NULL;
}

static void normalize(const tv_call *call, const float *x, float *y, int64_t rows, int64_t length) {
  const norm_state *state = call->state;
  const tv_micro_normalize *micro = tv_micro_get()->normalize;
  if (state->is_softmax && length <= (int64_t)TV_SHORT_ROW_VECTORS * tv_micro_get()->width) {
    micro->softmax_short_rows(x, y, rows, length, false);
    return;
  }
  if (state->is_softmax) {
    for (int64_t row = 0; row < rows; row++) {
      micro->softmax(x + row * length, y + row * length, (tv_columns){length, 1, 1}, false);
    }
    return;
  }
  float means[MOST_BLOCK_ROWS];
  float factors[MOST_BLOCK_ROWS];
  const tv_layer_norm norm = {x,
                              y,
                              rows,
                              length,
                              state->centered,
                              state->epsilon,
                              data_of(call, TV_QUANTIZED_NORM_SCALE),
                              data_of(call, TV_QUANTIZED_NORM_BIAS),
                              means,
                              factors,
                              .measured = call->inputs[TV_QUANTIZED_NORM_FACTORS] != NULL};
  if (norm.measured) {
    measure_rows(call, &norm);
  }
  micro->layer_norm(&norm);
}

static void normalize_rows(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const norm_state *state = call->state;
  const norm_plan *plan = call->plan;
  const tv_tensor *y = call->outputs[0];
  const int64_t length = plan->length;
  float *buffer = tv_call_worker_scratch(call, worker);
  for (int64_t row = begin; row < end; row += plan->block_rows) {
    const int64_t rows = tv_min(plan->block_rows, end - row);
    void *target = (char *)y->data + row * length * (int64_t)tv_dtype_size(y->dtype);
    const bool has_before = state->before.formula.term_count > 0;
    const bool has_after = state->after.formula.term_count > 0;
    if (has_before) {
      apply_formula(call, &state->before, row, (tv_walk_block){rows, length, {buffer}, {length}, {1}},
                    TV_FLOAT32, 1, OPERANDS);
    }
    normalize(call, has_before ? buffer : (const float *)data_of(call, OPERANDS) + row * length,
              has_after ? buffer : target, rows, length);
    if (has_after) {
      apply_formula(call, &state->after, row,
                    (tv_walk_block){rows, length, {target, buffer}, {length, length}, {1, 1}}, y->dtype, 2,
                    OPERANDS + state->before_count);
    }
  }
}

static tv_status run_norm(const tv_call *call) {
  const norm_state *state = call->state;
  const norm_plan *plan = call->plan;
  tv_parallel_range(call->team, plan->rows,
                    plan->length * (state->before.cost + NORMALIZING_COST + state->after.cost),
                    normalize_rows, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "QuantizedNormalization",
     .domain = TV_DOMAIN,
     .state_size = sizeof(norm_state),
     .plan_size = sizeof(norm_plan),
     .prepare = prepare_norm,
     .resize = resize_norm,
     .run = run_norm},
};

TV_DEFINE_KERNELS(quantized_norm, kernels);
