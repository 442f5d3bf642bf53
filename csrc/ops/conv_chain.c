#include "ops/conv_chain.h"

#include "ops/registry.h"

enum { AXIS_INTEGERS = 5, FIRST_AXIS_INTEGER = 3 };

void tv_chain_link_write(const tv_chain_link *link, int64_t *out_integers, float *out_numbers) {
  *out_integers++ = link->kind;
  *out_integers++ = link->epilogue.activation.kind;
  *out_integers++ = link->is_int8;
  for (const tv_window_axis *axis = link->axes; axis < link->axes + 2; axis++) {
    *out_integers++ = axis->kernel;
    *out_integers++ = axis->stride;
    *out_integers++ = axis->dilation;
    *out_integers++ = axis->pad_begin;
    *out_integers++ = axis->pad_end;
  }
  out_numbers[0] = link->epilogue.activation.alpha;
  out_numbers[1] = link->epilogue.activation.beta;
  out_numbers[2] = link->epilogue.scale;
  out_numbers[3] = link->epilogue.shift;
}

int tv_chain_link_count(const tv_node *node) {
  return (int)(tv_node_ints(node, "links").count / TV_CHAIN_LINK_INTEGERS);
}

tv_chain_link tv_chain_link_at(const tv_node *node, int index) {
  const int64_t *integers = tv_node_ints(node, "links").items + (ptrdiff_t)index * TV_CHAIN_LINK_INTEGERS;
  const float *numbers = tv_node_floats(node, "numbers").items + (ptrdiff_t)index * TV_CHAIN_LINK_NUMBERS;
  tv_chain_link link = {
      .kind = (tv_chain_link_kind)integers[0],
      .epilogue = {{(tv_activation_kind)integers[1], numbers[0], numbers[1]}, numbers[2], numbers[3]},
      .is_int8 = integers[2] != 0};
  for (ptrdiff_t axis = 0; axis < 2; axis++) {
    const int64_t *from = integers + FIRST_AXIS_INTEGER + axis * AXIS_INTEGERS;
    link.axes[axis] = (tv_window_axis){
        .kernel = from[0], .stride = from[1], .dilation = from[2], .pad_begin = from[3], .pad_end = from[4]};
  }
  return link;
}

tv_dim tv_chain_link_output_size(tv_dims *dims, const tv_window_axis *axis, tv_dim input) {
  const int64_t extent = (axis->kernel - 1) * axis->dilation + 1;
  const tv_dim span =
      tv_dim_add(dims, input, tv_dim_of(axis->pad_begin + axis->pad_end - extent + axis->stride));
  return tv_dim_floor_divide(dims, span, tv_dim_of(axis->stride));
}

// Only the pass makes these nodes, from nodes that were checked. What it could not know are the input's
// sizes.
static tv_status infer_link(const tv_infer *infer, int index, tv_shape *shape) {
  const tv_chain_link link = tv_chain_link_at(infer->node, index);
  if (link.kind != TV_CHAIN_LINK_MAX_POOL) {
    const tv_shape *weights = tv_infer_shape(infer, TV_CHAIN_WEIGHTS + 2 * index);
    const tv_dim expected = weights->dims[link.kind == TV_CHAIN_LINK_DEPTHWISE ? 0 : 1];
    if (tv_dim_differ(shape->dims[1], expected)) {
      return tv_fail(TV_SHAPE_ERROR, "the input %s has %s channels, but weights of shape %s expect %s",
                     tv_shape_phrase(shape).text, tv_dim_phrase(shape->dims[1]).text,
                     tv_shape_phrase(weights).text, tv_dim_phrase(expected).text);
    }
    shape->dims[1] = weights->dims[0];
  }
  for (int axis = 0; axis < 2; axis++) {
    const tv_dim input = shape->dims[2 + axis];
    const tv_dim output = tv_chain_link_output_size(infer->dims, &link.axes[axis], input);
    if (tv_dim_is_known(output) && output.value < (tv_dim_is(input, 0) ? 0 : 1)) {
      return tv_fail(TV_SHAPE_ERROR,
                     "spatial axis %d has no output: its size is %s where a window has %lld taps", axis,
                     tv_dim_phrase(input).text, (long long)link.axes[axis].kernel);
    }
    shape->dims[2 + axis] = output;
  }
  return TV_OK;
}

static tv_status infer_chain(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, TV_CHAIN_DATA, 4, 4));
  TV_TRY(tv_infer_check_rank(infer, TV_CHAIN_GATE, 4, 4));
  TV_TRY(tv_infer_check_rank(infer, TV_CHAIN_RESIDUAL, 4, 4));
  tv_shape shape = *tv_infer_shape(infer, TV_CHAIN_DATA);
  if (!tv_shape_has_rank(&shape)) {
    return TV_OK;
  }
  for (int axis = 0; axis < 4; axis++) {
    TV_TRY(tv_infer_check_dim(infer, TV_CHAIN_GATE, axis, axis < 2 ? shape.dims[axis] : tv_dim_of(1)));
  }
  for (int link = 0; link < tv_chain_link_count(infer->node); link++) {
    TV_TRY(infer_link(infer, link, &shape));
  }
  for (int axis = 0; axis < 4; axis++) {
    TV_TRY(tv_infer_check_dim(infer, TV_CHAIN_RESIDUAL, axis, shape.dims[axis]));
  }
  *tv_infer_output_shape(infer, TV_CHAIN_RESULT) = shape;
  if (infer->output_count > TV_CHAIN_MEAN) {
    shape.dims[2] = shape.dims[3] = tv_dim_of(1);
    *tv_infer_output_shape(infer, TV_CHAIN_MEAN) = shape;
  }
  return TV_OK;
}

// clang-format off
#define NEEDED(name) TV_PORT(name, TV_FLOATS, 'T', 0)
#define OPTIONAL(name) TV_PORT(name, TV_FLOATS, 'T', TV_OPTIONAL)
#define LINK(number) OPTIONAL("W" #number), OPTIONAL("B" #number)
#define BYTES(name, flags) TV_PORT(name, TV_ONLY(TV_UINT8), 0, flags)
#define QUANTIZED_LINK(number)                                                \
  TV_PORT("W" #number, TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8), 0, TV_OPTIONAL), \
  TV_PORT("B" #number, TV_ONLY(TV_INT32), 0, TV_OPTIONAL)
#define LINKS {TV_REQUIRED("links", INTS)}, {TV_REQUIRED("numbers", FLOATS)}, {TV_REQUIRED("shortcut", INT)}
// clang-format on

static const tv_op ops[] = {
    {.name = "ConvChain",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Several convolutions and poolings in a row, run band by band inside the cache.",
     .flags = TV_OP_SPATIAL,
     .infer = infer_chain,
     .inputs = TV_PORTS(NEEDED("X"), OPTIONAL("Gate"), OPTIONAL("Residual"), LINK(1), LINK(2), LINK(3),
                        LINK(4), LINK(5)),
     .outputs = TV_PORTS(NEEDED("Y"), OPTIONAL("Mean")),
     .attributes = TV_ATTRIBUTES(LINKS)},
    {.name = "QuantizedConvChain",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Several convolutions and poolings of bytes in a row, run band by band inside the cache.",
     .flags = TV_OP_SPATIAL,
     .infer = infer_chain,
     .inputs = TV_PORTS(BYTES("X", 0), BYTES("Gate", TV_OPTIONAL), BYTES("Residual", TV_OPTIONAL),
                        QUANTIZED_LINK(1), QUANTIZED_LINK(2), QUANTIZED_LINK(3), QUANTIZED_LINK(4),
                        QUANTIZED_LINK(5),
                        TV_PORT("Parameters", TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8), 0,
                                TV_OPTIONAL | TV_VARIADIC)),
     .outputs = TV_PORTS(BYTES("Y", 0)),
     .attributes = TV_ATTRIBUTES(LINKS, {TV_REQUIRED("positions", INTS)}, {TV_REQUIRED("sums", FLOATS)})},
};

TV_DEFINE_OPS(conv_chain, ops);
