// Building kernels and launching them.
//
// A program is the prelude, some definitions and one source file, and has one kernel, called `run`. Sizes and
// strides are arguments, never definitions, so a new input size builds nothing. No text from a model gets in.
//
// `run` takes a struct from kernels/arguments.h by value, and then a buffer and an offset for each operand.
#pragma once

#include "opencl/driver/buffer.h"

typedef struct tv_cl_kernel {
  uint64_t key;
  tv_cl_device *device;
  tv_cl_entry entry;
  size_t max_group_size;
} tv_cl_kernel;

// Kernels last as long as their device. `dtype` is what the source's STORED means: float32 or float16.
TV_MUST_USE tv_status tv_cl_build(tv_cl_device *device, const char *source, tv_dtype dtype,
                                  const char *definitions, const tv_cl_kernel **out_kernel);
// A user's source, as it is. It keeps its arguments' names, which a cached binary would not.
TV_MUST_USE tv_status tv_cl_build_foreign(tv_cl_device *device, const char *source, const char *entry,
                                          const tv_cl_kernel **out_kernel);

typedef struct tv_cl_launch {
  const tv_cl_kernel *kernel;
  const void *arguments;
  size_t argument_bytes;
  const tv_tensor *const *operands;  // An absent one has no buffer, and an offset of -1.
  int operand_count;
  int64_t groups;
  size_t group_size;
} tv_cl_launch;

TV_MUST_USE tv_status tv_cl_enqueue(const tv_cl_launch *launch);

// The largest power of two up to `wanted` that the kernel can have as its group's size.
size_t tv_cl_group_size(const tv_cl_kernel *kernel, size_t wanted);
