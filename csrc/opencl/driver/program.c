#include "opencl/driver/program.h"

#include <string.h>

#include "opencl/driver/cache.h"
#include "opencl/driver/sources.h"

#define OPTIONS "-cl-std=CL1.2 -w"
#define FOREIGN_OPTIONS "-cl-std=CL1.2 -cl-kernel-arg-info"
#define MAX_PARTS 5

typedef struct recipe {
  uint32_t part_count;
  const char *parts[MAX_PARTS];
  const char *options;
  const char *entry;
  bool cached;
} recipe;

static void release_program(tv_cl_program program) {
  if (program != NULL) {
    tv_status_free(TV_CL(ReleaseProgram, program));  // A failure here leaks, and changes no result.
  }
}

static tv_status explain_failure(const tv_cl_device *device, tv_cl_program program, tv_status failure) {
  size_t size = 0;
  tv_status_free(TV_CL(GetProgramBuildInfo, program, device->id, TV_CL_PROGRAM_BUILD_LOG, 0, NULL, &size));
  char *log = tv_allocate(size + 1, 1);
  if (log == NULL) {
    return failure;
  }
  tv_status_free(TV_CL(GetProgramBuildInfo, program, device->id, TV_CL_PROGRAM_BUILD_LOG, size, log, NULL));
  tv_status explained = tv_fail(TV_DEVICE_ERROR, "%s\n%s", tv_status_message(failure), log);
  tv_status_free(failure);
  tv_free(log);
  return explained;
}

static tv_status build_from_source(const tv_cl_device *device, const recipe *wanted,
                                   tv_cl_program *out_program) {
  int32_t result = 0;
  *out_program = tv_cl.CreateProgramWithSource(device->context, wanted->part_count,
                                               (const char **)wanted->parts, NULL, &result);
  TV_TRY(tv_cl_check(result, "CreateProgramWithSource"));
  tv_status status = TV_CL(BuildProgram, *out_program, 1, &device->id, wanted->options, NULL, NULL);
  return status != TV_OK ? explain_failure(device, *out_program, status) : TV_OK;
}

// NULL if the driver will not take what is on disk.
static tv_cl_program build_from_cache(const tv_cl_device *device, const recipe *wanted, uint64_t key) {
  size_t size = 0;
  unsigned char *binary = tv_cl_cache_read(key, &size);
  if (binary == NULL) {
    return NULL;
  }
  int32_t result = 0;
  tv_cl_program program = tv_cl.CreateProgramWithBinary(device->context, 1, &device->id, &size,
                                                        (const unsigned char **)&binary, NULL, &result);
  tv_free(binary);
  if (result != TV_CL_SUCCESS ||
      tv_cl.BuildProgram(program, 1, &device->id, wanted->options, NULL, NULL) != TV_CL_SUCCESS) {
    release_program(program);
    return NULL;
  }
  return program;
}

static void store_in_cache(tv_cl_program program, uint64_t key) {
  size_t size = 0;
  if (tv_cl.GetProgramInfo(program, TV_CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL) != TV_CL_SUCCESS) {
    return;
  }
  void *binary = size > 0 ? tv_allocate(size, 1) : NULL;
  if (binary != NULL && tv_cl.GetProgramInfo(program, TV_CL_PROGRAM_BINARIES, sizeof binary, (void *)&binary,
                                             NULL) == TV_CL_SUCCESS) {
    tv_cl_cache_write(key, binary, size);
  }
  tv_free(binary);
}

static tv_status create_entry(tv_cl_kernel *kernel, const recipe *wanted, tv_cl_program *out_program) {
  tv_cl_device *device = kernel->device;
  *out_program = wanted->cached ? build_from_cache(device, wanted, kernel->key) : NULL;
  if (*out_program == NULL) {
    TV_TRY(build_from_source(device, wanted, out_program));
    if (wanted->cached) {
      store_in_cache(*out_program, kernel->key);
    }
  }
  int32_t result = 0;
  kernel->entry = tv_cl.CreateKernel(*out_program, wanted->entry, &result);
  TV_TRY(tv_status_context(tv_cl_check(result, "CreateKernel"), "kernel '%s'", wanted->entry));
  TV_TRY(TV_CL(GetKernelWorkGroupInfo, kernel->entry, device->id, TV_CL_KERNEL_WORK_GROUP_SIZE,
               sizeof kernel->max_group_size, &kernel->max_group_size, NULL));
  return tv_map_put(&device->kernels, &kernel->key, sizeof kernel->key, kernel);
}

static tv_status create_kernel(tv_cl_device *device, const recipe *wanted, uint64_t key,
                               const tv_cl_kernel **out_kernel) {
  tv_cl_kernel *kernel = tv_allocate(1, sizeof *kernel);
  if (kernel == NULL) {
    return tv_out_of_memory();
  }
  *kernel = (tv_cl_kernel){.key = key, .device = device};
  tv_cl_program program = NULL;
  tv_status status = create_entry(kernel, wanted, &program);
  release_program(program);
  if (status == TV_OK) {
    *out_kernel = kernel;
    return TV_OK;
  }
  if (kernel->entry != NULL) {
    tv_status_free(TV_CL(ReleaseKernel, kernel->entry));
  }
  tv_free(kernel);
  return status;
}

static tv_status find_kernel(tv_cl_device *device, const recipe *wanted, const tv_cl_kernel **out_kernel) {
  TV_TRY(tv_cl_device_check(device));
  uint64_t key = tv_hash(device->identity, wanted->options, strlen(wanted->options));
  key = tv_hash(key, wanted->entry, strlen(wanted->entry));
  for (uint32_t part = 0; part < wanted->part_count; part++) {
    key = tv_hash(key, wanted->parts[part], strlen(wanted->parts[part]));
  }
  tv_lock_acquire(&device->build_lock);
  *out_kernel = tv_map_get(&device->kernels, &key, sizeof key);
  tv_status status = *out_kernel == NULL ? create_kernel(device, wanted, key, out_kernel) : TV_OK;
  tv_lock_release(&device->build_lock);
  return status;
}

tv_status tv_cl_build(tv_cl_device *device, const char *source, tv_dtype dtype, const char *definitions,
                      const tv_cl_kernel **out_kernel) {
  const char *storage = dtype == TV_FLOAT16 ? "#define STORES_HALF\n" : "\n";
  const recipe wanted = {
      .part_count = MAX_PARTS,
      .parts = {storage, definitions, tv_cl_arguments_source, tv_cl_prelude_source, source},
      .options = OPTIONS,
      .entry = "run",
      .cached = true};
  return find_kernel(device, &wanted, out_kernel);
}

tv_status tv_cl_build_foreign(tv_cl_device *device, const char *source, const char *entry,
                              const tv_cl_kernel **out_kernel) {
  const recipe wanted = {.part_count = 1, .parts = {source}, .options = FOREIGN_OPTIONS, .entry = entry};
  return find_kernel(device, &wanted, out_kernel);
}

static tv_status set_arguments_and_enqueue(const tv_cl_launch *launch) {
  tv_cl_entry entry = launch->kernel->entry;
  uint32_t position = 0;
  TV_TRY(TV_CL(SetKernelArg, entry, position++, launch->argument_bytes, launch->arguments));
  for (int index = 0; index < launch->operand_count; index++) {
    const tv_tensor *operand = launch->operands[index];
    tv_cl_memory memory = operand != NULL ? tv_cl_memory_of(operand) : NULL;
    const int32_t offset =
        operand != NULL ? (int32_t)(tv_cl_byte_offset(operand) / tv_dtype_size(operand->dtype)) : -1;
    TV_TRY(TV_CL(SetKernelArg, entry, position++, sizeof(tv_cl_memory), (const void *)&memory));
    TV_TRY(TV_CL(SetKernelArg, entry, position++, sizeof offset, &offset));
  }
  const size_t items = (size_t)launch->groups * launch->group_size;
  return TV_CL(EnqueueNDRangeKernel, launch->kernel->device->queue, entry, 1, NULL, &items,
               &launch->group_size, 0, NULL, tv_cl_command_event());
}

tv_status tv_cl_enqueue(const tv_cl_launch *launch) {
  tv_cl_device *device = launch->kernel->device;
  TV_TRY(tv_cl_device_check(device));
  for (int index = 0; index < launch->operand_count; index++) {
    const tv_tensor *operand = launch->operands[index];
    if (operand != NULL && tv_tensor_count(operand) > INT32_MAX) {
      return tv_fail(TV_DEVICE_ERROR, "%s has too many elements for the OpenCL kernels",
                     tv_tensor_phrase(operand).text);
    }
  }
  if (launch->groups == 0) {
    return TV_OK;
  }
  tv_lock_acquire(&device->lock);
  tv_status status = set_arguments_and_enqueue(launch);
  tv_lock_release(&device->lock);
  return tv_cl_command_done(status);
}

size_t tv_cl_group_size(const tv_cl_kernel *kernel, size_t wanted) {
  while (wanted > 1 && (wanted > kernel->max_group_size || wanted > kernel->device->max_group_size)) {
    wanted /= 2;
  }
  return wanted;
}
