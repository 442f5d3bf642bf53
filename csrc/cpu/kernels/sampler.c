#include "cpu/kernels/sampler.h"

#include <string.h>

#include "cpu/kernels/real.h"

void tv_sampler_read(const tv_sampler *sampler, const tv_tensor *image, int64_t width, void *target) {
  if (sampler->count == 0) {
    memset(target, 0, (size_t)width * tv_dtype_size(image->dtype));
    return;
  }
  tv_real_blend(image->dtype, &(tv_reduce_blend){image->data, sampler->offsets, sampler->weights,
                                                 sampler->count, 1, width, target, 0});
}
