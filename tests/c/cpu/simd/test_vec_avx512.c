#include "cpu/simd/vec_avx512.h"

#include "vec_checks.h"

int main(void) {
#ifndef TV_AVX512_EMULATED
  if (!__builtin_cpu_supports("avx512dq")) {
    return check_report();
  }
#endif
  run_vec_checks();
  return check_report();
}
