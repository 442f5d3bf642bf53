// _core.BuilderGraph: the base of tolva.Graph.
#include "python/builder.h"

static PyObject *graph_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                           PyObject *Py_UNUSED(keywords)) {
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self && tv_py_end_call(self, tv_builder_init_graph(tv_py_builder_graph_of(self), &tv_py_host)) < 0) {
    Py_CLEAR(self);
  }
  return self;
}

static tv_py_state *state_of(PyObject *self) {
  return tv_py_state_of(Py_TYPE(self));
}

static PyObject *node_or_none(const tv_builder_node *node) {
  return Py_NewRef(node ? tv_py_handle(node) : Py_None);
}

// Inputs, outputs and captures.

static PyObject *graph_inputs(PyObject *self, void *Py_UNUSED(closure)) {
  const tv_builder_graph *graph = tv_py_builder_graph_of(self);
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < graph->input_count; index++) {
    tv_py_append(&list, node_or_none((tv_builder_node *)graph->root.base.control_inputs.items[index]));
  }
  return list;
}

static PyObject *graph_output_count(PyObject *self, void *Py_UNUSED(closure)) {
  return PyLong_FromLong(tv_py_node(self)->base.input_count);
}

static PyObject *graph_outputs(PyObject *self, void *Py_UNUSED(closure)) {
  return tv_py_tensors(tv_py_node(self), false);
}

static PyObject *graph_is_body(PyObject *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(tv_py_builder_graph_of(self)->holders.count > 0);
}

static PyObject *graph_set_inputs(PyObject *self, PyObject *arguments) {
  size_t count = 0;
  void **nodes = tv_py_unwrap_all(arguments, state_of(self)->builder_node_type, &count);
  if (!nodes) {
    return NULL;
  }
  tv_status status = tv_builder_set_inputs(tv_py_builder_graph_of(self), (tv_builder_node **)nodes, count);
  tv_free((void *)nodes);
  return tv_py_end_edit(self, status);
}

static PyObject *set_values(PyObject *self, PyObject *tensors,
                            tv_status (*set)(tv_builder_graph *, tv_builder_value *const *, size_t)) {
  size_t count = 0;
  void **values = tv_py_unwrap_all(tensors, state_of(self)->builder_tensor_type, &count);
  if (!values) {
    return NULL;
  }
  tv_status status = set(tv_py_builder_graph_of(self), (tv_builder_value **)values, count);
  tv_free((void *)values);
  return tv_py_end_edit(self, status);
}

static PyObject *graph_set_outputs(PyObject *self, PyObject *arguments) {
  return set_values(self, arguments, tv_builder_set_outputs);
}

static PyObject *graph_set_captures(PyObject *self, PyObject *arguments) {
  return set_values(self, arguments, tv_builder_set_captures);
}

static bool has_output(PyObject *self, int index) {
  bool has = index >= 0 && index < tv_py_node(self)->base.input_count;
  if (!has) {
    PyErr_Format(PyExc_IndexError, "the graph has no output %d", index);
  }
  return has;
}

static PyObject *graph_output_label(PyObject *self, PyObject *arguments) {
  int index;
  if (!PyArg_ParseTuple(arguments, "i", &index) || !has_output(self, index)) {
    return NULL;
  }
  const tv_builder_label *label = &tv_py_builder_graph_of(self)->labels.items[index];
  const tv_builder_type *declared = &label->declared;
  return Py_BuildValue("NN", label->name ? tv_py_text(label->name) : Py_NewRef(Py_None),
                       declared->dims ? tv_py_fact_new(state_of(self), &declared->type, declared->dims, NULL)
                                      : Py_NewRef(Py_None));
}

static PyObject *graph_label_output(PyObject *self, PyObject *arguments) {
  int index;
  PyObject *name;
  PyObject *declared;
  if (!PyArg_ParseTuple(arguments, "iOO", &index, &name, &declared) || !has_output(self, index)) {
    return NULL;
  }
  const tv_py_fact *fact = declared != Py_None ? tv_py_as_fact(state_of(self), declared) : NULL;
  PyObject *encoded = name != Py_None && !PyErr_Occurred() ? tv_py_encode_name(name) : NULL;
  if (PyErr_Occurred()) {
    return NULL;
  }
  tv_status status =
      tv_builder_label_output(tv_py_builder_graph_of(self), index, encoded ? PyBytes_AsString(encoded) : NULL,
                              fact ? &(tv_builder_type){fact->type, fact->dims} : NULL);
  Py_XDECREF(encoded);
  return tv_py_end_edit(self, status);
}

// Members. A list is made first, since that may let other threads in, while filling it does not.

static PyObject *list_members(PyObject *self, const tv_ranked_list *members) {
  PyObject *list = PyList_New(0);
  if (list && tv_py_end_call(self, tv_builder_settle_graph(tv_py_builder_graph_of(self))) < 0) {
    Py_CLEAR(list);
  }
  for (int position = 0; list && position < tv_ranked_count(members); position++) {
    tv_py_append(&list, node_or_none(tv_builder_node_at(members, position)));
  }
  return list;
}

static PyObject *graph_nodes(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return list_members(self, &tv_py_builder_graph_of(self)->nodes);
}

static PyObject *graph_sources(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return list_members(self, &tv_py_builder_graph_of(self)->sources);
}

// The graph, with its members up to date; or NULL.
static tv_builder_graph *indexed(PyObject *self, bool sorted) {
  tv_builder_graph *graph = tv_py_builder_graph_of(self);
  return tv_py_end_call(self, tv_builder_index(graph, sorted)) < 0 ? NULL : graph;
}

static PyObject *graph_index(PyObject *self, PyObject *sorts) {
  return indexed(self, sorts == Py_True) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *graph_strays(PyObject *self, PyObject *Py_UNUSED(unused)) {
  PyObject *list = PyList_New(0);
  const tv_builder_graph *graph = list ? indexed(self, false) : NULL;
  if (!graph) {
    Py_XDECREF(list);
    return NULL;
  }
  for (const tv_builder_node *stray = NULL; (stray = tv_builder_next_stray(graph, stray)) != NULL;) {
    tv_py_append(&list, node_or_none(stray));
  }
  return list;
}

static PyObject *graph_node_count(PyObject *self, PyObject *Py_UNUSED(unused)) {
  const tv_builder_graph *graph = indexed(self, true);
  return graph ? PyLong_FromLong(tv_ranked_count(&graph->nodes)) : NULL;
}

static PyObject *graph_node_at(PyObject *self, PyObject *arguments) {
  int position;
  const tv_builder_graph *graph = PyArg_ParseTuple(arguments, "i", &position) ? indexed(self, true) : NULL;
  return graph ? node_or_none(tv_builder_node_at(&graph->nodes, position)) : NULL;
}

static PyObject *find(PyObject *self, PyObject *name, bool finds_tensor) {
  PyObject *encoded = tv_py_encode_name(name);
  if (!encoded && !PyErr_ExceptionMatches(PyExc_MemoryError)) {  // Nothing can have such a name.
    PyErr_Clear();
    return Py_NewRef(Py_None);
  }
  const tv_builder_graph *graph = encoded ? indexed(self, true) : NULL;
  PyObject *found = NULL;
  if (graph) {
    found = finds_tensor ? tv_py_tensor(tv_builder_find_value(graph, PyBytes_AsString(encoded)))
                         : node_or_none(tv_builder_find_node(graph, PyBytes_AsString(encoded)));
  }
  Py_XDECREF(encoded);
  return found;
}

static PyObject *graph_find_node(PyObject *self, PyObject *name) {
  return find(self, name, false);
}

static PyObject *graph_find_tensor(PyObject *self, PyObject *name) {
  return find(self, name, true);
}

static PyObject *graph_has(PyObject *self, PyObject *item) {
  const tv_builder_graph *graph = indexed(self, true);
  if (!graph) {
    return NULL;
  }
  if (PyObject_TypeCheck(item, state_of(self)->builder_tensor_type)) {
    return PyBool_FromLong(tv_builder_has_value(graph, tv_py_value(item)));
  }
  return PyBool_FromLong(PyObject_TypeCheck(item, state_of(self)->builder_node_type) &&
                         tv_builder_member_of(graph, tv_py_node(item)));
}

static PyObject *graph_uses(PyObject *self, PyObject *arguments) {
  PyTypeObject *type = state_of(self)->builder_tensor_type;
  PyObject *tensor;
  PyObject *replacement = NULL;
  if (!PyArg_ParseTuple(arguments, "O!|O!", type, &tensor, type, &replacement)) {
    return NULL;
  }
  PyObject *users = PyList_New(0);
  PyObject *indices = users ? PyList_New(0) : NULL;
  tv_builder_edges uses = {0};
  tv_status status = indices ? tv_builder_find_uses(tv_py_builder_graph_of(self), tv_py_value(tensor),
                                                    replacement ? tv_py_value(replacement) : NULL, &uses)
                             : TV_OK;
  for (size_t index = 0; users && indices && index < uses.count; index++) {
    tv_py_append(&indices, PyLong_FromLong(uses.items[index].index));
    tv_py_append(&users, node_or_none(uses.items[index].user));
  }
  tv_free(uses.items);
  if (tv_py_end_call(self, status) < 0) {
    Py_CLEAR(indices);
  }
  return Py_BuildValue("NN", users, indices);
}

static PyObject *graph_check(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_end_edit(self, tv_builder_check_graph(tv_py_builder_graph_of(self)));
}

// To and from _core.Graph.

static int add_properties(tv_py_state *state, PyObject *dict, tv_graph *graph, tv_properties *properties) {
  PyObject *objects[2];
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &objects[0], &objects[1]);) {
    const char *key = tv_py_name_in(&graph->region, objects[0]);
    const char *value = key ? tv_py_name_in(&graph->region, objects[1]) : NULL;
    tv_status status =
        value ? TV_ARRAY_PUSH_IN(&graph->region, properties, (tv_property){key, value}) : TV_OK;
    if (!value || tv_py_check(state, status) < 0) {
      return -1;
    }
  }
  return 0;
}

static int read_types(tv_py_state *state, PyObject *dict, tv_region *region, tv_map *types) {
  PyObject *name;
  PyObject *object;
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &name, &object);) {
    tv_py_fact *fact = tv_py_as_fact(state, object);
    const char *key = fact ? tv_py_name_in(region, name) : NULL;
    if (!key || tv_py_check(state, tv_map_put_name(types, key, &fact->type)) < 0) {
      return -1;
    }
  }
  return 0;
}

static PyObject *graph_take_snapshot(PyObject *self, PyObject *arguments) {
  tv_py_state *state = state_of(self);
  PyObject *metadata;
  PyObject *header;
  PyObject *input_types = NULL;
  tv_region region = {0};
  tv_map types = {0};
  tv_graph *graph = NULL;
  bool failed = !PyArg_ParseTuple(arguments, "O!O!|O!", &PyDict_Type, &metadata, &PyDict_Type, &header,
                                  &PyDict_Type, &input_types) ||
                (input_types && read_types(state, input_types, &region, &types) < 0) ||
                tv_py_end_call(self, tv_builder_snapshot(tv_py_builder_graph_of(self),
                                                         input_types ? &types : NULL, &graph)) < 0 ||
                add_properties(state, metadata, graph, &graph->metadata) < 0 ||
                add_properties(state, header, graph, &graph->header) < 0;
  PyObject *result = failed ? NULL : tv_py_graph_new(state, graph);
  tv_graph_release(graph);
  tv_map_free(&types);
  tv_region_free(&region);
  return result;
}

typedef struct maker {
  PyObject *function;
  PyObject *made;
} maker;

static tv_status make(void *context, const tv_op *op, tv_builder_node **out_node) {
  maker *self = context;
  PyObject *object = PyObject_CallFunction(self->function, "N", op ? tv_py_op_new(op) : Py_NewRef(Py_None));
  bool failed = !object || PyList_Append(self->made, object) < 0;
  *out_node = failed ? NULL : tv_py_node(object);
  Py_XDECREF(object);
  return failed ? tv_py_catch() : TV_OK;
}

static PyObject *list_properties(const tv_properties *properties) {
  PyObject *list = PyList_New(0);
  for (size_t index = 0; list && index < properties->count; index++) {
    const tv_property *property = &properties->items[index];
    tv_py_append(&list, Py_BuildValue("NN", tv_py_text(property->key), tv_py_text(property->value)));
  }
  return list;
}

static PyObject *graph_adopt(PyObject *self, PyObject *arguments) {
  const tv_py_graph *source;
  maker context = {0};
  if (!PyArg_ParseTuple(arguments, "O!O", state_of(self)->graph_type, &source, &context.function)) {
    return NULL;
  }
  context.made = PyList_New(0);
  bool failed = !context.made || tv_py_end_call(self, tv_builder_adopt(tv_py_builder_graph_of(self),
                                                                       source->graph, make, &context)) < 0;
  Py_XDECREF(context.made);
  return failed ? NULL
                : Py_BuildValue("NN", list_properties(&source->graph->metadata),
                                list_properties(&source->graph->header));
}

// _core.pyi says what each does.
static PyMethodDef graph_methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"_rename", tv_py_node_rename, METH_O, NULL},
    {"_set_inputs", graph_set_inputs, METH_VARARGS, NULL},
    {"_set_outputs", graph_set_outputs, METH_VARARGS, NULL},
    {"_set_captures", graph_set_captures, METH_VARARGS, NULL},
    {"_output_label", graph_output_label, METH_VARARGS, NULL},
    {"_label_output", graph_label_output, METH_VARARGS, NULL},
    {"_nodes", graph_nodes, METH_NOARGS, NULL},
    {"_sources", graph_sources, METH_NOARGS, NULL},
    {"_index", graph_index, METH_O, NULL},
    {"_strays", graph_strays, METH_NOARGS, NULL},
    {"_node_count", graph_node_count, METH_NOARGS, NULL},
    {"_node_at", graph_node_at, METH_VARARGS, NULL},
    {"_find_node", graph_find_node, METH_O, NULL},
    {"_find_tensor", graph_find_tensor, METH_O, NULL},
    {"_has", graph_has, METH_O, NULL},
    {"_uses", graph_uses, METH_VARARGS, NULL},
    {"_check", graph_check, METH_NOARGS, NULL},
    {"_take_snapshot", graph_take_snapshot, METH_VARARGS, NULL},
    {"_adopt", graph_adopt, METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef graph_fields[] = {
    {.name = "_label", .get = tv_py_node_label},
    {.name = "_inputs", .get = graph_inputs},
    {.name = "_outputs", .get = graph_outputs},
    {.name = "_captures", .get = tv_py_node_captures},
    {.name = "_output_count", .get = graph_output_count},
    {.name = "_is_body", .get = graph_is_body},
    {0},
};

PyType_Spec tv_py_builder_graph_spec = {
    .name = "tolva._core.BuilderGraph",
    .basicsize = sizeof(tv_py_builder_graph),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)graph_new},
                             {Py_tp_dealloc, (void *)tv_py_free_node},
                             {Py_tp_traverse, (void *)tv_py_traverse_node},
                             {Py_tp_clear, (void *)tv_py_clear_node},
                             {Py_tp_methods, graph_methods},
                             {Py_tp_getset, graph_fields},
                             {0}},
};
