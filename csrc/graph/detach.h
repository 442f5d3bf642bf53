// Frees a graph, with its bodies, from the file that its constants are read from; see tensor/constant.h.
#pragma once

#include "graph/graph.h"

TV_MUST_USE tv_status tv_graph_detach(const tv_graph *graph);
// The size of the copies that this takes: those of the constants that have no keeper.
size_t tv_graph_detached_bytes(const tv_graph *graph);
