// What the kernels that convolve share.
#pragma once

#include "backend/kernel.h"
#include "cpu/conv/convolver.h"
#include "ops/window.h"

// Whether the node's floats and its number of axes suit the convolver. conv_plain.c takes the others.
bool tv_conv_is_tuned(const tv_node *node);

// Asks for an input channels-last, unless it already is.
void tv_conv_require_channels_last(tv_tensor *input);

// The same for the image, unless the convolver can read it as it lies. `encoding` is a tv_conv's.
void tv_conv_require_readable(tv_tensor *x, int64_t groups, tv_encoding encoding);

// All but the dtypes. In the transposed form, each axis has the sizes and the window of that operator.
tv_conv tv_conv_describe(const tv_tensor *x, const tv_tensor *w, const tv_tensor *y, const tv_window *window,
                         int64_t groups, bool transposed);

// The convolver's form of constant weights, from the model's cache.
TV_MUST_USE tv_status tv_conv_pack_constant(tv_weights *weights, const tv_constant *constant,
                                            const tv_convolver *convolver, const void **out_packed);

// Cuts a transposed convolution into ordinary ones, in the region. In `whole`, each axis has the sizes and
// the window of the transposed operator.
TV_MUST_USE tv_status tv_conv_split_transposed(const tv_conv *whole, tv_region *region, tv_conv **out_parts,
                                               int64_t *out_count);
