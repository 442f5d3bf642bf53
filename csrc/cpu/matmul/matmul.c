// The operators that are matrix products: MatMul, Gemm and their fused forms here, and Einsum, MatMulNBits
// and GroupedMatMul beside them. Each only describes its product, and cpu/gemm/gemm.h computes it.
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/gemm/rounded.h"
#include "cpu/matmul/batched.h"
#include "graph/precision.h"
#include "ops/fused.h"

// Where Y = alpha A B + beta C takes its C.
typedef enum addend { NO_ADDEND, AS_BIAS, AS_RESIDUAL, AFTERWARDS } addend;

typedef struct matmul_plan {
  tv_matmul_shape shape;
  addend addend;
  tv_rows unrounded;  // A as it comes, if the product wants it rounded first
  tv_gemm gemm;       // without addresses, but for packed weights
  tv_gemm_stack stack;
} matmul_plan;

static tv_status prepare_matmul(tv_prepare *prepare) {
  const tv_constant *b = tv_value_constant(tv_node_input(prepare->node, TV_FUSED_WEIGHTS));
  if (b == NULL || tv_tensor_count(&b->tensor) == 0 || tv_dtype_is_integer(b->tensor.dtype)) {
    return TV_OK;
  }
  // A vector is one column, which is one row transposed.
  const bool transposed = tv_node_int(prepare->node, "transB") != 0 || b->tensor.rank == 1;
  return tv_gemm_prepare(prepare->weights, tv_prepare_take(prepare, TV_FUSED_WEIGHTS),
                         tv_size_from_end(&b->tensor, transposed ? 1 : 2),
                         tv_size_from_end(&b->tensor, transposed ? 2 : 1), transposed,
                         tv_node_is_int8(prepare->node), prepare->state);
}

static void ask_dense_rows(tv_resize *resize, tv_matmul_shape *shape) {
  tv_tensor *a = resize->inputs[TV_FUSED_DATA];
  // Rounding takes all rows as one matrix.
  const bool are_apart = ((const tv_gemm_weights *)resize->state)->wants_rounded_a && shape->batch_rank > 0;
  if ((shape->depth <= 1 || shape->a.column_stride == 1) && !are_apart) {
    return;
  }
  tv_order order = tv_order_row_major();
  if (tv_node_int(resize->node, "transA") != 0 && a->rank > 1) {
    order.axes[a->rank - 2] = a->rank - 1;
    order.axes[a->rank - 1] = a->rank - 2;
  }
  tv_tensor_set_order(a, order);
  tv_matmul_describe(resize, shape);
}

static addend place_addend(const tv_matmul_shape *shape, tv_dtype sums) {
  if (shape->beta == 0) {
    return shape->alpha != 1 && sums == TV_INT64 ? AFTERWARDS : NO_ADDEND;
  }
  if (shape->alpha != 1 || shape->beta != 1 || (shape->c.column_stride != 1 && shape->columns != 1)) {
    return AFTERWARDS;
  }
  return shape->c.row_stride == 0 ? AS_BIAS : AS_RESIDUAL;
}

// The product converts a block at a time, so operands keep their own types wherever it can take them.
static void choose_dtypes(tv_resize *resize, const matmul_plan *plan, tv_dtype sums) {
  const tv_gemm_kernel *kernel = ((const tv_gemm_weights *)resize->state)->kernel;
  tv_staging_keep_input(resize, TV_FUSED_DATA);
  tv_staging_keep_input(resize, TV_FUSED_WEIGHTS);
  tv_staging_keep_input(resize, TV_FUSED_RESIDUAL);
  if (kernel != NULL && kernel->a != sums) {
    resize->inputs[TV_FUSED_DATA]->dtype = kernel->a;
  }
  if (plan->addend == AS_RESIDUAL) {
    tv_staging_keep_input(resize, TV_FUSED_BIAS);
  } else if (plan->shape.beta != 0) {
    resize->inputs[TV_FUSED_BIAS]->dtype = sums;
  }
  resize->outputs[0]->dtype = plan->addend == AFTERWARDS ? sums : resize->node->outputs[0]->fact.type.dtype;
}

static void describe_product(const tv_resize *resize, matmul_plan *plan) {
  const tv_gemm_weights *weights = resize->state;
  const tv_matmul_shape *shape = &plan->shape;
  const tv_tensor *b = resize->inputs[TV_FUSED_WEIGHTS];
  plan->gemm = (tv_gemm){.kernel = weights->kernel,
                         .rows = shape->rows,
                         .columns = shape->columns,
                         .depth = shape->depth,
                         .a = {resize->inputs[TV_FUSED_DATA]->dtype, NULL, {shape->a.row_stride, NULL}},
                         .b = weights->b.data != NULL ? weights->b
                                                      : tv_gemm_strided(b->dtype, NULL, shape->b.row_stride,
                                                                        shape->b.column_stride),
                         .c = {resize->outputs[0]->dtype, NULL, {shape->columns, NULL}}};
  if (plan->addend == AS_RESIDUAL) {
    plan->gemm.residual = (tv_rows){resize->inputs[TV_FUSED_BIAS]->dtype, NULL, {shape->c.row_stride, NULL}};
  } else if (tv_node_input(resize->node, TV_FUSED_RESIDUAL) != NULL) {
    plan->gemm.residual = (tv_rows){resize->inputs[TV_FUSED_RESIDUAL]->dtype, NULL, {shape->columns, NULL}};
  }
}

// A is rounded into the team's scratch memory. It is dense and B is one matrix, so there is no stack.
static void plan_rounding(tv_resize *resize, matmul_plan *plan) {
  plan->unrounded = plan->gemm.a;
  plan->gemm.a = tv_rounded_rows(&((const tv_gemm_weights *)resize->state)->b.blocks, NULL);
  resize->scratch_bytes = (size_t)(plan->gemm.rows * plan->gemm.a.map.stride);
}

static void describe_stack(const tv_gemm_weights *weights, matmul_plan *plan) {
  const tv_matmul_shape *shape = &plan->shape;
  const tv_gemm *gemm = &plan->gemm;
  int64_t results = shape->rows * shape->columns;
  plan->stack.rank = shape->batch_rank;
  for (int axis = shape->batch_rank - 1; axis >= 0; results *= shape->batch_dims[axis--]) {
    const int64_t b = shape->b.batch_strides[axis];
    const int64_t c = shape->c.batch_strides[axis];
    plan->stack.axes[axis] = (struct tv_gemm_axis){
        .size = shape->batch_dims[axis],
        .a = shape->a.batch_strides[axis] * tv_real_size(gemm->a.dtype),
        .b = weights->b.data != NULL ? b / (shape->depth * shape->columns) * weights->matrix_bytes
                                     : b * tv_real_size(gemm->b.dtype),
        .c = results * tv_real_size(gemm->c.dtype),
        .bias = c * tv_real_size(gemm->kernel->sums),
        .residual = (plan->addend == AS_RESIDUAL ? c : results) * tv_real_size(gemm->residual.dtype)};
  }
}

static tv_status resize_matmul(tv_resize *resize) {
  matmul_plan *plan = resize->plan;
  const tv_dtype sums = tv_gemm_sum_dtype(resize->outputs[0]->dtype);
  tv_matmul_describe(resize, &plan->shape);
  ask_dense_rows(resize, &plan->shape);
  plan->shape.epilogue.scale *= sums != TV_INT64 ? plan->shape.alpha : 1;
  plan->addend = place_addend(&plan->shape, sums);
  choose_dtypes(resize, plan, sums);
  describe_product(resize, plan);
  if (((const tv_gemm_weights *)resize->state)->wants_rounded_a) {
    plan_rounding(resize, plan);
  }
  tv_gemm_plan_step(resize, &plan->gemm);
  describe_stack(resize->state, plan);
  return TV_OK;
}

// One row. Floats have had their alpha in the epilogue. Integers are exact, and wrap, unless they are scaled.
static void add_afterwards(const tv_matmul_shape *shape, tv_dtype dtype, const void *c, void *y) {
  const int64_t columns = shape->columns;
  const int64_t stride = shape->c.column_stride;
  const float beta = shape->beta;
  if (dtype == TV_FLOAT32) {
    for (int64_t i = 0; i < columns; i++) {
      ((float *)y)[i] += beta * ((const float *)c)[i * stride];
    }
  } else if (dtype == TV_FLOAT64) {
    for (int64_t i = 0; i < columns; i++) {
      ((double *)y)[i] += beta * ((const double *)c)[i * stride];
    }
  } else if (shape->alpha == 1 && beta == 1) {
    for (int64_t i = 0; i < columns; i++) {
      ((uint64_t *)y)[i] += ((const uint64_t *)c)[i * stride];
    }
  } else {
    for (int64_t i = 0; i < columns; i++) {
      const double added = beta != 0 ? beta * tv_real_load(c, dtype, i * stride) : 0;
      tv_real_store(y, dtype, i, shape->alpha * tv_real_load(y, dtype, i) + added);
    }
  }
}

static tv_status run_matmul(const tv_call *call) {
  const matmul_plan *plan = call->plan;
  const tv_matmul_shape *shape = &plan->shape;
  const tv_tensor *c = tv_call_input(call, TV_FUSED_BIAS);
  const tv_tensor *residual = plan->addend == AS_RESIDUAL ? c : tv_call_input(call, TV_FUSED_RESIDUAL);
  tv_gemm gemm = plan->gemm;
  gemm.a.data = call->inputs[TV_FUSED_DATA]->data;
  gemm.b.data = gemm.b.data != NULL ? gemm.b.data : call->inputs[TV_FUSED_WEIGHTS]->data;
  gemm.c.data = call->outputs[0]->data;
  gemm.bias = plan->addend == AS_BIAS ? c->data : NULL;
  gemm.residual.data = residual != NULL ? residual->data : NULL;
  gemm.epilogue = &shape->epilogue;
  tv_gemm_lend(&gemm, call);
  if (plan->unrounded.dtype != TV_UNDEFINED) {
    const tv_rows source = {plan->unrounded.dtype, gemm.a.data, plan->unrounded.map};
    gemm.a.data = call->scratch;
    tv_gemm_round_and_run(&gemm, source);
  } else {
    tv_gemm_run(&gemm, &plan->stack);
  }
  tv_pace pace = {.team = call->team};
  const int64_t rows = plan->addend == AFTERWARDS ? shape->batch_count * shape->rows : 0;
  for (int64_t row = 0; row < rows && !tv_pace_stops(&pace, shape->columns); row++) {
    const int64_t first =
        tv_matmul_offset(shape, &shape->c, row / shape->rows) + row % shape->rows * shape->c.row_stride;
    void *y = tv_real_address(gemm.c.data, gemm.c.dtype, row * shape->columns);
    const bool reads_c = c != NULL && shape->beta != 0;  // Otherwise Y stands in for it.
    add_afterwards(shape, gemm.c.dtype, reads_c ? tv_real_address(c->data, c->dtype, first) : y, y);
  }
  return TV_OK;
}

// clang-format off
#define PRODUCT                                                                                            \
  .strided_inputs = 1U << TV_FUSED_DATA | 1U << TV_FUSED_WEIGHTS, .state_size = sizeof(tv_gemm_weights), \
  .plan_size = sizeof(matmul_plan), .prepare = prepare_matmul, .resize = resize_matmul, .run = run_matmul
#define PRODUCTS(...)                                                           \
  {__VA_ARGS__, PRODUCT, .dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32}, \
  {__VA_ARGS__, PRODUCT, .dtypes = TV_ONLY(TV_FLOAT64) | TV_INTEGERS}
// clang-format on

static const tv_kernel kernels[] = {
    PRODUCTS(.op = "MatMul"),
    PRODUCTS(.op = "Gemm"),
    PRODUCTS(.op = "FusedMatMul", .domain = TV_DOMAIN),
    PRODUCTS(.op = "WideningMatMul", .domain = TV_DOMAIN),
};

TV_DEFINE_KERNELS(matmul, kernels);
