// An operator's prototype. It drives the verifier, the builder, the stubs and the docs.
//
// There is one prototype for each range of opsets over which the inputs, outputs and attributes stay the
// same, apart from attributes that were added with a default that keeps the old meaning. Its dtypes are
// those of the newest opset in the range. Names and defaults are ONNX's.
#pragma once

#include "graph/attribute.h"
#include "graph/fact.h"

// The newest opset of the default domain that is read, and the one that the builder speaks.
#define TV_NEWEST_OPSET 29

// Fused operators live here. They exist only inside compiled programs, never in files.
#define TV_DOMAIN "tolva"

typedef enum tv_port_flag {
  TV_OPTIONAL = 1 << 0,
  TV_VARIADIC = 1 << 1,  // The last port only. Takes one or more values, or any number if also optional.
  // The input's contents decide the outputs' shapes or the kernel's plan: axes, a target shape, pads. They
  // are always known by the time the kernel's `resize` runs.
  TV_SHAPING = 1 << 2,
  TV_SHAPE_ONLY = 1 << 3,  // The input's contents are never read.
  // A port takes tensors alone unless it has some of these.
  TV_SEQUENCES = 1 << 4,
  TV_MAPS = 1 << 5,
  TV_OPTIONALS = 1 << 6,
  TV_NO_TENSORS = 1 << 7,
} tv_port_flag;

typedef struct tv_port {
  const char *name;
  tv_dtypes dtypes;
  // Ports with the same letter have the same dtype. 0 ties the port to nothing, not even, if it is
  // variadic, its values to each other.
  char group;
  unsigned flags;
} tv_port;

typedef struct tv_attribute_spec {
  tv_attribute value;  // The name, the type and, if `has_default`, the default.
  bool has_default;
  bool required;
  int since;            // The opset that added it, if later than the prototype's first.
  const char *choices;  // Optional: the allowed strings or integers, as in "constant|reflect" or "0|1".
} tv_attribute_spec;

typedef enum tv_op_flag {
  TV_OP_RANDOM = 1 << 0,       // Never folded or merged.
  TV_OP_ELEMENTWISE = 1 << 1,  // Each output element depends on the broadcast inputs' at its place alone.
  TV_OP_SPATIAL = 1 << 2,      // Reads its first input as (N, C, ...).
  TV_OP_SENSITIVE = 1 << 3,    // Loses too much in 16 bits: large sums, exponentials, variances.
  TV_OP_WIDENS = 1 << 4,       // Computes in its first input's type, though its result is wider.
} tv_op_flag;

struct tv_infer;

typedef struct tv_op {
  const char *name;
  const char *domain;   // NULL for ONNX's default domain.
  int since;            // The first opset. It holds until the next prototype of the name, or through `until`.
  int until;            // Only for an operator that was withdrawn.
  const char *summary;  // One sentence.
  // Each list ends with an entry that has no name. `attributes` may be NULL, and so may `inputs`.
  const tv_port *inputs;
  const tv_port *outputs;
  const tv_attribute_spec *attributes;
  unsigned flags;
  // See infer.h for both.
  tv_status (*infer)(struct tv_infer *infer);
  void (*track)(const struct tv_infer *infer, int output, tv_dim *out_elements);
} tv_op;

// For writing prototypes at file scope:
//
//   {.name = "Softmax", .since = 13, .summary = "...", .infer = tv_infer_same,
//    .inputs = TV_PORTS(TV_PORT("input", TV_FLOATS, 'T', 0)),
//    .outputs = TV_PORTS(TV_PORT("output", TV_FLOATS, 'T', 0)),
//    .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)})}
//
// Further fields follow inside an attribute's braces: {TV_TEXT("mode", "a"), .choices = "a|b", .since = 19}.
// clang-format off
#define TV_PORT(name, dtypes, group, flags) {(name), (dtypes), (group), (flags)}
#define TV_PORTS(...) ((const tv_port[]){__VA_ARGS__, {0}})
#define TV_ATTRIBUTES(...) ((const tv_attribute_spec[]){__VA_ARGS__, {.required = false}})
#define TV_INT(key, fallback) \
  .value = {.name = (key), .type = TV_ATTRIBUTE_INT, .integer = (fallback)}, .has_default = true
#define TV_FLOAT(key, fallback) \
  .value = {.name = (key), .type = TV_ATTRIBUTE_FLOAT, .number = (fallback)}, .has_default = true
#define TV_TEXT(key, fallback) \
  .value = {.name = (key), .type = TV_ATTRIBUTE_STRING, .count = sizeof(fallback) - 1, .text = (fallback)}, \
  .has_default = true
// `kind` is INT, INTS, GRAPH and so on.
#define TV_MAYBE(key, kind) .value = {.name = (key), .type = TV_ATTRIBUTE_##kind}
#define TV_REQUIRED(key, kind) TV_MAYBE(key, kind), .required = true
// clang-format on

// The port of a node's input or output at that position, or NULL if there is none.
const tv_port *tv_op_input(const tv_op *op, int index);
const tv_port *tv_op_output(const tv_op *op, int index);
const tv_attribute_spec *tv_op_attribute(const tv_op *op, const char *name);
// The same, but an attribute that the operator lacks at `opset` is an error that suggests the nearest.
TV_MUST_USE tv_status tv_op_find_attribute(const tv_op *op, int opset, const char *name,
                                           const tv_attribute_spec **out_spec);
// Checks the attribute's name, its type and its choices.
TV_MUST_USE tv_status tv_op_check_attribute(const tv_op *op, int opset, const tv_attribute *attribute);
int tv_port_count(const tv_port *ports);

static inline const char *tv_op_domain(const tv_op *op) {
  return op->domain != NULL ? op->domain : "";
}

// `domain` is NULL or "" for the default one.
bool tv_op_is(const tv_op *op, const char *domain, const char *name);
