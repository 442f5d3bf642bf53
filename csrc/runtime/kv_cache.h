// Inputs that are longer in every run, as in decoding. A plan for each length would never be used twice, so
// their axes are left dynamic.
#pragma once

#include "graph/graph.h"

#define TV_NO_AXIS (-1)

// An input that an output extends from run to run, as a cache of keys is.
typedef struct tv_kv_cache {
  int axis;  // Or TV_NO_AXIS for an input that is no cache.
  int output;
  int64_t capacity;  // How far its memory reaches along the axis; 0 if it must not be written.
  bool extended;     // Set by a run that gives the output in such memory. It has then updated `capacity`.
} tv_kv_cache;

// What a graph makes of a value that is carried from an output to an input. A branch of an If that does not
// read the input at all starts it afresh, which leaves the kind to the other branch.
typedef enum tv_succession {
  TV_COMPUTED,  // Only the values can tell.
  TV_APPENDED,
  TV_PASSED_ALONG,  // It stays as it is, as an encoder's cache does.
  // The same, but the branch that reads it gives an empty tensor for it, as in Optimum's merged decoders.
  TV_PLACEHOLDER,
} tv_succession;

static inline bool tv_succession_keeps(tv_succession succession) {
  return succession == TV_PASSED_ALONG || succession == TV_PLACEHOLDER;
}

// `out_axis` gets the axis along which inference has proved the output longer, or TV_NO_AXIS.
tv_succession tv_succession_of(const tv_value *input, const tv_value *output, int *out_axis);
// Fills in an entry for each input, and returns how many of them a node appends to, to make an output.
int tv_find_kv_caches(const tv_graph *graph, tv_kv_cache *out_caches);
// Gives each input a bit for each of its axes that is expected to grow. Returns the longest cache's length.
int64_t tv_find_dynamic_axes(const tv_graph *graph, const tv_kv_cache *caches, const tv_tensor *inputs,
                             uint32_t *out_axes);
