// Does what `weights=` asks of each node, to a model and to a file alike: replaces the large constants that
// layers use as weights by encoded ones (tensor/encoded_constant.h). The weights of int8 nodes become
// integers whatever is asked, and however small they are. A constant that its encoding cannot hold stays as
// it is, and one that is in integers is rounded again only by a new rule for fewer bits.
#pragma once

#include "graph/graph.h"

// Whether any node has a new rule for its weights or is asked for int8, in bodies too.
bool tv_graph_awaits_narrowing(const tv_graph *source);

// A narrowed copy of a source graph, which no longer refers to the wide constants and has no new rules.
TV_MUST_USE tv_status tv_narrow_source(const tv_graph *source, tv_team *team, tv_graph **out_graph);

// In place, for a graph that need not be inferred, and its bodies.
TV_MUST_USE tv_status tv_narrow_weights(tv_graph *graph);

// The same, but it leaves a weight whose uses want forms that would together be larger than it is. Those are
// made when the file is loaded.
TV_MUST_USE tv_status tv_narrow_for_file(tv_graph *graph, tv_team *team);

// For what fusions have computed from weights. Only int8 nodes need that rounded for a second time.
TV_MUST_USE tv_status tv_narrow_merged_weights(tv_graph *graph);

// The float kernels of convolutions and recurrent layers read no blocks. Where `weights=` has asked for
// those, this has the kernels pack them as float16 and not as float32.
TV_MUST_USE tv_status tv_hold_filters_in_16_bits(tv_graph *graph);
