// The portable microkernels.
#include "cpu/simd/vec_portable.h"

#define TV_MICRO_TABLE tv_micro_portable
#define TV_MICRO_NAME "portable"
#define TV_MICRO_FEATURES 0
#define TV_MICRO_GEMM_FAMILY tv_gemm_portable
#define TV_MICRO_LOOK_UP tv_look_up_portable
#include "cpu/micro/table.h"
