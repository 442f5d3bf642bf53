// The table of interned expressions.
#include "infershape/expression.h"

#include <string.h>

#include "tensor/tensor.h"

const tv_expression tv_unknown_expression = {.kind = TV_EXPRESSION_UNKNOWN, .bounds = {INT64_MIN, INT64_MAX}};

tv_status tv_dims_create(tv_dims **out_dims) {
  tv_dims *dims = tv_allocate(1, sizeof *dims);
  if (dims == NULL) {
    return tv_out_of_memory();
  }
  atomic_init(&dims->references, 1);
  *out_dims = dims;
  return TV_OK;
}

tv_dims *tv_dims_retain(tv_dims *dims) {
  if (dims != NULL) {
    atomic_fetch_add(&dims->references, 1);
  }
  return dims;
}

void tv_dims_release(tv_dims *dims) {
  if (dims == NULL || atomic_fetch_sub(&dims->references, 1) != 1) {
    return;
  }
  tv_map_free(&dims->symbols);
  tv_map_free(&dims->operations);
  tv_free((void *)dims->expressions.items);
  tv_region_free(&dims->region);
  tv_free(dims);
}

tv_status tv_dims_status(const tv_dims *dims) {
  return dims != NULL && dims->out_of_memory ? tv_out_of_memory() : TV_OK;
}

size_t tv_dims_count(const tv_dims *dims) {
  return dims->expressions.count;
}

// Adds a copy of `model` under `key`, which is in the table's region or, if that ran out, NULL.
static tv_dim insert(tv_dims *dims, tv_map *map, const void *key, size_t length, const tv_expression *model) {
  tv_expression *expression = key != NULL ? tv_region_copy(&dims->region, model, 1, sizeof *model) : NULL;
  tv_status status = tv_out_of_memory();
  if (expression != NULL) {
    expression->id = dims->expressions.count;
    status = TV_ARRAY_PUSH(&dims->expressions, expression);
  }
  if (status == TV_OK) {
    status = tv_map_put(map, key, length, expression);
  }
  if (status != TV_OK) {
    tv_status_free(status);
    dims->out_of_memory = true;
    return tv_dim_unknown();
  }
  return (tv_dim){expression, 0};
}

tv_dim tv_dim_symbol(tv_dims *dims, const char *name) {
  if (dims == NULL) {
    return tv_dim_unknown();
  }
  size_t length = strlen(name);
  const tv_expression *found = tv_map_get(&dims->symbols, name, length);
  if (found != NULL) {
    return (tv_dim){found, 0};
  }
  tv_expression symbol = {.kind = TV_EXPRESSION_SYMBOL,
                          .name = tv_region_text(&dims->region, name, length),
                          .size = 1,
                          .determined = true,
                          .polynomial = true,
                          .bounds = {0, TV_MAX_ELEMENTS}};
  return insert(dims, &dims->symbols, symbol.name, length, &symbol);
}

tv_dim tv_dim_opaque(tv_dims *dims) {
  // Serial numbers are shared by all tables, so that importing keeps opaque sizes apart.
  static _Atomic int64_t serials;
  tv_dim serial = tv_dim_of(atomic_fetch_add(&serials, 1));
  return tv_expression_intern(dims, TV_EXPRESSION_OPAQUE, &serial, 1);
}

static tv_expression describe(tv_expression_kind kind, const tv_dim *operands, int count) {
  tv_expression expression = {.kind = kind,
                              .count = count,
                              .size = 1,
                              .determined = kind != TV_EXPRESSION_OPAQUE,
                              .polynomial = kind == TV_EXPRESSION_PRODUCT || kind == TV_EXPRESSION_SUM,
                              .bounds = tv_expression_bounds(kind, operands, count)};
  for (int index = 0; index < count; index++) {
    const tv_expression *operand = operands[index].expression;
    if (operand != NULL) {
      expression.size += operand->size;
      expression.determined &= operand->determined;
      expression.polynomial &= operand->polynomial;
    }
  }
  return expression;
}

tv_dim tv_expression_intern(tv_dims *dims, tv_expression_kind kind, const tv_dim *operands, int count) {
  if (dims == NULL || count > TV_MAX_OPERANDS) {
    return tv_dim_unknown();
  }
  tv_dim key[1 + TV_MAX_OPERANDS] = {tv_dim_of(kind)};
  for (int index = 0; index < count; index++) {
    if (tv_dim_is_unknown(operands[index])) {
      return tv_dim_unknown();
    }
    key[1 + index].expression = operands[index].expression;
    key[1 + index].value = operands[index].value;
  }
  size_t length = (size_t)(1 + count) * sizeof key[0];
  const tv_expression *found = tv_map_get(&dims->operations, key, length);
  if (found != NULL) {
    return (tv_dim){found, 0};
  }
  tv_expression expression = describe(kind, operands, count);
  tv_interval bounds = expression.bounds;
  if (bounds.lower == bounds.upper && bounds.lower != INT64_MIN && bounds.upper != INT64_MAX) {
    return tv_dim_of(bounds.lower);
  }
  if (expression.size > TV_MAX_EXPRESSION_SIZE) {
    return tv_dim_unknown();
  }
  const tv_dim *kept = tv_region_copy(&dims->region, key, 1, length);
  expression.operands = kept != NULL ? kept + 1 : NULL;
  return insert(dims, &dims->operations, kept, length, &expression);
}

static int compare_numbers(int64_t a, int64_t b) {
  return (a > b) - (a < b);
}

int tv_expression_compare(const tv_expression *a, const tv_expression *b) {
  if (a == b) {
    return 0;
  }
  if (a->kind != b->kind) {
    return compare_numbers(a->kind, b->kind);
  }
  if (a->kind == TV_EXPRESSION_SYMBOL) {
    return strcmp(a->name, b->name);
  }
  int order = compare_numbers(a->count, b->count);
  for (int index = 0; order == 0 && index < a->count; index++) {
    order = tv_dim_compare(a->operands[index], b->operands[index]);
  }
  return order;
}

int tv_dim_compare(tv_dim a, tv_dim b) {
  int order = tv_dim_is_known(a) || tv_dim_is_known(b) ? tv_dim_is_known(a) - tv_dim_is_known(b)
                                                       : tv_expression_compare(a.expression, b.expression);
  return order != 0 ? order : compare_numbers(a.value, b.value);
}

bool tv_dim_is_determined(tv_dim dim) {
  return tv_dim_is_known(dim) || dim.expression->determined;
}

const char *tv_dim_symbol_name(tv_dim dim) {
  return tv_dim_has_kind(dim, TV_EXPRESSION_SYMBOL) && dim.value == 0 ? dim.expression->name : NULL;
}

tv_dim tv_dim_import(tv_dims *dims, tv_dim dim) {
  if (tv_dim_is_known(dim) || tv_dim_is_unknown(dim)) {
    return dim;
  }
  const tv_expression *expression = dim.expression;
  if (expression->kind == TV_EXPRESSION_SYMBOL) {
    return tv_dim_offset(tv_dim_symbol(dims, expression->name), dim.value);
  }
  tv_dim operands[TV_MAX_OPERANDS];
  for (int index = 0; index < expression->count; index++) {
    operands[index] = tv_dim_import(dims, expression->operands[index]);
  }
  return tv_dim_offset(tv_expression_intern(dims, expression->kind, operands, expression->count), dim.value);
}
