// Matrix products.
#include "ops/matmul.h"

#include "ops/fused.h"
#include "ops/registry.h"

tv_status tv_shape_of_matmul(tv_dims *dims, const tv_shape *a, const tv_shape *b, tv_shape *out_shape) {
  if (a->rank == 0 || b->rank == 0) {
    return tv_fail(TV_SHAPE_ERROR, "cannot multiply %s by %s: a scalar is no matrix, use Mul",
                   tv_shape_phrase(a).text, tv_shape_phrase(b).text);
  }
  if (!tv_shape_has_rank(a) || !tv_shape_has_rank(b)) {
    return tv_shape_set_unknown(out_shape, TV_UNKNOWN_RANK);
  }
  const tv_dim a_depth = tv_shape_dim(a, -1);
  const tv_dim b_depth = tv_shape_dim(b, b->rank == 1 ? -1 : -2);
  if (tv_dim_differ(a_depth, b_depth)) {
    return tv_fail(TV_SHAPE_ERROR, "cannot multiply %s by %s: A has %s columns, but B has %s rows",
                   tv_shape_phrase(a).text, tv_shape_phrase(b).text, tv_dim_phrase(a_depth).text,
                   tv_dim_phrase(b_depth).text);
  }
  tv_shape a_batch = *a;
  tv_shape b_batch = *b;
  a_batch.rank = a->rank > 2 ? a->rank - 2 : 0;
  b_batch.rank = b->rank > 2 ? b->rank - 2 : 0;
  TV_TRY(tv_status_context(
      tv_shape_broadcast(dims, (const tv_shape *[]){&a_batch, &b_batch}, 2, false, out_shape),
      "the batch axes of A and B"));
  if (a->rank > 1) {
    TV_TRY(tv_shape_append(out_shape, tv_shape_dim(a, -2)));
  }
  return b->rank > 1 ? tv_shape_append(out_shape, tv_shape_dim(b, -1)) : TV_OK;
}

// An input's shape, with its last two axes swapped if the node has that attribute set.
static tv_shape operand_shape(const tv_infer *infer, int input, const char *transposes) {
  tv_shape shape = *tv_infer_shape(infer, input);
  if (shape.rank >= 2 && tv_node_int(infer->node, transposes) != 0) {
    const tv_dim last = shape.dims[shape.rank - 1];
    shape.dims[shape.rank - 1] = shape.dims[shape.rank - 2];
    shape.dims[shape.rank - 2] = last;
  }
  return shape;
}

static tv_status infer_matmul(tv_infer *infer) {
  const tv_shape b = operand_shape(infer, 1, "transB");
  return tv_shape_of_matmul(infer->dims, tv_infer_shape(infer, 0), &b, tv_infer_output_shape(infer, 0));
}

static tv_status infer_fused_matmul(tv_infer *infer) {
  TV_TRY(infer_matmul(infer));
  const tv_shape b = operand_shape(infer, 1, "transB");
  TV_TRY(tv_infer_check_rank(infer, TV_FUSED_BIAS, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, TV_FUSED_BIAS, 0, b.rank == 1 ? tv_dim_of(1) : tv_shape_dim(&b, -1)));
  return tv_fused_check(infer);
}

static tv_status infer_gemm(tv_infer *infer) {
  tv_shape operands[] = {operand_shape(infer, 0, "transA"), operand_shape(infer, 1, "transB")};
  const bool any_rank = infer->node->opset >= 29;  // Since then, A may be a vector or a stack of matrices.
  for (int input = 0; input < 2; input++) {
    const bool is_matrix = input == 1 || !any_rank;
    TV_TRY(tv_infer_check_rank(infer, input, is_matrix ? 2 : 1, is_matrix ? 2 : TV_MAX_RANK));
    if (is_matrix && !tv_shape_has_rank(&operands[input])) {
      TV_TRY(tv_shape_set_unknown(&operands[input], 2));
    }
  }
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_of_matmul(infer->dims, &operands[0], &operands[1], output));
  if (tv_infer_input(infer, 2) == NULL || !tv_shape_has_rank(output)) {
    return TV_OK;
  }
  TV_TRY(tv_infer_check_rank(infer, 2, 0, output->rank));
  const tv_shape *c = tv_infer_shape(infer, 2);
  for (int axis = -1; axis >= -c->rank; axis--) {
    const tv_dim size = tv_shape_dim(c, axis);
    if (tv_dim_differ(size, tv_dim_of(1)) && tv_dim_differ(size, tv_shape_dim(output, axis))) {
      return tv_fail(TV_SHAPE_ERROR, "C has shape %s, which does not broadcast to the product's %s",
                     tv_shape_phrase(c).text, tv_shape_phrase(output).text);
    }
  }
  return TV_OK;
}

#define OPERAND(name, flags) TV_PORT(name, TV_MATMUL_DTYPES, 'T', flags)
#define FLOAT_OPERAND(name, flags) TV_PORT(name, TV_FLOATS, 'T', flags)

static const tv_op ops[] = {
    {.name = "MatMul",
     .since = 1,
     .summary = "Multiplies matrices, or stacks of them, as numpy.matmul does.",
     .infer = infer_matmul,
     .inputs = TV_PORTS(OPERAND("A", 0), OPERAND("B", 0)),
     .outputs = TV_PORTS(OPERAND("Y", 0))},
    {.name = "Gemm",
     .since = 7,
     .summary = "Computes alpha * A @ B + beta * C, with A or B transposed if asked.",
     .infer = infer_gemm,
     .inputs = TV_PORTS(OPERAND("A", 0), OPERAND("B", 0), OPERAND("C", TV_OPTIONAL)),
     .outputs = TV_PORTS(OPERAND("Y", 0)),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", 1.0F)}, {TV_FLOAT("beta", 1.0F)}, {TV_INT("transA", 0)},
                                 {TV_INT("transB", 0)})},
    {.name = "FusedMatMul",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "MatMul, with a bias, a residual and an activation applied in the same pass.",
     .infer = infer_fused_matmul,
     .inputs = TV_PORTS(FLOAT_OPERAND("A", 0), FLOAT_OPERAND("B", 0), FLOAT_OPERAND("Bias", TV_OPTIONAL),
                        FLOAT_OPERAND("Residual", TV_OPTIONAL)),
     .outputs = TV_PORTS(FLOAT_OPERAND("Y", 0)),
     .attributes = TV_ATTRIBUTES(TV_FUSED_ATTRIBUTES, {TV_INT("transB", 0)})},
    {.name = "WideningMatMul",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "FusedMatMul on 16-bit operands, with its residual and its result in float32.",
     .flags = TV_OP_WIDENS,
     .infer = infer_fused_matmul,
     .inputs = TV_PORTS(FLOAT_OPERAND("A", 0), FLOAT_OPERAND("B", 0), FLOAT_OPERAND("Bias", TV_OPTIONAL),
                        TV_PORT("Residual", TV_ONLY(TV_FLOAT32), 0, TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_ONLY(TV_FLOAT32), 0, 0)),
     .attributes = TV_ATTRIBUTES(TV_FUSED_ATTRIBUTES, {TV_INT("transB", 0)})},
};

TV_DEFINE_OPS(matmul, ops);
