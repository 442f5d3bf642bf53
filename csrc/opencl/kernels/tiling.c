#include "opencl/kernels/tiling.h"

#include <string.h>

#include "base/checked.h"
#include "opencl/driver/cache.h"

// A square product of this size fills a GPU, and takes a CPU a few milliseconds.
#define TUNING_SIZE 768
#define TUNING_ROUNDS 3
#define PRODUCT_OPERANDS 5

// Rows, columns, the group's rows and columns, and depth. A device's default is the first that suits it.
static const tv_cl_tiling TILINGS[] = {
    {4, 4, 16, 16, 16}, {8, 4, 16, 16, 16}, {8, 8, 16, 8, 8}, {4, 4, 8, 8, 8},
    {8, 16, 4, 2, 0},   {12, 16, 4, 1, 0},  {6, 8, 8, 4, 0},  {4, 4, 1, 1, 0},
};

static size_t group_size_of(tv_cl_tiling tiling) {
  return (size_t)tiling.group_rows * (size_t)tiling.group_columns;
}

static bool fits(const tv_cl_device *device, tv_cl_tiling tiling) {
  const int rows = tiling.rows * tiling.group_rows;
  const int floats = rows + tiling.depth * (rows + 1 + tiling.columns * tiling.group_columns);
  return group_size_of(tiling) <= device->max_group_size &&
         (uint64_t)floats * sizeof(float) <= device->local_bytes;
}

tv_cl_tiling tv_cl_default_tiling(const tv_cl_device *device) {
  size_t index = 0;
  while (index + 1 < TV_COUNT_OF(TILINGS) &&
         (!fits(device, TILINGS[index]) || (TILINGS[index].depth > 0) != device->has_local_memory)) {
    index++;
  }
  return TILINGS[index];
}

tv_cl_tiling tv_cl_thin_tiling(const tv_cl_device *device) {
  return device->has_local_memory ? (tv_cl_tiling){1, 2, 1, 64, 0} : (tv_cl_tiling){1, 16, 1, 4, 0};
}

static tv_cl_tiling halved(tv_cl_tiling tiling) {
  *(tiling.group_rows >= tiling.group_columns ? &tiling.group_rows : &tiling.group_columns) /= 2;
  return tiling;
}

tv_status tv_cl_product_build(tv_cl_device *device, tv_cl_tiling tiling, tv_dtype dtype,
                              const char *definitions, tv_cl_product_kernel *out_kernel) {
  while (group_size_of(tiling) > device->max_group_size) {
    tiling = halved(tiling);
  }
  for (;; tiling = halved(tiling)) {
    const tv_phrase all = tv_phrase_format(
        "%s#define ROWS %d\n#define COLUMNS %d\n#define GROUP_ROWS %d\n#define GROUP_COLUMNS %d\n#define "
        "DEPTH %d\n",
        definitions, tiling.rows, tiling.columns, tiling.group_rows, tiling.group_columns, tiling.depth);
    TV_TRY(tv_cl_build(device, tv_cl_product_source, dtype, all.text, &out_kernel->kernel));
    if (group_size_of(tiling) <= out_kernel->kernel->max_group_size || group_size_of(tiling) == 1) {
      out_kernel->tiling = tiling;
      return TV_OK;
    }
  }
}

static int64_t tiles_along(int size, int tile) {
  return tv_round_up(size, tile) / tile;
}

tv_status tv_cl_product_enqueue(const tv_cl_product_kernel *kernel, const tv_cl_product_arguments *product,
                                const tv_tensor *const *operands) {
  const tv_cl_tiling tiling = kernel->tiling;
  const int64_t tiles = tiles_along(product->rows, tiling.rows * tiling.group_rows) *
                        tiles_along(product->columns, tiling.columns * tiling.group_columns);
  return tv_cl_enqueue(&(tv_cl_launch){.kernel = kernel->kernel,
                                       .arguments = product,
                                       .argument_bytes = sizeof *product,
                                       .operands = operands,
                                       .operand_count = PRODUCT_OPERANDS,
                                       .groups = tiles * product->stack.count,
                                       .group_size = group_size_of(tiling)});
}

static tv_status time_tiling(tv_cl_device *device, tv_cl_tiling tiling, const tv_tensor *const *operands,
                             double *out_seconds) {
  const tv_cl_image matrix = {.batch = TUNING_SIZE, .channel = 1};
  tv_cl_product_arguments product = {.stack = {.count = 1},
                                     .rows = TUNING_SIZE,
                                     .columns = TUNING_SIZE,
                                     .depth = TUNING_SIZE,
                                     .a = matrix,
                                     .y = matrix,
                                     .b_depth_stride = TUNING_SIZE};
  tv_cl_product_kernel kernel;
  TV_TRY(tv_cl_window_of(&(tv_window){0}, &product.window));
  TV_TRY(tv_cl_product_build(device, tiling, TV_FLOAT32, "#define ACTIVATION NONE\n", &kernel));
  *out_seconds = INFINITY;
  for (int round = 0; round < TUNING_ROUNDS; round++) {
    tv_cl_start_timing();
    tv_status status = tv_cl_product_enqueue(&kernel, &product, operands);
    *out_seconds = fmin(*out_seconds, tv_cl_stop_timing());
    TV_TRY(status);
  }
  return TV_OK;
}

static tv_status find_fastest(tv_cl_device *device, tv_tensor *zeros, tv_tensor *factor, tv_tensor *result,
                              size_t *out_index) {
  TV_TRY(tv_tensor_init(zeros, TV_FLOAT32, 2, (const int64_t[]){TUNING_SIZE, TUNING_SIZE}));
  TV_TRY(tv_tensor_allocate(zeros, NULL));
  memset(zeros->data, 0, tv_tensor_bytes(zeros));
  TV_TRY(tv_cl_upload(device, zeros, factor));
  TV_TRY(tv_cl_upload(device, zeros, result));
  const tv_tensor *operands[PRODUCT_OPERANDS] = {result, factor, factor};
  double best = INFINITY;
  for (size_t index = 0; index < TV_COUNT_OF(TILINGS); index++) {
    double seconds = INFINITY;
    if (fits(device, TILINGS[index])) {
      TV_TRY(time_tiling(device, TILINGS[index], operands, &seconds));
    }
    *out_index = seconds < best ? index : *out_index;
    best = fmin(best, seconds);
  }
  return TV_OK;
}

tv_status tv_cl_tune_tiling(tv_cl_device *device, tv_cl_tiling *out_tiling) {
  const uint64_t key = tv_hash(tv_hash(device->identity, TILINGS, sizeof TILINGS), tv_cl_product_source,
                               strlen(tv_cl_product_source));
  size_t size = 0;
  size_t *stored = tv_cl_cache_read(key, &size);
  size_t fastest = stored != NULL && size == sizeof *stored ? *stored : SIZE_MAX;
  tv_free(stored);
  if (fastest >= TV_COUNT_OF(TILINGS)) {
    tv_tensor tensors[3] = {0};
    fastest = TV_COUNT_OF(TILINGS) - 1;
    tv_status status = find_fastest(device, &tensors[0], &tensors[1], &tensors[2], &fastest);
    for (size_t index = 0; index < TV_COUNT_OF(tensors); index++) {
      tv_tensor_release(&tensors[index]);
    }
    TV_TRY(status);
    tv_cl_cache_write(key, &fastest, sizeof fastest);
  }
  *out_tiling = TILINGS[fastest];
  return TV_OK;
}
