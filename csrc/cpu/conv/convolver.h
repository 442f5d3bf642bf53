// Float convolution on memory, apart from any graph. The Conv and ConvTranspose kernels describe their work
// as one or more tv_conv, and a convolver plans each and runs it by the method that suits it.
//
// Results are channels-last. The method depends on sizes, the instruction set and the caches, and never on
// the number of threads; how the work is cut between threads does not change any sum.
#pragma once

#include "cpu/conv/description.h"

// The output must not be empty. If it takes Winograd's method, winograd.h says what else it needs.
void tv_convolver_init(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv,
                       bool allow_winograd);
void tv_conv_filter_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         void *packed);
void tv_convolver_run(const tv_convolver *convolver, const tv_conv_operands *operands);

// For a stage of a chain: a convolver that keeps its axes as they are, and never takes Winograd's method.
void tv_convolver_init_by_rows(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv);
// Computes some lines of one image by the direct method. `operands->y` is the first of them, with its own
// dtype and its own stride between pixels.
void tv_convolver_run_rows(const tv_convolver *convolver, tv_span rows, tv_dtype y_dtype, int64_t y_stride,
                           const tv_conv_operands *operands);
