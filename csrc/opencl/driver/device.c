#include "opencl/driver/device.h"

#include <string.h>

#include "base/wait.h"

#define MAX_PLATFORMS 16
#define MAX_DEVICES 64
#define MAX_EXTENSIONS_BYTES 16384
// The work-item dimensions that a device may have, generously.
#define MAX_DIMENSIONS 8

static struct {
  tv_lock lock;
  unsigned generation;  // Of the process that first called the driver; 0 before.
  int count;
  tv_cl_device devices[MAX_DEVICES];
} registry;

static _Thread_local struct {
  bool on;
  double seconds;
  tv_cl_event event;
} timing;

#define QUERY(device, name, field) \
  TV_CL(GetDeviceInfo, (device)->id, TV_CL_##name, sizeof(field), &(field), NULL)

static tv_status read_limits(tv_cl_device *device) {
  size_t item_sizes[MAX_DIMENSIONS] = {0};
  uint64_t max_buffer_bytes = 0;
  uint32_t local_type = 0;
  TV_TRY(QUERY(device, DEVICE_MAX_WORK_GROUP_SIZE, device->max_group_size));
  TV_TRY(QUERY(device, DEVICE_MAX_WORK_ITEM_SIZES, item_sizes));
  TV_TRY(QUERY(device, DEVICE_MAX_MEM_ALLOC_SIZE, max_buffer_bytes));
  TV_TRY(QUERY(device, DEVICE_GLOBAL_MEM_SIZE, device->info.memory_bytes));
  TV_TRY(QUERY(device, DEVICE_LOCAL_MEM_SIZE, device->local_bytes));
  TV_TRY(QUERY(device, DEVICE_LOCAL_MEM_TYPE, local_type));
  // Work-groups here have one dimension.
  device->max_group_size = item_sizes[0] < device->max_group_size ? item_sizes[0] : device->max_group_size;
  device->max_buffer_bytes = max_buffer_bytes < TV_CL_MAX_BYTES ? max_buffer_bytes : TV_CL_MAX_BYTES;
  device->has_local_memory = local_type == TV_CL_LOCAL;
  return TV_OK;
}

static tv_status read_names(tv_cl_device *device, tv_cl_platform platform) {
  char text[MAX_EXTENSIONS_BYTES];
  tv_opencl_info *info = &device->info;
  uint64_t type = 0;
  TV_TRY(QUERY(device, DEVICE_TYPE, type));
  info->kind = type & TV_CL_DEVICE_TYPE_CPU ? "cpu" : (type & TV_CL_DEVICE_TYPE_GPU ? "gpu" : "accelerator");
  TV_TRY(TV_CL(GetPlatformInfo, platform, TV_CL_PLATFORM_NAME, sizeof text, text, NULL));
  info->platform = tv_phrase_format("%s", text);
  TV_TRY(QUERY(device, DEVICE_NAME, text));
  info->name = tv_phrase_format("%s", text);
  TV_TRY(QUERY(device, DRIVER_VERSION, text));
  info->driver = tv_phrase_format("%s", text);
  TV_TRY(QUERY(device, DEVICE_EXTENSIONS, text));
  info->computes_half = strstr(text, "cl_khr_fp16") != NULL;
  TV_TRY(QUERY(device, DEVICE_VERSION, text));
  const char *const parts[] = {info->platform.text, info->name.text, info->driver.text, text};
  for (size_t index = 0; index < TV_COUNT_OF(parts); index++) {
    device->identity = tv_hash(device->identity, parts[index], strlen(parts[index]));
  }
  return TV_OK;
}

static tv_status list_platform(tv_cl_platform platform) {
  const uint64_t types = TV_CL_DEVICE_TYPE_GPU | TV_CL_DEVICE_TYPE_ACCELERATOR | TV_CL_DEVICE_TYPE_CPU;
  tv_cl_device_id ids[MAX_DEVICES];
  uint32_t count = 0;
  TV_TRY(TV_CL(GetDeviceIDs, platform, types, MAX_DEVICES, ids, &count));
  for (uint32_t index = 0; index < count && registry.count < MAX_DEVICES; index++) {
    tv_cl_device found = {.id = ids[index]};
    TV_TRY(read_names(&found, platform));
    TV_TRY(read_limits(&found));
    int place = registry.count++;
    const bool is_gpu = strcmp(found.info.kind, "gpu") == 0;
    for (; is_gpu && place > 0 && strcmp(registry.devices[place - 1].info.kind, "gpu") != 0; place--) {
      registry.devices[place] = registry.devices[place - 1];
    }
    registry.devices[place] = found;
  }
  return TV_OK;
}

// One broken driver does not hide the others' devices.
static tv_status list_devices(void) {
  tv_cl_platform platforms[MAX_PLATFORMS];
  uint32_t count = 0;
  TV_TRY(tv_cl_load());
  registry.generation = tv_fork_generation();
  tv_status status = TV_CL(GetPlatformIDs, MAX_PLATFORMS, platforms, &count);
  count = status == TV_OK ? count : 0;
  for (uint32_t index = 0; index < count && index < MAX_PLATFORMS; index++) {
    tv_status_free(status);
    status = list_platform(platforms[index]);
  }
  if (registry.count > 0) {
    tv_status_free(status);
    return TV_OK;
  }
  return status != TV_OK ? tv_status_context(status, "OpenCL has no device")
                         : tv_fail(TV_DEVICE_ERROR, "OpenCL has no device");
}

static tv_status check_generation(unsigned generation) {
  if (generation == 0 || generation == tv_fork_generation()) {
    return TV_OK;
  }
  return tv_fail(TV_DEVICE_ERROR,
                 "OpenCL was used before this process was forked, and cannot be used in it; "
                 "start processes afresh, in Python with the 'spawn' method");
}

tv_status tv_opencl_count(int *out_count) {
  tv_lock_acquire(&registry.lock);
  tv_status status = check_generation(registry.generation);
  if (status == TV_OK && registry.count == 0) {
    status = list_devices();
  }
  *out_count = registry.count;
  tv_lock_release(&registry.lock);
  return status;
}

const tv_opencl_info *tv_opencl_describe(int index) {
  return &registry.devices[index].info;
}

static tv_status create_queue(tv_cl_device *device) {
  int32_t result = 0;
  device->context = tv_cl.CreateContext(NULL, 1, &device->id, NULL, NULL, &result);
  TV_TRY(tv_cl_check(result, "CreateContext"));
  device->generation = tv_fork_generation();
  device->queue =
      tv_cl.CreateCommandQueue(device->context, device->id, TV_CL_QUEUE_PROFILING_ENABLE, &result);
  if (result != TV_CL_SUCCESS) {
    tv_status_free(TV_CL(ReleaseContext, device->context));
    device->queue = NULL;
  }
  return tv_cl_check(result, "CreateCommandQueue");
}

tv_status tv_cl_device_connect(int index, tv_cl_device **out_device) {
  int count = 0;
  TV_TRY(tv_opencl_count(&count));
  if (index < 0 || index >= count) {
    return tv_fail(TV_DEVICE_ERROR, "there is no OpenCL device %d; this machine has %d", index, count);
  }
  tv_cl_device *device = *out_device = &registry.devices[index];
  tv_lock_acquire(&registry.lock);
  tv_status status = device->queue == NULL ? create_queue(device) : TV_OK;
  tv_lock_release(&registry.lock);
  return status;
}

tv_status tv_cl_device_check(const tv_cl_device *device) {
  return check_generation(device->generation);
}

static void announce_completion(tv_cl_event event, int32_t state, void *completions) {
  (void)event;
  (void)state;
  atomic_fetch_add((atomic_uint *)completions, 1);
  tv_wake_all(completions);
}

static tv_status wait_for(tv_cl_device *device, tv_cl_event event, tv_team *team) {
  TV_TRY(TV_CL(SetEventCallback, event, TV_CL_COMPLETE, announce_completion, &device->completions));
  TV_TRY(TV_CL(Flush, device->queue));
  while (!tv_team_stops(team)) {
    TV_TRY(tv_cl_device_check(device));  // A signal handler may have forked.
    const unsigned seen = atomic_load(&device->completions);
    int32_t state = 0;
    TV_TRY(TV_CL(GetEventInfo, event, TV_CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL));
    if (state <= TV_CL_COMPLETE) {
      return tv_cl_check(state, "EnqueueMarkerWithWaitList");
    }
    tv_wait_briefly_while(&device->completions, seen);
  }
  return tv_team_outcome(team);
}

tv_status tv_cl_wait(const tv_backend *backend, tv_team *team) {
  tv_cl_device *device = tv_cl_device_of(backend);
  TV_TRY(tv_cl_device_check(device));
  tv_cl_event marker = NULL;
  TV_TRY(TV_CL(EnqueueMarkerWithWaitList, device->queue, 0, NULL, &marker));
  tv_status status = wait_for(device, marker, team);
  if (device->generation == tv_fork_generation()) {
    tv_status_free(TV_CL(ReleaseEvent, marker));  // The wait's own outcome is what matters.
  }
  return status;
}

void tv_cl_start_timing(void) {
  timing.on = true;
  timing.seconds = 0;
}

double tv_cl_stop_timing(void) {
  timing.on = false;
  return timing.seconds;
}

tv_cl_event *tv_cl_command_event(void) {
  return timing.on ? &timing.event : NULL;
}

static tv_status add_time(tv_cl_event event) {
  uint64_t start = 0;
  uint64_t end = 0;
  TV_TRY(TV_CL(WaitForEvents, 1, &event));
  TV_TRY(TV_CL(GetEventProfilingInfo, event, TV_CL_PROFILING_COMMAND_START, sizeof start, &start, NULL));
  TV_TRY(TV_CL(GetEventProfilingInfo, event, TV_CL_PROFILING_COMMAND_END, sizeof end, &end, NULL));
  timing.seconds += 1e-9 * (double)(end - start);
  return TV_OK;
}

tv_status tv_cl_command_done(tv_status status) {
  if (status != TV_OK || !timing.on) {
    return status;
  }
  status = add_time(timing.event);
  tv_status released = TV_CL(ReleaseEvent, timing.event);
  if (status != TV_OK) {
    tv_status_free(released);
  }
  return status != TV_OK ? status : released;
}
