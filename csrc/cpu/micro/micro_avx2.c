// The AVX2 microkernels.
#include "cpu/simd/vec_avx2.h"

#define TV_MICRO_TABLE tv_micro_avx2
#define TV_MICRO_NAME "avx2"
#define TV_MICRO_FEATURES TV_CPU_AVX2
#define TV_MICRO_GEMM_FAMILY tv_gemm_avx2
#define TV_MICRO_LOOK_UP tv_look_up_avx2
#include "cpu/micro/table.h"
