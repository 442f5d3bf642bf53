// What the axes of a graph's input or constant mean, as its author declared it. Not a memory layout.
#pragma once

#include <stdbool.h>

typedef enum tv_format {
  TV_FORMAT_ND,
  TV_FORMAT_NCHW,
  TV_FORMAT_NHWC,
  TV_FORMAT_HWCN,
  TV_FORMAT_CHWN,
  TV_FORMAT_NDHWC,
  TV_FORMAT_NCDHW,
  TV_FORMAT_DHWCN,
  TV_FORMAT_DHWNC,
  TV_FORMAT_COUNT,
} tv_format;

const char *tv_format_name(tv_format format);
bool tv_format_from_name(const char *name, tv_format *out_format);
