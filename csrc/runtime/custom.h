// What users add to the engine, taken together: operators, kernels and adapters, from Python or a plugin.
#pragma once

#include "base/status.h"

// How the `context` of every user's adapter begins.
typedef struct tv_adapter_target {
  const char *domain;
  const char *name;  // NULL if the adapter expands its node.
} tv_adapter_target;

// Removes the prototype and the kernels of that name, as in "com.acme::Foo", and the adapters from or to it.
TV_MUST_USE tv_status tv_unregister(const char *full_name, bool *out_found);
