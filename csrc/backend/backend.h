// A device, as the engine sees it. Its kernels do the rest: see kernel.h.
#pragma once

#include "backend/kernel.h"

typedef struct tv_backend {
  const char *name;  // As plans show it: "cpu".
  // The kernel for a node whose types are inferred, or NULL if the device does not support it.
  const tv_kernel *(*find_kernel)(const struct tv_backend *backend, const tv_node *node);
  // Copies between tensors of one shape, changing layout and dtype as they describe.
  void (*copy)(const tv_tensor *source, const tv_tensor *target, tv_team *team);
} tv_backend;
