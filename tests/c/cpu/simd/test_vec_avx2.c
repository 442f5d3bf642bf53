#include "cpu/simd/vec_avx2.h"

#include "vec_checks.h"

int main(void) {
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    run_vec_checks();
  }
  return check_report();
}
