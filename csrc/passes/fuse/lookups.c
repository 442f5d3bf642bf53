// A product with one-hot rows only picks rows of a table. And arithmetic on picked rows can be done on the
// table instead, once.
#include "passes/fuse/fuse.h"
#include "passes/rewrite/magnitudes.h"
#include "passes/rewrite/pattern.h"

// Larger tables are embeddings, which other nodes share, and of which a run reads only a small part.
#define MAX_TABLE_BYTES ((size_t)4 << 20)

static bool is_small_table(const tv_value *table) {
  return tv_value_shape(table)->rank == 2 && tv_dtypes_have(TV_FLOATS, tv_value_dtype(table)) &&
         tv_tensor_bytes(&table->constant->tensor) <= MAX_TABLE_BYTES;
}

// In a product, zero times an infinity in any row would spoil all the others.
static bool is_finite(tv_edit *edit, const tv_value *table) {
  return isfinite(tv_value_magnitudes(edit, table).largest);
}

static bool counts_from_zero(const tv_value *keys, int64_t count) {
  if (!tv_dim_is(tv_shape_dim(tv_value_shape(keys), -1), count) || tv_fact_count(&keys->fact) != count) {
    return false;
  }
  for (int64_t index = 0; index < count; index++) {
    if (!tv_dim_is(tv_fact_element(&keys->fact, index), index)) {
      return false;
    }
  }
  return true;
}

// An index that matches no key gives zeros. They are added as a last row, which -1 picks as well.
static bool fuse_one_hot(const tv_match *match, tv_edit *edit) {
  tv_value *indices = tv_match_value(match, "indices");
  tv_value *table = tv_match_value(match, "table");
  const tv_value *keys = tv_match_value(match, "keys");
  const tv_shape *shape = tv_value_shape(indices);
  const tv_dtype dtype = tv_value_dtype(indices);
  const int64_t rows = table->constant->tensor.dims[0];
  if (!is_small_table(table) || !tv_dtypes_have(TV_INDICES, dtype) ||
      shape->rank < tv_value_shape(keys)->rank || !tv_dim_is(tv_shape_dim(shape, -1), 1) ||
      !counts_from_zero(keys, rows) || !is_finite(edit, table)) {
    return false;
  }
  tv_value *padded = TV_ADD(edit, "Pad", {table, tv_edit_ints(edit, (const int64_t[]){0, 0, 1, 0}, 4)});
  tv_value *squeezed = TV_ADD(edit, "Squeeze", {indices, tv_edit_ints(edit, (const int64_t[]){-1}, 1)});
  tv_value *clipped = TV_ADD(
      edit, "Clip", {squeezed, tv_edit_scalar(edit, dtype, -1), tv_edit_scalar(edit, dtype, (double)rows)});
  tv_edit_replace_root(edit, TV_ADD(edit, "Gather", {padded, clipped}, .like = edit->root));
  return true;
}

static bool varies_by_column_at_most(const tv_value *constant, const tv_value *rows) {
  const tv_shape *shape = tv_value_shape(constant);
  const int64_t count = tv_fact_count(&constant->fact);
  return shape->rank <= tv_value_shape(rows)->rank &&
         (count == 1 || (tv_dim_is(tv_shape_dim(shape, -1), count) &&
                         tv_dim_is(tv_shape_dim(tv_value_shape(rows), -1), count)));
}

static bool fuse_into_table(const tv_match *match, tv_edit *edit) {
  const tv_value *rows = tv_match_value(match, "rows");
  tv_value *table = tv_match_value(match, "table");
  tv_value *constant = tv_match_value(match, "c");
  if (!is_small_table(table) || tv_node_int(rows->producer, "axis") != 0 ||
      (constant != NULL && !varies_by_column_at_most(constant, rows))) {
    return false;
  }
  if (constant != NULL) {
    const tv_shape row = {.rank = 1, .dims = {tv_dim_of(tv_fact_count(&constant->fact))}};
    constant = tv_edit_reshape(edit, constant, &row);
  }
  table = TV_ADD(edit, edit->root->op->name, {table, constant}, .like = edit->root);
  tv_edit_replace_root(
      edit, TV_ADD(edit, "Gather", {table, tv_match_value(match, "indices")}, .like = rows->producer));
  return true;
}

#define ROWS "rows=Gather(#table, indices)"

static const tv_fusion FUSIONS[] = {
    {"MatMul(Cast(Equal(indices, #keys)), #table)", fuse_one_hot},
    {"Add(" ROWS ", #c) | Sub(" ROWS ", #c) | Mul(" ROWS ", #c) | Div(" ROWS ", #c)", fuse_into_table},
    {"Relu(" ROWS ") | Gelu(" ROWS ") | Swish(" ROWS ") | Sigmoid(" ROWS ") | Tanh(" ROWS ")",
     fuse_into_table},
};

tv_status tv_fuse_lookups(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
