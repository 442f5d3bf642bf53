// Rotary position embeddings.
#include <inttypes.h>

#include "ops/attention.h"
#include "ops/registry.h"

enum { X, COS, SIN, POSITIONS };

static tv_status infer_rotary(tv_infer *infer) {
  tv_heads_shape x;
  TV_TRY(tv_infer_heads(infer, X, "num_heads", &x));
  const int64_t asked = tv_node_int(infer->node, "rotary_embedding_dim");
  const tv_dim rotated = asked != 0 ? tv_dim_of(asked) : x.depth;
  if (tv_dim_is_known(rotated) && (rotated.value < 0 || rotated.value % 2 != 0 ||
                                   (tv_dim_is_known(x.depth) && rotated.value > x.depth.value))) {
    return tv_fail(TV_SHAPE_ERROR, "cannot rotate %" PRId64 " elements of a head of %s: they go in pairs",
                   rotated.value, tv_dim_phrase(x.depth).text);
  }
  const tv_dim pairs = tv_dim_floor_divide(infer->dims, rotated, tv_dim_of(2));
  const bool has_positions = tv_infer_input(infer, POSITIONS) != NULL;
  const tv_shape table = {2, {tv_shape_dim(tv_infer_shape(infer, COS), 0), pairs}};
  for (int input = COS; input <= SIN; input++) {
    TV_TRY(has_positions ? tv_infer_check_shape(infer, input, &table)
                         : tv_infer_check_rank(infer, input, 3, 3));
    TV_TRY(tv_infer_check_dim(infer, input, -1, pairs));
    TV_TRY(has_positions
               ? TV_OK
               : tv_infer_check_broadcast(infer, input, &(tv_shape){3, {x.batch, x.length, pairs}}, 0));
  }
  TV_TRY(tv_infer_check_rank(infer, POSITIONS, 2, 2));
  TV_TRY(tv_infer_check_broadcast(infer, POSITIONS, &(tv_shape){2, {x.batch, x.length}}, 0));
  return tv_infer_same(infer);
}

static tv_status infer_fused_rotary(tv_infer *infer) {
  const tv_dim depth = tv_shape_dim(tv_infer_shape(infer, X), -1);
  for (int input = X; input <= SIN; input++) {
    TV_TRY(tv_infer_check_dim(infer, input, -1, depth));
  }
  return tv_infer_broadcast(infer);
}

#define NARROW(name) TV_PORT(name, TV_FLOATS_TO_32, 'T', 0)

static const tv_op ops[] = {
    {.name = "RotaryEmbedding",
     .since = 23,
     .summary = "Rotates pairs of each head's elements by angles that depend on the token's position.",
     .infer = infer_rotary,
     .inputs = TV_PORTS(NARROW("X"), NARROW("cos_cache"), NARROW("sin_cache"),
                        TV_PORT("position_ids", TV_ONLY(TV_INT64), 0, TV_OPTIONAL)),
     .outputs = TV_PORTS(NARROW("Y")),
     .attributes = TV_ATTRIBUTES({TV_INT("interleaved", 0), .choices = "0|1"}, {TV_MAYBE("num_heads", INT)},
                                 {TV_INT("rotary_embedding_dim", 0)})},
    {.name = "FusedRotary",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Computes X * cos + concat(-second half of X, first half of X) * sin.",
     .infer = infer_fused_rotary,
     .inputs = TV_PORTS(NARROW("X"), NARROW("cos"), NARROW("sin")),
     .outputs = TV_PORTS(NARROW("Y"))},
};

TV_DEFINE_OPS(rotary, ops);
