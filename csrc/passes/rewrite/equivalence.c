#include "passes/rewrite/equivalence.h"

#include <string.h>

#include "base/map.h"
#include "passes/rewrite/query.h"

typedef struct span {
  const void *bytes;
  size_t length;
} span;

uint64_t tv_tensor_hash(const tv_tensor *tensor) {
  const uint64_t hash = tv_hash(tensor->dtype, tensor->dims, (size_t)tensor->rank * sizeof tensor->dims[0]);
  return tv_hash(hash, tensor->data, tv_tensor_bytes(tensor));
}

// Bytes that are equal only for equal attributes of one type. For some types they are an address.
static span attribute_bytes(const tv_attribute *attribute) {
  const size_t count = (size_t)attribute->count;
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
      return (span){&attribute->integer, sizeof attribute->integer};
    case TV_ATTRIBUTE_FLOAT:
      return (span){&attribute->number, sizeof attribute->number};
    case TV_ATTRIBUTE_STRING:
      return (span){attribute->text, count};
    case TV_ATTRIBUTE_INTS:
      return (span){attribute->integers, count * sizeof(int64_t)};
    case TV_ATTRIBUTE_FLOATS:
      return (span){attribute->numbers, count * sizeof(float)};
    case TV_ATTRIBUTE_TENSOR:
      return (span){&attribute->tensor->identity, sizeof attribute->tensor->identity};
    default:
      return (span){&attribute->graph, sizeof(void *)};
  }
}

static uint64_t hash_attribute(const tv_attribute *attribute) {
  uint64_t hash = tv_hash(attribute->type, attribute->name, strlen(attribute->name));
  if (attribute->type != TV_ATTRIBUTE_STRINGS) {
    const span contents = attribute_bytes(attribute);
    return tv_hash(hash, contents.bytes, contents.length);
  }
  for (int64_t index = 0; index < attribute->count; index++) {
    const tv_string *string = attribute->strings[index];
    hash = string != NULL ? tv_hash(hash, string->bytes, string->length) : tv_hash(hash, "", 0);
  }
  return hash;
}

uint64_t tv_node_hash_operation(const tv_node *node) {
  // By name, since the identities of folded constants must be the same in every process.
  uint64_t hash = tv_hash((uint64_t)node->opset, node->op->name, strlen(node->op->name));
  hash = tv_hash(hash, tv_op_domain(node->op), strlen(tv_op_domain(node->op)));
  for (size_t index = 0; index < node->attributes.count; index++) {
    hash += hash_attribute(&node->attributes.items[index]);
  }
  return hash;
}

static bool same_attribute(const tv_attribute *a, const tv_attribute *b) {
  if (b == NULL || a->type != b->type || a->type == TV_ATTRIBUTE_GRAPH) {
    return false;
  }
  const span left = attribute_bytes(a);
  const span right = attribute_bytes(b);
  return left.length == right.length &&
         (left.length == 0 || memcmp(left.bytes, right.bytes, left.length) == 0);
}

static bool agrees_on_given_attributes(const tv_node *node, const tv_node *other) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *attribute = &node->attributes.items[index];
    if (!same_attribute(attribute, tv_node_attribute(other, attribute->name))) {
      return false;
    }
  }
  return true;
}

bool tv_node_same_operation(const tv_node *a, const tv_node *b) {
  return a->op == b->op && a->opset == b->opset && agrees_on_given_attributes(a, b) &&
         agrees_on_given_attributes(b, a);
}

// Large constants are told apart by identity alone, since reading them would take too long. So are
// those in integer blocks, which are of no use to a kernel that sums along another axis.
static bool is_compared_by_bytes(const tv_constant *constant) {
  return tv_tensor_bytes(&constant->tensor) <= TV_SMALL_CONSTANT_BYTES &&
         constant->tensor.dtype != TV_STRING && constant->encoding.block == 0;
}

static span value_bytes(const tv_value *value) {
  const tv_constant *constant = value->constant;
  if (constant == NULL) {
    return (span){value->fact.elements, (size_t)tv_fact_count(&value->fact) * sizeof(tv_dim)};
  }
  return is_compared_by_bytes(constant) ? (span){constant->tensor.data, tv_tensor_bytes(&constant->tensor)}
                                        : (span){&constant->identity, sizeof constant->identity};
}

uint64_t tv_value_hash_contents(const tv_value *value) {
  const tv_shape *shape = tv_value_shape(value);
  const span contents = value_bytes(value);
  const uint64_t hash = tv_hash(tv_value_dtype(value), shape->dims, (size_t)shape->rank * sizeof(tv_dim));
  return tv_hash(hash, contents.bytes, contents.length);
}

bool tv_value_same_contents(const tv_value *a, const tv_value *b) {
  const span left = value_bytes(a);
  const span right = value_bytes(b);
  return (a->constant == NULL) == (b->constant == NULL) && tv_value_dtype(a) == tv_value_dtype(b) &&
         tv_shape_equal(tv_value_shape(a), tv_value_shape(b)) && left.length == right.length &&
         (left.length == 0 || memcmp(left.bytes, right.bytes, left.length) == 0);
}
