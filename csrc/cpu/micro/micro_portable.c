// The portable microkernels.
#include "cpu/simd/vec_portable.h"

#define TV_MICRO_TABLE tv_micro_portable
#define TV_MICRO_NAME "portable"
#include "cpu/micro/table.h"
