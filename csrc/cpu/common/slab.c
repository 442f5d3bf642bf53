#include "cpu/common/slab.h"

static bool is_chosen(uint32_t axes, int axis) {
  return (axes >> axis) & 1;
}

// Returns false if another axis lies among the chosen ones.
static bool measure(const tv_tensor *input, uint32_t axes, tv_order order, tv_slab *out_slab) {
  *out_slab = (tv_slab){1, 1, 1, order};
  for (int place = 0; place < input->rank; place++) {
    const int64_t size = input->dims[order.axes[place]];
    if (!is_chosen(axes, order.axes[place])) {
      *(out_slab->length == 1 ? &out_slab->outer : &out_slab->inner) *= size;
    } else if (out_slab->inner == 1 || size == 1) {
      out_slab->length *= size;
    } else {
      return false;
    }
  }
  return true;
}

static tv_order chosen_last(tv_order order, int rank, uint32_t axes) {
  tv_order result = order;
  int count = 0;
  for (int chosen = 0; chosen <= 1; chosen++) {
    for (int place = 0; place < rank; place++) {
      if (is_chosen(axes, order.axes[place]) == (chosen == 1)) {
        result.axes[count++] = order.axes[place];
      }
    }
  }
  return result;
}

tv_slab tv_slab_around(tv_tensor *input, uint32_t axes) {
  tv_slab slab;
  if (!measure(input, axes, tv_tensor_order(input), &slab)) {
    measure(input, axes, chosen_last(slab.order, input->rank, axes), &slab);
  }
  tv_tensor_set_order(input, slab.order);
  return slab;
}

void tv_slab_order_reduced(const tv_slab *slab, const tv_tensor *input, uint32_t axes, tv_tensor *output) {
  tv_order order = slab->order;
  int count = 0;
  for (int place = 0; place < input->rank && output->rank < input->rank; place++) {
    const int axis = slab->order.axes[place];
    if (!is_chosen(axes, axis)) {
      order.axes[count++] = axis - __builtin_popcount(axes & ((1U << axis) - 1));
    }
  }
  tv_tensor_set_order(output, order);
}

int64_t tv_slab_strip_count(const tv_slab *slab) {
  return slab->outer * tv_divide_up(slab->inner, TV_SLAB_STRIP_WIDTH);
}

tv_slab_strip tv_slab_strip_at(const tv_slab *slab, int64_t index) {
  const int64_t strips = tv_divide_up(slab->inner, TV_SLAB_STRIP_WIDTH);
  const int64_t outer = strips == 1 ? index : index / strips;
  const int64_t column = (index - outer * strips) * TV_SLAB_STRIP_WIDTH;
  return (tv_slab_strip){outer * slab->length * slab->inner + column, outer * slab->inner + column,
                         tv_min(slab->inner - column, TV_SLAB_STRIP_WIDTH)};
}

int64_t tv_slab_strip_size(const tv_slab *slab) {
  return slab->length * tv_min(slab->inner, TV_SLAB_STRIP_WIDTH);
}

static int64_t strips_per_block(const tv_slab *slab) {
  const bool joins = slab->inner <= TV_SLAB_STRIP_WIDTH && slab->length <= tv_slab_piece_length(slab);
  return joins ? tv_clamp(TV_SLAB_ROW_PIECE / tv_max(tv_max(slab->length, 1) * slab->inner, 1), 1,
                          tv_max(slab->outer, 1))
               : 1;
}

int64_t tv_slab_block_size(const tv_slab *slab) {
  return strips_per_block(slab) * tv_clamp(slab->length, 1, tv_slab_piece_length(slab)) *
         tv_min(slab->inner, TV_SLAB_STRIP_WIDTH);
}

bool tv_slab_next(tv_slab_walk *walk) {
  const tv_slab *slab = walk->slab;
  tv_slab_block *block = &walk->block;
  walk->strip += block->is_last ? block->strips : 0;
  if (walk->strip >= walk->end || tv_pace_stops(&walk->pace, block->whole.length * block->whole.width)) {
    return false;
  }
  const tv_slab_strip strip = tv_slab_strip_at(slab, walk->strip);
  const int64_t piece = block->is_last ? 0 : block->piece + 1;
  const int64_t first = piece * tv_slab_piece_length(slab);
  const int64_t length = tv_min(tv_slab_piece_length(slab), slab->length - first);
  const int64_t strips = tv_min(strips_per_block(slab), walk->end - walk->strip);
  *block = (tv_slab_block){.offset = length > 0 ? strip.offset + first * slab->inner : 0,
                           .reduced = strip.reduced,
                           .strips = strips,
                           .piece = piece,
                           .length = length,
                           .whole = {strips * length, strip.width, slab->inner},
                           .is_last = first + length == slab->length};
  return true;
}
