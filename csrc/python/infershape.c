// The shape toolkit, for tolva.infershape.
#include "python/builder.h"
#include "python/shapes.h"

// A symbol that Python gave is only a name, so a size made of several has no name to go back by.
static PyObject *finish(tv_py_state *state, tv_status status, tv_shape *shape) {
  if (status) {
    return tv_py_raise(state, status);
  }
  for (int axis = 0; axis < shape->rank; axis++) {
    if (!tv_dim_is_known(shape->dims[axis]) && !tv_dim_symbol_name(shape->dims[axis])) {
      shape->dims[axis] = tv_dim_unknown();
    }
  }
  return tv_py_shape(shape);
}

static PyObject *broadcast_in(tv_py_state *state, PyObject *tuple, bool conservative, tv_dims *dims,
                              tv_region *region) {
  int count = (int)PyTuple_Size(tuple);
  tv_shape *shapes = TV_REGION_NEW(region, tv_shape, count);
  const tv_shape **pointers = TV_REGION_NEW(region, const tv_shape *, count);
  if (!shapes || !pointers) {
    return tv_py_no_memory();
  }
  for (int index = 0; index < count; index++) {
    pointers[index] = &shapes[index];
    if (tv_py_to_shape(state, PyTuple_GetItem(tuple, index), dims, &shapes[index]) < 0) {
      return NULL;
    }
  }
  tv_shape result;
  return finish(state, tv_shape_broadcast(dims, pointers, count, conservative, &result), &result);
}

static PyObject *broadcast_shapes(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *tuple;
  int conservative;
  tv_dims *dims = NULL;
  if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &tuple, &conservative) ||
      tv_py_check(state, tv_dims_create(&dims)) < 0) {
    return NULL;
  }
  tv_region region = {0};
  PyObject *result = broadcast_in(state, tuple, conservative, dims, &region);
  tv_region_free(&region);
  tv_dims_release(dims);
  return result;
}

static PyObject *reduce_shape(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *object;
  PyObject *axes_object;
  int keep_dims;
  int empty_means_none;
  int assumed_rank;
  tv_dims *dims = NULL;
  if (!PyArg_ParseTuple(arguments, "OOppi", &object, &axes_object, &keep_dims, &empty_means_none,
                        &assumed_rank) ||
      tv_py_check(state, tv_dims_create(&dims)) < 0) {
    return NULL;
  }
  tv_region region = {0};
  tv_attribute axes = {.name = "axes", .type = TV_ATTRIBUTE_INTS};
  tv_shape shape;
  PyObject *result = NULL;
  if (tv_py_to_shape(state, object, dims, &shape) == 0 &&
      tv_py_to_attribute(state, axes_object, &region, &axes) == 0) {
    tv_reduction reduction = {.axes = axes.integers,
                              .axis_count = (int)axes.count,
                              .keep_dims = keep_dims,
                              .empty_means_none = empty_means_none,
                              .assumes_rank = assumed_rank != TV_UNKNOWN_RANK,
                              .assumed_rank = assumed_rank};
    result = finish(state, tv_shape_reduce(&shape, &reduction, &shape), &shape);
  }
  tv_region_free(&region);
  tv_dims_release(dims);
  return result;
}

PyMethodDef tv_py_infershape_functions[] = {
    {"broadcast_shapes", broadcast_shapes, METH_VARARGS, "broadcast_shapes(shapes, conservative, /)\n--\n\n"},
    {"reduce_shape", reduce_shape, METH_VARARGS,
     "reduce_shape(shape, axes, keepdims, empty_means_none, assumed_rank, /)\n--\n\nA rank of -1 assumes "
     "nothing."},
    {0},
};
