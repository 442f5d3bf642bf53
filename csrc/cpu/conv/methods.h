// The methods that a convolver chooses among, each in a file of its own. Those that suit only some
// convolutions say whether they took this one. Operators use convolver.h.
#pragma once

#include "cpu/conv/description.h"

void tv_conv_direct_init(tv_convolver *convolver, bool may_clip);
// Of so many steps of depth of so many columns.
int64_t tv_conv_direct_packed_bytes(const tv_conv_filter *filter, int64_t depth, int64_t columns);
void tv_conv_direct_pack(const tv_conv_filter *filter, const float *weights, void *packed);
void tv_conv_direct_run(const tv_convolver *convolver, const tv_conv_operands *operands);

bool tv_conv_depthwise_init(tv_convolver *convolver);
void tv_conv_depthwise_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                            void *packed);
void tv_conv_depthwise_run(const tv_convolver *convolver, const tv_conv_operands *operands);

bool tv_conv_winograd_init(tv_convolver *convolver);
void tv_conv_winograd_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                           void *packed);
void tv_conv_winograd_run(const tv_convolver *convolver, const tv_conv_operands *operands);
