// Attention in integers with AVX-512. Bytes would take as many multiplies as pairs do.
#include "cpu/simd/vec_avx512.h"

#define INTEGERS_TABLE tv_attention_integers_avx512
#define INTEGERS_NAME "tiled attention, int16 avx512"
#define INTEGERS_FEATURES TV_CPU_AVX512
#define INTEGERS_HAS_VNNI 0
#include "cpu/micro/attention_integers_body.h"
