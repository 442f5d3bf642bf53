// ONNX Runtime's product with weights in blocks of 2, 4 or 8 bits, which published language models use.
#include "ops/matmul_nbits.h"

#include <inttypes.h>

#include "base/checked.h"
#include "graph/infer.h"
#include "ops/registry.h"

enum { MIN_BLOCK = 16, MAX_BLOCK = 1 << 16 };

// Files give these inputs with their axes apart or flattened, so only the count matters.
static tv_status check_count(const tv_infer *infer, int input, int64_t expected) {
  const tv_fact *fact = tv_infer_input(infer, input);
  const int64_t count = fact != NULL ? tv_fact_count(fact) : -1;
  if (count >= 0 && count != expected) {
    return tv_fail(
        TV_SHAPE_ERROR, "input '%s' has shape %s, but K, N, bits and block_size give it %" PRId64 " elements",
        tv_op_input(infer->node->op, input)->name, tv_shape_phrase(&fact->type.shape).text, expected);
  }
  return TV_OK;
}

static tv_status infer_nbits(tv_infer *infer) {
  const int64_t depth = tv_node_int(infer->node, "K");
  const int64_t columns = tv_node_int(infer->node, "N");
  const int64_t bits = tv_node_int(infer->node, "bits");
  const int64_t block = tv_node_int(infer->node, "block_size");
  if (depth < 1 || columns < 1 || depth > TV_MAX_ELEMENTS ||
      columns > TV_MAX_ELEMENTS / (depth + MAX_BLOCK)) {
    return tv_fail(TV_MODEL_ERROR, "no matrix has K = %" PRId64 " rows and N = %" PRId64 " columns", depth,
                   columns);
  }
  if (block < MIN_BLOCK || block > MAX_BLOCK || (block & (block - 1)) != 0) {
    return tv_fail(TV_MODEL_ERROR, "block_size must be a power of two from %d to %d, not %" PRId64, MIN_BLOCK,
                   MAX_BLOCK, block);
  }
  if (tv_infer_input(infer, TV_NBITS_GROUPS) != NULL) {
    return tv_fail(TV_UNSUPPORTED,
                   "input 'g_idx' is not supported: quantise without reordering the activations");
  }
  const int64_t blocks = tv_divide_up(depth, block);
  const tv_fact *zeros = tv_infer_input(infer, TV_NBITS_ZEROS);
  const bool packed_zeros = zeros != NULL && zeros->type.dtype == TV_UINT8;
  TV_TRY(check_count(infer, TV_NBITS_CODES, columns * blocks * block * bits / 8));
  TV_TRY(check_count(infer, TV_NBITS_SCALES, columns * blocks));
  TV_TRY(
      check_count(infer, TV_NBITS_ZEROS, columns * (packed_zeros ? tv_divide_up(blocks * bits, 8) : blocks)));
  TV_TRY(check_count(infer, TV_NBITS_BIAS, columns));
  TV_TRY(tv_infer_check_dim(infer, TV_NBITS_A, -1, tv_dim_of(depth)));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = *tv_infer_shape(infer, TV_NBITS_A);
  if (tv_shape_has_rank(output)) {
    output->dims[output->rank - 1] = tv_dim_of(columns);
  }
  return TV_OK;
}

static const tv_op ops[] = {
    {.name = "MatMulNBits",
     .domain = "com.microsoft",
     .since = 1,
     .summary = "Multiplies by a matrix that is stored as blocks of small integers, each with its own scale.",
     .infer = infer_nbits,
     .inputs = TV_PORTS(TV_PORT("A", TV_FLOATS_TO_32, 'T', 0), TV_PORT("B", TV_ONLY(TV_UINT8), 0, 0),
                        TV_PORT("scales", TV_FLOATS_TO_32, 'T', 0),
                        TV_PORT("zero_points", TV_FLOATS_TO_32 | TV_ONLY(TV_UINT8), 0, TV_OPTIONAL),
                        TV_PORT("g_idx", TV_ONLY(TV_INT32), 0, TV_OPTIONAL),
                        TV_PORT("bias", TV_FLOATS_TO_32, 'T', TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_FLOATS_TO_32, 'T', 0)),
     // `accuracy_level` permits a narrower A: see passes/precision/nbits.h.
     .attributes =
         TV_ATTRIBUTES({TV_REQUIRED("K", INT)}, {TV_REQUIRED("N", INT)}, {TV_INT("accuracy_level", 0)},
                       {TV_INT("bits", 4), .choices = "2|4|8"}, {TV_REQUIRED("block_size", INT)},
                       {TV_INT("weight_prepacked", 0), .choices = "0"})},
};

TV_DEFINE_OPS(matmul_nbits, ops);
