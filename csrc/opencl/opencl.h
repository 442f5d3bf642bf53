// This folder is the OpenCL backend. driver/ talks to the device, kernels/ computes the operators, and
// custom.c runs users' kernels. Start with backend.c, which says what nodes a device takes. This file is all
// that the rest of the engine sees.
#pragma once

#include "backend/backend.h"
#include "opencl/driver/driver.h"

typedef struct tv_opencl_source {
  const char *text;
  const char *entry;
} tv_opencl_source;

// The functions of a user's kernel whose context is a tv_opencl_source.
extern const tv_kernel tv_opencl_custom_kernel;

// A device's backend lasts as long as the process. With `tune`, tilings are timed unless that was done
// before.
TV_MUST_USE tv_status tv_opencl_open(int index, bool tune, const tv_backend **out_backend);
