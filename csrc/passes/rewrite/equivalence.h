// When two nodes, or two values that have no producer, certainly give the same.
#pragma once

#include "graph/graph.h"

// Of a dense tensor's dtype, shape and bytes.
uint64_t tv_tensor_hash(const tv_tensor *tensor);

// These look at the operator and the attributes, but not at the inputs. Subgraphs are never equal.
uint64_t tv_node_hash_operation(const tv_node *node);
bool tv_node_same_operation(const tv_node *a, const tv_node *b);

// For constants and symbolic values.
uint64_t tv_value_hash_contents(const tv_value *value);
bool tv_value_same_contents(const tv_value *a, const tv_value *b);
