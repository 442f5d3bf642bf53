// This folder decides in which types a graph computes and keeps its weights. Start with this file. rules.h
// says what a user has asked for, narrow_weights.h does what `weights=` asks, widen.h lets a 16-bit file
// compute in float32, and int8.h is about the one precision that changes no value's type.
//
// Gives nodes the precision that is asked of them.
//
// It takes two passes. The first only sorts the nodes into groups, so that fusions stop at the borders
// between precisions but still see float32: a batch norm folds into float32 weights, which are
// rounded once, afterwards. The second changes the types, and puts a Cast wherever a value crosses a border.
//
// What a name or a type asks for is done if the operator can do it, and the type holds its constants. What a
// glob or a blanket asks for is done only where hazards.h sees no harm. A node that stays as it was
// is given a `reason`.
#pragma once

#include "graph/graph.h"

// Nodes that keep the file's types, and the casts between groups. Every other group is a dtype.
enum { TV_FILE_GROUP = 0, TV_BORDER_GROUP = -1 };

void tv_group_by_precision(tv_graph *graph);
// Adds to the node's `reason`.
TV_MUST_USE tv_status tv_explain_precision(tv_node *node, tv_dtype asked, const char *why_not);
// For an inferred graph. Its inputs and outputs keep their types.
TV_MUST_USE tv_status tv_convert_precision(tv_graph *graph);
// Afterwards, lets products read and write across those borders themselves.
TV_MUST_USE tv_status tv_absorb_casts(tv_graph *graph);
