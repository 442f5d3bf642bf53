// Gives each node to the first device that supports it, and says why wherever that is not the first of all.
#pragma once

#include "backend/delegate.h"

#define TV_MAX_DEVICES 8

typedef struct tv_device {
  const tv_backend *backend;
  tv_delegate *delegate;  // If the backend is one's.
  bool fp16;
} tv_device;

// In order of preference. The CPU comes after them all, and is not listed.
typedef struct tv_devices {
  int count;
  tv_device items[TV_MAX_DEVICES];
  const char *absent;  // Says which devices were asked for and are missing; or NULL.
  bool cpu_fp16;
  bool strict;  // Tensor arithmetic that the first device does not get is an error.
} tv_devices;

void tv_devices_retain(const tv_devices *devices);
void tv_devices_release(const tv_devices *devices);

// Replaces what the delegates take of a source graph by as few Partition nodes as it can.
TV_MUST_USE tv_status tv_place_partitions(tv_graph *graph, const tv_devices *devices);
// Sets `device` and `fallback` on the nodes of an inferred graph that have no fallback yet. It runs before
// the fusions, so that they stay within a device, and again for what they have made.
TV_MUST_USE tv_status tv_place_nodes(tv_graph *graph, const tv_devices *devices);
// Gives the placed nodes their devices' precision, where they were asked for no other.
void tv_place_precision(tv_graph *graph, const tv_devices *devices);
// Adds to each node's `reason` what placing has to say.
TV_MUST_USE tv_status tv_place_explain(tv_graph *graph, const tv_devices *devices);
