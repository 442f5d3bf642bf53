// Fourier transforms, and the windows and filters that go with them. The last axis of a signal holds the real
// part and, if it has two items, the imaginary part.
#include "ops/signal.h"

#include "ops/movement.h"
#include "ops/registry.h"

static tv_status check_scalars(const tv_infer *infer, int first, int end) {
  for (int input = first; input < end; input++) {
    TV_TRY(tv_infer_check_scalar(infer, input));
  }
  return TV_OK;
}

static tv_status check_count(const char *name, tv_dim count, int64_t least) {
  if (tv_dim_upper_bound(count) < least || tv_dim_lower_bound(count) > TV_MAX_ELEMENTS) {
    return tv_fail(TV_SHAPE_ERROR, "%s is %s, but must be from %d to 2^48", name, tv_dim_phrase(count).text,
                   (int)least);
  }
  return TV_OK;
}

static tv_status check_parts(const tv_shape *signal) {
  const tv_dim parts = tv_shape_dim(signal, -1);
  if (tv_dim_is_known(parts) && parts.value != 1 && parts.value != 2) {
    return tv_fail(TV_SHAPE_ERROR,
                   "the signal has shape %s, but its last axis must be 1 (real) or 2 (complex)",
                   tv_shape_phrase(signal).text);
  }
  return TV_OK;
}

static tv_dim one_side(tv_dims *dims, tv_dim length) {
  return tv_dim_add(dims, tv_dim_floor_divide(dims, length, tv_dim_of(2)), tv_dim_of(1));
}

static bool restores_real_signal(const tv_node *node) {
  return tv_node_int(node, "inverse") && tv_node_int(node, "onesided");
}

tv_dim tv_dft_axis(const tv_infer *infer) {
  const tv_attribute *attribute = tv_node_attribute(infer->node, "axis");
  const tv_fact *given = tv_infer_input(infer, 2);
  return given ? tv_fact_element(given, 0) : tv_dim_of(attribute ? attribute->integer : -2);
}

tv_dim tv_dft_length(const tv_infer *infer, int axis) {
  if (tv_infer_input(infer, 1)) {
    return tv_fact_element(infer->inputs[1], 0);
  }
  const tv_dim size = tv_infer_shape(infer, 0)->dims[axis];
  return restores_real_signal(infer->node)
             ? tv_dim_multiply(infer->dims, tv_dim_subtract(infer->dims, size, tv_dim_of(1)), tv_dim_of(2))
             : size;
}

static tv_status infer_dft(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  TV_TRY(check_scalars(infer, 1, 3));
  TV_TRY(check_parts(input));
  const tv_dim given_axis = tv_dft_axis(infer);
  if (!tv_shape_has_rank(input) || !tv_dim_is_known(given_axis)) {
    return tv_shape_set_unknown(output, input->rank);
  }
  int axis = 0;
  TV_TRY(tv_axis_normalize(given_axis.value, input->rank, &axis));
  if (axis == input->rank - 1) {
    return tv_fail(TV_SHAPE_ERROR,
                   "cannot transform the last axis, which holds the real and imaginary parts");
  }
  const tv_dim length = tv_dft_length(infer, axis);
  TV_TRY(check_count("the transform's length", length, 1));
  const bool real = restores_real_signal(infer->node);
  *output = *input;
  output->dims[axis] = tv_node_int(infer->node, "onesided") && !real ? one_side(infer->dims, length) : length;
  output->dims[input->rank - 1] = tv_dim_of(real ? 1 : 2);
  return TV_OK;
}

tv_dim tv_stft_frame_length(const tv_infer *infer) {
  if (tv_infer_input(infer, 3)) {
    return tv_fact_element(infer->inputs[3], 0);
  }
  return tv_infer_input(infer, 2) ? tv_shape_dim(tv_infer_shape(infer, 2), 0)
                                  : tv_shape_dim(tv_infer_shape(infer, 0), 1);
}

static tv_status infer_stft(tv_infer *infer) {
  tv_dims *dims = infer->dims;
  const tv_shape *signal = tv_infer_shape(infer, 0);
  // PyTorch exports a real signal without the last axis.
  TV_TRY(tv_infer_check_rank(infer, 0, 2, 3));
  TV_TRY(signal->rank == 3 ? check_parts(signal) : TV_OK);
  TV_TRY(tv_infer_check_scalar(infer, 1));
  TV_TRY(tv_infer_check_rank(infer, 2, 1, 1));
  TV_TRY(tv_infer_check_scalar(infer, 3));
  const tv_dim step = tv_fact_element(infer->inputs[1], 0);
  const tv_dim length = tv_stft_frame_length(infer);
  TV_TRY(check_count("frame_step", step, 1));
  TV_TRY(check_count("the frame's length", length, 1));
  TV_TRY(tv_infer_check_dim(infer, 2, 0, length));
  const tv_dim slack = tv_dim_subtract(dims, tv_shape_dim(signal, 1), length);
  if (tv_dim_upper_bound(slack) < 0) {
    return tv_fail(TV_SHAPE_ERROR, "a signal of shape %s is shorter than one frame of %s",
                   tv_shape_phrase(signal).text, tv_dim_phrase(length).text);
  }
  const tv_dim frames = tv_dim_add(dims, tv_dim_floor_divide(dims, slack, step), tv_dim_of(1));
  const tv_dim bins = tv_node_int(infer->node, "onesided") ? one_side(dims, length) : length;
  *tv_infer_output_shape(infer, 0) = (tv_shape){4, {tv_shape_dim(signal, 0), frames, bins, tv_dim_of(2)}};
  return TV_OK;
}

static tv_status infer_window(tv_infer *infer) {
  TV_TRY(tv_infer_check_scalar(infer, 0));
  const tv_dim size = tv_fact_element(infer->inputs[0], 0);
  TV_TRY(check_count("size", size, 0));
  *tv_infer_output_shape(infer, 0) = (tv_shape){1, {size}};
  return tv_infer_dtype_attribute(infer, "output_datatype", TV_FLOAT32);
}

static tv_status infer_mel_weights(tv_infer *infer) {
  TV_TRY(check_scalars(infer, 0, infer->input_count));
  const tv_dim bands = tv_fact_element(infer->inputs[0], 0);
  const tv_dim length = tv_fact_element(infer->inputs[1], 0);
  TV_TRY(check_count("num_mel_bins", bands, 0));
  TV_TRY(check_count("dft_length", length, 1));
  *tv_infer_output_shape(infer, 0) = (tv_shape){2, {one_side(infer->dims, length), bands}};
  return tv_infer_dtype_attribute(infer, "output_datatype", TV_FLOAT32);
}

#define SIGNAL(name, flags) TV_PORT(name, TV_FLOATS, 'T', flags)
#define COUNT(name, flags) TV_PORT(name, TV_INDICES, 'I', TV_SHAPING | (flags))
#define WINDOW(...)                                                                                 \
  .inputs = TV_PORTS(COUNT("size", 0)), .outputs = TV_PORTS(TV_PORT("output", TV_NUMBERS, 'U', 0)), \
  .attributes =                                                                                     \
      TV_ATTRIBUTES({TV_INT("output_datatype", TV_FLOAT32)}, {TV_INT("periodic", 1)}, __VA_ARGS__), \
  .infer = infer_window
#define NO_COEFFICIENTS {.required = false}

static const char dft_summary[] = "Takes the discrete Fourier transform along an axis, or its inverse.";
static const char hamming_summary[] = "Makes a Hamming window.";

static const tv_op ops[] = {
    {.name = "DFT",
     .since = 17,
     .summary = dft_summary,
     .inputs = TV_PORTS(SIGNAL("input", 0), COUNT("dft_length", TV_OPTIONAL)),
     .outputs = TV_PORTS(SIGNAL("output", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 1)}, {TV_INT("inverse", 0)}, {TV_INT("onesided", 0)}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_dft},
    {.name = "DFT",
     .since = 20,
     .summary = dft_summary,
     .inputs = TV_PORTS(SIGNAL("input", 0), COUNT("dft_length", TV_OPTIONAL),
                        TV_PORT("axis", TV_ONLY(TV_INT64), 0, TV_SHAPING | TV_OPTIONAL)),
     .outputs = TV_PORTS(SIGNAL("output", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("inverse", 0)}, {TV_INT("onesided", 0)}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_dft},
    {.name = "STFT",
     .since = 17,
     .summary = "Takes the Fourier transform of each frame of a signal.",
     .inputs = TV_PORTS(SIGNAL("signal", 0), COUNT("frame_step", 0), SIGNAL("window", TV_OPTIONAL),
                        COUNT("frame_length", TV_OPTIONAL)),
     .outputs = TV_PORTS(SIGNAL("output", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("onesided", 1)}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_stft},
    {.name = "HannWindow", .since = 17, .summary = "Makes a Hann window.", WINDOW(NO_COEFFICIENTS)},
    {.name = "BlackmanWindow", .since = 17, .summary = "Makes a Blackman window.", WINDOW(NO_COEFFICIENTS)},
    {.name = "HammingWindow", .since = 17, .summary = hamming_summary, WINDOW(NO_COEFFICIENTS)},
    {.name = "HammingWindow",
     .since = 29,
     .summary = hamming_summary,
     WINDOW({TV_FLOAT("alpha", 0.54F)}, {TV_FLOAT("beta", 0.46F)})},
    {.name = "MelWeightMatrix",
     .since = 17,
     .summary = "Makes the matrix that turns a spectrum into bands on the mel scale.",
     .inputs = TV_PORTS(COUNT("num_mel_bins", 0), COUNT("dft_length", 0),
                        TV_PORT("sample_rate", TV_INDICES, 'I', 0), SIGNAL("lower_edge_hertz", 0),
                        SIGNAL("upper_edge_hertz", 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_NUMBERS, 'U', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("output_datatype", TV_FLOAT32)}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_mel_weights},
};

TV_DEFINE_OPS(signal, ops);
