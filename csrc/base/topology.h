// Which cores this process may use, from the affinity mask, cgroups and sysfs.
#pragma once

#include "base/affinity.h"
#include "base/status.h"

typedef enum tv_core_class { TV_CORES_ALL, TV_CORES_BIG, TV_CORES_LITTLE } tv_core_class;

// `root` is put before /proc and /sys: "" for the real machine, or a folder with a made-up one.

// Writes the allowed cores of that class, at least one, and returns their count. Where all cores are
// alike, every class has all of them.
int tv_topology_cores(const char *root, tv_core_class which, int out_cores[TV_MAX_CORES]);
// The same among the cores of `allowed`, which is not empty.
int tv_topology_select(const char *root, const tv_core_set *allowed, tv_core_class which,
                       int out_cores[TV_MAX_CORES]);
// The threads that keep that many cores busy, or with 0 all the allowed ones. They are no more than the
// cgroup v1 or v2 CPU quota, rounded up to whole cores.
int tv_topology_threads(const char *root, int core_count);
