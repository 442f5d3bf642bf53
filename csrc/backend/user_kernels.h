// Kernels that users register, for their own operators or in place of built-in ones.
//
// Registrations form a list that only grows at its head and is never freed. A model remembers the head as it
// was when the model was made, so whatever it compiles later, on any thread, sees the same kernels.
#pragma once

#include "backend/kernel.h"

// The `state` of every user's kernel.
typedef struct tv_user_state {
  void *context;       // As registered.
  tv_dtype floats_as;  // Set if the engine casts around the kernel, which then sees all floats as this.
  void *instance;      // Starts as NULL; for the kernel's own use.
} tv_user_state;

// Of `kernel`, only the operator, `name`, `dtypes`, `plan_size` and the functions count. All the strings must
// last for ever. `provider` may be NULL. A later kernel for the same dtype hides an earlier one.
TV_MUST_USE tv_status tv_user_kernel_add(const tv_kernel *kernel, const char *device, const char *provider,
                                         void *context);
// Hides all the operator's kernels from later models. `out_found` tells whether there were any.
TV_MUST_USE tv_status tv_user_kernels_remove(const char *domain, const char *name, bool *out_found);

typedef struct tv_user_kernels {
  const struct tv_user_kernel *newest;
  const char *provider;  // Kernels that name a provider serve only if it is this one.
} tv_user_kernels;

// The registrations so far. `provider` is borrowed, and is NULL or empty for none.
tv_user_kernels tv_user_kernels_now(const char *provider);

// Seals each node that one of the kernels may compute, and each of a user's operator, in subgraphs too. The
// graph need not be inferred, and `kernels` must outlive it. A provider without kernels is an error.
TV_MUST_USE tv_status tv_user_kernels_bind(const tv_user_kernels *kernels, tv_graph *graph);
// For a sealed node: its kernel on the device, or NULL. A user's operator that has kernels only for other
// floats gets the nearest of those, with casts.
const tv_kernel *tv_user_kernel_find(const tv_node *node, const char *device);
