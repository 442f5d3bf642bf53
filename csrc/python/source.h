// Whatever users give as a model, as a graph.
#pragma once

#include "graph/graph.h"
#include "python/core.h"

// The name of a capsule that holds a reference to a sorted, verified tv_graph which nobody changes.
#define TV_PY_GRAPH_CAPSULE "tolva.graph"

// `source` is a path, bytes or another buffer, a file object, an onnx.ModelProto, such a capsule, or an
// object whose
// `_snapshot()` returns one, as a Graph's does. Reading happens without the GIL.
int tv_py_load_source(tv_py_state *state, PyObject *source, tv_graph **out_graph);
bool tv_py_is_path(PyObject *source);
// The same for a path, which may stay mapped.
int tv_py_load_path(tv_py_state *state, PyObject *path, bool mapped, tv_graph **out_graph);
// Such a capsule, with a reference of its own.
PyObject *tv_py_graph_capsule(tv_graph *graph);
// The graph as the bytes of an ONNX or a .tolva file.
PyObject *tv_py_serialize(tv_py_state *state, const tv_graph *graph, bool as_container);
