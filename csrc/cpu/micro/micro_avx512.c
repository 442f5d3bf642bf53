// The AVX-512 microkernels.
#include "cpu/simd/vec_avx512.h"

#define TV_MICRO_TABLE tv_micro_avx512
#define TV_MICRO_NAME "avx512"
#define TV_MICRO_FEATURES TV_CPU_AVX512
#define TV_MICRO_GEMM_FAMILY tv_gemm_avx512
#define TV_MICRO_LOOK_UP tv_look_up_avx512
#include "cpu/micro/table.h"
