// Open addressing with linear probing, at most half full.
#include "base/map.h"

#include <string.h>

#include "base/memory.h"

enum { FIRST_CAPACITY = 16, WORD = sizeof(uint64_t), LANES = 4 };

struct tv_map_entry {
  const void *key;  // NULL in a free entry.
  size_t length;
  uint64_t hash;
  void *value;
};

// One to one. The factors are the fractional bits of the golden ratio and of the square root of three.
static uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 32)) * 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 29)) * 0xBB67AE8584CAA73BU;
  return x ^ (x >> 32);
}

static uint64_t absorb(uint64_t state, const unsigned char *bytes, size_t length) {
  uint64_t word = 0;
  memcpy(&word, bytes, length);
  return mix(state ^ word);
}

uint64_t tv_hash(uint64_t seed, const void *bytes, size_t length) {
  const unsigned char *next = bytes;
  uint64_t state = mix(mix(~seed) + length);
  // Independent lanes hide the latency of the multiplies on long inputs, such as weights.
  const size_t round = (size_t)LANES * WORD;
  if (length >= 2 * round) {
    uint64_t lanes[LANES] = {mix(state + 1), mix(state + 2), mix(state + 3), mix(state + 4)};
    for (; length >= round; length -= round, next += round) {
#pragma GCC unroll 4
      for (size_t lane = 0; lane < LANES; lane++) {
        lanes[lane] = absorb(lanes[lane], next + lane * WORD, WORD);
      }
    }
    for (size_t lane = 0; lane < LANES; lane++) {
      state = mix(state ^ lanes[lane]);
    }
  }
  for (; length >= WORD; length -= WORD, next += WORD) {
    state = absorb(state, next, WORD);
  }
  return length > 0 ? absorb(state, next, length) : state;
}

static struct tv_map_entry describe(const void *key, size_t length, void *value) {
  // An address differs from process to process, so a file cannot hold names that are chosen to collide.
  static const char empty[1];
  key = key != NULL ? key : empty;
  return (struct tv_map_entry){key, length, tv_hash((uintptr_t)empty, key, length), value};
}

// The entry with that key, or else the free one where it belongs.
static struct tv_map_entry *find(const tv_map *map, const struct tv_map_entry *wanted) {
  for (size_t index = wanted->hash;; index++) {
    struct tv_map_entry *entry = &map->entries[index & (map->capacity - 1)];
    if (entry->key == NULL || (entry->hash == wanted->hash && entry->length == wanted->length &&
                               memcmp(entry->key, wanted->key, wanted->length) == 0)) {
      return entry;
    }
  }
}

static tv_status grow(tv_map *map) {
  tv_map larger = {.count = map->count, .capacity = map->capacity > 0 ? 2 * map->capacity : FIRST_CAPACITY};
  larger.entries = tv_allocate(larger.capacity, sizeof *larger.entries);
  if (larger.entries == NULL) {
    return tv_out_of_memory();
  }
  for (size_t i = 0; i < map->capacity; i++) {
    if (map->entries[i].key != NULL) {
      *find(&larger, &map->entries[i]) = map->entries[i];
    }
  }
  struct tv_map_entry *old = map->entries;
  *map = larger;
  tv_free(old);
  return TV_OK;
}

void *tv_map_get(const tv_map *map, const void *key, size_t length) {
  if (map->count == 0) {
    return NULL;
  }
  struct tv_map_entry wanted = describe(key, length, NULL);
  return find(map, &wanted)->value;
}

tv_status tv_map_put(tv_map *map, const void *key, size_t length, void *value) {
  struct tv_map_entry wanted = describe(key, length, value);
  if (map->capacity == 0 || find(map, &wanted)->key == NULL) {
    if (2 * map->count >= map->capacity) {
      TV_TRY(grow(map));
    }
    map->count++;
  }
  *find(map, &wanted) = wanted;
  return TV_OK;
}

void *tv_map_get_name(const tv_map *map, const char *name) {
  return tv_map_get(map, name, strlen(name));
}

tv_status tv_map_put_name(tv_map *map, const char *name, void *value) {
  return tv_map_put(map, name, strlen(name), value);
}

void tv_map_remove_name(tv_map *map, const char *name) {
  struct tv_map_entry wanted = describe(name, strlen(name), NULL);
  struct tv_map_entry *entry = map->count > 0 ? find(map, &wanted) : NULL;
  if (entry == NULL || entry->key == NULL) {
    return;
  }
  map->count--;
  *entry = (struct tv_map_entry){0};
  // The entries up to the next free one may have been probed past it, so they are placed again.
  for (size_t index = (size_t)(entry - map->entries) + 1;; index++) {
    entry = &map->entries[index & (map->capacity - 1)];
    if (entry->key == NULL) {
      return;
    }
    struct tv_map_entry moved = *entry;
    *entry = (struct tv_map_entry){0};
    *find(map, &moved) = moved;
  }
}

void tv_map_free(tv_map *map) {
  tv_free(map->entries);
  *map = (tv_map){0};
}
