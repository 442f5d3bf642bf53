// The part of OpenCL 1.2 that the backend uses, declared here so that building needs no OpenCL headers. A
// test compares every line with Khronos's.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// The tags are Khronos's, which makes the two sets of prototypes comparable.
// NOLINTBEGIN(bugprone-reserved-identifier)
typedef struct _cl_platform_id *tv_cl_platform;
typedef struct _cl_device_id *tv_cl_device_id;
typedef struct _cl_context *tv_cl_context;
typedef struct _cl_command_queue *tv_cl_queue;
typedef struct _cl_mem *tv_cl_memory;
typedef struct _cl_program *tv_cl_program;
typedef struct _cl_kernel *tv_cl_entry;
typedef struct _cl_event *tv_cl_event;
// NOLINTEND(bugprone-reserved-identifier)

enum {
#define TV_CL_CONSTANT(name, value) TV_CL_##name = (value),
#define TV_CL_ERROR(name, value) TV_CL_##name = (value),
#define TV_CL_FUNCTION(result, name, parameters)
#include "opencl/driver/api.def"
};

typedef struct tv_cl_api {
#define TV_CL_CONSTANT(name, value)
#define TV_CL_ERROR(name, value)
#define TV_CL_FUNCTION(result, name, parameters) \
  result(*name) parameters;  // NOLINT(bugprone-macro-parentheses)
#include "opencl/driver/api.def"
} tv_cl_api;

// Usable once tv_cl_load has succeeded.
extern tv_cl_api tv_cl;

// Opens the ICD loader, or the library that TOLVA_OPENCL_LIBRARY names. Not thread-safe.
TV_MUST_USE tv_status tv_cl_load(void);
// Turns a call's result into a status: a TV_DEVICE_ERROR that names the call and the code.
TV_MUST_USE tv_status tv_cl_check(int32_t result, const char *function);

// For the functions that return their result code.
#define TV_CL(name, ...) tv_cl_check(tv_cl.name(__VA_ARGS__), #name)
