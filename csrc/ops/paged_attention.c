#include "ops/paged_attention.h"

#include "ops/attention.h"

static tv_status infer_paged_attention(tv_infer *infer) {
  tv_heads_shape query;
  tv_heads_shape key;
  tv_heads_shape value;
  TV_TRY(tv_infer_heads(infer, TV_PAGED_QUERY, "heads", &query));
  TV_TRY(tv_infer_heads(infer, TV_PAGED_KEY, "shared_heads", &key));
  TV_TRY(tv_infer_heads(infer, TV_PAGED_VALUE, "shared_heads", &value));
  TV_TRY(tv_check_head_groups(query.heads, key.heads));
  if (tv_dim_differ(query.length, key.length) || tv_dim_differ(query.length, value.length) ||
      tv_dim_differ(query.batch, key.batch) || tv_dim_differ(query.batch, value.batch) ||
      tv_dim_differ(query.depth, key.depth) || tv_dim_differ(key.heads, value.heads)) {
    return tv_fail(TV_SHAPE_ERROR, "each new token must have one query, one key and one value");
  }
  const tv_shape scores = {4, {query.batch, query.heads, query.length, tv_dim_unknown()}};
  for (int mask = TV_PAGED_MASKS; mask < infer->input_count; mask++) {
    TV_TRY(tv_infer_check_broadcast(infer, mask, &scores, 1));
  }
  *tv_infer_output_shape(infer, 0) =
      tv_infer_shape(infer, TV_PAGED_QUERY)->rank == 3
          ? (tv_shape){3, {query.batch, query.length, tv_dim_multiply(infer->dims, query.heads, value.depth)}}
          : (tv_shape){4, {query.batch, query.heads, query.length, value.depth}};
  return TV_OK;
}

#define WIDE(name, flags) TV_PORT(name, TV_ONLY(TV_FLOAT32), 'T', flags)

// `keys` is also an index into a tv_paged_batch's layers. The masks are described as FusedAttention's are.
const tv_op tv_paged_attention = {
    .name = "PagedAttention",
    .domain = TV_DOMAIN,
    .since = 1,
    .flags = TV_OP_SENSITIVE,
    .infer = infer_paged_attention,
    .inputs = TV_PORTS(WIDE("Q", 0), WIDE("K", 0), WIDE("V", 0), WIDE("cos", TV_OPTIONAL),
                       WIDE("sin", TV_OPTIONAL), WIDE("sinks", TV_OPTIONAL),
                       TV_PORT("masks", TV_NUMBERS | TV_ONLY(TV_BOOL), 0, TV_OPTIONAL | TV_VARIADIC)),
    .outputs = TV_PORTS(WIDE("Y", 0)),
    .attributes =
        TV_ATTRIBUTES({TV_REQUIRED("keys", INT)}, {TV_REQUIRED("values", INT)}, {TV_INT("heads", 0)},
                      {TV_INT("shared_heads", 0)}, {TV_MAYBE("scale", FLOAT)}, {TV_FLOAT("softcap", 0.0F)},
                      {TV_INT("left_window_size", -1)}, {TV_INT("right_window_size", -1)},
                      {TV_INT("rotary_interleaved", 0)}, {TV_MAYBE("mask_kinds", INTS)},
                      {TV_MAYBE("mask_fills", FLOATS)}, {TV_INT("guard", 1)})};
