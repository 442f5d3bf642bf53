#include <immintrin.h>

#include "cpu/micro/lookup.h"

// Sixteen entries at a time. A shuffle gives zero where the highest bit is set, as the saturating sum sets it
// for every byte outside those entries.
void tv_look_up_avx2(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  int64_t done = 0;
  for (; done + 32 <= count; done += 32) {
    __m256i bytes = _mm256_loadu_si256((const __m256i *)(x + done));
    __m256i found = _mm256_setzero_si256();
    for (int first = 0; first <= UINT8_MAX; first += 16) {
      const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(table + first)));
      found |= _mm256_shuffle_epi8(entries, _mm256_adds_epu8(bytes, _mm256_set1_epi8(0x70)));
      bytes = _mm256_sub_epi8(bytes, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256((__m256i *)(y + done), found);
  }
  tv_look_up_portable(table, x + done, count - done, y + done);
}
