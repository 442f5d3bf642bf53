// Allocators and runtimes.
#include <string.h>
#include <strings.h>

#include "api/binding.h"
#include "base/cpu.h"
#include "base/log.h"
#include "base/topology.h"
#include "opencl/opencl.h"
#include "plugin/load.h"

tolva_error *tolva_allocator_create(size_t limit, size_t max_block, tolva_allocator **out_allocator) {
  TV_REQUIRE_OUT(out_allocator);
  return tv_allocator_create(limit, max_block, out_allocator);
}

void tolva_allocator_release(tolva_allocator *allocator) {
  tv_allocator_release(allocator);
}

size_t tolva_allocator_bytes(tolva_allocator *allocator, tolva_usage which) {
  const tv_allocator_usage usage = allocator ? tv_allocator_get_usage(allocator) : (tv_allocator_usage){0};
  const size_t counts[] = {[TOLVA_BYTES_IN_USE] = usage.in_use,
                           [TOLVA_BYTES_PEAK] = usage.peak,
                           [TOLVA_BYTES_RESERVED] = usage.reserved,
                           [TOLVA_BYTES_LIMIT] = usage.limit,
                           [TOLVA_BYTES_MAX_BLOCK] = usage.max_block};
  return (size_t)which < TV_COUNT_OF(counts) ? counts[which] : 0;
}

void tolva_allocator_trim(tolva_allocator *allocator) {
  if (allocator) {
    tv_allocator_trim(allocator);
  }
}

static tv_status check_gpu(int index) {
  int count = 0;
  TV_TRY(tv_opencl_count(&count));
  const tv_opencl_info *info = index >= 0 && index < count ? tv_opencl_describe(index) : NULL;
  return info && strcmp(info->kind, "gpu") != 0
             ? tv_fail(TV_DEVICE_ERROR, "there is no GPU; OpenCL device %d is '%s'", index, info->name.text)
             : TV_OK;
}

// A device that is missing is a TV_DEVICE_ERROR. The delegate is borrowed.
static tv_status open_device(const tolva_device *asked, tv_api_foreign_device foreign,
                             tv_device *out_device) {
  const bool is_gpu = strcasecmp(asked->name, "gpu") == 0;
  *out_device = (tv_device){0};
  if (foreign.missing) {
    return tv_fail(TV_DEVICE_ERROR, "%s", foreign.missing);
  }
  if (!foreign.delegate && (is_gpu || strcasecmp(asked->name, "opencl") == 0)) {
    TV_TRY(is_gpu ? check_gpu(asked->index) : TV_OK);
    out_device->fp16 = asked->fp16;
    return tv_opencl_open(asked->index, asked->tune, &out_device->backend);
  }
  out_device->delegate = foreign.delegate ? foreign.delegate : tv_plugin_find_delegate(asked->name);
  if (!out_device->delegate) {
    return tv_fail(TV_CONFIG_ERROR,
                   "a device is 'cpu', 'opencl', 'gpu' or the name of a plugin's delegate, not '%s'",
                   asked->name);
  }
  out_device->backend = &out_device->delegate->backend;
  return TV_OK;
}

// Takes over `problem`.
static tv_status note_missing(tolva_runtime *runtime, size_t index, tv_status problem, tv_devices *devices) {
  const char *reason = tv_region_format(&runtime->region, "%s", tv_status_message(problem));
  tv_status_free(problem);
  runtime->missing[index] = reason;
  devices->absent = reason && devices->absent
                        ? tv_region_format(&runtime->region, "%s; %s", devices->absent, reason)
                        : reason;
  if (!devices->absent) {
    return tv_out_of_memory();
  }
  tv_log(TV_LOG_WARNING, "%s; later devices do its work", reason);
  return TV_OK;
}

static tv_status add_device(tolva_runtime *runtime, size_t index, const tolva_device *asked,
                            tv_api_foreign_device foreign, tv_devices *devices) {
  tv_device device;
  tv_status status = open_device(asked, foreign, &device);
  if (tv_status_code(status) == TV_DEVICE_ERROR) {
    status = tv_status_context(status, "%s is not available", asked->name);
    return devices->strict ? status : note_missing(runtime, index, status, devices);
  }
  TV_TRY(status);
  if (devices->count == TV_MAX_DEVICES) {
    return tv_fail(TV_CONFIG_ERROR, "a context takes at most %d devices", TV_MAX_DEVICES);
  }
  devices->items[devices->count++] = device;
  return TV_OK;
}

static tv_status choose_devices(tolva_runtime *runtime, const tolva_runtime_options *options,
                                const tv_api_foreign_device *foreigns, tv_context_options *settings) {
  TV_REQUIRE_LIST(options->devices, options->device_count);
  runtime->missing = TV_REGION_NEW(&runtime->region, const char *, options->device_count);
  if (!runtime->missing) {
    return tv_out_of_memory();
  }
  runtime->device_count = options->device_count;
  settings->devices.strict = options->strict;
  for (size_t index = 0; index < options->device_count; index++) {
    tolva_device device;
    TV_TRY(tv_struct_read_item(options->devices, index, &device, sizeof device));
    TV_REQUIRE(device.name);
    const tv_api_foreign_device foreign = foreigns ? foreigns[index] : (tv_api_foreign_device){0};
    if (!foreign.delegate && !foreign.missing && strcasecmp(device.name, "cpu") == 0) {
      settings->devices.cpu_fp16 = device.fp16;
      settings->provider = device.provider;
      break;
    }
    TV_TRY(add_device(runtime, index, &device, foreign, &settings->devices));
  }
  return TV_OK;
}

// No cores mean that threads may run anywhere.
static tv_status choose_cores(const tolva_runtime_options *options, int cores[TV_MAX_CORES], int *out_count) {
  static const tv_core_class CLASSES[] = {[TOLVA_BIG_CORES] = TV_CORES_BIG,
                                          [TOLVA_LITTLE_CORES] = TV_CORES_LITTLE};
  TV_REQUIRE_LIST(options->cores, options->core_count);
  if ((size_t)options->affinity >= TV_COUNT_OF(CLASSES)) {
    return tv_fail(TV_CONFIG_ERROR, "%d is no affinity", (int)options->affinity);
  }
  if (options->core_count == 0 && options->affinity != TOLVA_ANY_CORES) {
    *out_count = tv_topology_cores("", CLASSES[options->affinity], cores);
  }
  tv_core_set listed = {{0}};
  for (size_t index = 0; index < options->core_count; index++) {
    const int core = options->cores[index];
    if (core < 0 || core >= TV_MAX_CORES) {
      return tv_fail(TV_CONFIG_ERROR, "a core is a number from 0 to %d, not %d", TV_MAX_CORES - 1, core);
    }
    if (!tv_core_set_has(&listed, core)) {
      tv_core_set_add(&listed, core);
      cores[(*out_count)++] = core;
    }
  }
  return TV_OK;
}

typedef struct creation {
  tolva_runtime_options options;
  const tv_api_foreign_device *foreign;
  tolva_runtime *runtime;
} creation;

static tv_status create(void *context) {
  const creation *job = context;
  const tolva_runtime_options *options = &job->options;
  TV_TRY(tv_cpu_check_environment());
  int cores[TV_MAX_CORES];
  tv_context_options settings = {
      .cores = cores, .parallel = options->parallel, .allocator = options->allocator};
  TV_TRY(choose_cores(options, cores, &settings.core_count));
  settings.threads = options->threads ? options->threads : tv_topology_threads("", settings.core_count);
  TV_TRY(choose_devices(job->runtime, options, job->foreign, &settings));
  return tv_context_create(&settings, &job->runtime->context);
}

tv_status tv_api_create_runtime(const tolva_runtime_options *options, const tv_api_foreign_device *foreign,
                                tolva_runtime **out_runtime) {
  TV_REQUIRE_OUT(out_runtime);
  creation job = {.foreign = foreign};
  TV_TRY(tv_api_read_options(options, &job.options, sizeof job.options));
  job.runtime = tv_allocate(1, sizeof *job.runtime);
  tv_status status = job.runtime ? tv_on_large_stack(create, &job) : tv_out_of_memory();
  if (status) {
    tolva_runtime_release(job.runtime);
    return status;
  }
  *out_runtime = job.runtime;
  return TV_OK;
}

tolva_error *tolva_runtime_create(const tolva_runtime_options *options, tolva_runtime **out_runtime) {
  return tv_api_create_runtime(options, NULL, out_runtime);
}

void tolva_runtime_release(tolva_runtime *runtime) {
  if (runtime) {
    tv_context_release(runtime->context);
    tv_region_free(&runtime->region);
    tv_free(runtime);
  }
}

int32_t tolva_runtime_threads(const tolva_runtime *runtime) {
  return runtime ? runtime->context->threads : 0;
}

const char *tolva_runtime_missing(const tolva_runtime *runtime, size_t device) {
  return runtime && device < runtime->device_count ? runtime->missing[device] : NULL;
}
