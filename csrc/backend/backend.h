// This folder stands between the engine and whatever computes: kernels, devices and delegates. It also keeps
// the weights that kernels have packed (weights.h). Start with kernel.h, the contract of a kernel; step.h
// takes a node through it.
//
// This file describes a device, as the engine sees it. Its kernels do the rest.
#pragma once

#include "backend/kernel.h"

// Memory that the host cannot address. A tensor in it has `device` set and always has its `storage`, though
// it may only borrow it. `data` cannot be read, but its distance from the storage's is the offset in bytes,
// so views work as they do anywhere.
typedef struct tv_device_memory {
  tv_status (*allocate)(const struct tv_backend *backend, size_t bytes, tv_blob **out_blob);
  // For a tensor that is not empty and is dense in some order. Both return when `bytes` is done with.
  tv_status (*write)(const tv_tensor *target, const void *bytes);
  tv_status (*read)(const tv_tensor *source, void *bytes);
  tv_status (*copy)(const tv_tensor *source, const tv_tensor *target);  // With any strides.
  // Returns when the device has done all that it was given, or with the team's interruption.
  tv_status (*wait)(const struct tv_backend *backend, tv_team *team);
  // The seconds that the device spends on what this thread gives it between the two.
  void (*start_timing)(void);
  double (*stop_timing)(void);
} tv_device_memory;

typedef struct tv_backend {
  const char *name;  // As plans show it: "cpu".
  // The kernel for a node whose types are inferred, or NULL if the device does not support it.
  const tv_kernel *(*find_kernel)(const struct tv_backend *backend, const tv_node *node);
  // One of these is set. `copy` changes layout and dtype in the host's memory, as tv_tensor_copy does.
  void (*copy)(const tv_tensor *source, const tv_tensor *target, tv_team *team);
  const tv_device_memory *memory;
} tv_backend;

// What the `device` of its tensors is.
static inline const tv_backend *tv_backend_home(const tv_backend *backend) {
  return backend->memory != NULL ? backend : NULL;
}
