// The built-in prototypes are sorted once, on first use, and found by bisection.
#include "ops/registry.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ops/custom.h"

// The index is static so that a lookup cannot fail. A test checks that every prototype is in it.
#define CAPACITY 2048

static const tv_op_family *const FAMILIES[] = {
#define TV_FAMILY(name) &tv_##name##_ops,
#include "ops/families.def"
#undef TV_FAMILY
    NULL,
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static const tv_op *sorted[CAPACITY];
static size_t sorted_count;

static int compare_names(const tv_op *op, const char *domain, const char *name) {
  int order = strcmp(tv_op_domain(op), domain);
  return order != 0 ? order : strcmp(op->name, name);
}

static int compare_to_key(const tv_op *op, const char *domain, const char *name, int opset) {
  int order = compare_names(op, domain, name);
  return order != 0 ? order : (op->since > opset) - (op->since < opset);
}

static int compare_ops(const void *a, const void *b) {
  const tv_op *second = *(const tv_op *const *)b;
  return compare_to_key(*(const tv_op *const *)a, tv_op_domain(second), second->name, second->since);
}

static void build_index(void) {
  for (const tv_op_family *const *family = FAMILIES; *family != NULL; family++) {
    for (size_t index = 0; index < (*family)->count && sorted_count < CAPACITY; index++) {
      sorted[sorted_count++] = &(*family)->ops[index];
    }
  }
  qsort((void *)sorted, sorted_count, sizeof(const tv_op *), compare_ops);
}

size_t tv_registry_count(void) {
  (void)pthread_once(&once, build_index);
  return sorted_count;
}

const tv_op *tv_registry_get(size_t index) {
  return index < tv_registry_count() ? sorted[index] : NULL;
}

// The operator's last prototype that starts no later than `opset`.
static const tv_op *find_built_in(const char *domain, const char *name, int opset) {
  size_t low = 0;
  size_t high = tv_registry_count();
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (compare_to_key(sorted[middle], domain, name, opset) <= 0) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low > 0 && compare_names(sorted[low - 1], domain, name) == 0 ? sorted[low - 1] : NULL;
}

const tv_op *tv_registry_find(const char *domain, const char *name, int opset) {
  domain = domain == NULL || strcmp(domain, "ai.onnx") == 0 ? "" : domain;
  const tv_op *op = find_built_in(domain, name, opset);
  if (op == NULL) {
    return tv_custom_op_find(domain, name);
  }
  return op->until == 0 || opset <= op->until ? op : NULL;
}

bool tv_registry_is_built_in(const tv_op *op) {
  return find_built_in(tv_op_domain(op), op->name, INT_MAX) != NULL;
}
