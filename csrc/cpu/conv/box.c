#include "cpu/conv/box.h"

#include <string.h>

#include "cpu/conv/conv_int8.h"
#include "cpu/gemm/rounded.h"
#include "cpu/micro/narrow.h"

enum { LAST = TV_BOX_AXES - 1, FEW_CHANNELS = 32 };

static int64_t covered_extent(const tv_conv_axis *axis, int64_t outputs) {
  return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

static int64_t staged_extent(const tv_box_layout *layout, int axis, int64_t outputs) {
  return layout->gathered[axis] ? outputs * layout->axes[axis].kernel
                                : covered_extent(&layout->axes[axis], outputs);
}

// Chooses a box of at most `pixels`, in equal pieces of the axis that it cuts.
static void cut_box(tv_box_layout *layout, int64_t pixels) {
  layout->box_pixels = 1;
  for (int axis = LAST; axis >= 0; axis--) {
    const int64_t outputs = layout->axes[axis].output;
    layout->box[axis] = tv_divide_up(outputs, tv_divide_up(outputs, tv_max(pixels, 1)));
    layout->box_pixels *= layout->box[axis];
    pixels = layout->box[axis] == outputs ? pixels / outputs : 0;
  }
}

static void find_runs(tv_box_layout *layout, const tv_conv *whole, const tv_conv_region *region) {
  int64_t length = layout->unit;
  bool joins = true;
  layout->run_count = 1;
  for (int axis = LAST; axis >= 0; axis--) {
    const int64_t wanted = layout->axes[axis].kernel;
    const int64_t kernel = axis > 0 ? whole->axes[axis - 1].kernel : wanted;
    const bool continues = kernel > 0 && layout->tap_steps[axis] == length && layout->rounding == NULL;
    joins &= kernel == wanted && (kernel == 1 || continues);
    layout->runs[axis] = joins ? 1 : kernel;
    layout->wanted_runs[axis] =
        axis > 0 && !joins ? region->taps[axis - 1] : (tv_span){0, layout->runs[axis]};
    layout->run_count *= layout->runs[axis];
    length *= joins ? kernel : 1;
  }
}

static tv_box_layout describe_source(const tv_convolver *convolver, const tv_conv *conv) {
  tv_box_layout layout = {
      .micro = convolver->micro,
      .axes = {TV_CONV_UNIT_AXIS},
      .source_dtype = tv_is_narrow(conv->dtype) ? conv->dtype : TV_FLOAT32,
      .staged_dtype = tv_conv_rounds_windows(conv) ? TV_FLOAT32 : convolver->gemm_kernel->a,
      .rounding = tv_conv_rounds_pixels(conv) ? &convolver->strips : NULL,
      .unit = conv->channels.inputs};
  memcpy(&layout.axes[TV_BOX_PLANES + 1], conv->axes, sizeof conv->axes);
  if (convolver->filter.variant) {
    layout.axes[TV_BOX_PLANES].input = layout.axes[TV_BOX_PLANES].kernel = conv->channels.inputs;
    layout.axes[TV_BOX_PLANES].x_stride = conv->x_channel_stride;
    layout.unit = 1;
  }
  bool reads = layout.unit > 0;
  // A window over planes would read many short streams, which the processor does not foresee.
  layout.staged = layout.source_dtype != layout.staged_dtype || convolver->filter.variant;
  for (int axis = 0; axis < TV_BOX_AXES; axis++) {
    const tv_conv_axis *a = &layout.axes[axis];
    layout.staged |= a->pad > 0 || covered_extent(a, a->output) - a->pad > a->input;
    reads &= a->kernel > 0;
  }
  layout.staged &= reads;
  layout.all_groups = layout.staged && conv->x_channel_stride == 1 && conv->encoding.block == 0 &&
                      layout.unit <= FEW_CHANNELS * convolver->gemm_kernel->step;
  return layout;
}

tv_box_layout tv_box_lay_out(const tv_convolver *convolver, const tv_conv_region *region, int64_t pixels) {
  tv_box_layout layout = describe_source(convolver, &region->conv);
  cut_box(&layout, pixels);
  int64_t count = layout.rounding != NULL
                      ? tv_rounded_row_bytes(layout.rounding)
                      : layout.unit * (layout.all_groups ? region->conv.channels.groups : 1);
  for (int axis = LAST; axis >= 0; axis--) {
    const tv_conv_axis *a = &layout.axes[axis];
    const bool gathered = layout.staged && layout.box[axis] * a->kernel < covered_extent(a, layout.box[axis]);
    const int64_t stride = layout.staged ? count : a->x_stride;
    layout.gathered[axis] = gathered;
    layout.staged_strides[axis] = stride;
    layout.pixel_steps[axis] = stride * (gathered ? a->kernel : a->stride);
    layout.tap_steps[axis] = stride * (gathered ? 1 : a->dilation);
    count *= layout.staged ? staged_extent(&layout, axis, layout.box[axis]) : 0;
  }
  layout.staged_count = count;
  find_runs(&layout, &convolver->conv, region);
  return layout;
}

int64_t tv_box_count(const tv_box_layout *layout) {
  int64_t count = 1;
  for (int axis = 0; axis < TV_BOX_AXES; axis++) {
    count *= tv_divide_up(layout->axes[axis].output, layout->box[axis]);
  }
  return count;
}

tv_box tv_box_find(const tv_box_layout *layout, int64_t index) {
  tv_box box = {.pixels = 1};
  for (int axis = LAST; axis >= 0; axis--) {
    const int64_t pieces = tv_divide_up(layout->axes[axis].output, layout->box[axis]);
    box.first[axis] = index % pieces * layout->box[axis];
    box.size[axis] = tv_min(layout->box[axis], layout->axes[axis].output - box.first[axis]);
    box.pixels *= box.size[axis];
    index /= pieces;
  }
  return box;
}

int64_t *tv_box_list_offsets(const int64_t sizes[TV_BOX_AXES], const int64_t steps[TV_BOX_AXES],
                             int64_t *offsets) {
  int64_t count = sizes[LAST];
  for (int64_t i = 0, step = steps[LAST]; i < count; i++) {
    offsets[i] = i * step;
  }
  for (int axis = LAST - 1; axis >= 0; axis--) {
    const int64_t end = count * sizes[axis];
    for (int64_t i = count, step = steps[axis]; i < end; i++) {
      offsets[i] = offsets[i - count] + step;
    }
    count = end;
  }
  return offsets;
}

int64_t *tv_box_list_runs(const tv_box_layout *layout, int64_t *offsets) {
  int64_t count = 1;
  offsets[0] = 0;
  for (int axis = LAST; axis >= 0; axis--) {
    const tv_span wanted = layout->wanted_runs[axis];
    // Backwards, because the first tap's offsets replace those that the others are made from.
    for (int64_t tap = layout->runs[axis] - 1; tap >= 0; tap--) {
      for (int64_t i = 0; i < count; i++) {
        const bool skipped = tap < wanted.first || tap >= wanted.end || offsets[i] == TV_GEMM_SKIP;
        offsets[tap * count + i] =
            skipped ? TV_GEMM_SKIP : offsets[i] + (tap - wanted.first) * layout->tap_steps[axis];
      }
    }
    count *= layout->runs[axis];
  }
  return offsets;
}

// So many positions of the last axis, which are `apart` in the source. Only rounding can leave gaps out.
static void fetch(const tv_box_layout *layout, const void *source, int64_t offset, int64_t positions,
                  int64_t apart, void *target) {
  const int64_t count = positions * layout->staged_strides[LAST];
  source = tv_conv_advance(source, offset, layout->source_dtype);
  if (layout->rounding != NULL) {
    tv_gemm_round(layout->rounding, (tv_rows){layout->source_dtype, source, {apart, NULL}}, positions, target,
                  NULL);
  } else if (layout->source_dtype != layout->staged_dtype) {
    layout->micro->narrow->widen(layout->source_dtype, source, target, count);
  } else {
    memcpy(target, source, (size_t)(count * tv_conv_element_bytes(layout->staged_dtype)));
  }
}

// If a staged line can be fetched at once, how many positions of the input lie from each of its own to the
// next. Otherwise 0.
static int64_t line_step(const tv_box_layout *layout) {
  const tv_conv_axis *a = &layout->axes[LAST];
  if (layout->gathered[LAST]) {
    return layout->rounding != NULL && a->kernel == 1 ? a->stride : 0;
  }
  return layout->rounding != NULL || a->x_stride == layout->staged_strides[LAST];
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis.
static void stage(const tv_box_layout *layout, const tv_box *box, int axis, const void *source,
                  char *target) {
  const tv_conv_axis *a = &layout->axes[axis];
  const int64_t bytes = layout->staged_strides[axis] * tv_conv_element_bytes(layout->staged_dtype);
  const int64_t extent = staged_extent(layout, axis, box->size[axis]);
  const int64_t start = box->first[axis] * a->stride - a->pad;
  const int64_t step = axis == LAST ? line_step(layout) : 0;
  if (step > 0) {
    const int64_t first = tv_min(tv_divide_up(tv_max(-start, 0), step), extent);
    const int64_t end = tv_clamp(tv_divide_up(tv_max(a->input - start, 0), step), first, extent);
    memset(target, 0, (size_t)(first * bytes));
    if (first < end) {
      fetch(layout, source, (start + first * step) * a->x_stride, end - first, step * a->x_stride,
            target + first * bytes);
    }
    memset(target + end * bytes, 0, (size_t)((extent - end) * bytes));
    return;
  }
  for (int64_t i = 0; i < extent; i++, target += bytes) {
    const int64_t position =
        start + (layout->gathered[axis] ? i / a->kernel * a->stride + i % a->kernel * a->dilation : i);
    if (position < 0 || position >= a->input) {
      memset(target, 0, (size_t)bytes);
    } else if (axis == LAST) {
      fetch(layout, source, position * a->x_stride, 1, 0, target);
    } else {
      stage(layout, box, axis + 1, tv_conv_advance(source, position * a->x_stride, layout->source_dtype),
            target);
    }
  }
}

void tv_box_stage(const tv_box_layout *layout, const tv_box *box, const void *source, void *target) {
  stage(layout, box, 0, source, target);
}
