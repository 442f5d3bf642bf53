// Where the direct method finds the inputs of a box of output pixels.
//
// Every window has the same shape in memory, so it is a pixel's address plus one shared list of runs. Only
// padding breaks that. Where there is some, a thread first stages the input of its box, with a border of
// zeros, in scratch memory that stays in its cache. On the way it takes the type that the
// product's kernel reads, which in int8 means that each pixel becomes a rounded row.
#pragma once

#include "cpu/conv/clip.h"

// An input that is read by planes has its channels as one more axis, outside the others, under a window as
// long.
enum { TV_BOX_PLANES, TV_BOX_AXES = TV_CONV_AXES + 1 };

typedef struct tv_box_layout {
  const tv_micro *micro;
  tv_conv_axis axes[TV_BOX_AXES];  // of a region: with only the taps that it needs
  tv_dtype source_dtype;
  tv_dtype staged_dtype;
  const tv_block_layout *rounding;  // of each pixel, or NULL
  int64_t unit;                     // elements of one group that lie together at each position
  int64_t box[TV_BOX_AXES];
  int64_t box_pixels;
  bool staged;
  bool all_groups;  // are staged at once, because each has too few channels to be worth a copy
  // Windows that hardly overlap are staged one after another, without the gaps between their taps.
  bool gathered[TV_BOX_AXES];
  int64_t staged_strides[TV_BOX_AXES];
  int64_t staged_count;
  int64_t pixel_steps[TV_BOX_AXES];
  int64_t tap_steps[TV_BOX_AXES];
  // The whole window's size, less the axes that are contiguous within one run; and what the region needs of
  // that.
  int64_t runs[TV_BOX_AXES];
  tv_span wanted_runs[TV_BOX_AXES];
  int64_t run_count;
} tv_box_layout;

// For boxes of at most so many pixels. A smaller box never needs more scratch memory.
tv_box_layout tv_box_lay_out(const tv_convolver *convolver, const tv_conv_region *region, int64_t pixels);

typedef struct tv_box {
  int64_t first[TV_BOX_AXES];
  int64_t size[TV_BOX_AXES];
  int64_t pixels;
} tv_box;

int64_t tv_box_count(const tv_box_layout *layout);
tv_box tv_box_find(const tv_box_layout *layout, int64_t index);

// Lists the offsets of a grid's points in row-major order, and returns the list.
int64_t *tv_box_list_offsets(const int64_t sizes[TV_BOX_AXES], const int64_t steps[TV_BOX_AXES],
                             int64_t *offsets);
// The same for the window's runs, as tv_gemm wants its segments.
int64_t *tv_box_list_runs(const tv_box_layout *layout, int64_t *offsets);

void tv_box_stage(const tv_box_layout *layout, const tv_box *box, const void *source, void *target);
