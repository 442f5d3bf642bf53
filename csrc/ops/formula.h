// Elementwise nodes as formulas.
#pragma once

#include "graph/infer.h"
#include "tensor/formula.h"

// The dtypes whose values float32 holds exactly, and whose arithmetic it can therefore do.
#define TV_FORMULA_FLOAT32_DTYPES (TV_FLOATS_TO_32 | TV_ONLY(TV_BOOL))
// What a fused formula may store. Bytes are the result of a term that quantises.
#define TV_FORMULA_RESULT_DTYPES (TV_FORMULA_FLOAT32_DTYPES | TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8))

// No operator but FusedElementwise appends more terms than this.
enum { TV_FORMULA_MAX_NODE_TERMS = TV_FORMULA_MAX_INPUTS + 1 };

// Whether the node is a formula of its inputs: an elementwise operator on numbers or bools, with few enough
// inputs. A cast is one only among TV_FORMULA_FLOAT32_DTYPES.
bool tv_node_is_formula(const tv_node *node);
// The type to compute such a node in: float32, float64, int64 or uint64.
tv_dtype tv_formula_dtype(const tv_node *node);
// How many of its first inputs the node's formula reads, counting absent ones.
int tv_formula_input_count(const tv_node *node);
// The formula of a node, over those of these inputs that are present.
void tv_formula_of_node(const tv_node *node, tv_formula *out_formula);

// Appends the terms of a node whose inputs are the values `operands`, and returns its result, which is not
// yet rounded to the output's dtype.
uint8_t tv_formula_append_node(tv_formula *formula, const tv_node *node, const uint8_t *operands);
// Whether the value is a constant of one element that float32 holds exactly.
bool tv_formula_constant(const tv_value *value, float *out_number);
// Whether the node is a Div or a Mod of integers. Its kernel must check the divisor, which is its second
// input.
bool tv_node_divides_integers(const tv_node *node);
// Fails if the tensor, which is on the host, holds a zero.
TV_MUST_USE tv_status tv_check_divisor(const tv_tensor *divisor, tv_team *team);
// The function that Min, Max, Sum or Mean folds its inputs with.
tv_function tv_formula_fold(const tv_node *node);

// The attributes of tolva::FusedElementwise. A term is its function, its activation and its operands in
// "terms", and alpha and beta in "parameters".
enum { TV_STORED_TERM_INTS = 2 + TV_TERM_MAX_OPERANDS, TV_STORED_TERM_FLOATS = 2 };

typedef struct tv_stored_formula {
  int64_t terms[TV_FORMULA_MAX_TERMS * TV_STORED_TERM_INTS];
  float parameters[TV_FORMULA_MAX_TERMS * TV_STORED_TERM_FLOATS];
} tv_stored_formula;

// The two attributes point into `storage`.
void tv_formula_store(const tv_formula *formula, tv_stored_formula *storage, tv_attribute *out_terms,
                      tv_attribute *out_parameters);
// The reverse, from the node's attributes of these names. Fails unless they spell a formula.
TV_MUST_USE tv_status tv_formula_read(const tv_node *node, const char *terms, const char *parameters,
                                      int input_count, tv_formula *out_formula);
