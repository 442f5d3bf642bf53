#include "tensor/axis_labels.h"

#include <string.h>

static const char *const names[TV_FORMAT_COUNT] = {
    [TV_FORMAT_ND] = "ND",       [TV_FORMAT_NCHW] = "NCHW",   [TV_FORMAT_NHWC] = "NHWC",
    [TV_FORMAT_HWCN] = "HWCN",   [TV_FORMAT_CHWN] = "CHWN",   [TV_FORMAT_NDHWC] = "NDHWC",
    [TV_FORMAT_NCDHW] = "NCDHW", [TV_FORMAT_DHWCN] = "DHWCN", [TV_FORMAT_DHWNC] = "DHWNC",
};

const char *tv_format_name(tv_format format) {
  return names[format];
}

bool tv_format_from_name(const char *name, tv_format *out_format) {
  for (tv_format format = TV_FORMAT_ND; format < TV_FORMAT_COUNT; format++) {
    if (strcmp(name, names[format]) == 0) {
      *out_format = format;
      return true;
    }
  }
  return false;
}
