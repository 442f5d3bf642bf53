// Layer, RMS and group normalisation. The core is matched first, with a scale of ones. The factor and the
// offset that follow it, if any do, then move into the new node.
#include "passes/fuse/fuse.h"
#include "passes/fuse/linear_weights.h"
#include "passes/rewrite/pattern.h"

// Whether the node averages over the last axes of its input, and keeps them.
static bool averages_last_axes(const tv_node *mean, int *out_first_axis) {
  const int rank = tv_value_shape(tv_node_input(mean, 0))->rank;
  tv_known_ints axes;
  if (rank < 1 || tv_node_int(mean, "keepdims") == 0 || !tv_node_known_ints(mean, 1, "axes", &axes) ||
      axes.count == 0) {
    return false;
  }
  unsigned mask = 0;
  for (int index = 0; index < axes.count; index++) {
    mask |= 1U << (axes.items[index] < 0 ? axes.items[index] + rank : axes.items[index]);
  }
  *out_first_axis = __builtin_ctz(mask);
  return mask == (1U << rank) - (1U << *out_first_axis);
}

static bool normalized_shape(const tv_value *x, int first_axis, tv_shape *out_shape) {
  const tv_shape *shape = tv_value_shape(x);
  out_shape->rank = shape->rank - first_axis;
  for (int axis = 0; axis < out_shape->rank; axis++) {
    out_shape->dims[axis] = shape->dims[first_axis + axis];
  }
  return tv_shape_is_static(out_shape);
}

static tv_value *expand(tv_edit *edit, tv_value *value, const tv_shape *shape) {
  return TV_ADD(edit, "Expand", {value, tv_edit_dims(edit, shape->dims, shape->rank)});
}

static bool fuse_core(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  const tv_node *mean = tv_match_node(match, "mean");
  const tv_value *offset = tv_match_value(match, "epsilon");
  double epsilon = 0;
  int axis = 0;
  int mean_axis = 0;
  tv_shape shape;
  if (!tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(x)) || !tv_value_number(offset, &epsilon) ||
      tv_value_shape(offset)->rank > tv_value_shape(x)->rank ||
      !averages_last_axes(tv_match_node(match, "variance"), &axis) || !normalized_shape(x, axis, &shape) ||
      (mean != NULL && !(averages_last_axes(mean, &mean_axis) && mean_axis == axis))) {
    return false;
  }
  tv_value *ones = expand(edit, tv_edit_scalar(edit, tv_value_dtype(x), 1), &shape);
  tv_edit_replace_root(edit,
                       TV_ADD(edit, mean != NULL ? "LayerNormalization" : "RMSNormalization", {x, ones},
                              {TV_SET_INT("axis", -shape.rank), TV_SET_FLOAT("epsilon", (float)epsilon)}));
  return true;
}

// Whether a constant varies over the normalised axes alone, and broadcasts nothing.
static bool fits_parameters(const tv_node *norm, const tv_value *constant, tv_shape *out_shape) {
  const tv_value *x = tv_node_input(norm, 0);
  const tv_shape *shape = tv_value_shape(constant);
  const int rank = tv_value_shape(x)->rank;
  const int64_t axis = tv_node_int(norm, "axis");
  if (rank < shape->rank || tv_value_dtype(constant) != tv_value_dtype(x) ||
      tv_value_dtype(tv_node_input(norm, 1)) != tv_value_dtype(x) ||
      !normalized_shape(x, (int)(axis < 0 ? axis + rank : axis), out_shape)) {
    return false;
  }
  for (int back = 1; back <= shape->rank; back++) {
    const tv_dim size = tv_shape_dim(shape, -back);
    if (!tv_dim_is(size, 1) &&
        !(back <= out_shape->rank && tv_dim_equal(size, tv_shape_dim(out_shape, -back)))) {
      return false;
    }
  }
  return true;
}

// Drops the constant's leading ones, and spreads it over the normalised axes.
static tv_value *as_parameter(tv_edit *edit, tv_value *constant, const tv_shape *normalized) {
  tv_shape shape = {.rank = normalized->rank};
  for (int back = 1; back <= shape.rank; back++) {
    const bool present = back <= tv_value_shape(constant)->rank;
    shape.dims[shape.rank - back] = present ? tv_shape_dim(tv_value_shape(constant), -back) : tv_dim_of(1);
  }
  return expand(edit, tv_edit_reshape(edit, constant, &shape), normalized);
}

static bool can_multiply(tv_edit *edit, const tv_value *parameter, const tv_value *factor) {
  const tv_magnitudes own = tv_value_magnitudes(edit, parameter);
  return (own.least == 1 && own.largest == 1) ||
         tv_can_merge_factors(own, tv_value_magnitudes(edit, factor), tv_value_dtype(parameter));
}

static bool fuse_parameter(const tv_match *match, tv_edit *edit) {
  const tv_node *norm = tv_match_node(match, "norm");
  tv_value *constant = tv_match_value(match, "c");
  tv_value *scale = tv_match_value(match, "scale");
  tv_shape shape;
  if (tv_node_input(norm, 2) != NULL || !fits_parameters(norm, constant, &shape) ||
      (tv_node_is(edit->root, "Mul") && !can_multiply(edit, scale, constant))) {
    return false;
  }
  tv_value *bias = as_parameter(edit, constant, &shape);
  if (tv_node_is(edit->root, "Mul")) {
    scale = TV_ADD(edit, "Mul", {scale, bias});
    bias = NULL;
  }
  tv_edit_replace_root(edit,
                       TV_ADD(edit, norm->op->name, {tv_node_input(norm, 0), scale, bias}, .like = norm));
  return true;
}

// One number for each group becomes one for each channel.
static tv_value *spread_over_groups(tv_edit *edit, tv_value *numbers, int64_t groups, int64_t channels) {
  const tv_shape column = {.rank = 2, .dims = {tv_dim_of(groups), tv_dim_of(1)}};
  const tv_shape table = {.rank = 2, .dims = {tv_dim_of(groups), tv_dim_of(channels / groups)}};
  const tv_shape flat = {.rank = 1, .dims = {tv_dim_of(channels)}};
  return tv_edit_reshape(edit, expand(edit, tv_edit_reshape(edit, numbers, &column), &table), &flat);
}

// PyTorch makes each group one long channel, which would take a change of layout there and back.
static bool fuse_groups(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  const tv_shape *shape = tv_value_shape(x);
  const tv_shape *grouped = tv_value_shape(tv_match_value(match, "grouped"));
  if (shape->rank < 3 || grouped->rank < 3 ||
      !tv_shape_equal(shape, tv_value_shape(edit->root->outputs[0])) ||
      !tv_dim_equal(shape->dims[0], grouped->dims[0]) || !tv_dim_is_known(shape->dims[1]) ||
      !tv_dim_is_known(grouped->dims[1])) {
    return false;
  }
  const int64_t channels = shape->dims[1].value;
  const int64_t groups = grouped->dims[1].value;
  if (groups < 1 || channels < groups || channels % groups != 0) {
    return false;
  }
  tv_value *scale = spread_over_groups(edit, tv_match_value(match, "scale"), groups, channels);
  tv_value *bias = spread_over_groups(edit, tv_match_value(match, "bias"), groups, channels);
  const float epsilon = tv_node_float(tv_match_node(match, "norm"), "epsilon");
  tv_edit_replace_root(edit, TV_ADD(edit, "GroupNormalization", {x, scale, bias},
                                    {TV_SET_INT("num_groups", groups), TV_SET_FLOAT("epsilon", epsilon)}));
  return true;
}

static bool fuse_group_parameter(const tv_match *match, tv_edit *edit) {
  const tv_node *norm = tv_match_node(match, "norm");
  tv_value *constant = tv_match_value(match, "c");
  tv_value *scale = tv_match_value(match, "scale");
  tv_value *bias = tv_match_value(match, "bias");
  const tv_shape *shape = tv_value_shape(norm->outputs[0]);
  const int channel_axis = tv_value_shape(constant)->rank - shape->rank + 1;
  if (shape->rank < 2 || channel_axis < 0 || channel_axis > 1 || !tv_is_safe_factor(constant, false) ||
      !tv_dim_is(shape->dims[1], tv_fact_count(&constant->fact)) ||
      !tv_dim_equal(shape->dims[1], tv_value_shape(constant)->dims[channel_axis]) ||
      !tv_dim_is(shape->dims[1], tv_fact_count(&scale->fact))) {
    return false;
  }
  const tv_contents offsets = tv_value_contents(edit, bias);
  if (tv_node_is(edit->root, "Mul")
          ? !(can_multiply(edit, scale, constant) && can_multiply(edit, bias, constant) &&
              tv_can_move_offset(offsets.magnitudes))
          : !tv_can_merge_offsets(offsets, tv_value_contents(edit, constant), false)) {
    return false;
  }
  tv_value *vector = tv_edit_reshape(edit, constant, tv_value_shape(scale));
  bias = TV_ADD(edit, edit->root->op->name, {bias, vector});
  scale = tv_node_is(edit->root, "Mul") ? TV_ADD(edit, "Mul", {scale, vector}) : scale;
  tv_edit_replace_root(edit,
                       TV_ADD(edit, norm->op->name, {tv_node_input(norm, 0), scale, bias}, .like = norm));
  return true;
}

#define GROUP_NORM "norm=GroupNormalization(_, #scale, #bias)"
#define DEVIATION(of) "Sqrt(Add(variance=ReduceMean(Pow(" of ", 2) | Mul(" of ", " of ")), #epsilon))"
#define DIVIDED(dividend, of) \
  "Div(" dividend ", " DEVIATION(of) ") | Mul(" dividend ", Reciprocal(" DEVIATION(of) ")" \
  "| Div(1, " DEVIATION(of) ") | Pow(Add(variance=ReduceMean(Pow(" of ", 2) | Mul(" of ", " of ")), #epsilon), -0.5))"

static const tv_fusion FUSIONS[] = {
    {DIVIDED("centred=Sub(x, mean=ReduceMean(x))", "centred"), fuse_core},
    {DIVIDED("x", "x"), fuse_core},
    {"Mul(norm=(LayerNormalization(_, #scale) | RMSNormalization(_, #scale)), #c)", fuse_parameter},
    {"Add(norm=LayerNormalization(_, #scale), #c)", fuse_parameter},
    {"Reshape(norm=InstanceNormalization(grouped=Reshape(x), #scale, #bias))", fuse_groups},
    {"Mul(" GROUP_NORM ", #c) | Add(" GROUP_NORM ", #c)", fuse_group_parameter},
};

tv_status tv_fuse_normalizations(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
