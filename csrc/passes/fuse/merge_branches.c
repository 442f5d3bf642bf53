// Convolutions of one image that are added up become one, with the sum of their weights. Networks such as
// RepVGG and MobileOne are trained with such branches, and often exported so. A batch norm of the image is a
// branch too, with a window of one.
//
// By now the sums are residuals, so each convolution takes over the one that is its residual.
#include <float.h>

#include "graph/precision.h"
#include "passes/fuse/fuse.h"
#include "passes/fuse/linear_weights.h"
#include "passes/rewrite/pattern.h"

static int64_t item_or(const tv_node *node, const char *attribute, int index, int64_t absent) {
  const tv_ints items = tv_node_ints(node, attribute);
  return index < items.count ? items.items[index] : absent;
}

static const tv_tensor *weights_of(const tv_linear *product) {
  return &tv_value_constant(product->weights)->tensor;
}

// The sum of an int8 node's weights is rounded again. In 8 bits, that costs less exactness than rounding the
// image does.
static bool can_sum_weights(const tv_linear *product) {
  return tv_node_is_int8(product->node)
             ? tv_linear_has_constants(product) && product->weights->constant->encoding.dtype != TV_INT4
             : tv_linear_can_change_weights(product);
}

static bool read_branch(const tv_node *node, tv_linear *out_product) {
  return tv_linear_read(node, out_product) && can_sum_weights(out_product) &&
         tv_tensor_count(weights_of(out_product)) > 0 && tv_node_text_is(node, "auto_pad", "NOTSET");
}

// Finds the zeros that a small window needs around it to read what the large one does, as Pad takes them.
// Without `small`, that is the pixel itself.
static bool find_margins(const tv_linear *large, const tv_linear *small, int64_t *out_margins) {
  const int rank = weights_of(large)->rank;
  for (int axis = 0; axis < rank - 2; axis++) {
    const int64_t taps = small != NULL ? weights_of(small)->dims[axis + 2] : 1;
    const int64_t dilation = item_or(large->node, "dilations", axis, 1);
    if (item_or(large->node, "strides", axis, 1) !=
            (small != NULL ? item_or(small->node, "strides", axis, 1) : 1) ||
        (taps > 1 && item_or(small->node, "dilations", axis, 1) != dilation)) {
      return false;
    }
    int64_t left = weights_of(large)->dims[axis + 2] - taps;
    for (int side = 0; side < 2; side++) {
      const int index = side * (rank - 2) + axis;
      const int64_t more = item_or(large->node, "pads", index, 0) -
                           (small != NULL ? item_or(small->node, "pads", index, 0) : 0);
      if (more < 0 || more % dilation != 0) {
        return false;
      }
      out_margins[side * rank + axis + 2] = more / dilation;
      left -= more / dilation;
    }
    if (left != 0) {
      return false;
    }
  }
  return true;
}

// For a branch with such weights and such a bias.
static bool can_add(tv_edit *edit, const tv_linear *root, tv_magnitudes weights, tv_magnitudes bias) {
  return tv_value_magnitudes(edit, root->weights).largest + weights.largest <= FLT_MAX &&
         tv_can_move_offset(tv_value_magnitudes(edit, root->bias)) && tv_can_move_offset(bias);
}

static bool replace_by_sum(tv_edit *edit, tv_linear large, const tv_linear *small, const int64_t *margins) {
  tv_value *pads = tv_edit_ints(edit, margins, 2 * weights_of(&large)->rank);
  large.weights = TV_ADD(edit, "Add", {large.weights, TV_ADD(edit, "Pad", {small->weights, pads})});
  if (small->bias != NULL) {
    tv_linear_shift(edit, &large, small->bias);
  }
  tv_edit_replace_root(edit, tv_linear_add(edit, &large));
  return true;
}

static bool merge_convolution(const tv_match *match, tv_edit *edit) {
  tv_linear root;
  tv_linear branch;
  if (!read_branch(edit->root, &root) || !read_branch(tv_match_node(match, "branch"), &branch) ||
      !tv_products_can_merge(root.node, branch.node) || !tv_epilogue_is_none(&branch.epilogue) ||
      root.channels != branch.channels || weights_of(&root)->dims[1] != weights_of(&branch)->dims[1] ||
      tv_node_int(root.node, "group") != tv_node_int(branch.node, "group") ||
      !can_add(edit, &root, tv_value_magnitudes(edit, branch.weights),
               tv_value_magnitudes(edit, branch.bias))) {
    return false;
  }
  root.residual = branch.residual;
  branch.epilogue = root.epilogue;
  int64_t margins[2 * TV_MAX_RANK] = {0};
  if (find_margins(&root, &branch, margins)) {
    return replace_by_sum(edit, root, &branch, margins);
  }
  return find_margins(&branch, &root, margins) && replace_by_sum(edit, branch, &root, margins);
}

// Weights under which each output is the input in the same place of its group.
static tv_value *add_identity(tv_edit *edit, const tv_tensor *like, int64_t groups) {
  tv_shape shape = {.rank = like->rank};
  for (int axis = 0; axis < like->rank; axis++) {
    shape.dims[axis] = tv_dim_of(axis < 2 ? like->dims[axis] : 1);
  }
  const int64_t square[] = {like->dims[1], like->dims[1]};
  tv_value *zeros = TV_ADD(edit, "ConstantOfShape", {tv_edit_ints(edit, square, 2)});
  tv_value *repeats = tv_edit_ints(edit, (const int64_t[]){groups, 1}, 2);
  return tv_edit_reshape(edit, TV_ADD(edit, "Tile", {TV_ADD(edit, "EyeLike", {zeros}), repeats}), &shape);
}

// A bare image costs nothing as a residual. But a depthwise convolution without one can join a chain. Among
// weights in blocks, the image's large ones would leave few levels for the others.
static bool merge_image(const tv_match *match, tv_edit *edit) {
  const tv_node *norm = tv_match_node(match, "norm");
  const int64_t groups = tv_node_int(edit->root, "group");
  tv_linear root;
  int64_t margins[2 * TV_MAX_RANK] = {0};
  if (!read_branch(edit->root, &root) || !tv_linear_can_change_weights(&root) ||
      weights_of(&root)->dims[1] * groups != root.channels ||
      !(norm != NULL ? tv_linear_fits_norm(&root, norm) : groups == root.channels) ||
      !find_margins(&root, NULL, margins)) {
    return false;
  }
  const tv_magnitudes factors = norm != NULL ? tv_norm_factors(norm) : tv_magnitudes_of(1);
  if (!tv_can_merge_factors(tv_magnitudes_of(1), factors, TV_FLOAT32) ||
      !can_add(edit, &root, factors, tv_magnitudes_of(0))) {
    return false;
  }
  tv_linear image = root;
  image.weights = add_identity(edit, weights_of(&root), groups);
  image.bias = root.residual = NULL;
  if (norm != NULL && image.weights != NULL) {
    tv_linear_fold_norm(edit, &image, norm);
  }
  return replace_by_sum(edit, root, &image, margins);
}

static const tv_fusion FUSIONS[] = {
    {"FusedConv(x, _, _, branch=(Conv(x) | FusedConv(x)))", merge_convolution},
    {"FusedConv(x, _, _, x | norm=BatchNormalization(x))", merge_image},
};

tv_status tv_merge_branches(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
