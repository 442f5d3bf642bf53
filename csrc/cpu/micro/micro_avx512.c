// The AVX-512 microkernels.
#include "cpu/simd/vec_avx512.h"

#define TV_MICRO_TABLE tv_micro_avx512
#define TV_MICRO_NAME "avx512"
#include "cpu/micro/table.h"
