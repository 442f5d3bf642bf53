// Operators that reorder or blank out elements by their positions.
#include <inttypes.h>

#include "ops/movement.h"
#include "ops/registry.h"

// The side of a block: its square must still be a size.
#define LARGEST_BLOCK ((int64_t)1 << 24)

static tv_status infer_trilu(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  TV_TRY(tv_infer_check_scalar(infer, 1));
  return tv_infer_same(infer);
}

static tv_status infer_reverse_sequence(tv_infer *infer) {
  const int batch_axis = (int)tv_node_int(infer->node, "batch_axis");
  if (batch_axis == tv_node_int(infer->node, "time_axis")) {
    return tv_fail(TV_MODEL_ERROR, "batch_axis and time_axis are both %d, but must differ", batch_axis);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  TV_TRY(tv_infer_check_rank(infer, 1, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, 1, 0, tv_shape_dim(tv_infer_shape(infer, 0), batch_axis)));
  return tv_infer_same(infer);
}

// Multiplies the channels by the block's area and divides height and width by its side, or the reverse.
static tv_status infer_blocks(tv_infer *infer, bool to_depth) {
  const int64_t side = tv_node_int(infer->node, "blocksize");
  if (side < 1 || side > LARGEST_BLOCK) {
    return tv_fail(TV_MODEL_ERROR, "blocksize is %" PRId64 ", but must be from 1 to %" PRId64, side,
                   LARGEST_BLOCK);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 4, 4));
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  output->rank = 4;
  output->dims[0] = tv_shape_dim(input, 0);
  for (int axis = 1; axis < 4; axis++) {
    const tv_dim size = tv_shape_dim(input, axis);
    const tv_dim factor = tv_dim_of(axis == 1 ? side * side : side);
    if (to_depth == (axis == 1)) {
      output->dims[axis] = tv_dim_multiply(infer->dims, size, factor);
    } else if (tv_dim_is_known(size) && size.value % factor.value != 0) {
      return tv_fail(TV_SHAPE_ERROR,
                     "with blocksize %" PRId64 ", axis %d of %s must be a multiple of %" PRId64, side, axis,
                     tv_shape_phrase(input).text, factor.value);
    } else {
      output->dims[axis] = tv_dim_floor_divide(infer->dims, size, factor);
    }
  }
  return tv_infer_check_overflow(infer);
}

static tv_status infer_depth_to_space(tv_infer *infer) {
  return infer_blocks(infer, false);
}

static tv_status infer_space_to_depth(tv_infer *infer) {
  return infer_blocks(infer, true);
}

#define DATA(name) TV_PORT(name, TV_CLASSIC, 'T', 0)
#define BLOCK_MODE TV_TEXT("mode", "DCR"), .choices = "DCR|CRD"

static const tv_op ops[] = {
    {.name = "Trilu",
     .since = 14,
     .summary = "Keeps the upper or lower triangle of each matrix, and zeroes the rest.",
     .inputs = TV_PORTS(DATA("input"), TV_PORT("k", TV_ONLY(TV_INT64), 0, TV_OPTIONAL)),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_INT("upper", 1)}),
     .infer = infer_trilu},
    {.name = "ReverseSequence",
     .since = 10,
     .summary = "Reverses the first steps of each sequence in a batch.",
     .inputs = TV_PORTS(DATA("input"), TV_PORT("sequence_lens", TV_ONLY(TV_INT64), 0, 0)),
     .outputs = TV_PORTS(DATA("Y")),
     .attributes = TV_ATTRIBUTES({TV_INT("batch_axis", 1), .choices = "0|1"},
                                 {TV_INT("time_axis", 0), .choices = "0|1"}),
     .infer = infer_reverse_sequence},
    {.name = "DepthToSpace",
     .since = 1,
     .summary = "Spreads channels out into square blocks of pixels.",
     .inputs = TV_PORTS(DATA("input")),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("blocksize", INT)}, {BLOCK_MODE, .since = 11}),
     .flags = TV_OP_SPATIAL,
     .infer = infer_depth_to_space},
    {.name = "SpaceToDepth",
     .since = 1,
     .summary = "Stacks square blocks of pixels up as channels.",
     .inputs = TV_PORTS(DATA("input")),
     .outputs = TV_PORTS(DATA("output")),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("blocksize", INT)}, {BLOCK_MODE, .since = 28}),
     .flags = TV_OP_SPATIAL,
     .infer = infer_space_to_depth},
};

TV_DEFINE_OPS(rearrange, ops);
