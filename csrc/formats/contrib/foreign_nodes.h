// How the importer uses adapters. It reads a foreign node like any other, under a stand-in prototype. Once
// the graph is whole and sorted, one walk infers types and replaces each such node as it comes.
#pragma once

#include "formats/contrib/adapter.h"

// The adapters that one import has found. Zero-initialise it.
typedef struct tv_adapters {
  TV_ARRAY(struct tv_registered_adapter *) held;
  bool any;
} tv_adapters;

// `op` comes as the operator that the registry has, or NULL, and becomes a stand-in if an adapter takes it.
TV_MUST_USE tv_status tv_adapters_claim(tv_adapters *adapters, const char *domain, const char *name,
                                        int opset, const tv_op **op);
// The adapter whose stand-in this is, or NULL for a real operator.
const tv_adapter *tv_adapter_of(const tv_op *op);
TV_MUST_USE tv_status tv_adapters_apply(const tv_adapters *adapters, tv_graph *graph);
void tv_adapters_free(tv_adapters *adapters);
