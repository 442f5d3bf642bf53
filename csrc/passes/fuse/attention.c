// Finds softmax(Q K^T) V, however an exporter has spelled it out.
//
// The spellings vary too much for one pattern, so the match is a walk from the second product back to the
// first. On the way it collects factors, masks, a soft cap and a guard against NaNs, in any order, and steps
// over casts and over reshapes that only regroup the leading axes. Then each of Q, K and V is followed back
// through factors, transposes, such reshapes and the repetition of shared heads, none of which need to run.
#include <math.h>

#include "graph/precision.h"
#include "passes/fuse/fuse.h"
#include "passes/rewrite/magnitudes.h"
#include "passes/rewrite/pattern.h"
#include "tensor/attention.h"

// Bounds the search, which branches at each Add.
#define MAX_LINKS 12

typedef struct found_mask {
  tv_value *value;
  const tv_shape *scores;  // the shape that it was applied in
  tv_mask_kind kind;
  bool reshaped;  // it has a matrix for each of the scores, and is regrouped with them
  double fill;
  double factor;  // by which the masked scores were multiplied afterwards
} found_mask;

typedef struct attention {
  const tv_node *root;
  const tv_node *first_product;
  tv_attention_guard guard;
  double scale;
  double softcap;
  bool regroups;  // the scores pass through a Reshape
  int mask_count;
  found_mask masks[TV_ATTENTION_MAX_MASKS];  // the last to be applied comes first
} attention;

// The producer, if the match may swallow it.
static const tv_node *inner_node(const attention *found, const tv_value *value, int uses) {
  const tv_node *node = value->producer;
  const bool inner = node != NULL && tv_node_is_plain(node) && tv_nodes_can_fuse(node, found->root) &&
                     value->use_count == uses && value->output_count == 0;
  return inner && tv_value_shape(value)->rank >= 2 ? node : NULL;
}

// For a constant that does not raise the rank of `beside`.
static bool read_number(const tv_value *value, const tv_value *beside, double *out_number) {
  return tv_value_number(value, out_number) && tv_value_shape(value)->rank <= tv_value_shape(beside)->rank;
}

// The kernels apply the scale before the first product or after it, as suits them.
static bool is_moderate(double scale) {
  return fabs(scale) <= TV_MAX_MOVED_FACTOR && fabs(scale) >= 1 / TV_MAX_MOVED_FACTOR;
}

// The other operand, if the node multiplies or divides by a positive number.
static tv_value *unscaled(const tv_node *node, double *scale) {
  const bool divides = tv_node_is(node, "Div");
  for (int side = 0; (divides && side == 0) || (tv_node_is(node, "Mul") && side < 2); side++) {
    tv_value *operand = tv_node_input(node, side);
    double number = 0;
    if (read_number(tv_node_input(node, 1 - side), operand, &number) && number > 0 &&
        is_moderate(divides ? *scale / number : *scale * number)) {
      *scale = divides ? *scale / number : *scale * number;
      return operand;
    }
  }
  return NULL;
}

static bool same_axis(const tv_value *a, const tv_value *b, int axis) {
  return tv_dim_equal(tv_shape_dim(tv_value_shape(a), axis), tv_shape_dim(tv_value_shape(b), axis));
}

// Whether the node is a Reshape that leaves the matrices in the last two axes alone.
static bool regroups(const tv_node *node) {
  return tv_node_is(node, "Reshape") && same_axis(tv_node_input(node, 0), node->outputs[0], -1) &&
         same_axis(tv_node_input(node, 0), node->outputs[0], -2);
}

// The input, if the node changes nothing that the fused kernel would not do more exactly.
static tv_value *step_over(attention *found, const tv_node *node) {
  const tv_dtypes harmless = TV_ONLY(TV_FLOAT32) | TV_ONLY(tv_value_dtype(found->root->outputs[0]));
  if (tv_node_is_added_cast(node) ||
      (tv_node_is(node, "Cast") && tv_dtypes_have(harmless, tv_value_dtype(tv_node_input(node, 0))))) {
    return tv_node_input(node, 0);
  }
  found->regroups |= regroups(node);
  return regroups(node) ? tv_node_input(node, 0) : NULL;
}

static bool find_scores(attention *found, const tv_value *scores, int links);

// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_LINKS
static bool find_masked(attention *found, const tv_value *scores, found_mask mask, int links) {
  if (found->mask_count == TV_ATTENTION_MAX_MASKS || found->softcap != 0 ||
      !tv_shape_has_rank(tv_value_shape(mask.value))) {
    return false;
  }
  // A later factor goes into each mask, so a sum of two would no longer overflow, or cancel, as it does.
  for (int index = 0; index < found->mask_count; index++) {
    if (found->masks[index].kind == TV_MASK_ADD && found->masks[index].factor != 1) {
      return false;
    }
  }
  attention attempt = *found;
  mask.factor = found->scale;
  attempt.masks[attempt.mask_count++] = mask;
  if (!find_scores(&attempt, scores, links)) {
    return false;
  }
  *found = attempt;
  return true;
}

// NOLINTNEXTLINE(misc-no-recursion)
static bool find_mask(attention *found, const tv_node *node, int links) {
  const tv_shape *shape = tv_value_shape(node->outputs[0]);
  for (int side = 0; tv_node_is(node, "Add") && side < 2; side++) {
    const found_mask mask = {.value = tv_node_input(node, 1 - side), .scores = shape, .kind = TV_MASK_ADD};
    if (find_masked(found, tv_node_input(node, side), mask, links)) {
      return true;
    }
  }
  for (int side = 1; tv_node_is(node, "Where") && side <= 2; side++) {
    found_mask mask = {
        .value = tv_node_input(node, 0), .scores = shape, .kind = side == 1 ? TV_MASK_KEEP : TV_MASK_DROP};
    if (read_number(tv_node_input(node, 3 - side), tv_node_input(node, side), &mask.fill)) {
      return find_masked(found, tv_node_input(node, side), mask, links);
    }
  }
  return false;
}

// NOLINTNEXTLINE(misc-no-recursion)
static bool find_scores(attention *found, const tv_value *scores, int links) {
  const tv_node *node = inner_node(found, scores, 1);
  if (node == NULL || links == 0) {
    return false;
  }
  if (tv_node_is(node, "MatMul")) {
    found->first_product = node;
    return true;
  }
  const tv_value *earlier = step_over(found, node);
  earlier = earlier != NULL ? earlier : unscaled(node, &found->scale);
  if (tv_node_is(node, "Tanh") && found->softcap == 0) {
    // c tanh(x) is the soft cap c of c x, so the factors so far also stay in the scale.
    found->softcap = found->scale;
    earlier = tv_node_input(node, 0);
  }
  return earlier != NULL ? find_scores(found, earlier, links - 1) : find_mask(found, node, links - 1);
}

// For Where(IsNaN(weights), 0, weights).
static const tv_value *unguarded(const attention *found, const tv_node *node) {
  if (!tv_node_is(node, "Where")) {
    return NULL;
  }
  const tv_node *test = inner_node(found, tv_node_input(node, 0), 1);
  const tv_value *weights = tv_node_input(node, 2);
  double zero = 1;
  const bool guards = tv_node_is(test, "IsNaN") && tv_node_input(test, 0) == weights &&
                      read_number(tv_node_input(node, 1), weights, &zero) && zero == 0;
  return guards ? weights : NULL;
}

static bool find_attention(attention *found, const tv_value *weights) {
  int uses = 1;
  for (int link = 0; weights != NULL && link < MAX_LINKS; link++) {
    const tv_node *node = inner_node(found, weights, uses);
    if (tv_node_is(node, "Softmax")) {
      const int64_t axis = tv_node_int(node, "axis");
      return (axis == -1 || axis == tv_value_shape(weights)->rank - 1) &&
             find_scores(found, tv_node_input(node, 0), MAX_LINKS);
    }
    weights = unguarded(found, node);
    uses = weights != NULL ? 2 : 1;
    found->guard = weights != NULL ? TV_GUARD_ALL : found->guard;
    weights = weights != NULL ? weights : step_over(found, node);
  }
  return false;
}

// Q, K or V, as far back as it could be followed.
typedef struct operand {
  tv_value *value;
  bool transposed;  // its last two axes have yet to be swapped
  bool reshaped;    // its leading axes have yet to become these:
  tv_shape shape;
} operand;

static bool swaps_last_axes(const tv_node *node) {
  tv_known_ints axes;
  if (!tv_node_is(node, "Transpose") || !tv_node_permutation(node, &axes)) {
    return false;
  }
  for (int axis = 0; axis < axes.count; axis++) {
    if (axes.items[axis] != (axis < axes.count - 2 ? axis : 2 * axes.count - 3 - axis)) {
      return false;
    }
  }
  return true;
}

// For an Expand or a Tile that makes (..., heads, 1, length, depth) into (..., heads, repeats, length,
// depth): gives `shape`, which has heads * repeats, the number of heads before.
static bool repeats_heads(const tv_node *node, tv_shape *shape) {
  if (!tv_node_is(node, "Expand") && !tv_node_is(node, "Tile")) {
    return false;
  }
  tv_shape before = *tv_value_shape(tv_node_input(node, 0));
  const tv_shape *after = tv_value_shape(node->outputs[0]);
  const tv_dim repeats = tv_shape_dim(after, -3);
  const tv_dim heads = tv_shape_dim(shape, -3);
  if (!tv_dim_is(tv_shape_dim(&before, -3), 1) || !tv_dim_is_known(repeats) || !tv_dim_is_known(heads) ||
      repeats.value == 0 || heads.value % repeats.value != 0) {
    return false;
  }
  before.dims[before.rank - 3] = repeats;
  if (!tv_shape_assume_equal(node->graph->dims, &before, after)) {
    return false;
  }
  shape->dims[shape->rank - 3] = tv_dim_of(heads.value / repeats.value);
  return true;
}

// The leading axes of one shape, with the last two of another.
static tv_shape regrouped(const tv_shape *leading, const tv_shape *matrix) {
  tv_shape shape = *leading;
  shape.dims[shape.rank - 2] = tv_shape_dim(matrix, -2);
  shape.dims[shape.rank - 1] = tv_shape_dim(matrix, -1);
  return shape;
}

// `scale` is NULL where no factor can be taken over, and `query` for the query itself.
static void follow_operand(const attention *found, operand *result, double *scale, const operand *query) {
  for (int link = 0; link < MAX_LINKS; link++) {
    const tv_node *node = result->value->producer;
    if (node == NULL || !tv_nodes_can_fuse(node, found->root)) {
      return;
    }
    tv_value *earlier = scale != NULL ? unscaled(node, scale) : NULL;
    const bool can_reshape =
        tv_shape_is_determined(&result->shape) && tv_shape_is_determined(tv_value_shape(result->value));
    const bool has_own_heads =
        query != NULL && tv_dim_equal(tv_shape_dim(&query->shape, -3), tv_shape_dim(&result->shape, -3));
    if (result->transposed && swaps_last_axes(node)) {
      result->transposed = false;
      earlier = tv_node_input(node, 0);
    } else if (can_reshape && (regroups(node) || (has_own_heads && repeats_heads(node, &result->shape)))) {
      result->reshaped = true;
      earlier = tv_node_input(node, 0);
    }
    if (earlier == NULL) {
      return;
    }
    result->value = earlier;
  }
}

static tv_value *add_operand(tv_edit *edit, const operand *found) {
  tv_value *value = found->value;
  if (found->transposed) {
    tv_known_ints axes = {.count = tv_value_shape(value)->rank};
    for (int axis = 0; axis < axes.count; axis++) {
      axes.items[axis] = axis;
    }
    if (tv_node_is(value->producer, "Transpose") && tv_node_permutation(value->producer, &axes)) {
      value = tv_node_input(value->producer, 0);
    }
    const int64_t last = axes.items[axes.count - 1];
    axes.items[axes.count - 1] = axes.items[axes.count - 2];
    axes.items[axes.count - 2] = last;
    value = TV_ADD(edit, "Transpose", {value}, {TV_SET_INTS("perm", axes.items, axes.count)});
  }
  if (!found->reshaped) {
    return value;
  }
  if (value != NULL && value->producer != NULL && tv_node_is(value->producer, "Unsqueeze")) {
    value = tv_node_input(value->producer, 0);
  }
  return tv_edit_reshape(edit, value, &found->shape);
}

static bool has_same_matrix_count(tv_dims *dims, const tv_shape *a, const tv_shape *b) {
  return tv_shape_is_determined(a) && tv_dim_assume_equal(dims, tv_shape_product(dims, a, 0, a->rank - 2),
                                                          tv_shape_product(dims, b, 0, b->rank - 2));
}

bool tv_mask_survives_regrouping(const tv_shape *mask, const tv_shape *before, const tv_shape *after) {
  int first = -mask->rank;
  while (first < 0 && tv_dim_is(tv_shape_dim(mask, first), 1)) {
    first++;
  }
  for (int axis = first; axis < 0; axis++) {
    if (!tv_dim_equal(tv_shape_dim(before, axis), tv_shape_dim(after, axis))) {
      return false;
    }
  }
  return true;
}

static bool has_all_matrices(tv_dims *dims, const tv_shape *mask, const tv_shape *scores) {
  for (int axis = -3; axis >= -scores->rank; axis--) {
    if (tv_dim_is(tv_shape_dim(mask, axis), 1) != tv_dim_is(tv_shape_dim(scores, axis), 1)) {
      return false;
    }
  }
  return mask->rank == scores->rank && has_same_matrix_count(dims, mask, scores);
}

// Where the scores change their shape on the way, all is done in the finest of those that has a mask.
static bool regroup_operands(attention *found, operand operands[3]) {
  const tv_shape *result = tv_value_shape(found->root->outputs[0]);
  const tv_shape *leading = found->mask_count > 0 ? found->masks[0].scores : result;
  for (int index = 1; index < found->mask_count; index++) {
    leading = found->masks[index].scores->rank > leading->rank ? found->masks[index].scores : leading;
  }
  tv_dims *dims = found->root->graph->dims;
  bool fits = tv_shape_is_determined(leading) && has_same_matrix_count(dims, result, leading);
  for (int index = 0; index < found->mask_count; index++) {
    found_mask *mask = &found->masks[index];
    const tv_shape *shape = tv_value_shape(mask->value);
    mask->reshaped = !tv_mask_survives_regrouping(shape, mask->scores, leading);
    fits = fits && (!mask->reshaped || has_all_matrices(dims, shape, mask->scores));
    mask->scores = leading;
  }
  for (int index = 0; index < 3; index++) {
    fits = fits && has_same_matrix_count(dims, &operands[index].shape, leading);
    operands[index].shape = regrouped(leading, &operands[index].shape);
    operands[index].reshaped = true;
  }
  return fits;
}

// Constant keys or values are weights, and better off packed.
static bool start_operands(attention *found, operand operands[3]) {
  tv_value *values[] = {tv_node_input(found->first_product, 0), tv_node_input(found->first_product, 1),
                        tv_node_input(found->root, 1)};
  for (int index = 0; index < 3; index++) {
    const tv_shape *shape = tv_value_shape(values[index]);
    if (shape->rank < 2 || tv_value_dtype(values[index]) != tv_value_dtype(found->root->outputs[0]) ||
        (index > 0 && tv_value_constant(values[index]) != NULL)) {
      return false;
    }
    operands[index] = (operand){.value = values[index], .transposed = index == 1, .shape = *shape};
  }
  tv_shape *key = &operands[1].shape;
  key->dims[key->rank - 2] = tv_shape_dim(tv_value_shape(values[1]), -1);
  key->dims[key->rank - 1] = tv_shape_dim(tv_value_shape(values[1]), -2);
  return !found->regroups || regroup_operands(found, operands);
}

static tv_value *add_mask(tv_edit *edit, const found_mask *mask) {
  tv_value *value = mask->value;
  if (mask->reshaped) {
    const tv_shape shape = regrouped(mask->scores, tv_value_shape(value));
    value = tv_edit_reshape(edit, value, &shape);
  }
  if (mask->kind != TV_MASK_ADD || mask->factor == 1) {
    return value;
  }
  return TV_ADD(edit, "Mul", {value, tv_edit_scalar(edit, tv_value_dtype(mask->value), mask->factor)});
}

static bool fuse_attention(const tv_match *match, tv_edit *edit) {
  attention found = {.root = edit->root, .scale = 1};
  operand operands[3];
  if (!tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(edit->root->outputs[0])) ||
      !find_attention(&found, tv_match_value(match, "weights")) || !start_operands(&found, operands)) {
    return false;
  }
  follow_operand(&found, &operands[0], &found.scale, NULL);
  follow_operand(&found, &operands[1], &found.scale, &operands[0]);
  follow_operand(&found, &operands[2], NULL, &operands[0]);

  tv_value *masks[TV_ATTENTION_MAX_MASKS] = {0};
  int64_t kinds[TV_ATTENTION_MAX_MASKS];
  float fills[TV_ATTENTION_MAX_MASKS];
  for (int index = 0; index < found.mask_count; index++) {
    const found_mask *mask = &found.masks[found.mask_count - 1 - index];
    masks[index] = add_mask(edit, mask);
    kinds[index] = mask->kind;
    fills[index] = (float)(mask->fill * mask->factor);
  }
  tv_value *query = add_operand(edit, &operands[0]);
  tv_value *key = add_operand(edit, &operands[1]);
  tv_value *value = add_operand(edit, &operands[2]);
  tv_value *result = TV_ADD(
      edit, "FusedAttention", {query, key, value, masks[0], masks[1], masks[2]},
      {TV_SET_FLOAT("scale", (float)found.scale),
       TV_SET_FLOAT("softcap", (float)found.softcap),
       TV_SET_INT("guard", found.guard),
       TV_SET_INTS("mask_kinds", kinds, found.mask_count),
       {.name = "mask_fills", .type = TV_ATTRIBUTE_FLOATS, .count = found.mask_count, .numbers = fills}},
      // It is int8 only if both products are.
      .like = tv_node_is_int8(edit->root) && !tv_node_is_int8(found.first_product) ? found.first_product
                                                                                   : edit->root);
  tv_edit_replace_root(
      edit, found.regroups ? tv_edit_reshape(edit, result, tv_value_shape(edit->root->outputs[0])) : result);
  return true;
}

// The shape in between may not be one that a view of the heads can have.
static bool skip_reshape(const tv_match *match, tv_edit *edit) {
  const tv_shape *shape = tv_value_shape(edit->root->outputs[0]);
  if (!tv_shape_is_determined(shape)) {
    return false;
  }
  tv_edit_replace_root(edit, tv_edit_reshape(edit, tv_match_value(match, "heads"), shape));
  return true;
}

static const tv_fusion FUSIONS[] = {
    {"MatMul(weights, _)", fuse_attention},
    {"Reshape(Reshape(heads=~FusedAttention))", skip_reshape},
};

tv_status tv_fuse_attention(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
