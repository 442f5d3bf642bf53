// Attention in integers with AVX-VNNI.
#include "cpu/simd/vec_avx2_vnni.h"

#define INTEGERS_TABLE tv_attention_integers_vnni_avx2
#define INTEGERS_NAME "tiled attention, int16 and int8 avx-vnni"
#define INTEGERS_FEATURES TV_CPU_AVX_VNNI
#define INTEGERS_HAS_VNNI 1
#include "cpu/micro/attention_integers_body.h"
