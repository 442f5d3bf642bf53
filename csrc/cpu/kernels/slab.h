// A tensor seen as three dense axes, (outer, length, inner), for kernels that work along some of its axes.
//
// The view follows the tensor's order in memory, so a channels-last image reduced over its pixels is
// (N, H * W, C), and is not copied.
#pragma once

#include "tensor/tensor.h"

typedef struct tv_slab {
  int64_t outer;
  int64_t length;  // The chosen axes, together.
  int64_t inner;
  tv_order order;
} tv_slab;

// `axes` has a bit for each chosen axis. Gives `input`, a kernel's description, dense strides in which those
// axes lie next to each other; its own, if they will do.
tv_slab tv_slab_around(tv_tensor *input, uint32_t axes);

// Lays out, as (outer, inner), an output in which the chosen axes have size 1 or are gone.
void tv_slab_order_reduced(const tv_slab *slab, const tv_tensor *input, uint32_t axes, tv_tensor *output);

// Some neighbouring columns of one outer index: the unit of work.
typedef struct tv_slab_strip {
  int64_t offset;   // Of its first element.
  int64_t reduced;  // The same in an (outer, inner) output.
  int64_t width;
} tv_slab_strip;

// A few vectors, and whole cache lines.
enum { TV_SLAB_STRIP_WIDTH = 64 };

int64_t tv_slab_strip_count(const tv_slab *slab);
tv_slab_strip tv_slab_strip_at(const tv_slab *slab, int64_t index);
// The elements in a strip, at most.
int64_t tv_slab_strip_size(const tv_slab *slab);
