// Attention in integers with AVX-512 VNNI.
#include "cpu/simd/vec_avx512_vnni.h"

#define INTEGERS_TABLE tv_attention_integers_vnni_avx512
#define INTEGERS_NAME "tiled attention, int16 and int8 vnni"
#define INTEGERS_FEATURES TV_CPU_AVX512_VNNI
#define INTEGERS_HAS_VNNI 1
#include "cpu/micro/attention_integers_body.h"
