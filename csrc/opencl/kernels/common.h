// This folder has the operators on an OpenCL device, each as a .c file for the host beside a .cl file for the
// device. Start with copy.c and copy.cl, the shortest pair. families.def lists the others, and prelude.cl
// goes before each.
//
// This file has what the host sides share. All of them take inputs with any strides.
#pragma once

#include "opencl/driver/program.h"
#include "opencl/driver/sources.h"
#include "opencl/kernels/arguments.h"
#include "ops/window.h"
#include "tensor/activation.h"

#define TV_FAMILY(name) extern const tv_kernel_family tv_cl_##name##_kernels;
#include "opencl/kernels/families.def"
#undef TV_FAMILY

#define TV_CL_DEFINE_KERNELS(name, list) \
  const tv_kernel_family tv_cl_##name##_kernels = {(list), TV_COUNT_OF(list)}

#define TV_CL_FLOATS (TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_FLOAT16))
// What a device holds and moves.
#define TV_CL_DTYPES (TV_CL_FLOATS | TV_INTEGERS | TV_ONLY(TV_BOOL))

// The state of a kernel that has one program.
typedef struct tv_cl_state {
  const tv_cl_kernel *kernel;
} tv_cl_state;

// Whether all the node's floats are of one dtype, and it has no result but the first.
bool tv_cl_is_uniform(const tv_node *node);
// Builds for the dtype of the node's first input, into a state that starts with a tv_cl_state.
TV_MUST_USE tv_status tv_cl_prepare(tv_prepare *prepare, const char *source, const char *definitions);

// Broadcasts the operands to the first, orders the axes by its strides, and merges what it can. An operand
// may be NULL.
tv_cl_space tv_cl_space_of(const tv_tensor *const *operands, int count);
// Launches a work-item for each of `count` positions.
TV_MUST_USE tv_status tv_cl_enqueue_items(tv_cl_launch launch, int64_t count);

TV_MUST_USE tv_status tv_cl_copy(const tv_tensor *source, const tv_tensor *target);

// As the prelude spells it.
const char *tv_cl_activation_name(tv_activation_kind kind);
tv_cl_epilogue tv_cl_epilogue_of(const tv_node *node);
// Whether the node's first input is an image of few enough spatial axes.
bool tv_cl_has_image(const tv_node *node);
// For (N, C, ...), or NULL.
tv_cl_image tv_cl_image_of(const tv_tensor *tensor);
TV_MUST_USE tv_status tv_cl_window_of(const tv_window *window, tv_cl_window *out_window);
// Taps outermost, then input channels, and output channels innermost.
tv_order tv_cl_filter_order(const tv_node *node, int input);
// Gives the operands of a fused convolution the layouts that the kernels want, and finds its window.
TV_MUST_USE tv_status tv_cl_resize_convolution(tv_resize *resize, tv_cl_window *out_window);
