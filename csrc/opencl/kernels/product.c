// Matrix products and convolutions.
#include "base/checked.h"
#include "opencl/kernels/tiling.h"
#include "ops/conv.h"
#include "ops/fused.h"
#include "tensor/encoded_constant.h"

// Up to this many rows, a tile would be mostly empty.
#define MAX_THIN_ROWS 3

typedef struct product_state {
  tv_cl_product_kernel wide;
  tv_cl_product_kernel thin;
  const tv_tensor *half_weights;  // On the device, if they are float32 weights that are stored in float16.
} product_state;

static bool is_convolution(const tv_node *node) {
  return node->op->flags & TV_OP_SPATIAL;
}

static tv_order matrix_order(const tv_node *node, int input) {
  tv_order order = tv_order_row_major();
  const int rank = tv_node_input(node, input)->fact.type.shape.rank;
  if (input == TV_FUSED_WEIGHTS && rank >= 2 && tv_node_int(node, "transB") != 0) {
    order.axes[rank - 2] = rank - 1;
    order.axes[rank - 1] = rank - 2;
  }
  return order;
}

static tv_status take_half_weights(tv_prepare *prepare, const tv_tensor **out_weights) {
  const tv_node *node = prepare->node;
  const tv_constant *weights = tv_value_constant(tv_node_input(node, TV_FUSED_WEIGHTS));
  if (weights == NULL || !tv_constant_stays_narrow(weights) || weights->encoding.dtype != TV_FLOAT16) {
    return TV_OK;
  }
  const tv_order order = (is_convolution(node) ? tv_cl_filter_order : matrix_order)(node, TV_FUSED_WEIGHTS);
  return tv_weights_upload(prepare->weights, tv_prepare_take(prepare, TV_FUSED_WEIGHTS)->stored,
                           prepare->backend, order, out_weights);
}

static tv_status prepare_product(tv_prepare *prepare) {
  product_state *state = prepare->state;
  const tv_node *node = prepare->node;
  tv_cl_device *device = tv_cl_device_of(prepare->backend);
  const tv_dtype dtype = node->outputs[0]->fact.type.dtype;
  TV_TRY(take_half_weights(prepare, &state->half_weights));
  const tv_phrase definitions = tv_phrase_format(
      "#define ACTIVATION %s\n%s%s", tv_cl_activation_name(tv_fused_epilogue(node).activation.kind),
      is_convolution(node) && tv_conv_is_transposed(node) ? "#define TRANSPOSED\n" : "",
      state->half_weights != NULL ? "#define HALF_WEIGHTS\n" : "");
  tv_lock_acquire(&device->build_lock);
  const tv_cl_tiling tiling = device->tiling;
  tv_lock_release(&device->build_lock);
  TV_TRY(tv_cl_product_build(device, tiling, dtype, definitions.text, &state->wide));
  return tv_cl_product_build(device, tv_cl_thin_tiling(device), dtype, definitions.text, &state->thin);
}

static tv_tensor *operand_at(const tv_resize *resize, int input) {
  return input < resize->input_count ? resize->inputs[input] : NULL;
}

static void name_algorithm(tv_resize *resize, const tv_cl_product_arguments *product) {
  const product_state *state = resize->state;
  resize->algorithm = state->wide.tiling.depth > 0 ? "product, local tiles" : "product, register tiles";
  resize->algorithm = product->rows <= MAX_THIN_ROWS ? "product, by rows" : resize->algorithm;
}

static tv_status resize_convolution(tv_resize *resize) {
  tv_cl_product_arguments *product = resize->plan;
  TV_TRY(tv_cl_resize_convolution(resize, &product->window));
  const tv_tensor *x = resize->inputs[TV_FUSED_DATA];
  const tv_tensor *weights = resize->inputs[TV_FUSED_WEIGHTS];
  const tv_tensor *y = resize->outputs[0];
  const int groups = (int)tv_node_int(resize->node, "group");
  const bool transposed = tv_conv_is_transposed(resize->node);
  product->rows = (int)(y->dims[0] * tv_dims_product(y->dims, 2, y->rank));
  product->columns = (int)(y->dims[1] / groups);
  product->depth = (int)(x->dims[1] / groups);
  product->a = tv_cl_image_of(x);
  product->y = tv_cl_image_of(y);
  product->residual = tv_cl_image_of(operand_at(resize, TV_FUSED_RESIDUAL));
  product->b_depth_stride = (int)weights->dims[transposed ? 1 : 0];
  product->b_tap_stride = (int)(weights->dims[0] * weights->dims[1]);
  product->epilogue = tv_cl_epilogue_of(resize->node);
  product->stack = (tv_cl_space){.count = groups,
                                 .rank = 1,
                                 .dims = {groups},
                                 .strides = {{product->columns},
                                             {product->depth * product->a.channel},
                                             {product->columns * (transposed ? product->depth : 1)},
                                             {product->columns},
                                             {product->columns * product->residual.channel}}};
  name_algorithm(resize, product);
  return TV_OK;
}

// A Gemm's C is read as a residual that broadcasts, and its alpha becomes the factor on the sum.
static bool is_gemm(const tv_node *node) {
  return tv_op_is(node->op, NULL, "Gemm");
}

// With a beta of 0, not even a NaN in C counts.
static bool adds_c(const tv_node *gemm) {
  return tv_node_input(gemm, 2) != NULL && tv_node_float(gemm, "beta") != 0;
}

static bool supports_matrices(const tv_node *node) {
  if (is_gemm(node) && adds_c(node) && tv_node_float(node, "alpha") != tv_node_float(node, "beta")) {
    return false;
  }
  return tv_cl_is_uniform(node);
}

static void insert_unit_axis(tv_tensor *tensor, int axis) {
  for (int moved = tensor->rank++; moved > axis; moved--) {
    tensor->dims[moved] = tensor->dims[moved - 1];
    tensor->strides[moved] = tensor->strides[moved - 1];
  }
  tensor->dims[axis] = 1;
}

// A view with at least two axes, the last two of which are swapped if asked.
static tv_tensor as_matrices(const tv_tensor *tensor, bool swapped) {
  tv_tensor view = *tensor;
  while (view.rank < 2) {
    insert_unit_axis(&view, 0);
  }
  for (int axis = 0; axis < view.rank; axis++) {
    const int from = swapped && axis >= view.rank - 2 ? 2 * view.rank - 3 - axis : axis;
    const int own = from - (view.rank - tensor->rank);
    view.dims[axis] = own >= 0 ? tensor->dims[own] : 1;
    view.strides[axis] = view.dims[axis] != 1 ? tensor->strides[own] : 0;
  }
  return view;
}

// Takes the last axis as the channels, and the `count` before it as the pixels. The others remain.
static tv_cl_image take_rows(tv_tensor *matrices, int count) {
  int strides[1 + TV_CL_SPATIAL_RANK] = {0};
  for (int back = 0; back < count && back < matrices->rank - 1; back++) {
    strides[TV_CL_SPATIAL_RANK - back] = (int)matrices->strides[matrices->rank - 2 - back];
  }
  const tv_cl_image image = {
      strides[0], {strides[1], strides[2], strides[3]}, (int)matrices->strides[matrices->rank - 1]};
  matrices->rank = (int)tv_max(matrices->rank - 1 - count, 0);
  return image;
}

// A vector operand takes an axis from the result, which is put back here.
static tv_tensor result_as_matrices(const tv_resize *resize, const tv_tensor *result) {
  tv_tensor view = *result;
  if (resize->inputs[TV_FUSED_WEIGHTS]->rank == 1) {
    insert_unit_axis(&view, view.rank);
  }
  if (resize->inputs[TV_FUSED_DATA]->rank == 1) {
    insert_unit_axis(&view, view.rank - 1);
  }
  return as_matrices(&view, false);
}

static tv_tensor weights_as_matrices(const tv_resize *resize) {
  tv_tensor *given = resize->inputs[TV_FUSED_WEIGHTS];
  const bool swapped = given->rank == 1 || tv_node_int(resize->node, "transB") != 0;
  const tv_tensor view = as_matrices(given, swapped);
  if (view.dims[view.rank - 1] > 1 && view.strides[view.rank - 1] != 1) {
    tv_tensor_set_order(given, matrix_order(resize->node, TV_FUSED_WEIGHTS));
  }
  return as_matrices(given, swapped);
}

static tv_status resize_matrices(tv_resize *resize) {
  tv_cl_product_arguments *product = resize->plan;
  const tv_node *node = resize->node;
  const tv_tensor *addend = operand_at(resize, is_gemm(node) ? 2 : TV_FUSED_RESIDUAL);
  if (!is_gemm(node) && operand_at(resize, TV_FUSED_BIAS) != NULL) {
    tv_tensor_set_order(resize->inputs[TV_FUSED_BIAS], tv_order_row_major());
  }
  const tv_tensor *data = resize->inputs[TV_FUSED_DATA];
  tv_tensor a = as_matrices(data, data->rank > 1 && tv_node_int(node, "transA") != 0);
  tv_tensor b = weights_as_matrices(resize);
  tv_tensor y = result_as_matrices(resize, resize->outputs[0]);
  tv_tensor residual = y;
  if (addend != NULL) {
    residual = is_gemm(node) ? as_matrices(addend, false) : result_as_matrices(resize, addend);
  }
  // If all matrices of the stack share B, their rows make one tall matrix.
  const int row_axes = b.rank == 2 ? (int)tv_min(y.rank - 1, 1 + TV_CL_SPATIAL_RANK) : 1;
  tv_window window = {.rank = (int)tv_min(row_axes, TV_CL_SPATIAL_RANK)};
  for (int axis = 0; axis < window.rank; axis++) {
    const int64_t size = y.dims[y.rank - 1 - window.rank + axis];
    window.axes[axis] =
        (tv_window_axis){.input = size, .output = size, .kernel = 1, .stride = 1, .dilation = 1};
  }
  TV_TRY(tv_cl_window_of(&window, &product->window));
  product->rows = (int)tv_dims_product(y.dims, y.rank - 1 - row_axes, y.rank - 1);
  product->columns = (int)y.dims[y.rank - 1];
  product->depth = (int)a.dims[a.rank - 1];
  product->b_depth_stride = (int)b.strides[b.rank - 2];
  b.rank -= 2;
  product->a = take_rows(&a, row_axes);
  product->y = take_rows(&y, row_axes);
  product->residual = take_rows(&residual, row_axes);
  product->stack = tv_cl_space_of((const tv_tensor *[]){&y, &a, &b, NULL, &residual}, 5);
  product->epilogue =
      is_gemm(node) ? (tv_cl_epilogue){.scale = tv_node_float(node, "alpha")} : tv_cl_epilogue_of(node);
  resize->flops *= 2.0 * product->depth;
  name_algorithm(resize, product);
  return TV_OK;
}

static tv_status resize_product(tv_resize *resize) {
  const tv_tensor *half_weights = ((const product_state *)resize->state)->half_weights;
  tv_tensor *weights = resize->inputs[TV_FUSED_WEIGHTS];
  const tv_tensor described = *weights;
  *weights = half_weights != NULL ? *half_weights : described;
  tv_status status = is_convolution(resize->node) ? resize_convolution(resize) : resize_matrices(resize);
  *weights = half_weights != NULL ? described : *weights;  // The engine need not provide what was taken.
  return status;
}

static tv_status run_product(const tv_call *call) {
  const product_state *state = call->state;
  const tv_cl_product_arguments *product = call->plan;
  const bool gemm = is_gemm(call->node);
  const tv_tensor *c = gemm && adds_c(call->node) ? call->inputs[2] : NULL;
  const tv_tensor *operands[] = {
      call->outputs[0], call->inputs[TV_FUSED_DATA],
      state->half_weights != NULL ? state->half_weights : call->inputs[TV_FUSED_WEIGHTS],
      gemm ? NULL : tv_call_input(call, TV_FUSED_BIAS), gemm ? c : tv_call_input(call, TV_FUSED_RESIDUAL)};
  return tv_cl_product_enqueue(product->rows <= MAX_THIN_ROWS ? &state->thin : &state->wide, product,
                               operands);
}

// clang-format off
#define PRODUCT                                                                                                     \
  .name = "product", .dtypes = TV_CL_FLOATS, .strided_inputs = TV_ALL_INPUTS, .state_size = sizeof(product_state), \
  .plan_size = sizeof(tv_cl_product_arguments), .prepare = prepare_product, .resize = resize_product, .run = run_product
#define CONVOLUTION PRODUCT, .supports = tv_cl_has_image, .constant_order = tv_cl_filter_order
#define MATRICES PRODUCT, .supports = supports_matrices, .constant_order = matrix_order
// clang-format on

static const tv_kernel kernels[] = {
    {.op = "Conv", CONVOLUTION},
    {.op = "ConvTranspose", CONVOLUTION},
    {.op = "FusedConv", .domain = TV_DOMAIN, CONVOLUTION},
    {.op = "FusedConvTranspose", .domain = TV_DOMAIN, CONVOLUTION},
    {.op = "MatMul", MATRICES},
    {.op = "Gemm", MATRICES},
    {.op = "FusedMatMul", .domain = TV_DOMAIN, MATRICES},
};

TV_CL_DEFINE_KERNELS(product, kernels);
