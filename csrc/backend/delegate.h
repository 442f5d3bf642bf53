// Another runtime, which takes whole partitions of a graph as ONNX operators, and computes in the host's
// memory.
#pragma once

#include "backend/backend.h"

typedef struct tv_delegate tv_delegate;

typedef struct tv_delegate_functions {
  // Sets the entry, by node id, of each node of the inferred graph that it would take.
  tv_status (*choose)(tv_delegate *delegate, const tv_graph *graph, bool *out_taken);
  tv_status (*compile)(tv_delegate *delegate, tv_graph *partition, void **out_compiled);
  // Reads the call's inputs, and gives its outputs by tv_delegate_give. Several threads may call it at once.
  tv_status (*run)(tv_delegate *delegate, void *compiled, const tv_call *call);
  void (*release)(tv_delegate *delegate, void *compiled);
  void (*destroy)(tv_delegate *delegate);  // Frees the struct too.
} tv_delegate_functions;

// An implementation puts this first in its own struct.
struct tv_delegate {
  tv_backend backend;
  const tv_delegate_functions *functions;
  atomic_long references;
  tv_phrase name;
};

void tv_delegate_init(tv_delegate *delegate, const char *name, const tv_delegate_functions *functions);
// As tv_call_give, but refuses a tensor that cannot be what the graph says of that output.
TV_MUST_USE tv_status tv_delegate_give(const tv_call *call, int output, const tv_tensor *value);
// Both accept NULL.
tv_delegate *tv_delegate_retain(tv_delegate *delegate);
void tv_delegate_release(tv_delegate *delegate);
