#include "base/topology.h"

#include <string.h>

#include "base/checked.h"
#include "base/system_file.h"

// Cores of one design differ by some percent in their top frequency. A wider gap means another design.
enum { LITTLE_BELOW_PERCENT = 85 };

// Fills `speeds` from one file of each core, and tells whether it sets any of them apart.
static bool read_speeds(const char *root, const char *file, const int *cores, int count, int64_t *speeds) {
  bool differ = false;
  for (int i = 0; i < count; i++) {
    tv_phrase line = tv_system_read("%s/sys/devices/system/cpu/cpu%d/%s", root, cores[i], file);
    speeds[i] = tv_min(tv_system_number(line.text), INT32_MAX);
    if (speeds[i] <= 0) {
      return false;
    }
    differ |= speeds[i] != speeds[0];
  }
  return differ;
}

int tv_topology_select(const char *root, const tv_core_set *allowed, tv_core_class which,
                       int out_cores[TV_MAX_CORES]) {
  int count = 0;
  for (int core = 0; core < TV_MAX_CORES; core++) {
    if (tv_core_set_has(allowed, core)) {
      out_cores[count++] = core;
    }
  }
  int64_t speeds[TV_MAX_CORES];
  if (which == TV_CORES_ALL || !(read_speeds(root, "cpu_capacity", out_cores, count, speeds) ||
                                 read_speeds(root, "cpufreq/cpuinfo_max_freq", out_cores, count, speeds))) {
    return count;
  }

  // Only the slowest design is little: the middle cores of a phone with three count as big.
  int64_t slowest = INT64_MAX;
  for (int i = 0; i < count; i++) {
    slowest = tv_min(slowest, speeds[i]);
  }
  int kept = 0;
  for (int i = 0; i < count; i++) {
    bool big = slowest * 100 < speeds[i] * LITTLE_BELOW_PERCENT;
    if (big == (which == TV_CORES_BIG)) {
      out_cores[kept++] = out_cores[i];
    }
  }
  return kept > 0 ? kept : count;
}

int tv_topology_cores(const char *root, tv_core_class which, int out_cores[TV_MAX_CORES]) {
  tv_core_set allowed = tv_affinity_get();
  return tv_topology_select(root, &allowed, which, out_cores);
}

static int64_t read_quota(const char *folder) {
  tv_phrase both = tv_system_read("%s/cpu.max", folder);
  const char *space = strchr(both.text, ' ');
  int64_t quota = tv_system_number(space ? both.text : tv_system_read("%s/cpu.cfs_quota_us", folder).text);
  int64_t period = tv_system_number(space ? space : tv_system_read("%s/cpu.cfs_period_us", folder).text);
  return quota > 0 && period > 0 ? tv_divide_up(quota, period) : 0;
}

int tv_topology_threads(const char *root, int core_count) {
  int cores[TV_MAX_CORES];
  const int available = core_count > 0 ? core_count : tv_topology_cores(root, TV_CORES_ALL, cores);
  const int64_t quota = tv_cgroup_least(root, "cpu", read_quota);
  return quota > 0 && quota < available ? (int)quota : available;
}
