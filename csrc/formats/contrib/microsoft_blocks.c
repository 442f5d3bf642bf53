// ONNX Runtime's operators on weights that have a scale for each block. MatMulNBits, on which language models
// spend their time, is a built-in operator instead.
#include <inttypes.h>

#include "formats/contrib/microsoft.h"

// Gives each of the numbers that a byte holds, lowest first, a place of its own on the last axis.
static tv_value *unpack(tv_expansion *to, tv_value *bytes, int bits) {
  if (bits == 8) {
    return bytes;
  }
  uint8_t shifts[] = {0, (uint8_t)bits, 4, 6};
  tv_value *amounts = tv_expand_constant(
      to, &(tv_tensor){.dtype = TV_UINT8, .rank = 1, .data = shifts, .dims = {8 / bits}, .strides = {1}});
  tv_value *shifted = TV_EMIT(to, "BitShift", TV_EMIT(to, "Unsqueeze", bytes, TV_INTS(to, -1)), amounts);
  tv_expand_set_text(to, "direction", "RIGHT");
  tv_value *numbers = TV_EMIT(to, "BitwiseAnd", shifted, tv_expand_scalar(to, TV_UINT8, (1 << bits) - 1));
  tv_value *outer = tv_expand_sizes(to, bytes, 0, -1);
  tv_value *shape = TV_EMIT(to, "Concat", outer, TV_INTS(to, -1));
  tv_expand_set_int(to, "axis", 0);
  return TV_EMIT(to, "Reshape", numbers, shape);
}

static tv_value *gather(tv_expansion *to, tv_value *table, int axis) {
  tv_value *result = TV_EMIT(to, "Gather", table, tv_expand_input(to, 1));
  tv_expand_set_int(to, "axis", axis);
  return result;
}

// Gather takes no narrow types, so they pass through it in a type that holds them exactly.
static tv_value *gather_narrow(tv_expansion *to, tv_value *table, int axis) {
  const tv_dtype dtype = table->fact.type.dtype;
  if (dtype == TV_UINT8) {
    return gather(to, table, axis);
  }
  const tv_dtype carrier = dtype == TV_INT4 || dtype == TV_UINT4 ? TV_INT8 : TV_FLOAT16;
  return tv_expand_cast(to, gather(to, tv_expand_cast(to, table, carrier), axis), dtype);
}

typedef struct blocks {
  tv_value *numbers;
  tv_value *scales;
  tv_value *zero_points;
} blocks;

static tv_value *dequantize_blocks(tv_expansion *to, blocks given, int axis) {
  if (tv_expand_input(to, 0)->fact.type.dtype == TV_UINT8) {
    const int bits = (int)tv_node_int(to->node, "bits");
    tv_value *shape = TV_EMIT(to, "Shape", given.scales);
    given.numbers = unpack(to, given.numbers, bits);
    if (given.zero_points) {
      // Packed zero points may end in padding.
      tv_value *all = unpack(to, given.zero_points, bits);
      tv_value *count = tv_expand_sizes(to, given.scales, -1, TV_MAX_RANK);
      tv_value *start = TV_INTS(to, 0);
      given.zero_points = TV_EMIT(to, "Slice", all, start, count, TV_INTS(to, -1));
    } else {
      given.zero_points = TV_EMIT(to, "Expand", tv_expand_scalar(to, TV_UINT8, 1 << (bits - 1)), shape);
    }
  }
  tv_value *result = TV_EMIT(to, "DequantizeLinear", given.numbers, given.scales, given.zero_points);
  const int64_t block = tv_node_int(to->node, "block_size");
  tv_expand_set_int(to, "axis", axis);
  tv_expand_set_int(to, "block_size", block != 0 ? block : INT32_MAX);  // 0 is the whole axis.
  return result;
}

// The scales of a table of floats may broadcast along any axis but that of the blocks.
static tv_value *scales_of_table(tv_expansion *to, int block_axis) {
  tv_value *table = tv_expand_input(to, 0);
  const tv_dtype dtype = table->fact.type.dtype;
  if (dtype == TV_UINT8 || dtype == TV_INT4 || dtype == TV_UINT4) {
    return tv_expand_input(to, 2);
  }
  tv_value *before = tv_expand_sizes(to, table, 0, block_axis);
  tv_value *after = tv_expand_sizes(to, table, block_axis + 1, TV_MAX_RANK);
  tv_value *shape = TV_EMIT(to, "Concat", before, TV_INTS(to, 1), after);
  tv_expand_set_int(to, "axis", 0);
  return TV_EMIT(to, "Expand", tv_expand_input(to, 2), shape);
}

static tv_status table_axis(const tv_expansion *to, const char *name, int *out_axis) {
  const int rank = tv_expand_input(to, 0)->fact.type.shape.rank;
  const int64_t axis = tv_node_int(to->node, name);
  if (rank == TV_UNKNOWN_RANK) {
    return tv_fail(TV_UNSUPPORTED, "the table must have a known rank");
  }
  if (axis < -rank || axis >= rank) {
    return tv_fail(TV_MODEL_ERROR, "%s is %" PRId64 ", but the table has rank %d", name, axis, rank);
  }
  *out_axis = (int)(axis < 0 ? axis + rank : axis);
  return TV_OK;
}

// Only what is looked up is ever widened, unless the indices cut through the blocks.
static tv_status adapt_block_gather(tv_expansion *to) {
  const tv_type *type = &tv_expand_input(to, 0)->fact.type;
  int axis = 0;
  int block_axis = 0;
  TV_TRY(table_axis(to, "gather_axis", &axis));
  TV_TRY(table_axis(to, "quantize_axis", &block_axis));
  if (type->dtype == TV_UINT8 && tv_node_int(to->node, "bits") < 8 && axis == type->shape.rank - 1) {
    return tv_fail(TV_MODEL_ERROR, "a table cannot be gathered on the axis along which its bytes are packed");
  }
  const blocks table = {tv_expand_input(to, 0), scales_of_table(to, block_axis), tv_expand_input(to, 3)};
  if (axis == block_axis) {
    tv_expand_output(to, 0, gather(to, dequantize_blocks(to, table, axis), axis));
    return TV_OK;
  }
  blocks picked = {.numbers = gather_narrow(to, table.numbers, axis)};
  picked.scales = gather(to, table.scales, axis);
  picked.zero_points = table.zero_points ? gather_narrow(to, table.zero_points, axis) : NULL;
  // The axes of the indices come in between, so a later axis keeps its place only from the end.
  tv_expand_output(
      to, 0, dequantize_blocks(to, picked, block_axis < axis ? block_axis : block_axis - type->shape.rank));
  return TV_OK;
}

// For each byte, the two numbers that it stands for: that of its high half comes first.
static tv_value *pairs_of_bytes(tv_expansion *to, bool normal) {
  enum { CODES = 16, BYTES = CODES * CODES };
  // The formats FP4 and NF4, whose values are quantiles of the normal distribution (arXiv:2305.14314).
  static const float FLOATS[CODES / 2] = {0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F};
  static const float QUANTILES[CODES] = {
      -1.0F,      -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F, -0.09105004F, 0.0F,
      0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F,  0.44070983F,  0.562617F,    0.72295684F,  1.0F};
  float pairs[BYTES][2];
  for (int byte = 0; byte < BYTES; byte++) {
    for (int half = 0; half < 2; half++) {
      const int code = half == 0 ? byte / CODES : byte % CODES;
      const float sign = code < CODES / 2 ? 1.0F : -1.0F;
      pairs[byte][half] = normal ? QUANTILES[code] : sign * FLOATS[code % (CODES / 2)];
    }
  }
  return tv_expand_constant(
      to, &(tv_tensor){.dtype = TV_FLOAT32, .rank = 2, .data = pairs, .dims = {BYTES, 2}, .strides = {2, 1}});
}

// The blocks run through the flattened matrix, across its rows. Folding widens the weights once.
static tv_status adapt_bnb4(tv_expansion *to) {
  const int64_t columns = tv_node_int(to->node, "N");
  const int64_t depth = tv_node_int(to->node, "K");
  const int64_t block = tv_node_int(to->node, "block_size");
  if (columns < 1 || columns > INT32_MAX || depth < 1 || depth > INT32_MAX) {
    return tv_fail(TV_MODEL_ERROR, "N is %" PRId64 " and K is %" PRId64 ", but both must be from 1 to 2^31",
                   columns, depth);
  }
  const int64_t count = columns * depth;
  const int64_t spare = (block - count % block) % block;
  tv_value *bytes = tv_expand_input(to, 1);
  bytes = spare > 0 ? TV_EMIT(to, "Pad", bytes, TV_INTS(to, 0, spare / 2)) : bytes;
  bytes = tv_expand_cast(to, TV_EMIT(to, "Reshape", bytes, TV_INTS(to, -1, block / 2)), TV_INT32);
  tv_value *scales = tv_expand_input(to, 2);
  tv_value *pairs = tv_expand_cast(to, pairs_of_bytes(to, tv_node_int(to->node, "quant_type") == 1),
                                   scales->fact.type.dtype);
  tv_value *weights = TV_EMIT(to, "Gather", pairs, bytes);
  weights = TV_EMIT(to, "Mul", weights, TV_EMIT(to, "Reshape", scales, TV_INTS(to, -1, 1, 1)));
  if (spare > 0) {
    weights = TV_EMIT(to, "Reshape", weights, TV_INTS(to, -1));
    weights = TV_EMIT(to, "Pad", weights, TV_INTS(to, 0, -spare));
  }
  weights = TV_EMIT(to, "Reshape", weights, TV_INTS(to, columns, depth));
  weights = tv_node_int(to->node, "transB") ? TV_EMIT(to, "Transpose", weights) : weights;
  tv_expand_output(to, 0, TV_EMIT(to, "MatMul", tv_expand_input(to, 0), weights));
  return TV_OK;
}

#define INTEGERS (TV_ONLY(TV_UINT8) | TV_ONLY(TV_INT4) | TV_ONLY(TV_UINT4))
#define MINIFLOATS                                                                  \
  (TV_ONLY(TV_FLOAT8E4M3FN) | TV_ONLY(TV_FLOAT8E4M3FNUZ) | TV_ONLY(TV_FLOAT8E5M2) | \
   TV_ONLY(TV_FLOAT8E5M2FNUZ) | TV_ONLY(TV_FLOAT4E2M1))
#define IN(name, dtypes) TV_PORT(name, dtypes, 0, 0)

static const tv_adapter adapters[] = {
    {{TV_FOREIGN("GatherBlockQuantized"),
      .inputs = TV_PORTS(IN("data", INTEGERS | MINIFLOATS), IN("indices", TV_INDICES),
                         IN("scales", TV_FLOATS), TV_PORT("zero_points", INTEGERS, 0, TV_OPTIONAL)),
      .outputs = TV_PORTS(IN("Y", TV_FLOATS)),
      .attributes = TV_ATTRIBUTES({TV_INT("bits", 4), .choices = "2|4|8"}, {TV_INT("block_size", 128)},
                                  {TV_INT("gather_axis", 0)}, {TV_INT("quantize_axis", 1)})},
     .adapt = adapt_block_gather},
    {{TV_FOREIGN("MatMulBnb4"),
      .inputs = TV_PORTS(IN("A", TV_FLOATS), IN("B", TV_ONLY(TV_UINT8)), IN("absmax", TV_FLOATS)),
      .outputs = TV_PORTS(IN("Y", TV_FLOATS)),
      .attributes =
          TV_ATTRIBUTES({TV_REQUIRED("K", INT)}, {TV_REQUIRED("N", INT)},
                        {TV_REQUIRED("block_size", INT), .choices = "16|32|64|128|256|512|1024|2048|4096"},
                        {TV_REQUIRED("quant_type", INT), .choices = "0|1"}, {TV_INT("training_mode", 0)},
                        {TV_INT("transB", 1)})},
     .adapt = adapt_bnb4},
};

TV_DEFINE_ADAPTERS(microsoft_blocks, adapters);
