// An Einsum that spells a matrix product becomes that MatMul, so that whatever follows knows only the one.
//
// A label is summed, or is a batch label that both operands have, or is free in one of them. A is seen as
// (stack..., rows, summed) and B as (stack..., summed, columns), through a Transpose and a Reshape. Those
// fold into a constant, and are otherwise views, unless they merge axes that lie apart. So the stack takes
// every label that it can, and labels are merged only where the matrices would be thin.
#include <string.h>

#include "ops/matmul.h"
#include "passes/clean/clean.h"
#include "passes/rewrite/equation.h"
#include "passes/rewrite/pattern.h"
#include "tensor/encoded_constant.h"

enum {
  // With fewer, a product spends its time on reading the other operand, or on partly filled tiles.
  FEW_ROWS = 16,
  FEW_COLUMNS = 64,
};

typedef tv_einsum_term label_list;

static tv_label_set set_of(label_list list) {
  tv_label_set labels = 0;
  for (int index = 0; index < list.rank; index++) {
    labels |= tv_label(list.labels[index]);
  }
  return labels;
}

// -1 if the list does not have it.
static int position(label_list list, int label) {
  int index = list.rank - 1;
  while (index >= 0 && list.labels[index] != label) {
    index--;
  }
  return index;
}

// Appends those of the wanted labels that it lacks, in the order of `source`.
static label_list extend(label_list list, label_list source, tv_label_set wanted) {
  for (int index = 0; index < source.rank; index++) {
    if ((wanted & tv_label(source.labels[index])) && position(list, source.labels[index]) < 0) {
      list.labels[list.rank++] = source.labels[index];
    }
  }
  return list;
}

static label_list pick(label_list source, tv_label_set wanted) {
  return extend((label_list){0}, source, wanted);
}

static tv_label_set last_of(label_list list) {
  return list.rank > 0 ? tv_label(list.labels[list.rank - 1]) : 0;
}

static bool begins_with(label_list list, label_list start) {
  return start.rank <= list.rank &&
         memcmp(list.labels, start.labels, (size_t)start.rank * sizeof *start.labels) == 0;
}

// An operand, or the result.
typedef struct tensor {
  tv_dims *dims;
  tv_value *value;
  label_list axes;
  tv_label_set free;
} tensor;

static tv_dim size_of(const tensor *x, tv_label_set labels) {
  const tv_shape *shape = tv_value_shape(x->value);
  tv_dim size = tv_dim_of(1);
  for (int axis = 0; axis < shape->rank; axis++) {
    if (labels & tv_label(x->axes.labels[axis])) {
      size = tv_dim_multiply(x->dims, size, shape->dims[axis]);
    }
  }
  return size;
}

static bool is_below(tv_dim size, int64_t limit) {
  return tv_dim_is_known(size) && size.value < limit;
}

// The last of its free labels in `order`, as far back as they are neighbours both there and in the tensor.
static tv_label_set last_run(const tensor *x, label_list order) {
  tv_label_set run = 0;
  for (int index = order.rank - 1; index >= 0; index--) {
    const int label = order.labels[index];
    const bool is_free = x->free & tv_label(label);
    if (run != 0 &&
        !(is_free && position(x->axes, label) + 1 == position(x->axes, order.labels[index + 1]))) {
      break;
    }
    run |= is_free ? tv_label(label) : 0;
  }
  return run;
}

static bool is_weights(const tensor *x) {
  return tv_value_constant(x->value) != NULL && x->free != 0;
}

static bool is_narrow_weights(const tensor *x) {
  return is_weights(x) && tv_constant_stays_narrow(x->value->constant);
}

// Whether, as B, it may leave its other free labels in the stack.
static bool has_wide_run(const tensor *x, const tensor *result) {
  return !is_weights(x) && !is_below(size_of(x, last_run(x, result->axes)), FEW_COLUMNS);
}

// Only B is packed in advance, or kept narrow. Otherwise the sides are those that transpose the least.
static const tensor *choose_b(const tensor *x, const tensor *y, const tensor *result) {
  if (is_weights(x) != is_weights(y)) {
    const tensor *weights = is_weights(x) ? x : y;
    const tensor *data = is_weights(x) ? y : x;
    if (is_narrow_weights(weights) || is_below(size_of(data, data->free), FEW_ROWS)) {
      return weights;
    }
  }
  if (x->free == 0 || y->free == 0) {
    const tensor *matrix = x->free != 0 ? x : y;
    const tensor *vector = x->free != 0 ? y : x;
    return last_of(matrix->axes) & set_of(result->axes) ? matrix : vector;
  }
  const label_list free_labels = pick(result->axes, x->free | y->free);
  const tensor *last = last_of(free_labels) & x->free ? x : y;
  if (has_wide_run(last, result)) {
    return last;
  }
  return tv_label(free_labels.labels[0]) & x->free ? y : x;
}

typedef struct product {
  label_list stack;
  label_list rows;
  label_list summed;
  label_list columns;
} product;

static product choose_product(const tensor *a, const tensor *b, const tensor *result) {
  const tv_label_set kept = set_of(result->axes);
  // Blocks of integers stay whole only if the axes of their lines keep their order.
  const bool in_blocks = is_weights(b) && b->value->constant->encoding.block > 0;
  const tv_label_set columns = has_wide_run(b, result) ? last_run(b, result->axes) : b->free;

  // An A that is a stack of matrices already is read as it lies.
  const label_list as_it_lies = extend(pick(a->axes, kept & ~a->free), a->axes, a->free);
  const label_list order =
      columns == b->free && begins_with(a->axes, as_it_lies) ? as_it_lies : pick(result->axes, ~columns);
  // MatMul itself joins the rows of a stack where they go on from one matrix to the next.
  const tv_label_set joined = last_run(a, order);
  const bool is_thin = joined != a->free && is_below(size_of(a, joined), FEW_ROWS);
  const tv_label_set rows = is_thin ? a->free : last_of(pick(order, a->free));
  return (product){.stack = extend(pick(order, ~(joined | rows)), order, ~rows),
                   .rows = pick(order, rows),
                   .summed = pick(in_blocks ? b->axes : a->axes, ~kept),
                   .columns = pick(in_blocks ? b->axes : result->axes, columns)};
}

// A tensor as MatMul has it: transposed to `order`, which gives the shape `apart`, and reshaped to `merged`.
typedef struct view {
  label_list order;
  tv_shape apart;
  tv_shape merged;
} view;

static void add_axis(view *seen, const tensor *x, label_list labels) {
  for (int index = 0; index < labels.rank; index++) {
    seen->apart.dims[seen->apart.rank++] = size_of(x, tv_label(labels.labels[index]));
    seen->order.labels[seen->order.rank++] = labels.labels[index];
  }
  seen->merged.dims[seen->merged.rank++] = size_of(x, set_of(labels));
}

// `first` and `second` are the matrices' axes. One of them is NULL for a vector.
static view view_as(const tensor *x, label_list stack, const label_list *first, const label_list *second) {
  view seen = {0};
  for (int index = 0; index < stack.rank; index++) {
    const label_list own = pick(x->axes, tv_label(stack.labels[index]));
    if (own.rank > 0 || seen.merged.rank > 0) {
      add_axis(&seen, x, own);
    }
  }
  if (first != NULL) {
    add_axis(&seen, x, *first);
  }
  if (second != NULL) {
    add_axis(&seen, x, *second);
  }
  return seen;
}

// A size that only a run can tell is copied from the Reshape's input, so it must keep its place.
static bool can_reshape(const tv_shape *from, const tv_shape *to) {
  bool can_copy = true;
  for (int axis = 0; axis < to->rank; axis++) {
    const tv_dim size = to->dims[axis];
    can_copy &= (tv_dim_is_known(size) && size.value > 0) || tv_dim_equal(size, tv_shape_dim(from, axis));
  }
  return can_copy || tv_shape_is_determined(to);
}

static tv_value *reshape(tv_edit *edit, tv_value *value, const tv_shape *from, const tv_shape *to) {
  if (tv_shape_equal(from, to)) {
    return value;
  }
  if (tv_shape_is_determined(to)) {
    return tv_edit_reshape(edit, value, to);
  }
  int64_t sizes[TV_MAX_RANK];
  for (int axis = 0; axis < to->rank; axis++) {
    sizes[axis] = tv_dim_is_known(to->dims[axis]) ? to->dims[axis].value : 0;
  }
  return TV_ADD(edit, "Reshape", {value, tv_edit_ints(edit, sizes, to->rank)});
}

static tv_value *transpose(tv_edit *edit, tv_value *value, label_list from, label_list to) {
  int64_t axes[TV_MAX_RANK];
  for (int axis = 0; axis < to.rank; axis++) {
    axes[axis] = position(from, to.labels[axis]);
  }
  return begins_with(from, to) ? value
                               : TV_ADD(edit, "Transpose", {value}, {TV_SET_INTS("perm", axes, to.rank)});
}

static tv_value *add_operand(tv_edit *edit, const tensor *x, const view *seen) {
  return reshape(edit, transpose(edit, x->value, x->axes, seen->order), &seen->apart, &seen->merged);
}

// An Einsum broadcasts a summed axis of size 1, and a MatMul does not.
static bool assume_equal_depths(const tensor *a, const tensor *b, label_list summed) {
  tv_shape depths[2] = {{.rank = summed.rank}, {.rank = summed.rank}};
  for (int axis = 0; axis < summed.rank; axis++) {
    depths[0].dims[axis] = size_of(a, tv_label(summed.labels[axis]));
    depths[1].dims[axis] = size_of(b, tv_label(summed.labels[axis]));
    if (tv_dim_is(depths[0].dims[axis], 1) != tv_dim_is(depths[1].dims[axis], 1)) {
      return false;
    }
  }
  return tv_shape_assume_equal(a->dims, &depths[0], &depths[1]);
}

// Not for diagonals, sums over one operand, and products that are elementwise, outer or inner.
static bool is_matrix_product(const tv_equation *equation, tv_contraction step) {
  const tv_label_set summed = (step.left | step.right) & ~step.kept;
  return __builtin_popcountll(step.left) == equation->terms[0].rank &&
         __builtin_popcountll(step.right) == equation->terms[1].rank && summed != 0 &&
         summed == (step.left & step.right & ~step.kept) && step.left != step.right;
}

static bool lower_product(const tv_match *match, tv_edit *edit) {
  const tv_node *einsum = edit->root;
  tv_equation equation;
  if (!tv_equation_read(einsum, &equation) ||
      !tv_dtypes_have(TV_MATMUL_DTYPES, tv_value_dtype(einsum->outputs[0]))) {
    return false;
  }
  const tv_contraction step = tv_equation_contraction(&equation, 1);
  if (!is_matrix_product(&equation, step)) {
    return false;
  }
  tv_dims *dims = einsum->graph->dims;
  const tensor x = {dims, tv_match_value(match, "x"), equation.terms[0], step.left & ~step.right};
  const tensor y = {dims, tv_match_value(match, "y"), equation.terms[1], step.right & ~step.left};
  const tensor result = {dims, einsum->outputs[0], equation.terms[2], 0};
  const tensor *b = choose_b(&x, &y, &result);
  const tensor *a = b == &y ? &x : &y;
  const product chosen = choose_product(a, b, &result);
  if (chosen.stack.rank + 2 > TV_MAX_RANK) {
    return false;
  }
  const label_list *rows = a->axes.rank > chosen.summed.rank ? &chosen.rows : NULL;
  const label_list *columns = b->axes.rank > chosen.summed.rank ? &chosen.columns : NULL;
  const view a_seen = view_as(a, chosen.stack, rows, &chosen.summed);
  const view b_seen = view_as(b, chosen.stack, &chosen.summed, columns);
  const view seen = view_as(&result, chosen.stack, rows, columns);
  if (!can_reshape(&a_seen.apart, &a_seen.merged) || !can_reshape(&b_seen.apart, &b_seen.merged) ||
      !can_reshape(&seen.merged, &seen.apart) || !assume_equal_depths(a, b, chosen.summed)) {
    return false;
  }
  tv_value *left = add_operand(edit, a, &a_seen);
  tv_value *right = add_operand(edit, b, &b_seen);
  tv_value *merged = TV_ADD(edit, "MatMul", {left, right}, .like = einsum);
  tv_edit_replace_root(
      edit, transpose(edit, reshape(edit, merged, &seen.merged, &seen.apart), seen.order, result.axes));
  return true;
}

// Names the labels afresh, since those of an ellipsis have no letters.
static tv_phrase spell(label_list left, label_list right, label_list result) {
  char letters[3][TV_MAX_RANK + 1] = {0};
  const label_list terms[] = {left, right, result};
  for (int term = 0; term < 3; term++) {
    for (int axis = 0; axis < terms[term].rank; axis++) {
      const int label = terms[term].labels[axis];
      const int in_left = position(left, label);
      letters[term][axis] = (char)('a' + (in_left >= 0 ? in_left : TV_MAX_RANK + position(right, label)));
    }
  }
  return tv_phrase_format("%s,%s->%s", letters[0], letters[1], letters[2]);
}

// Makes an Einsum of each contraction, in the order in which the kernel would compute them.
static bool split_chain(const tv_match *match, tv_edit *edit) {
  (void)match;
  const tv_node *einsum = edit->root;
  tv_equation equation;
  bool splits = einsum->input_count > 2 && tv_equation_read(einsum, &equation);
  for (int input = 1; splits && input < einsum->input_count; input++) {
    splits = __builtin_popcountll(tv_equation_contraction(&equation, input).kept) <= TV_MAX_RANK;
  }
  if (!splits) {
    return false;
  }
  tv_value *partial = tv_node_input(einsum, 0);
  label_list left = equation.terms[0];
  for (int input = 1; input < einsum->input_count; input++) {
    const tv_label_set kept = tv_equation_contraction(&equation, input).kept;
    const label_list right = equation.terms[input];
    const label_list result =
        input + 1 < einsum->input_count ? extend(pick(left, kept), right, kept) : equation.terms[input + 1];
    const tv_phrase pair = spell(left, right, result);
    const tv_attribute spelled = {.name = "equation",
                                  .type = TV_ATTRIBUTE_STRING,
                                  .count = (int64_t)strlen(pair.text),
                                  .text = pair.text};
    partial = TV_ADD(edit, "Einsum", {partial, tv_node_input(einsum, input)}, {spelled}, .like = einsum);
    left = result;
  }
  tv_edit_replace_root(edit, partial);
  return true;
}

tv_status tv_lower_einsums(tv_graph *graph) {
  TV_TRY(tv_fuse(graph, &(tv_fusion){"Einsum", split_chain}, 1));
  return tv_fuse(graph, &(tv_fusion){"Einsum(x, y)", lower_product}, 1);
}
