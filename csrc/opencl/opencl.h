// The OpenCL backend, as the rest of the engine sees it.
#pragma once

#include "backend/backend.h"

typedef struct tv_opencl_info {
  tv_phrase name;
  tv_phrase platform;
  tv_phrase driver;
  const char *kind;  // "gpu", "accelerator" or "cpu".
  uint64_t memory_bytes;
  bool computes_half;
} tv_opencl_info;

typedef struct tv_opencl_source {
  const char *text;
  const char *entry;
} tv_opencl_source;

// The functions of a user's kernel whose context is a tv_opencl_source.
extern const tv_kernel tv_opencl_custom_kernel;

// The devices, GPUs first. Having none is an error that says why.
TV_MUST_USE tv_status tv_opencl_count(int *out_count);
const tv_opencl_info *tv_opencl_describe(int index);  // Below the count.

// A device's backend lasts as long as the process. With `tune`, tilings are timed unless that was done
// before.
TV_MUST_USE tv_status tv_opencl_open(int index, bool tune, const tv_backend **out_backend);
