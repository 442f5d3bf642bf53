// Conversions between real numbers and their quantised forms: real = (stored - zero point) * scale.
#include <inttypes.h>

#include "ops/movement.h"
#include "ops/registry.h"
#include "tensor/block_format.h"
#include "tensor/minifloat.h"

enum { SCALE_INPUT = 1, ZERO_POINT_INPUT = 2 };

static bool may_be_single(const tv_shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++) {
    if (tv_dim_differ(shape->dims[axis], tv_dim_of(1))) {
      return false;
    }
  }
  return true;
}

// A scale or a zero point is one number, one for each position of an axis, or one for each block along it.
static tv_status check_parameter(const tv_infer *infer, int input) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  const int64_t block = tv_node_int(infer->node, "block_size");
  int axis = 0;
  if (!tv_shape_has_rank(x) || may_be_single(tv_infer_shape(infer, input))) {
    return TV_OK;
  }
  TV_TRY(tv_infer_axis(infer, x->rank, &axis));
  if (block == 0) {
    TV_TRY(tv_infer_check_rank(infer, input, 1, 1));
    return tv_infer_check_dim(infer, input, 0, x->dims[axis]);
  }
  TV_TRY(tv_infer_check_rank(infer, input, x->rank, x->rank));
  for (int other = 0; other < x->rank; other++) {
    const tv_dim size = x->dims[other];
    TV_TRY(tv_infer_check_dim(
        infer, input, other, other == axis ? tv_dim_ceil_divide(infer->dims, size, tv_dim_of(block)) : size));
  }
  return TV_OK;
}

static tv_status check_parameters(const tv_infer *infer) {
  const int64_t block = tv_node_int(infer->node, "block_size");
  if (block < 0 || block > TV_MAX_ELEMENTS) {
    return tv_fail(TV_MODEL_ERROR, "block_size is %" PRId64 ", which is negative or too large", block);
  }
  TV_TRY(check_parameter(infer, SCALE_INPUT));
  return tv_infer_input(infer, ZERO_POINT_INPUT) != NULL ? check_parameter(infer, ZERO_POINT_INPUT) : TV_OK;
}

static tv_status choose_output_dtype(tv_infer *infer, tv_dtype fallback) {
  if (tv_node_int(infer->node, "output_dtype") != 0) {
    return tv_infer_dtype_attribute(infer, "output_dtype", fallback);
  }
  infer->outputs[0].type.dtype = fallback;
  return TV_OK;
}

static tv_status infer_quantize(tv_infer *infer) {
  const tv_fact *zero_point = tv_infer_input(infer, ZERO_POINT_INPUT);
  const int64_t precision = tv_node_int(infer->node, "precision");
  TV_TRY(check_parameters(infer));
  TV_TRY(choose_output_dtype(infer, zero_point != NULL ? zero_point->type.dtype : TV_UINT8));
  const tv_dtype dtype = infer->outputs[0].type.dtype;
  if (zero_point != NULL && zero_point->type.dtype != dtype && zero_point->type.dtype != TV_UNDEFINED) {
    return tv_fail(TV_MODEL_ERROR, "output_dtype is %s, but the zero point is %s", tv_dtype_name(dtype),
                   tv_dtype_name(zero_point->type.dtype));
  }
  if (precision != 0 && !(tv_dtype_is_valid(precision) && tv_dtypes_have(TV_FLOATS, (tv_dtype)precision))) {
    return tv_fail(TV_MODEL_ERROR, "precision is %" PRId64 ", which names no float type", precision);
  }
  return tv_infer_same(infer);
}

static tv_status infer_dequantize(tv_infer *infer) {
  const tv_dtype scale = infer->inputs[SCALE_INPUT]->type.dtype;
  TV_TRY(check_parameters(infer));
  TV_TRY(choose_output_dtype(infer, scale == TV_FLOAT8E8M0 ? TV_FLOAT32 : scale));
  return tv_infer_same(infer);
}

static tv_status infer_dynamic(tv_infer *infer) {
  for (int output = 0; output < infer->output_count; output++) {
    *tv_infer_output_shape(infer, output) = output == 0 ? *tv_infer_shape(infer, 0) : (tv_shape){.rank = 0};
  }
  return TV_OK;
}

static tv_status infer_lookup(tv_infer *infer) {
  TV_TRY(tv_infer_check_dim(infer, 1, 0, tv_dim_of(UINT8_MAX + 1)));
  return tv_infer_same(infer);
}

static tv_status infer_packed(tv_infer *infer) {
  const char *name = tv_node_text(infer->node, "format");
  const tv_block_format *format = tv_block_format_find(name);
  const tv_ints shape = tv_node_ints(infer->node, "shape");
  if (format == NULL) {
    return tv_fail(
        TV_UNSUPPORTED,
        "the format '%.40s' is not supported: use one of GGUF's q4, q5, q8, K-quant, iq4 or mxfp4 formats",
        name);
  }
  if (shape.count < 1 || shape.count > TV_MAX_RANK || shape.items[shape.count - 1] % format->elements != 0) {
    return tv_fail(TV_SHAPE_ERROR, "shape must have 1 to %d items, and end in a multiple of %d", TV_MAX_RANK,
                   format->elements);
  }
  tv_tensor result;
  TV_TRY(tv_tensor_init(&result, TV_FLOAT32, (int)shape.count, shape.items));
  TV_TRY(tv_infer_check_rank(infer, 0, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, 0, 0,
                            tv_dim_of(tv_tensor_count(&result) / format->elements * format->bytes)));
  tv_shape_set_known(tv_infer_output_shape(infer, 0), result.rank, result.dims);
  return tv_infer_dtype_attribute(infer, "output_dtype", TV_FLOAT32);
}

#define BYTES (TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8))
#define STORED                                                                             \
  (BYTES | TV_ONLY(TV_INT16) | TV_ONLY(TV_UINT16) | TV_ONLY(TV_INT4) | TV_ONLY(TV_UINT4) | \
   TV_ONLY(TV_INT2) | TV_ONLY(TV_UINT2) | (TV_MINIFLOATS & ~TV_ONLY(TV_FLOAT8E8M0)))
#define SCALES (TV_FLOATS_TO_32 | TV_ONLY(TV_FLOAT8E8M0))
#define INT32 TV_ONLY(TV_INT32)

static const tv_op ops[] = {
    {.name = "QuantizeLinear",
     .since = 10,
     .summary = "Divides by a scale, rounds, adds a zero point, and saturates to a narrow type.",
     .inputs =
         TV_PORTS(TV_PORT("x", TV_FLOATS_TO_32 | INT32, 'T', 0), TV_PORT("y_scale", SCALES | INT32, 'S', 0),
                  TV_PORT("y_zero_point", STORED, 'Q', TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("y", STORED, 'Q', 0)),
     .attributes =
         TV_ATTRIBUTES({TV_INT("axis", 1), .since = 13}, {TV_INT("saturate", 1), .since = 19},
                       {TV_INT("block_size", 0), .since = 21}, {TV_INT("output_dtype", 0), .since = 21},
                       {TV_INT("precision", 0), .since = 23}),
     .infer = infer_quantize},
    {.name = "DequantizeLinear",
     .since = 10,
     .summary = "Subtracts a zero point, and multiplies by a scale.",
     .inputs = TV_PORTS(TV_PORT("x", STORED | INT32, 'Q', 0), TV_PORT("x_scale", SCALES, 'S', 0),
                        TV_PORT("x_zero_point", STORED | INT32, 'Q', TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("y", TV_FLOATS_TO_32, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 1), .since = 13}, {TV_INT("block_size", 0), .since = 21},
                                 {TV_INT("output_dtype", 0), .since = 23}),
     .infer = infer_dequantize},
    {.name = "DynamicQuantizeLinear",
     .since = 11,
     .summary = "Quantises to uint8, with the scale and zero point that span the tensor's range.",
     .inputs = TV_PORTS(TV_PORT("x", TV_ONLY(TV_FLOAT32), 0, 0)),
     .outputs =
         TV_PORTS(TV_PORT("y", TV_ONLY(TV_UINT8), 'Q', 0), TV_PORT("y_scale", TV_ONLY(TV_FLOAT32), 0, 0),
                  TV_PORT("y_zero_point", TV_ONLY(TV_UINT8), 'Q', 0)),
     .infer = infer_dynamic},
    {.name = "DequantizePacked",
     .since = 29,
     .summary = "Decodes a tensor that is stored in one of GGUF's block formats.",
     .inputs = TV_PORTS(TV_PORT("x", TV_ONLY(TV_UINT8), 0, 0)),
     .outputs = TV_PORTS(TV_PORT("y", TV_FLOATS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("format", STRING)}, {TV_INT("output_dtype", TV_FLOAT32)},
                                 {TV_REQUIRED("shape", INTS)}),
     .infer = infer_packed},
    {.name = "ByteLookup",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Replaces each byte by the entry of a table that its bits count to.",
     .inputs = TV_PORTS(TV_PORT("x", BYTES, 0, 0), TV_PORT("table", BYTES, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("y", BYTES, 'T', 0)),
     .infer = infer_lookup},
};

TV_DEFINE_OPS(quantize, ops);
