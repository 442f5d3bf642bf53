// An opened device. All models share its one in-order queue: what was enqueued earlier is done earlier, so a
// buffer may be released or reused at once, and the host waits only to read a result.
#pragma once

#include "base/lock.h"
#include "base/map.h"
#include "opencl/driver/api.h"
#include "opencl/driver/driver.h"

// Kernels index with 32-bit integers, which GPUs multiply several times faster than wider ones.
#define TV_CL_MAX_BYTES ((size_t)INT32_MAX)
#define TV_CL_SPARE_BUFFERS 8

// How a matrix product is shared out: each work-item computes `rows` by `columns` results.
typedef struct tv_cl_tiling {
  int rows;
  int columns;  // A vector width.
  int group_rows;
  int group_columns;
  int depth;  // Of the tiles in local memory; 0 reads global memory directly.
} tv_cl_tiling;

typedef struct tv_cl_device {
  tv_backend backend;  // First, so that it leads to the device.
  tv_opencl_info info;
  tv_cl_device_id id;
  uint64_t identity;  // Of the hardware and its driver.
  size_t max_group_size;
  size_t max_buffer_bytes;
  uint64_t local_bytes;
  bool has_local_memory;  // Of its own; CPUs only emulate it.

  tv_cl_context context;
  tv_cl_queue queue;
  unsigned generation;  // See tv_fork_generation.
  const struct tv_cl_kernel *copier;

  tv_lock build_lock;  // Guards these two.
  tv_map kernels;
  tv_cl_tiling tiling;

  tv_lock lock;  // Guards these, and the kernels' arguments from setting them to enqueuing.
  struct tv_cl_buffer *spares[TV_CL_SPARE_BUFFERS];
  int next_spare;

  atomic_uint completions;  // Of the commands that some thread waits for.
} tv_cl_device;

static inline tv_cl_device *tv_cl_device_of(const tv_backend *backend) {
  return (tv_cl_device *)backend;
}

// Finds a device, and gives it a context and a queue if it has none.
TV_MUST_USE tv_status tv_cl_device_connect(int index, tv_cl_device **out_device);
// An error in a forked child, where the driver's threads are gone.
TV_MUST_USE tv_status tv_cl_device_check(const tv_cl_device *device);

// As `wait` in tv_device_memory. OpenCL cannot cancel a command, so after an interruption the device goes on.
TV_MUST_USE tv_status tv_cl_wait(const tv_backend *backend, tv_team *team);

// Between these two, this thread waits for each of its commands and adds up the times that the device
// reports.
void tv_cl_start_timing(void);
double tv_cl_stop_timing(void);
// Pass the first to an enqueuing call as its event, and then the call's status to the second.
tv_cl_event *tv_cl_command_event(void);
TV_MUST_USE tv_status tv_cl_command_done(tv_status status);
