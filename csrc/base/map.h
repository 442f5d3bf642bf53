// A hash map from byte strings to pointers. It borrows its keys, which must outlive it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// Zero-initialise it.
typedef struct tv_map {
  struct tv_map_entry *entries;
  size_t count;
  size_t capacity;
} tv_map;

// A well-mixed 64-bit hash, the same in every process. Chain calls through `seed`.
uint64_t tv_hash(uint64_t seed, const void *bytes, size_t length);

// A missing key reads as NULL, and putting NULL hides a key.
void *tv_map_get(const tv_map *map, const void *key, size_t length);
TV_MUST_USE tv_status tv_map_put(tv_map *map, const void *key, size_t length, void *value);
void *tv_map_get_name(const tv_map *map, const char *name);
TV_MUST_USE tv_status tv_map_put_name(tv_map *map, const char *name, void *value);
// Afterwards the map no longer refers to the key.
void tv_map_remove_name(tv_map *map, const char *name);
void tv_map_free(tv_map *map);
