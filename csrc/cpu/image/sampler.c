#include "cpu/image/sampler.h"

#include <string.h>

void tv_sampler_read(const tv_sampler *sampler, tv_blend_types types, const void *image, int64_t width,
                     void *target) {
  if (sampler->count == 0) {
    memset(target, 0, (size_t)width * tv_dtype_size(types.to));
    return;
  }
  tv_blend(types, &(tv_reduce_blend){image, sampler->offsets, sampler->weights, sampler->count, 1, width,
                                     target, 0});
}
