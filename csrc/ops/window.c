#include "ops/window.h"

#include <inttypes.h>

#include "base/checked.h"

// Keeps the product of any two of a window's numbers within 64 bits.
#define MAX_WINDOW_NUMBER INT32_MAX

typedef enum padding { PADDING_EXPLICIT, PADDING_SAME_UPPER, PADDING_SAME_LOWER } padding;

// What the node says, before any input size is known. Kernel sizes may be symbolic, as weights' shapes may.
typedef struct window_spec {
  int rank;
  bool transposed;
  bool ceil_mode;
  padding padding;
  tv_dim kernel[TV_MAX_SPATIAL_RANK];
  int64_t strides[TV_MAX_SPATIAL_RANK];
  int64_t dilations[TV_MAX_SPATIAL_RANK];
  int64_t pads[2 * TV_MAX_SPATIAL_RANK];
  int64_t output_padding[TV_MAX_SPATIAL_RANK];
  const int64_t *output_shape;  // NULL if not given.
} window_spec;

static tv_status check_list(const char *name, tv_ints list, int count, int64_t lowest) {
  if (list.count != count) {
    return tv_fail(TV_SHAPE_ERROR, "%s has %" PRId64 " values, but the input's spatial axes need %d", name,
                   list.count, count);
  }
  for (int i = 0; i < count; i++) {
    if (list.items[i] < lowest || list.items[i] > MAX_WINDOW_NUMBER) {
      return tv_fail(TV_MODEL_ERROR, "%s has the value %" PRId64 ", which is outside [%" PRId64 ", %d]", name,
                     list.items[i], lowest, MAX_WINDOW_NUMBER);
    }
  }
  return TV_OK;
}

// Each list's default is also the lowest value that it may hold.
static tv_status read_list(const tv_node *node, const char *name, int count, int64_t fallback,
                           int64_t *out_values) {
  const tv_ints list = tv_node_ints(node, name);
  if (list.count > 0) {
    TV_TRY(check_list(name, list, count, fallback));
  }
  for (int i = 0; i < count; i++) {
    out_values[i] = list.count > 0 ? list.items[i] : fallback;
  }
  return TV_OK;
}

static tv_status read_kernel(const tv_node *node, const tv_shape *weights, window_spec *spec) {
  const tv_ints given = tv_node_ints(node, "kernel_shape");
  if (given.count > 0 || !weights) {
    TV_TRY(check_list("kernel_shape", given, spec->rank, 1));
  }
  int64_t volume = 1;
  for (int i = 0; i < spec->rank; i++) {
    tv_dim size = weights ? tv_shape_dim(weights, 2 + i) : tv_dim_unknown();
    if (given.count > 0 && !tv_dim_merge(tv_dim_of(given.items[i]), size, &size)) {
      return tv_fail(TV_SHAPE_ERROR, "kernel_shape has %" PRId64 " on axis %d, but the weights are %s",
                     given.items[i], i, tv_shape_phrase(weights).text);
    }
    if (tv_dim_is_known(size) &&
        (size.value < 1 || size.value > MAX_WINDOW_NUMBER / spec->dilations[i] ||
         !tv_checked_multiply(volume, size.value, &volume) || volume > TV_MAX_ELEMENTS)) {
      return tv_fail(TV_SHAPE_ERROR, "a window of %" PRId64 " taps, %" PRId64 " apart, is empty or too large",
                     size.value, spec->dilations[i]);
    }
    spec->kernel[i] = size;
  }
  return TV_OK;
}

static tv_status read_output_shape(const tv_node *node, window_spec *spec) {
  tv_ints list = tv_node_ints(node, "output_shape");
  if (list.count == spec->rank + 2) {  // Some exporters write N and C too.
    list = (tv_ints){list.items + 2, spec->rank};
  }
  if (list.count > 0) {
    TV_TRY(check_list("output_shape", list, spec->rank, 0));
    spec->output_shape = list.items;
  }
  return TV_OK;
}

static tv_status read_spec(const tv_node *node, int rank, const tv_shape *weights, bool transposed,
                           window_spec *spec) {
  if (rank < 3 || rank > TV_MAX_RANK) {
    return tv_fail(TV_SHAPE_ERROR, "the input has rank %d, but needs a batch, a channel and a spatial axis",
                   rank);
  }
  if (weights && tv_shape_has_rank(weights) && weights->rank != rank) {
    return tv_fail(TV_SHAPE_ERROR, "the weights are %s, but the input has rank %d",
                   tv_shape_phrase(weights).text, rank);
  }
  *spec = (window_spec){.rank = rank - 2, .transposed = transposed};
  spec->ceil_mode = tv_node_int(node, "ceil_mode") != 0;
  TV_TRY(read_list(node, "strides", spec->rank, 1, spec->strides));
  TV_TRY(read_list(node, "dilations", spec->rank, 1, spec->dilations));
  TV_TRY(read_list(node, "output_padding", spec->rank, 0, spec->output_padding));
  if (tv_node_text_is(node, "auto_pad", "SAME_UPPER")) {
    spec->padding = PADDING_SAME_UPPER;
  } else if (tv_node_text_is(node, "auto_pad", "SAME_LOWER")) {
    spec->padding = PADDING_SAME_LOWER;
  } else if (!tv_node_text_is(node, "auto_pad", "VALID")) {
    TV_TRY(read_list(node, "pads", 2 * spec->rank, 0, spec->pads));
  }
  TV_TRY(read_kernel(node, weights, spec));
  return transposed ? read_output_shape(node, spec) : TV_OK;
}

// How many inputs a window spans.
static tv_dim extent_of(tv_dims *dims, const window_spec *spec, int axis) {
  const int64_t dilation = spec->dilations[axis];
  return tv_dim_add(dims, tv_dim_multiply(dims, spec->kernel[axis], tv_dim_of(dilation)),
                    tv_dim_of(1 - dilation));
}

static tv_dim forward_size(tv_dims *dims, const window_spec *spec, int axis, tv_dim input) {
  const int64_t stride = spec->strides[axis];
  if (spec->padding != PADDING_EXPLICIT) {
    return tv_dim_ceil_divide(dims, input, tv_dim_of(stride));
  }
  // The last place where a window may start, relative to the input's end.
  tv_dim last = tv_dim_subtract(dims, tv_dim_of(spec->pads[spec->rank + axis]), extent_of(dims, spec, axis));
  if (spec->ceil_mode) {  // Rounding up never adds a window that starts in the padding.
    last = tv_dim_min(dims, tv_dim_add(dims, last, tv_dim_of(stride - 1)), tv_dim_of(-1));
  }
  const tv_dim span = tv_dim_add(dims, tv_dim_add(dims, input, last), tv_dim_of(spec->pads[axis] + stride));
  return tv_dim_floor_divide(dims, span, tv_dim_of(stride));
}

static tv_dim transposed_size(tv_dims *dims, const window_spec *spec, int axis, tv_dim input) {
  if (spec->output_shape) {
    return tv_dim_of(spec->output_shape[axis]);
  }
  const tv_dim spread = tv_dim_multiply(dims, input, tv_dim_of(spec->strides[axis]));
  if (spec->padding != PADDING_EXPLICIT) {
    return spread;
  }
  const int64_t cut = spec->strides[axis] + spec->pads[axis] + spec->pads[spec->rank + axis];
  return tv_dim_add(dims, tv_dim_add(dims, spread, extent_of(dims, spec, axis)),
                    tv_dim_of(spec->output_padding[axis] - cut));
}

static tv_status output_size(tv_dims *dims, const window_spec *spec, int axis, tv_dim input,
                             tv_dim *out_size) {
  if (tv_dim_is_known(input) &&
      input.value > TV_MAX_ELEMENTS / (spec->transposed ? spec->strides[axis] : 1)) {
    return tv_fail(TV_LIMIT_ERROR, "%" PRId64 " inputs at a stride of %" PRId64 " make too large an output",
                   input.value, spec->strides[axis]);
  }
  *out_size = (spec->transposed ? transposed_size : forward_size)(dims, spec, axis, input);
  if (tv_dim_is_known(*out_size) && out_size->value < (tv_dim_is(input, 0) ? 0 : 1)) {
    return tv_fail(
        TV_SHAPE_ERROR,
        "spatial axis %d has no output: its size is %s, the window spans %s, and the pads are %" PRId64
        " and %" PRId64,
        axis, tv_dim_phrase(input).text, tv_dim_phrase(extent_of(dims, spec, axis)).text, spec->pads[axis],
        spec->pads[spec->rank + axis]);
  }
  return TV_OK;
}

tv_status tv_window_infer(const tv_infer *infer, const tv_shape *weights, bool transposed, tv_dim channels,
                          tv_shape *out_shape) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  const int64_t kernel_rank = tv_node_ints(infer->node, "kernel_shape").count;
  int rank = input->rank;
  if (rank == TV_UNKNOWN_RANK && weights) {
    rank = weights->rank;
  }
  if (rank == TV_UNKNOWN_RANK && kernel_rank > 0 && kernel_rank <= TV_MAX_SPATIAL_RANK) {
    rank = (int)kernel_rank + 2;
  }
  if (rank == TV_UNKNOWN_RANK) {
    out_shape->rank = TV_UNKNOWN_RANK;
    return TV_OK;
  }
  window_spec spec = {0};
  TV_TRY(read_spec(infer->node, rank, weights, transposed, &spec));
  out_shape->rank = rank;
  out_shape->dims[0] = tv_shape_dim(input, 0);
  out_shape->dims[1] = channels;
  for (int axis = 0; axis < spec.rank; axis++) {
    TV_TRY(output_size(infer->dims, &spec, axis, tv_shape_dim(input, 2 + axis), &out_shape->dims[2 + axis]));
  }
  return TV_OK;
}

static void settle_pads(const window_spec *spec, int index, tv_window_axis *axis) {
  const int64_t extent = (axis->kernel - 1) * axis->dilation + 1;
  const int64_t starts = spec->transposed ? axis->input : axis->output;
  const int64_t covered = spec->transposed ? axis->output : axis->input;
  const int64_t excess = (starts - 1) * axis->stride + extent - covered;
  if (spec->padding != PADDING_EXPLICIT || spec->output_shape) {
    const int64_t total = tv_max(excess + spec->output_padding[index], 0);
    axis->pad_begin = spec->padding == PADDING_SAME_UPPER ? total / 2 : total - total / 2;
    axis->pad_end = total - axis->pad_begin;
  } else {
    axis->pad_begin = spec->pads[index];
    axis->pad_end = spec->pads[spec->rank + index];
  }
  if (spec->transposed) {
    axis->pad_end = excess - axis->pad_begin;
  }
}

tv_status tv_window_resolve(const tv_node *node, const tv_tensor *input, const tv_tensor *weights,
                            bool transposed, tv_window *out_window) {
  tv_shape weights_shape;
  if (weights) {
    tv_shape_set_known(&weights_shape, weights->rank, weights->dims);
  }
  window_spec spec = {0};
  TV_TRY(read_spec(node, input->rank, weights ? &weights_shape : NULL, transposed, &spec));
  out_window->rank = spec.rank;
  for (int i = 0; i < spec.rank; i++) {
    tv_dim output = tv_dim_unknown();
    TV_TRY(output_size(NULL, &spec, i, tv_dim_of(input->dims[2 + i]), &output));
    out_window->axes[i] = (tv_window_axis){.input = input->dims[2 + i],
                                           .output = output.value,
                                           .kernel = spec.kernel[i].value,
                                           .stride = spec.strides[i],
                                           .dilation = spec.dilations[i]};
    settle_pads(&spec, i, &out_window->axes[i]);
  }
  return TV_OK;
}

tv_window_taps tv_window_taps_at(const tv_window_axis *axis, int64_t output) {
  const int64_t start = output * axis->stride - axis->pad_begin;
  const int64_t first = start < 0 ? tv_divide_up(-start, axis->dilation) : 0;
  const int64_t end = tv_min(axis->kernel, tv_divide_up(tv_max(axis->input - start, 0), axis->dilation));
  if (first >= end) {
    return (tv_window_taps){0, 0, 0};
  }
  return (tv_window_taps){first, end - first, start + first * axis->dilation};
}
