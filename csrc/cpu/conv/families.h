// This folder has the float convolutions. Start with conv.c, which settles layouts and weights, and then
// convolver.h, which chooses among the direct method, the depthwise one and Winograd's (winograd.h). chain.h
// takes several convolutions through the cache together.
#pragma once

// clang-format off
#define TV_CONV_FAMILIES(X) \
  X(conv) \
  X(conv_chain) \
  X(conv_plain) \
  X(deform_conv)
// clang-format on
