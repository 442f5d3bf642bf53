// Attention in integers with AVX2. Bytes would take as many multiplies as pairs do.
#include "cpu/simd/vec_avx2.h"

#define INTEGERS_TABLE tv_attention_integers_avx2
#define INTEGERS_NAME "tiled attention, int16 avx2"
#define INTEGERS_FEATURES TV_CPU_AVX2
#define INTEGERS_HAS_VNNI 0
#include "cpu/micro/attention_integers_body.h"
