// The NEON microkernels.
#include "cpu/simd/vec_neon.h"

#define TV_MICRO_TABLE tv_micro_neon
#define TV_MICRO_NAME "neon"
#include "cpu/micro/table.h"
