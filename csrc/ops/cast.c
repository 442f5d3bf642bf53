// Operators that keep their input's shape and change its type, and Dropout, which seldom changes anything.
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_cast(tv_infer *infer) {
  TV_TRY(tv_infer_dtype_attribute(infer, "to", TV_UNDEFINED));
  return tv_infer_same(infer);
}

// A bool has one bit of meaning, and is cast by its byte.
static int width_of(tv_dtype dtype) {
  return dtype == TV_BOOL ? tv_dtype_bits(TV_UINT8) : tv_dtype_bits(dtype);
}

static tv_status infer_bit_cast(tv_infer *infer) {
  TV_TRY(infer_cast(infer));
  const tv_dtype from = infer->inputs[0]->type.dtype;
  const tv_dtype to = infer->outputs[0].type.dtype;
  if (from != TV_UNDEFINED && width_of(from) != width_of(to)) {
    return tv_fail(TV_MODEL_ERROR, "%s has %d bits and %s has %d, but the two must be equally wide",
                   tv_dtype_name(from), width_of(from), tv_dtype_name(to), width_of(to));
  }
  return TV_OK;
}

static tv_status infer_dropout(tv_infer *infer) {
  TV_TRY(tv_infer_check_scalar(infer, 1));
  TV_TRY(tv_infer_check_scalar(infer, 2));
  return tv_infer_same(infer);
}

#define BOOL TV_ONLY(TV_BOOL)
#define CASTABLE (TV_ANY & ~TV_COMPLEXES)
#define CASTABLE_LIKE (TV_MOVABLE & ~TV_COMPLEXES)
#define BIT_CASTABLE (TV_MOVABLE & ~TV_ONLY(TV_STRING))
#define DROPPABLE (TV_FLOATS | TV_FLOAT8S)
// clang-format off
#define ROUNDING \
  {TV_INT("saturate", 1), .since = 19}, {TV_TEXT("round_mode", "up"), .choices = "up|down|nearest", .since = 24}
// clang-format on

static const char dropout_summary[] = "Passes its input on, or in training zeroes a random part of it.";

static const tv_op ops[] = {
    {.name = "Cast",
     .since = 6,
     .summary = "Converts to another dtype.",
     .inputs = TV_PORTS(TV_PORT("input", CASTABLE, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", CASTABLE, 'U', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("to", INT)}, ROUNDING),
     .flags = TV_OP_ELEMENTWISE,
     .infer = infer_cast,
     .track = tv_track_elementwise},
    {.name = "CastLike",
     .since = 15,
     .summary = "Converts to the dtype of another tensor.",
     .inputs = TV_PORTS(TV_PORT("input", CASTABLE_LIKE, 'T', 0),
                        TV_PORT("target_type", CASTABLE_LIKE, 'U', TV_SHAPE_ONLY)),
     .outputs = TV_PORTS(TV_PORT("output", CASTABLE_LIKE, 'U', 0)),
     .attributes = TV_ATTRIBUTES(ROUNDING),
     .flags = TV_OP_ELEMENTWISE,
     .infer = tv_infer_same,
     .track = tv_track_elementwise},
    {.name = "BitCast",
     .since = 26,
     .summary = "Reads the same bits as another dtype of that width.",
     .inputs = TV_PORTS(TV_PORT("input", BIT_CASTABLE, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", BIT_CASTABLE, 'U', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("to", INT)}),
     .flags = TV_OP_ELEMENTWISE,
     .infer = infer_bit_cast},
    {.name = "Dropout",
     .since = 7,
     .summary = dropout_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_IEEE_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_IEEE_FLOATS, 'T', 0),
                         TV_PORT("mask", TV_IEEE_FLOATS, 'T', TV_OPTIONAL)),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("ratio", 0.5F)}),
     .infer = tv_infer_same},
    {.name = "Dropout",
     .since = 10,
     .summary = dropout_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_IEEE_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_IEEE_FLOATS, 'T', 0), TV_PORT("mask", BOOL, 0, TV_OPTIONAL)),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("ratio", 0.5F)}),
     .infer = tv_infer_same},
    {.name = "Dropout",
     .since = 12,
     .summary = dropout_summary,
     .inputs = TV_PORTS(TV_PORT("data", DROPPABLE, 'T', 0), TV_PORT("ratio", DROPPABLE, 'R', TV_OPTIONAL),
                        TV_PORT("training_mode", BOOL, 0, TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("output", DROPPABLE, 'T', 0), TV_PORT("mask", BOOL, 0, TV_OPTIONAL)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("seed", INT)}),
     .flags = TV_OP_RANDOM,
     .infer = infer_dropout},
};

TV_DEFINE_OPS(cast, ops);
