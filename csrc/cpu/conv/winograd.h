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
// Every output of a tile is computed from all of the tile's inputs, and those outside its window cancel only
// to within their rounding. So a guard measures each tile as it is read. One that is not finite, or has a
// window far weaker than the whole, is computed by the direct method, from a second packing of the weights.
// The verdict depends on nothing but the tile's own inputs. Filters that this would not protect are refused
// by a survey of their weights.
#pragma once

#include "cpu/conv/description.h"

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

// Once transformed weights are rounded, the inputs outside a window cancel only to within that rounding. So
// they are float32, unless the results are rounded to float16 anyway. Bfloat16 is too coarse even then.
static inline const tv_gemm_kernel *tv_winograd_point_kernel(const tv_conv_filter *filter) {
  return tv_gemm_find(TV_FLOAT32, filter->halves ? TV_FLOAT16 : TV_FLOAT32, TV_GEMM_PANELS);
}

typedef struct tv_winograd_survey {
  int32_t suits;
  int32_t fits_halves;  // whether the transformed weights lie well within float16's range
  // For each input channel: the square of its weights' magnitude, relative to the largest in its group. A
  // channel of large numbers under small weights must not hide an outlier in another. Working memory follows.
  float importance[];
} tv_winograd_survey;

int64_t tv_winograd_survey_bytes(const tv_conv_filter *filter);
// An output channel's weights must lie together. The survey serves every form.
// A filter `is_coarse` if int8 has rounded it, so that its zeros and its whole numbers mean nothing.
void tv_winograd_survey_filter(const tv_conv_filter *filter, bool is_coarse, const float *weights,
                               tv_winograd_survey *out_survey);

// Has the filter and the size by which to pack the weights for guarded tiles. It cannot be run.
tv_convolver tv_winograd_direct_packing(const tv_convolver *convolver);

// The offsets by which the product of so many guarded tiles finds its rows and segments.
static inline int64_t tv_winograd_table_count(const tv_winograd_tiling *tiling, int64_t tiles) {
  const tv_winograd_form *form = tiling->form;
  return 2 * tiles * form->outputs[0] * form->outputs[1] + tiling->outer_taps * form->points[0];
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

// The cost model's time for one group.
double tv_winograd_cycles(const tv_convolver *convolver);
