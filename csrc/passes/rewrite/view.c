#include "passes/rewrite/view.h"

#include "passes/rewrite/query.h"

static const tv_shape *shape_before(const tv_node *view) {
  return tv_value_shape(tv_node_input(view, 0));
}

static const tv_shape *shape_after(const tv_node *view) {
  return tv_value_shape(view->outputs[0]);
}

bool tv_view_is_known(const tv_node *view) {
  tv_known_ints axes;
  if (tv_node_is(view, "Transpose")) {
    return tv_node_permutation(view, &axes);
  }
  return tv_shape_is_determined(shape_before(view)) && tv_shape_is_determined(shape_after(view));
}

static bool read_transpose(const tv_node *view, tv_known_ints *out_axes) {
  return tv_node_is(view, "Transpose") && tv_node_permutation(view, out_axes);
}

int tv_view_axis(const tv_node *view, int axis) {
  const tv_shape *before = shape_before(view);
  const tv_shape *after = shape_after(view);
  tv_dims *dims = view->graph->dims;
  tv_known_ints axes;
  const bool transposes = read_transpose(view, &axes);
  const tv_dim stride = tv_shape_product(dims, before, axis + 1, before->rank);
  for (int place = 0; place < after->rank; place++) {
    if (transposes ? axes.items[place] == axis
                   : tv_dim_equal(after->dims[place], before->dims[axis]) &&
                         tv_dim_equal(tv_shape_product(dims, after, place + 1, after->rank), stride)) {
      return place;
    }
  }
  return -1;
}

tv_value *tv_view_apply(tv_edit *edit, const tv_node *view, tv_value *value) {
  tv_known_ints axes;
  if (!read_transpose(view, &axes)) {
    return tv_edit_reshape(edit, value, shape_after(view));
  }
  return TV_ADD(edit, "Transpose", {value}, {TV_SET_INTS("perm", axes.items, axes.count)});
}

tv_value *tv_view_undo(tv_edit *edit, const tv_node *view, tv_value *value) {
  tv_known_ints axes;
  if (!read_transpose(view, &axes)) {
    return tv_edit_reshape(edit, value, shape_before(view));
  }
  int64_t inverse[TV_MAX_RANK];
  for (int axis = 0; axis < axes.count; axis++) {
    inverse[axes.items[axis]] = axis;
  }
  return TV_ADD(edit, "Transpose", {value}, {TV_SET_INTS("perm", inverse, axes.count)});
}
