// Makes a graph from the flat lists that tolva._graph.assembly writes. Values and nodes are named by their
// position in those lists, which are also their ids, and an absent value by -1.
#include "builder/builder.h"
#include "python/builder.h"

typedef struct assembler {
  tv_py_state *state;
  tv_graph *graph;
  tv_region scratch;
  Py_ssize_t value_count;
  Py_ssize_t node_count;
  tv_value **values;
  tv_node **nodes;
  const tv_declaration **declarations;
  bool has_formats;  // Or declarations: the graph is then not complete until it has been inferred.
  bool checks_names;
  int infers;
} assembler;

static int read_position(PyObject *list, Py_ssize_t index, Py_ssize_t lowest, Py_ssize_t count,
                         Py_ssize_t *out_position) {
  *out_position = PyLong_AsSsize_t(PyList_GetItem(list, index));
  if (!PyErr_Occurred() && (*out_position < lowest || *out_position >= count)) {
    PyErr_SetString(PyExc_IndexError, "no such value or node");
  }
  return PyErr_Occurred() ? -1 : 0;
}

static int read_value(const assembler *self, PyObject *list, Py_ssize_t index, tv_value **out_value) {
  Py_ssize_t position;
  if (read_position(list, index, -1, self->value_count, &position) < 0) {
    return -1;
  }
  *out_value = position < 0 ? NULL : self->values[position];
  return 0;
}

static tv_status copy_elements(tv_graph *graph, tv_value *value, const tv_py_fact *fact) {
  int64_t count = tv_fact_count(&fact->fact);
  tv_dim *elements = TV_REGION_NEW(&graph->region, tv_dim, count);
  for (int64_t index = 0; elements && index < count; index++) {
    tv_dim element = fact->elements[index];
    elements[index] = fact->dims == graph->dims ? element : tv_dim_import(graph->dims, element);
  }
  value->fact.elements = elements;
  return elements ? TV_OK : tv_out_of_memory();
}

static tv_status define_value(tv_graph *graph, tv_value *value, const tv_py_fact *fact, bool is_input) {
  if (is_input) {
    TV_TRY(tv_graph_add_input(graph, value));
  }
  if (!fact) {
    return TV_OK;
  }
  value->fact.type = tv_py_fact_type(fact, graph->dims);
  if (fact->constant) {
    return tv_graph_set_constant(graph, value, fact->constant);
  }
  return fact->elements ? copy_elements(graph, value, fact) : TV_OK;
}

// (name, Fact or None, is an input, its default as a Fact or None)
static int add_value(assembler *self, PyObject *entry, tv_value **out_value) {
  PyObject *name;
  PyObject *objects[2];
  int is_input;
  if (!PyArg_ParseTuple(entry, "OOpO", &name, &objects[0], &is_input, &objects[1])) {
    return -1;
  }
  const tv_py_fact *fact = objects[0] == Py_None ? NULL : tv_py_as_fact(self->state, objects[0]);
  const tv_py_fact *fallback = objects[1] == Py_None ? NULL : tv_py_as_fact(self->state, objects[1]);
  const char *text = PyErr_Occurred() ? NULL : tv_py_name_in(&self->scratch, name);
  if (!text || tv_py_check(self->state, tv_graph_add_value(self->graph, text, out_value)) < 0 ||
      tv_py_check(self->state, define_value(self->graph, *out_value, fact, is_input)) < 0) {
    return -1;
  }
  self->has_formats |= (*out_value)->fact.type.format != TV_AXES_ND;
  return fallback && fallback->constant
             ? tv_py_check(self->state, tv_graph_set_constant(self->graph, *out_value, fallback->constant))
             : 0;
}

static int connect(const assembler *self, tv_node *node, PyObject *inputs, PyObject *outputs) {
  tv_value *value;
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    if (read_value(self, inputs, index, &value) < 0) {
      return -1;
    }
    tv_node_set_input(node, index, value);
  }
  for (int index = 0; index < node->output_count; index++) {
    if (read_value(self, outputs, index, &value) < 0) {
      return -1;
    }
    tv_node_set_output(node, index, value);
  }
  return 0;
}

// Each item is (is an output, index, Fact).
static int declare(assembler *self, const tv_node *node, PyObject *list) {
  for (Py_ssize_t item = 0; item < PyList_Size(list); item++) {
    int is_output;
    int index;
    const tv_py_fact *fact;
    if (!PyArg_ParseTuple(PyList_GetItem(list, item), "piO!", &is_output, &index, self->state->fact_type,
                          &fact)) {
      return -1;
    }
    tv_declaration declaration = {is_output, index, tv_py_fact_type(fact, self->graph->dims),
                                  self->declarations[node->id]};
    self->declarations[node->id] = tv_region_copy(&self->scratch, &declaration, 1, sizeof declaration);
    if (!self->declarations[node->id]) {
      return tv_py_check(self->state, tv_out_of_memory());
    }
    self->has_formats = true;
  }
  return 0;
}

// (prototype, opset, name, inputs and captures, number of captures, outputs, attributes, declarations,
// precision and whether it was named)
static int add_node(assembler *self, PyObject *entry, tv_node **out_node) {
  PyObject *handle;
  PyObject *name;
  PyObject *inputs;
  PyObject *outputs;
  PyObject *attributes;
  PyObject *declarations;
  int precision;
  int precision_named;
  tv_node_spec spec = {0};
  if (!PyArg_ParseTuple(entry, "OiOO!iO!O!O!(ip)", &handle, &spec.opset, &name, &PyList_Type, &inputs,
                        &spec.capture_count, &PyList_Type, &outputs, &PyDict_Type, &attributes, &PyList_Type,
                        &declarations, &precision, &precision_named)) {
    return -1;
  }
  spec.op = tv_py_as_op(handle);
  spec.name = spec.op ? tv_py_name_in(&self->scratch, name) : NULL;
  spec.input_count = (int)PyList_Size(inputs) - spec.capture_count;
  spec.output_count = (int)PyList_Size(outputs);
  if (!spec.name || tv_py_check(self->state, tv_graph_add_node(self->graph, &spec, out_node)) < 0 ||
      connect(self, *out_node, inputs, outputs) < 0) {
    return -1;
  }
  (*out_node)->precision = (tv_dtype)precision;
  (*out_node)->precision_named = precision_named;
  PyObject *value;
  for (Py_ssize_t cursor = 0; PyDict_Next(attributes, &cursor, &name, &value);) {
    if (tv_py_set_attribute(self->state, *out_node, name, value) < 0) {
      tv_py_error_context(self->state, "node '%s' (%s)", spec.name, spec.op->name);
      return -1;
    }
  }
  return declare(self, *out_node, declarations);
}

// A flat list of pairs: the later node, then the earlier.
static int add_control_edges(const assembler *self, PyObject *edges) {
  for (Py_ssize_t index = 0; index + 1 < PyList_Size(edges); index += 2) {
    Py_ssize_t later;
    Py_ssize_t earlier;
    if (read_position(edges, index, 0, self->node_count, &later) < 0 ||
        read_position(edges, index + 1, 0, self->node_count, &earlier) < 0 ||
        tv_py_check(self->state, tv_node_add_control_input(self->nodes[later], self->nodes[earlier])) < 0) {
      return -1;
    }
  }
  return 0;
}

// (name, value, the declared Fact or None)
static int add_output(assembler *self, PyObject *entry) {
  PyObject *name;
  Py_ssize_t position;
  PyObject *declared;
  if (!PyArg_ParseTuple(entry, "OnO", &name, &position, &declared)) {
    return -1;
  }
  if (position < 0 || position >= self->value_count) {
    PyErr_SetString(PyExc_IndexError, "no such value");
    return -1;
  }
  tv_graph *graph = self->graph;
  const char *text = tv_py_name_in(&self->scratch, name);
  if (!text || tv_py_check(self->state, tv_graph_add_output(graph, text, self->values[position])) < 0) {
    return -1;
  }
  const tv_py_fact *fact = declared == Py_None ? NULL : tv_py_as_fact(self->state, declared);
  if (!fact) {
    return declared == Py_None ? 0 : -1;
  }
  const tv_type *type = tv_graph_import_type(graph, &fact->fact.type);
  graph->outputs.items[graph->outputs.count - 1].declared = type;
  return tv_py_check(self->state, type ? TV_OK : tv_out_of_memory());
}

static int add_properties(assembler *self, PyObject *dict, tv_properties *properties) {
  PyObject *objects[2];
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &objects[0], &objects[1]);) {
    const char *key = tv_py_name_in(&self->scratch, objects[0]);
    const char *value = key ? tv_py_name_in(&self->scratch, objects[1]) : NULL;
    if (!value || tv_py_check(self->state, tv_graph_add_property(self->graph, properties, key, value)) < 0) {
      return -1;
    }
  }
  return 0;
}

static int fill(assembler *self, PyObject *values, PyObject *nodes, PyObject *outputs) {
  self->value_count = PyList_Size(values);
  self->node_count = PyList_Size(nodes);
  self->values = TV_REGION_NEW(&self->scratch, tv_value *, self->value_count);
  self->nodes = TV_REGION_NEW(&self->scratch, tv_node *, self->node_count);
  self->declarations = TV_REGION_NEW(&self->scratch, const tv_declaration *, self->node_count);
  if (!self->values || !self->nodes || !self->declarations) {
    tv_py_raise(self->state, tv_out_of_memory());
    return -1;
  }
  int result = 0;
  for (Py_ssize_t index = 0; result == 0 && index < self->value_count; index++) {
    result = add_value(self, PyList_GetItem(values, index), &self->values[index]);
  }
  for (Py_ssize_t index = 0; result == 0 && index < self->node_count; index++) {
    result = add_node(self, PyList_GetItem(nodes, index), &self->nodes[index]);
  }
  for (Py_ssize_t index = 0; result == 0 && index < PyList_Size(outputs); index++) {
    result = add_output(self, PyList_GetItem(outputs, index));
  }
  return result;
}

static tv_status finish(void *context) {
  const assembler *self = context;
  if (self->checks_names) {
    TV_TRY(tv_builder_check_names(self->graph, self->values, (size_t)self->value_count));
  }
  TV_TRY(tv_graph_sort(self->graph));
  TV_TRY(tv_graph_verify(self->graph));
  if (self->infers || self->has_formats) {
    TV_TRY(tv_builder_infer(self->graph, self->declarations));
  }
  return tv_dims_status(self->graph->dims);
}

static PyObject *assemble(PyObject *module, PyObject *arguments) {
  assembler self = {.state = PyModule_GetState(module), .checks_names = true};
  PyObject *name;
  PyObject *values;
  PyObject *nodes;
  PyObject *edges;
  PyObject *outputs;
  PyObject *metadata;
  PyObject *header;
  if (!PyArg_ParseTuple(arguments, "OO!O!O!O!O!O!p", &name, &PyList_Type, &values, &PyList_Type, &nodes,
                        &PyList_Type, &edges, &PyList_Type, &outputs, &PyDict_Type, &metadata, &PyDict_Type,
                        &header, &self.infers)) {
    return NULL;
  }
  const char *text = tv_py_name_in(&self.scratch, name);
  bool failed = !text || tv_py_check(self.state, tv_graph_create(text, NULL, &self.graph)) < 0 ||
                fill(&self, values, nodes, outputs) < 0 || add_control_edges(&self, edges) < 0 ||
                add_properties(&self, metadata, &self.graph->metadata) < 0 ||
                add_properties(&self, header, &self.graph->header) < 0 ||
                tv_py_check(self.state, tv_on_large_stack(finish, &self)) < 0;
  PyObject *result = failed ? NULL : tv_py_graph_new(self.state, self.graph);
  tv_graph_release(self.graph);
  tv_region_free(&self.scratch);
  return result;
}

// Sharing a table with the facts that are known already keeps their nameless sizes equal to each other.
static tv_dims *shared_table(tv_py_state *state, PyObject *values) {
  for (Py_ssize_t index = 0; index < PyList_Size(values); index++) {
    PyObject *entry = PyList_GetItem(values, index);
    PyObject *fact = PyTuple_Check(entry) && PyTuple_Size(entry) > 1 ? PyTuple_GetItem(entry, 1) : Py_None;
    if (PyObject_TypeCheck(fact, state->fact_type) && ((tv_py_fact *)fact)->dims) {
      return ((tv_py_fact *)fact)->dims;
    }
  }
  return NULL;
}

static PyObject *infer_values(PyObject *module, PyObject *arguments) {
  assembler self = {.state = PyModule_GetState(module), .infers = true};
  PyObject *values;
  PyObject *nodes;
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &values, &PyList_Type, &nodes)) {
    return NULL;
  }
  PyObject *facts = PyList_New(0);
  if (!facts ||
      tv_py_check(self.state, tv_graph_create("", shared_table(self.state, values), &self.graph)) < 0 ||
      fill(&self, values, nodes, facts) < 0 ||
      tv_py_check(self.state, tv_on_large_stack(finish, &self)) < 0) {
    Py_CLEAR(facts);
  }
  for (Py_ssize_t index = 0; facts && index < self.value_count; index++) {
    const tv_value *value = self.values[index];
    tv_py_append(&facts, value->producer ? tv_py_fact_new(self.state, &value->fact, self.graph->dims, NULL)
                                         : Py_NewRef(Py_None));
  }
  tv_graph_release(self.graph);
  tv_region_free(&self.scratch);
  return facts;
}

PyMethodDef tv_py_assemble_functions[] = {
    {"assemble", assemble, METH_VARARGS,
     "assemble(name, values, nodes, control_edges, outputs, metadata, header, infer, /)\n--\n\n"
     "A sorted, verified Graph."},
    {"infer_values", infer_values, METH_VARARGS,
     "infer_values(values, nodes, /)\n--\n\nThe Fact of each value that a node makes, and None for the "
     "others."},
    {0},
};
