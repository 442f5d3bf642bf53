// What the axes of a graph's input or constant mean, as its author declared it. Not a memory layout.
#pragma once

#include <stdbool.h>

typedef enum tv_axis_labels {
  TV_AXES_ND,
  TV_AXES_NCHW,
  TV_AXES_NHWC,
  TV_AXES_HWCN,
  TV_AXES_CHWN,
  TV_AXES_NDHWC,
  TV_AXES_NCDHW,
  TV_AXES_DHWCN,
  TV_AXES_DHWNC,
  TV_AXES_COUNT,
} tv_axis_labels;

const char *tv_axis_labels_name(tv_axis_labels format);
bool tv_axis_labels_from_name(const char *name, tv_axis_labels *out_format);
