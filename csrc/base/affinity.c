#include "base/affinity.h"

#include <sched.h>
#include <unistd.h>

#include "base/checked.h"

tv_core_set tv_affinity_get(void) {
  tv_core_set cores = {{0}};
#ifdef __linux__
  if (sched_getaffinity(0, sizeof cores, (cpu_set_t *)&cores) == 0) {
    return cores;
  }
#endif
  int64_t count = tv_clamp(sysconf(_SC_NPROCESSORS_ONLN), 1, TV_MAX_CORES);
  for (int core = 0; core < count; core++) {
    tv_core_set_add(&cores, core);
  }
  return cores;
}

void tv_affinity_set(const tv_core_set *cores) {
#ifdef __linux__
  // This fails only if all of the cores have been taken away since, and then any core is better than none.
  (void)sched_setaffinity(0, sizeof *cores, (const cpu_set_t *)cores);
#else
  (void)cores;
#endif
}
