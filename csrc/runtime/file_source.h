// The source graph that a .tolva file holds.
#pragma once

#include "graph/graph.h"

// Cleans the graph, and narrows its weights as far as a model of it would, so that a model of the result
// gives the same bits. It may release the graph and put another in its place, also if it then fails.
TV_MUST_USE tv_status tv_prepare_for_file(tv_graph **graph, tv_team *team);
