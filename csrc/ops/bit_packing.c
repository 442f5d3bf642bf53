// Pack and Unpack: small unsigned codes to and from a stream of bits.
#include "ops/bit_packing.h"

#include <inttypes.h>

#include "base/checked.h"
#include "ops/movement.h"
#include "ops/registry.h"

tv_status tv_code_groups_read(const tv_node *node, tv_code_groups *out_groups) {
  const tv_attribute *bits = tv_node_attribute(node, "bits");
  const tv_attribute *radix = tv_node_attribute(node, "radix");
  const tv_attribute *size = tv_node_attribute(node, "group_size");
  if (bits ? radix || size : !radix || !size) {
    return tv_fail(TV_MODEL_ERROR, "give either attribute 'bits', or both 'radix' and 'group_size'");
  }
  if (bits) {
    *out_groups = (tv_code_groups){(int64_t)1 << bits->integer, 1, (int)bits->integer};
    return TV_OK;
  }
  bool fits = radix->integer >= 2 && radix->integer <= UINT8_MAX + 1 && size->integer > 0;
  int64_t values = 1;
  for (int64_t digit = 0; fits && digit < size->integer; digit++) {
    fits = tv_checked_multiply(values, radix->integer, &values);
  }
  if (!fits) {
    return tv_fail(TV_MODEL_ERROR,
                   "radix %" PRId64 " must be from 2 to 256, and its power of group_size %" PRId64
                   " from 2 to the largest int64",
                   radix->integer, size->integer);
  }
  *out_groups = (tv_code_groups){radix->integer, size->integer, 64 - __builtin_clzll((uint64_t)values - 1)};
  return TV_OK;
}

static tv_dim count_words(tv_dims *dims, const tv_code_groups *groups, tv_dim codes, tv_dtype word) {
  const tv_dim count = tv_dim_ceil_divide(dims, codes, tv_dim_of(groups->size));
  return tv_dim_ceil_divide(dims, tv_dim_multiply(dims, count, tv_dim_of(groups->bits)),
                            tv_dim_of(tv_dtype_bits(word)));
}

static tv_status infer_packing(tv_infer *infer) {
  const tv_fact *count = tv_infer_input(infer, 1);
  tv_code_groups groups = {0};
  TV_TRY(tv_code_groups_read(infer->node, &groups));
  TV_TRY(count ? tv_infer_check_scalar(infer, 1) : tv_infer_dtype_attribute(infer, "output_type", TV_UINT8));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = *tv_infer_shape(infer, 0);
  if (!tv_shape_has_rank(output)) {
    return TV_OK;
  }
  int axis = 0;
  TV_TRY(tv_infer_axis(infer, output->rank, &axis));
  if (!count) {
    output->dims[axis] = count_words(infer->dims, &groups, output->dims[axis], infer->outputs[0].type.dtype);
    return TV_OK;
  }
  output->dims[axis] = tv_fact_element(count, 0);
  return tv_infer_check_dim(
      infer, 0, axis, count_words(infer->dims, &groups, output->dims[axis], infer->inputs[0]->type.dtype));
}

#define CODES(name) TV_PORT(name, TV_ONLY(TV_UINT8), 0, 0)
#define WORDS(name) TV_PORT(name, TV_ONLY(TV_UINT8) | TV_ONLY(TV_UINT32), 'W', 0)
// clang-format off
#define GROUPS                                                                     \
  {TV_INT("axis", -1)}, {TV_MAYBE("bits", INT), .choices = "1|2|3|4|5|6|7|8"}, \
  {TV_MAYBE("group_size", INT)}, {TV_MAYBE("radix", INT)}
// clang-format on

static const tv_op ops[] = {
    {.name = "Pack",
     .since = 29,
     .summary = "Packs small unsigned codes tightly into words.",
     .inputs = TV_PORTS(CODES("X")),
     .outputs = TV_PORTS(WORDS("Y")),
     .attributes = TV_ATTRIBUTES(GROUPS, {TV_INT("output_type", TV_UINT8)}),
     .infer = infer_packing},
    {.name = "Unpack",
     .since = 29,
     .summary = "Unpacks `count` small unsigned codes from words.",
     .inputs = TV_PORTS(WORDS("X"), TV_PORT("count", TV_ONLY(TV_INT64), 0, TV_SHAPING)),
     .outputs = TV_PORTS(CODES("Y")),
     .attributes = TV_ATTRIBUTES(GROUPS),
     .infer = infer_packing},
};

TV_DEFINE_OPS(bit_packing, ops);
