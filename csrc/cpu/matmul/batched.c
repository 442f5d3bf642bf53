#include "cpu/matmul/batched.h"

#include "ops/fused.h"

static tv_matrix_stack stack_of(const tv_tensor *tensor, int batch_rank, bool transposed) {
  tv_matrix_stack stack = {
      tv_stride_from_end(tensor, transposed ? 1 : 2), tv_stride_from_end(tensor, transposed ? 2 : 1), {0}};
  for (int axis = 0; axis < batch_rank; axis++) {
    stack.batch_strides[axis] = tv_stride_from_end(tensor, batch_rank - axis + 2);
  }
  return stack;
}

// Batch axes along which B stays the same, and the rows of A and C simply go on, are more rows.
static void fold_batches_into_rows(tv_matmul_shape *product) {
  while (product->batch_rank > 0) {
    const int axis = product->batch_rank - 1;
    const int64_t size = product->batch_dims[axis];
    const int64_t stride = product->a.batch_strides[axis];
    const int64_t c_stride = product->c.batch_strides[axis];
    const bool rows_go_on =
        stride == product->rows * product->a.row_stride && c_stride == product->rows * product->c.row_stride;
    if (size > 1 && (product->b.batch_strides[axis] != 0 || (product->rows > 1 && !rows_go_on))) {
      return;
    }
    product->a.row_stride = product->rows > 1 ? product->a.row_stride : stride;
    product->c.row_stride = product->rows > 1 ? product->c.row_stride : c_stride;
    product->rows *= size;
    product->batch_rank--;
  }
}

void tv_matmul_describe(tv_resize *resize, tv_matmul_shape *out_product) {
  const tv_node *node = resize->node;
  const tv_tensor *a = resize->inputs[0];
  const tv_tensor *b = resize->inputs[1];
  const tv_tensor *c = resize->input_count > 2 ? resize->inputs[2] : NULL;
  const bool is_gemm = tv_op_is(node->op, NULL, "Gemm");
  const bool a_transposed = tv_node_int(node, "transA") != 0 && a->rank > 1;
  // A vector is one column of B, which is one row transposed.
  const bool b_transposed = tv_node_int(node, "transB") != 0 || b->rank == 1;
  tv_matmul_shape product = {
      .rows = tv_size_from_end(a, a_transposed ? 1 : 2),
      .columns = tv_size_from_end(b, b_transposed ? 2 : 1),
      .depth = tv_size_from_end(a, a_transposed ? 2 : 1),
      .batch_rank = resize->outputs[0]->rank - (a->rank > 1) - (b->rank > 1),
      .alpha = is_gemm ? tv_node_float(node, "alpha") : 1,
      .epilogue = tv_fused_epilogue(node),
  };
  for (int axis = 0; axis < product.batch_rank; axis++) {
    product.batch_dims[axis] = resize->outputs[0]->dims[axis];
  }
  product.a = stack_of(a, product.batch_rank, a_transposed);
  product.b = stack_of(b, product.batch_rank, b_transposed);
  if (c != NULL) {
    product.c = stack_of(c, product.batch_rank, false);
    product.beta = is_gemm ? tv_node_float(node, "beta") : 1;
  }
  fold_batches_into_rows(&product);
  product.batch_count = tv_dims_product(product.batch_dims, 0, product.batch_rank);
  resize->flops = 2 * (double)tv_tensor_count(resize->outputs[0]) * (double)product.depth;
  *out_product = product;
}

int64_t tv_matmul_offset(const tv_matmul_shape *product, const tv_matrix_stack *stack, int64_t batch) {
  int64_t offset = 0;
  for (int axis = product->batch_rank - 1; batch > 0; axis--) {
    offset += batch % product->batch_dims[axis] * stack->batch_strides[axis];
    batch /= product->batch_dims[axis];
  }
  return offset;
}
