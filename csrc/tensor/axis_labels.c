#include "tensor/axis_labels.h"

#include <string.h>

static const char *const names[TV_AXES_COUNT] = {
    [TV_AXES_ND] = "ND",       [TV_AXES_NCHW] = "NCHW",   [TV_AXES_NHWC] = "NHWC",
    [TV_AXES_HWCN] = "HWCN",   [TV_AXES_CHWN] = "CHWN",   [TV_AXES_NDHWC] = "NDHWC",
    [TV_AXES_NCDHW] = "NCDHW", [TV_AXES_DHWCN] = "DHWCN", [TV_AXES_DHWNC] = "DHWNC",
};

const char *tv_axis_labels_name(tv_axis_labels format) {
  return names[format];
}

bool tv_axis_labels_from_name(const char *name, tv_axis_labels *out_format) {
  for (tv_axis_labels format = TV_AXES_ND; format < TV_AXES_COUNT; format++) {
    if (strcmp(name, names[format]) == 0) {
      *out_format = format;
      return true;
    }
  }
  return false;
}
