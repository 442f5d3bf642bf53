#include "cpu/kernels/slab.h"

#include "base/checked.h"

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
