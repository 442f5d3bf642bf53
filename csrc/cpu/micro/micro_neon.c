// The NEON microkernels.
#ifndef __clang__
// gcc's first scheduling pass hoists a tile's loads until its sums no longer fit in the registers.
#pragma GCC optimize("no-schedule-insns")
#endif

#include "cpu/simd/vec_neon.h"

#define TV_MICRO_TABLE tv_micro_neon
#define TV_MICRO_NAME "neon"
#define TV_MICRO_FEATURES TV_CPU_NEON
#define TV_MICRO_GEMM_FAMILY tv_gemm_neon
#define TV_MICRO_LOOK_UP tv_look_up_neon
#include "cpu/micro/table.h"
