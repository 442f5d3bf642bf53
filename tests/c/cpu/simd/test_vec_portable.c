#include "cpu/simd/vec_portable.h"

#include "vec_checks.h"

int main(void) {
  run_vec_checks();
  return check_report();
}
