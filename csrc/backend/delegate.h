// Another runtime, which takes whole partitions of a graph as ONNX operators, and computes in the host's
// memory.
#pragma once

#include "backend/backend.h"

typedef struct tv_delegate tv_delegate;

typedef struct tv_delegate_functions {
  // Sets the entry, by node id, of each node of the inferred graph that it would take.
  tv_status (*choose)(tv_delegate *delegate, const tv_graph *graph, bool *out_taken);
  tv_status (*compile)(tv_delegate *delegate, const tv_node *partition, void **out_compiled);
  // Reads the call's inputs, and gives its outputs by tv_call_give. Several threads may call it at once.
  tv_status (*run)(tv_delegate *delegate, void *compiled, const tv_call *call);
  void (*release)(tv_delegate *delegate, void *compiled);
  void (*destroy)(
      tv_delegate *delegate);  // Frees the struct too. Only for one that can lose its last reference.
  bool runs_alone;             // As for a kernel.
} tv_delegate_functions;

// An implementation puts this first in its own struct.
struct tv_delegate {
  tv_backend backend;
  const tv_delegate_functions *functions;
  atomic_long references;
  tv_phrase name;
};

static inline const tv_graph *tv_partition_body(const tv_node *partition) {
  return tv_node_attribute(partition, "body")->graph;
}

void tv_delegate_init(tv_delegate *delegate, const char *name, const tv_delegate_functions *functions);
// Both accept NULL.
tv_delegate *tv_delegate_retain(tv_delegate *delegate);
void tv_delegate_release(tv_delegate *delegate);
