// ConvChain: a few convolutions and poolings of an image, one after another, as one operator. That
// lets a kernel take a band of the image through all of them while it is in the cache.
//
//   Y = last link(... first link(X * Gate) ..., Residual)      Mean = the average of each channel of Y
//
// Gate has the shape (N, C, 1, 1). With Mean, it lets squeeze-and-excite cost no pass over the image.
//
// In place of Residual, the attribute `shortcut` may name a link, counted from 0, whose input is added. That
// link and those after it keep the image's size. Link 0 is named only behind a Gate.
//
// QuantizedConvChain is the same from uint8 to uint8, without Gate and Mean. Its convolutions are those of
// QuantizedConv. For each link, `positions` says at which input each tv_quantized_role is, and `sums` holds a
// tv_quantized_sum.
#pragma once

#include "ops/window.h"
#include "tensor/activation.h"

enum { TV_CHAIN_MAX_LINKS = 5, TV_NO_SHORTCUT = -1 };

// Inputs. Link i has its weights at TV_CHAIN_WEIGHTS + 2 i, and then its bias.
enum { TV_CHAIN_DATA, TV_CHAIN_GATE, TV_CHAIN_RESIDUAL, TV_CHAIN_WEIGHTS };
// Then come a quantised chain's scales and the like. A role that is absent has a position past them all.
enum { TV_CHAIN_PARAMETERS = TV_CHAIN_WEIGHTS + 2 * TV_CHAIN_MAX_LINKS, TV_CHAIN_ABSENT = INT16_MAX };
// Outputs.
enum { TV_CHAIN_RESULT, TV_CHAIN_MEAN };

typedef enum tv_chain_link_kind {
  TV_CHAIN_LINK_POINTWISE,  // The only kind that may follow a gate or take a residual.
  TV_CHAIN_LINK_DENSE,      // A convolution of one group under any window; only as the first link.
  TV_CHAIN_LINK_DEPTHWISE,
  TV_CHAIN_LINK_MAX_POOL,
} tv_chain_link_kind;

typedef struct tv_chain_link {
  tv_chain_link_kind kind;
  tv_window_axis axes[2];  // Without the sizes of input and output.
  tv_epilogue epilogue;
  bool is_int8;  // Only a pointwise or a dense one. If any link is, so is the node.
} tv_chain_link;

// The links as the attributes `links` and `numbers` hold them.
enum { TV_CHAIN_LINK_INTEGERS = 13, TV_CHAIN_LINK_NUMBERS = 4 };
void tv_chain_link_write(const tv_chain_link *link, int64_t *out_integers, float *out_numbers);
int tv_chain_link_count(const tv_node *node);
tv_chain_link tv_chain_link_at(const tv_node *node, int index);

// The size of an axis after a link.
tv_dim tv_chain_link_output_size(tv_dims *dims, const tv_window_axis *axis, tv_dim input);
