// Reading the small files under /proc and /sys. A file that is missing reads as empty.
#pragma once

#include <stdint.h>

#include "base/text.h"

// The first line of the file with that path.
tv_phrase tv_system_read(const char *path_format, ...) TV_PRINTF(1);
// The number that the text starts with, or 0 if there is none, as in "max".
int64_t tv_system_number(const char *text);

// Reads one limit from a cgroup's folder; 0 or less means that the cgroup sets none.
typedef int64_t (*tv_cgroup_reader)(const char *folder);

// The least limit that this process's cgroups or their ancestors set, under v2 or under that v1 controller,
// or 0. `root` is put before /proc and /sys.
int64_t tv_cgroup_least(const char *root, const char *controller, tv_cgroup_reader read_limit);
