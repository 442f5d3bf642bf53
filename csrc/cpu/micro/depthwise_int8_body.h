// The body of depthwise_int8.h.
#pragma once

#include "base/cpu.h"
#include "cpu/micro/depthwise_int8.h"
#include "cpu/simd/vec.h"

enum { DEPTHWISE_INT8_PIXELS = 4, DEPTHWISE_INT8_VECTORS = TV_VEC_REGISTERS / 8 };

// A last tile repeats its first pixel in place of those that are missing.
TV_INLINE void depthwise_int8_channels(bool vnni, int vectors, const tv_depthwise_int8_call *call,
                                       int64_t channel) {
  const int64_t *const end = call->taps + call->tap_count;
  for (int64_t first = 0; first < call->pixel_count; first += DEPTHWISE_INT8_PIXELS) {
    const uint8_t *x[DEPTHWISE_INT8_PIXELS];
    tv_words sums[DEPTHWISE_INT8_PIXELS][DEPTHWISE_INT8_VECTORS];
    TV_UNROLL
    for (int pixel = 0; pixel < DEPTHWISE_INT8_PIXELS; pixel++) {
      x[pixel] = call->x + call->pixels[first + pixel < call->pixel_count ? first + pixel : first] + channel;
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[pixel][v] = tv_words_load(call->starts + channel + v * TV_VEC_WIDTH);
      }
    }
    const int32_t *row = call->weights + channel;
    const int64_t *tap = call->taps;
    do {
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        const tv_words weights = tv_words_load(row + v * TV_VEC_WIDTH) -
                                 tv_words_load(call->zero_points + channel + v * TV_VEC_WIDTH);
        TV_UNROLL
        for (int pixel = 0; pixel < DEPTHWISE_INT8_PIXELS; pixel++) {
          const tv_words bytes = tv_words_load_uint8(x[pixel] + *tap + v * TV_VEC_WIDTH);
          sums[pixel][v] = vnni ? tv_words_add_product_vnni(sums[pixel][v], bytes, weights)
                                : tv_words_add_product(sums[pixel][v], bytes, weights);
        }
      }
      row += call->weight_stride;
    } while (++tap < end);
    int32_t *target = call->sums + first * TV_SUM_COLUMNS + channel;
    TV_UNROLL
    for (int pixel = 0; pixel < DEPTHWISE_INT8_PIXELS; pixel++) {
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        tv_words_store(target + pixel * TV_SUM_COLUMNS + v * TV_VEC_WIDTH, sums[pixel][v]);
      }
    }
  }
}

// The call is a copy, which the stores cannot alias.
TV_INLINE void depthwise_int8_tiles(bool vnni, tv_depthwise_int8_call call) {
  int64_t channel = 0;
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    const int vectors = 1 << power;
    for (; vectors <= DEPTHWISE_INT8_VECTORS && channel + (vectors - 1) * TV_VEC_WIDTH < call.channels;
         channel += vectors * TV_VEC_WIDTH) {
      depthwise_int8_channels(vnni, vectors, &call, channel);
    }
  }
}

static void depthwise_int8_sum(const tv_depthwise_int8_call *call) {
  if (TV_VEC_VNNI && tv_cpu_has(TV_CPU_AVX512_VNNI)) {
    depthwise_int8_tiles(true, *call);
  } else {
    depthwise_int8_tiles(false, *call);
  }
}

static const tv_micro_depthwise_int8 depthwise_int8_table = {.sum = depthwise_int8_sum};
