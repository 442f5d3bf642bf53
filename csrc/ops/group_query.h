// GroupQueryAttention's inputs. Its outputs are those of ops/attention.h.
#pragma once

enum {
  TV_GROUP_QUERY,  // holds the keys and the values too, if those are absent
  TV_GROUP_KEY,
  TV_GROUP_VALUE,
  TV_GROUP_PAST_KEY,
  TV_GROUP_PAST_VALUE,
  TV_GROUP_LAST_POSITIONS,  // for each batch entry, of its last new token
  TV_GROUP_TOTAL_LENGTH,
  TV_GROUP_COS,
  TV_GROUP_SIN,
  TV_GROUP_POSITIONS,
  TV_GROUP_BIAS,
  TV_GROUP_SINKS,
  TV_GROUP_FIRST_UNSUPPORTED,
};
