#include "passes/precision/nbits.h"

#include "base/map.h"
#include "base/memory.h"
#include "cpu/gemm/rounded.h"
#include "graph/precision.h"
#include "ops/matmul_nbits.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_constant.h"

enum { ACCURACY_OF_INT8 = 4 };
enum { CODES, SCALES, ZEROS, OPERANDS };

typedef struct nbits_recipe {
  tv_constant *operands[OPERANDS];  // There may be no zeros.
  tv_encoding encoding;
  tv_recipe_part levels;
} nbits_recipe;

static void encode(tv_encoding encoding, const tv_tensor operands[OPERANDS], void *bytes) {
  const int64_t bits = tv_dtype_bits(encoding.dtype);
  const int64_t per_line = tv_blocks_per_line(encoding);
  const int64_t count = tv_tensor_count(&operands[SCALES]);
  const tv_blocks blocks = tv_blocks_at(encoding, count * encoding.block, bytes);
  memcpy(blocks.scales, operands[SCALES].data, tv_tensor_bytes(&operands[SCALES]));
  memcpy(blocks.levels, operands[CODES].data, tv_tensor_bytes(&operands[CODES]));
  for (int64_t line = 0; line < count / per_line; line++) {
    for (int64_t block = 0; block < per_line; block++) {
      blocks.zeros[line * per_line + block] =
          tv_nbits_zero(operands[ZEROS].data, bits, per_line, line, block);
    }
  }
}

static tv_status load_encoded(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const nbits_recipe *recipe = context;
  tv_tensor operands[OPERANDS] = {0};
  tv_status status = TV_OK;
  const int count = recipe->operands[ZEROS] != NULL ? OPERANDS : ZEROS;
  for (int index = 0; status == TV_OK && index < count; index++) {
    status = tv_constant_load(recipe->operands[index], &operands[index]);
  }
  *out_tensor = *description;
  status = status ? status : tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    encode(recipe->encoding, operands, out_tensor->data);
  }
  for (int index = 0; index < OPERANDS; index++) {
    tv_tensor_release(&operands[index]);
  }
  return status;
}

static void release_recipe(void *context) {
  for (int index = 0; index < OPERANDS; index++) {
    tv_constant_release(((nbits_recipe *)context)->operands[index]);
  }
  tv_free(context);
}

// The matrix has a row for each column of the product.
static tv_status create_weights(const tv_node *node, tv_constant **out_constant) {
  const int64_t dims[] = {tv_node_int(node, "N"), tv_node_int(node, "K")};
  const tv_encoding encoding = {tv_node_int(node, "bits") == 4 ? TV_INT4 : TV_INT8,
                                tv_node_int(node, "block_size"), dims[1], 1};
  tv_tensor weights;
  tv_tensor bytes;
  TV_TRY(tv_tensor_init(&weights, TV_FLOAT32, 2, dims));
  TV_TRY(tv_encoding_describe(encoding, &weights, &bytes));
  nbits_recipe *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  tv_recipe recipe = {load_encoded, release_recipe, context, .parts = &context->levels, .part_count = 1};
  uint64_t identity = tv_encoded_identity("MatMulNBits", 0, encoding);
  for (int index = 0; index < OPERANDS && tv_node_input(node, TV_NBITS_CODES + index) != NULL; index++) {
    tv_constant *operand = tv_value_constant(tv_node_input(node, TV_NBITS_CODES + index));
    context->operands[index] = tv_constant_retain(operand);
    recipe.depth = (int)tv_max(recipe.depth, operand->recipe.depth + 1);
    identity = tv_hash(identity, &operand->identity, sizeof operand->identity);
  }
  const tv_tensor *codes = &context->operands[CODES]->tensor;
  context->encoding = encoding;
  context->levels.operand = context->operands[CODES];
  context->levels.offset = tv_tensor_count(&bytes) - tv_tensor_count(codes);
  memcpy(context->levels.strides, codes->strides, sizeof codes->strides);
  tv_constant *stored = NULL;
  TV_TRY(tv_constant_create_lazy(&bytes, recipe, identity, &stored));
  tv_status status = tv_constant_create_encoded(&weights, encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}

const char *tv_nbits_obstacle(const tv_node *node) {
  for (int input = TV_NBITS_CODES; input <= TV_NBITS_ZEROS; input++) {
    if (tv_node_input(node, input) != NULL && tv_value_constant(tv_node_input(node, input)) == NULL) {
      return "its weights are no constant";
    }
  }
  return tv_node_int(node, "block_size") > TV_MAX_WEIGHT_BLOCK ? "its blocks are too long" : NULL;
}

static bool lies_as_an_encoding(const tv_node *node) {
  const tv_value *zeros = tv_node_input(node, TV_NBITS_ZEROS);
  const tv_value *bias = tv_node_input(node, TV_NBITS_BIAS);
  return tv_node_output(node, 0) != NULL && tv_node_int(node, "bits") != 2 &&
         tv_node_int(node, "K") % tv_node_int(node, "block_size") == 0 &&
         tv_value_dtype(tv_node_input(node, TV_NBITS_SCALES)) == TV_FLOAT32 &&
         (zeros == NULL || tv_value_dtype(zeros) == TV_UINT8) &&
         (bias == NULL || tv_value_shape(bias)->rank == 1);
}

// Left as it is, such a node may need no float32 copy of its input: see tv_narrow_lone_nodes.
static bool reads_16_bits(const tv_node *node) {
  return !tv_node_is_int8(node) && tv_node_is_added_cast(tv_node_input(node, TV_NBITS_A)->producer);
}

static tv_status lower(tv_node *node) {
  tv_edit edit = tv_edit_begin(node);
  tv_constant *constant = NULL;
  tv_value *weights = NULL;
  if (tv_edit_check(&edit, create_weights(node, &constant)) &&
      tv_edit_check(&edit, tv_graph_add_value(node->graph, node->name, &weights)) &&
      tv_edit_check(&edit, tv_graph_set_constant(node->graph, weights, constant))) {
    tv_value *a = tv_node_input(node, TV_NBITS_A);
    tv_edit_replace_root(&edit, TV_ADD(&edit, "FusedMatMul", {a, weights, tv_node_input(node, TV_NBITS_BIAS)},
                                       {TV_SET_INT("transB", 1)}, .like = node));
  }
  tv_constant_release(constant);
  return tv_edit_finish(&edit);
}

static bool allows_int8(const tv_node *node) {
  return tv_node_int(node, "accuracy_level") == ACCURACY_OF_INT8 && node->precision == TV_UNDEFINED &&
         tv_value_dtype(tv_node_input(node, TV_NBITS_A)) == TV_FLOAT32 && tv_gemm_rounding_pays();
}

tv_status tv_lower_nbits(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    if (tv_node_is_nbits(node) && tv_node_is_plain(node) && node->device == NULL &&
        tv_nbits_obstacle(node) == NULL) {
      node->precision = allows_int8(node) ? TV_INT8 : node->precision;
      TV_TRY(lies_as_an_encoding(node) && !reads_16_bits(node) ? lower(node) : TV_OK);
    }
  }
  return TV_OK;
}
