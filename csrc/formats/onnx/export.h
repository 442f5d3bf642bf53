// What the parts of the ONNX exporter share. Everybody else uses save.h.
//
// Export works on a clone, which it rewrites until ONNX can say it: narrow weights get nodes that
// decode them (export_narrow.c), every output gets a value of its own (export_names.c), all nodes move to one
// opset for each domain (export_opset.c, export_upgrade.c), and values get names that are unique across all
// scopes. Writing is then a plain walk (export_write.c).
#pragma once

#include "base/map.h"
#include "formats/io/wire_writer.h"
#include "formats/onnx/onnx.h"
#include "graph/graph.h"

typedef struct tv_opset {
  const char *domain;  // "" for the default one.
  int version;
} tv_opset;

typedef struct tv_exporter {
  tv_graph *graph;
  TV_ARRAY(tv_graph *) graphs;  // The graph and all its subgraphs, each before those within it.
  TV_ARRAY(tv_opset) opsets;    // The default domain's comes first.
  bool has_metadata;            // Whether any node or value needs some, which takes a newer IR version.
  tv_writer model;
  tv_writer data;             // For external data,
  const char *data_location;  // if this is not NULL.
  bool container;             // For a .tolva file, whose nodes keep their own opsets.
  tv_dtype usual_precision;   // Which such a file states once, and not for each node.
  tv_map offsets;             // In a .tolva file's weights, of the constants written so far, by identity.
  tv_map decoders;            // The nodes that export_narrow.c has added, by address.
  bool widens_blocks;         // Whether a weight in integer blocks is written as floats.
} tv_exporter;

// Replaces each encoded constant by what it stores, and the standard nodes that decode that.
TV_MUST_USE tv_status tv_export_spell_out_encodings(tv_exporter *exporter, tv_graph *graph);
bool tv_export_is_decoder(const tv_exporter *exporter, const tv_node *node);

// Adds an Identity wherever an output is not the result of a node, or shares it with another output.
TV_MUST_USE tv_status tv_export_separate_outputs(const tv_exporter *exporter, tv_graph *graph);
// Fills `opsets`, and converts the nodes. Their types must have been inferred.
TV_MUST_USE tv_status tv_export_settle_opsets(tv_exporter *exporter);
// Gives a node of the default domain the same meaning in a later opset. It may add nodes around it.
TV_MUST_USE tv_status tv_export_upgrade(tv_node *node, int opset);
// Whether an operator computes something else in one of these prototypes, in a way that is not converted.
bool tv_export_meaning_differs(const tv_op *older, const tv_op *newer);
// Afterwards a capture has the name of the outer value, and no other two values have the same.
TV_MUST_USE tv_status tv_export_settle_names(const tv_exporter *exporter);
// One pass over the model; see wire_writer.h.
TV_MUST_USE tv_status tv_export_write(tv_exporter *exporter);

void tv_export_tensor(tv_exporter *exporter, int field, const char *name, const tv_constant *constant,
                      tv_axis_labels format);
void tv_export_type(tv_writer *writer, int field, const tv_type *type);
void tv_export_entry(tv_writer *writer, int field, const char *key, const char *value);
void tv_export_format(tv_exporter *exporter, int field, tv_axis_labels format);
