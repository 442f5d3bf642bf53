#include "cpu/common/ranking.h"
#include "cpu/common/paced.h"

#define SIGN_BIT ((uint64_t)1 << 63)

enum {
  // Up to here, insertion is cheaper than clearing and adding up the buckets.
  SHORT_LIST = 48,
  DIGIT_BITS = 8,
  BUCKETS = 1 << DIGIT_BITS,
  MOVE_COST = 4,
};

static uint64_t double_key(uint64_t bits) {
  const uint64_t infinity = (uint64_t)0x7ff << 52;
  if ((bits & ~SIGN_BIT) > infinity) {
    return UINT64_MAX;
  }
  return bits > SIGN_BIT ? ~bits : bits | SIGN_BIT;
}

void tv_ranking_keys(tv_dtype dtype, const void *source, int64_t stride, int64_t count, uint64_t *out_keys) {
  if (dtype == TV_FLOAT32) {
    for (int64_t index = 0; index < count; index++) {
      out_keys[index] = tv_float_key(((const float *)source)[index * stride]);
    }
  } else if (tv_dtype_is_float(dtype)) {
    tv_dtype_convert(count, dtype, source, stride, TV_FLOAT64, out_keys, 1);
    for (int64_t index = 0; index < count; index++) {
      out_keys[index] = double_key(out_keys[index]);
    }
  } else {
    tv_dtype_convert(count, dtype, source, stride, TV_INT64, out_keys, 1);
    const uint64_t flip = dtype == TV_UINT64 ? 0 : SIGN_BIT;
    for (int64_t index = 0; index < count; index++) {
      out_keys[index] ^= flip;
    }
  }
}

static void sort_by_insertion(tv_ranked *items, int64_t count) {
  for (int64_t next = 1; next < count; next++) {
    const tv_ranked item = items[next];
    int64_t place = next;
    for (; place > 0 && items[place - 1].key > item.key; place--) {
      items[place] = items[place - 1];
    }
    items[place] = item;
  }
}

static void sort_by_digit(const tv_ranked *source, tv_ranked *target, int64_t count, int shift,
                          tv_pace *pace) {
  int64_t places[BUCKETS] = {0};
  TV_FOR_PIECES (first, length, count, 1, pace) {
    for (int64_t index = first; index < first + length; index++) {
      places[(source[index].key >> shift) % BUCKETS]++;
    }
  }
  int64_t total = 0;
  for (int bucket = 0; bucket < BUCKETS; bucket++) {
    const int64_t size = places[bucket];
    places[bucket] = total;
    total += size;
  }
  TV_FOR_PIECES (first, length, count, MOVE_COST, pace) {
    for (int64_t index = first; index < first + length; index++) {
      target[places[(source[index].key >> shift) % BUCKETS]++] = source[index];
    }
  }
}

// A radix sort from the lowest digit up, which skips the digits that all keys share.
void tv_ranking_sort(tv_ranked *items, tv_ranked *spare, int64_t count, tv_pace *pace) {
  if (count <= SHORT_LIST) {
    sort_by_insertion(items, count);
    return;
  }
  uint64_t varying = 0;
  TV_FOR_PIECES (first, length, count, 1, pace) {
    for (int64_t index = first; index < first + length; index++) {
      varying |= items[index].key ^ items[0].key;
    }
  }
  tv_ranked *lists[] = {items, spare};
  int current = 0;
  for (int shift = 0; shift < 64; shift += DIGIT_BITS) {
    if ((varying >> shift) % BUCKETS != 0) {
      sort_by_digit(lists[current], lists[1 - current], count, shift, pace);
      current = 1 - current;
    }
  }
  if (current != 0) {
    tv_paced_copy(pace, items, spare, (size_t)count * sizeof *items);
  }
}
