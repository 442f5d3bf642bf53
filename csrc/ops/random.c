// Operators that draw random numbers.
#include <inttypes.h>

#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_from_attributes(tv_infer *infer) {
  const tv_ints sizes = tv_node_ints(infer->node, "shape");
  TV_TRY(tv_infer_dtype_attribute(infer, "dtype", TV_FLOAT32));
  TV_TRY(tv_shape_set_unknown(tv_infer_output_shape(infer, 0), sizes.count));
  tv_shape_set_known(tv_infer_output_shape(infer, 0), (int)sizes.count, sizes.items);
  return TV_OK;
}

static tv_status infer_like(tv_infer *infer) {
  TV_TRY(tv_infer_dtype_attribute(infer, "dtype", infer->inputs[0]->type.dtype));
  return tv_infer_same(infer);
}

static tv_status infer_multinomial(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  const int64_t samples = tv_node_int(infer->node, "sample_size");
  TV_TRY(tv_infer_check_rank(infer, 0, 2, 2));
  if (tv_dim_is(tv_shape_dim(input, 1), 0)) {
    return tv_fail(TV_SHAPE_ERROR, "an input of shape %s has no class to draw", tv_shape_phrase(input).text);
  }
  if (samples < 0) {
    return tv_fail(TV_MODEL_ERROR, "sample_size is %" PRId64 ", but cannot be negative", samples);
  }
  *tv_infer_output_shape(infer, 0) = (tv_shape){2, {tv_shape_dim(input, 0), tv_dim_of(samples)}};
  return tv_infer_dtype_attribute(infer, "dtype", TV_INT32);
}

// clang-format off
#define SEED {TV_MAYBE("seed", FLOAT)}
#define NORMAL {TV_FLOAT("mean", 0)}, {TV_FLOAT("scale", 1)}, SEED
#define UNIFORM {TV_FLOAT("high", 1)}, {TV_FLOAT("low", 0)}, SEED
// clang-format on
#define GIVES(dtypes) .outputs = TV_PORTS(TV_PORT("output", dtypes, 'U', 0)), .flags = TV_OP_RANDOM
#define OF_SHAPE(...)                                                                                    \
  .attributes = TV_ATTRIBUTES({TV_INT("dtype", TV_FLOAT32)}, {TV_REQUIRED("shape", INTS)}, __VA_ARGS__), \
  .infer = infer_from_attributes, GIVES(TV_FLOATS)
#define LIKE_INPUT(...)                                                 \
  .inputs = TV_PORTS(TV_PORT("input", TV_CLASSIC, 'T', TV_SHAPE_ONLY)), \
  .attributes = TV_ATTRIBUTES({TV_MAYBE("dtype", INT)}, __VA_ARGS__), .infer = infer_like, GIVES(TV_FLOATS)

static const tv_op ops[] = {
    {.name = "RandomNormal", .since = 1, .summary = "Draws from a normal distribution.", OF_SHAPE(NORMAL)},
    {.name = "RandomUniform", .since = 1, .summary = "Draws from a uniform distribution.", OF_SHAPE(UNIFORM)},
    {.name = "RandomNormalLike",
     .since = 1,
     .summary = "Draws from a normal distribution, in the shape of its input.",
     LIKE_INPUT(NORMAL)},
    {.name = "RandomUniformLike",
     .since = 1,
     .summary = "Draws from a uniform distribution, in the shape of its input.",
     LIKE_INPUT(UNIFORM)},
    {.name = "Bernoulli",
     .since = 15,
     .summary = "Draws a one with each given probability, and otherwise a zero.",
     .inputs = TV_PORTS(TV_PORT("input", TV_FLOATS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("dtype", INT)}, SEED),
     .infer = infer_like,
     GIVES(TV_NUMBERS | TV_ONLY(TV_BOOL))},
    {.name = "Multinomial",
     .since = 7,
     .summary = "Draws classes by their unnormalised log-probabilities.",
     .inputs = TV_PORTS(TV_PORT("input", TV_FLOATS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("dtype", TV_INT32)}, {TV_INT("sample_size", 1)}, SEED),
     .infer = infer_multinomial,
     GIVES(TV_INDICES)},
};

TV_DEFINE_OPS(random, ops);
