// Winograd's convolution, which trades multiplies for transforms and for larger weights.
//
// The output is cut into small tiles. The input under each tile is transformed into one value for each point
// and channel; for each point, the tiles then go through one matrix product with the transformed weights; and
// the products are transformed back. A thread takes a block of tiles through all three stages within its own
// cache.
//
// A form covers the window's last one or two axes. The taps along any others count as more input channels,
// which is how a volume is convolved. Under a dilation, a tile's pixels lie that far apart, and tiles
// interleave.
//
// Every output of a tile depends on all of the tile's inputs, so a NaN or an infinity spreads over the tile.
#pragma once

#include "cpu/kernels/convolver.h"

// A form laid over a convolution.
typedef struct tv_winograd_tiling {
  const tv_winograd_form *form;
  int axes[2];  // the convolution's under the form's; the batch stands in where the form has only one
  int64_t points;
  int64_t outer_taps;
  int64_t outputs[TV_CONV_AXES];  // of a tile
  int64_t tiles[TV_CONV_AXES];
  int64_t tile_count;
} tv_winograd_tiling;

// False if the form does not suit the window.
bool tv_winograd_lay_tiles(const tv_conv *conv, const tv_winograd_form *form, tv_winograd_tiling *out_tiling);

// Transformed weights magnify their rounding errors, which is more than bfloat16 can afford.
static inline tv_gemm_format tv_winograd_format(const tv_conv_filter *filter) {
  return filter->format == TV_GEMM_FLOAT16 ? TV_GEMM_FLOAT16 : TV_GEMM_FLOAT32;
}

// Compact weights, for F(2x2,3x3) on so few tiles that reading the weights is what takes the time. Along each
// axis the four points are made from three taps, and the third point is the last less the first two.
// So nine of the sixteen are stored, no more than the direct method reads, and seven are derived in
// the cache as they are needed. The layout is [panel][chunk of depth][stored point][step][column].
enum {
  TV_COMPACT_STORED = 9,
  TV_COMPACT_CHUNK = 64,
  TV_COMPACT_SCRATCH = 4 * TV_COMPACT_CHUNK * TV_GEMM_MAX_COLUMNS
};

// The point that is stored at this place.
static inline int tv_compact_point(int stored) {
  return (stored / 3 + (stored / 3 == 2)) * 4 + stored % 3 + (stored % 3 == 2);
}

// The sixteen products, for some panels. `first` is that of point 0, with all the weights as its B; from one
// point to the next, A and C move on by these strides. `scratch` has TV_COMPACT_SCRATCH floats.
void tv_compact_multiply(const tv_micro *micro, const tv_gemm *first, tv_span panels, int64_t a_stride,
                         int64_t c_stride, float *scratch);
