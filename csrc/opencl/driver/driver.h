// This folder talks to the OpenCL driver, which it loads at run time (api.h). It opens devices, holds their
// memory (buffer.h), and builds programs (program.h), which it keeps on disk (cache.h). Start with device.h.
//
// This file lists the devices that are present.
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

// The devices, GPUs first. Having none is an error that says why.
TV_MUST_USE tv_status tv_opencl_count(int *out_count);
const tv_opencl_info *tv_opencl_describe(int index);  // Below the count.
