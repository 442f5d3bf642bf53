// The operators of ai.onnx.ml that prepare features or present results.
#include <inttypes.h>
#include <string.h>

#include "ops/generator.h"
#include "ops/ml.h"
#include "ops/registry.h"

int64_t tv_ml_count(const tv_attribute *list) {
  tv_tensor items = {.rank = 1};
  if (list) {
    tv_attribute_describe(list, &items);
  }
  return tv_tensor_count(&items);
}

tv_dtype tv_ml_dtype(const tv_attribute *list) {
  tv_tensor items = {0};
  if (list) {
    tv_attribute_describe(list, &items);
  }
  return items.dtype;
}

const tv_attribute *tv_ml_list(const tv_node *node, const char *prefix) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *attribute = &node->attributes.items[index];
    if (strncmp(attribute->name, prefix, strlen(prefix)) == 0 && tv_ml_count(attribute) > 0) {
      return attribute;
    }
  }
  return NULL;
}

tv_status tv_ml_require_list(const tv_node *node, const char *prefix, const tv_attribute **out_list) {
  *out_list = tv_ml_list(node, prefix);
  return *out_list ? TV_OK : tv_fail(TV_MODEL_ERROR, "one of the attributes '%s*' must be given", prefix);
}

tv_ml_table tv_ml_table_of(const tv_node *node, tv_dtype input) {
  tv_ml_table table = {tv_ml_list(node, "keys_"), tv_ml_list(node, "values_"),
                       tv_ml_list(node, "default_tensor")};
  if (!tv_op_attribute(node->op, "keys_strings")) {
    const tv_attribute *strings = tv_ml_list(node, "cats_strings");
    const tv_attribute *numbers = tv_ml_list(node, "cats_int64s");
    strings = strings ? strings : tv_ml_list(node, "classes_strings");
    table.keys = input == TV_STRING ? strings : numbers;
    table.values = input == TV_STRING ? numbers : strings;
  }
  const tv_dtype dtype = tv_ml_dtype(table.values);
  if (!table.fallback) {
    const char *numeric = tv_dtype_is_float(dtype) ? "default_float" : "default_int64";
    table.fallback = tv_node_attribute(node, dtype == TV_STRING ? "default_string" : numeric);
  }
  return table;
}

static tv_status check_keys(const tv_attribute *keys, tv_dtype input) {
  const tv_dtype dtype = keys ? tv_ml_dtype(keys) : TV_INT64;
  if (dtype != input && !(tv_dtypes_have(TV_SIGNED, dtype) && tv_dtypes_have(TV_SIGNED, input))) {
    return tv_fail(TV_MODEL_ERROR, "%s cannot be looked up among keys of %s", tv_dtype_name(input),
                   tv_dtype_name(dtype));
  }
  return TV_OK;
}

static tv_status infer_table(tv_infer *infer) {
  const tv_ml_table table = tv_ml_table_of(infer->node, infer->inputs[0]->type.dtype);
  const bool by_position = tv_ml_list(infer->node, "classes_strings") != NULL;
  if (!by_position && (!table.keys || tv_ml_count(table.keys) != tv_ml_count(table.values))) {
    return tv_fail(TV_MODEL_ERROR,
                   "there are %" PRId64 " keys and %" PRId64 " values, but they must come in pairs",
                   tv_ml_count(table.keys), tv_ml_count(table.values));
  }
  const tv_dtype dtype = table.values ? tv_ml_dtype(table.values) : TV_INT64;
  if (!tv_dtypes_have(infer->node->op->outputs[0].dtypes, dtype) || tv_ml_count(table.fallback) != 1 ||
      (table.fallback->type == TV_ATTRIBUTE_TENSOR && tv_ml_dtype(table.fallback) != dtype)) {
    return tv_fail(TV_MODEL_ERROR, "the values are %s; they must be %s, and the default one more of them",
                   tv_dtype_name(dtype), tv_dtypes_phrase(infer->node->op->outputs[0].dtypes).text);
  }
  TV_TRY(check_keys(table.keys, infer->inputs[0]->type.dtype));
  infer->outputs[0].type.dtype = dtype;
  return tv_infer_same(infer);
}

static tv_status infer_one_hot(tv_infer *infer) {
  const tv_attribute *categories = NULL;
  TV_TRY(tv_ml_require_list(
      infer->node, infer->inputs[0]->type.dtype == TV_STRING ? "cats_strings" : "cats_int64s", &categories));
  TV_TRY(tv_infer_same(infer));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  return tv_shape_has_rank(output) ? tv_shape_append(output, tv_dim_of(categories->count)) : TV_OK;
}

static tv_status infer_extractor(tv_infer *infer) {
  const tv_shape *indices = tv_infer_shape(infer, 1);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_infer_check_rank(infer, 0, 1, TV_MAX_RANK));
  *output = *tv_infer_shape(infer, 0);
  if (output->rank == 1) {
    *output = (tv_shape){2, {tv_dim_of(1)}};
  }
  if (tv_shape_has_rank(output)) {
    output->dims[output->rank - 1] = tv_shape_has_rank(indices)
                                         ? tv_shape_product(infer->dims, indices, 0, indices->rank)
                                         : tv_dim_unknown();
  }
  return TV_OK;
}

// A list has one item for all features, or one for each.
static tv_status check_per_feature(const tv_infer *infer, const tv_attribute *list) {
  TV_TRY(tv_infer_check_rank(infer, 0, 1, TV_MAX_RANK));
  return tv_ml_count(list) > 1 ? tv_status_context(tv_infer_check_dim(infer, 0, -1, tv_dim_of(list->count)),
                                                   "attribute '%s'", list->name)
                               : TV_OK;
}

static tv_status infer_scaler(tv_infer *infer) {
  TV_TRY(check_per_feature(infer, tv_node_attribute(infer->node, "offset")));
  TV_TRY(check_per_feature(infer, tv_node_attribute(infer->node, "scale")));
  return tv_infer_same(infer);
}

static tv_status infer_imputer(tv_infer *infer) {
  const bool floating = tv_dtype_is_float(infer->inputs[0]->type.dtype);
  const tv_attribute *values = NULL;
  TV_TRY(
      tv_ml_require_list(infer->node, floating ? "imputed_value_floats" : "imputed_value_int64s", &values));
  TV_TRY(check_per_feature(infer, values));
  return tv_infer_same(infer);
}

static tv_status infer_normalizer(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 1, 2));
  return tv_infer_same(infer);
}

static tv_status infer_feature_vectorizer(tv_infer *infer) {
  const tv_ints widths = tv_node_ints(infer->node, "inputdimensions");
  if (widths.count != infer->input_count) {
    return tv_fail(TV_MODEL_ERROR, "inputdimensions has %" PRId64 " items, but there are %d inputs",
                   widths.count, infer->input_count);
  }
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = (tv_shape){2, {tv_dim_unknown(), tv_dim_of(0)}};
  for (int input = 0; input < infer->input_count; input++) {
    const tv_shape *shape = tv_infer_shape(infer, input);
    TV_TRY(tv_infer_check_rank(infer, input, 1, TV_MAX_RANK));
    if (!tv_dim_merge(output->dims[0], shape->rank == 1 ? tv_dim_of(1) : tv_shape_dim(shape, 0),
                      &output->dims[0])) {
      return tv_fail(TV_SHAPE_ERROR, "input %d has shape %s, but the others have another number of rows",
                     input, tv_shape_phrase(shape).text);
    }
    if (widths.items[input] < 0 || widths.items[input] > TV_MAX_ELEMENTS - output->dims[1].value) {
      return tv_fail(TV_MODEL_ERROR, "inputdimensions holds %" PRId64 ", which is no size",
                     widths.items[input]);
    }
    output->dims[1].value += widths.items[input];
  }
  return TV_OK;
}

static tv_status infer_dict_vectorizer(tv_infer *infer) {
  const tv_type *map = &infer->inputs[0]->type;
  const tv_attribute *keys = NULL;
  TV_TRY(tv_ml_require_list(infer->node,
                            map->key_dtype == TV_STRING ? "string_vocabulary" : "int64_vocabulary", &keys));
  infer->outputs[0].type.dtype = map->dtype;
  *tv_infer_output_shape(infer, 0) = (tv_shape){2, {tv_dim_of(1), tv_dim_of(keys->count)}};
  return check_keys(keys, map->key_dtype);
}

static tv_status infer_cast_map(tv_infer *infer) {
  const tv_node *node = infer->node;
  const tv_dtype number = tv_node_text_is(node, "cast_to", "TO_FLOAT") ? TV_FLOAT32 : TV_INT64;
  infer->outputs[0].type.dtype = tv_node_text_is(node, "cast_to", "TO_STRING") ? TV_STRING : number;
  const tv_dim width =
      tv_node_text_is(node, "map_form", "DENSE") ? tv_dim_unknown() : tv_dim_of(tv_node_int(node, "max_map"));
  *tv_infer_output_shape(infer, 0) = (tv_shape){2, {tv_dim_of(1), width}};
  return check_keys(NULL, infer->inputs[0]->type.key_dtype);
}

static tv_status infer_zip_map(tv_infer *infer) {
  const tv_attribute *labels = NULL;
  TV_TRY(tv_ml_require_list(infer->node, "classlabels_", &labels));
  TV_TRY(tv_infer_check_rank(infer, 0, 1, 2));
  infer->outputs[0].type.kind = TV_SEQUENCE;
  infer->outputs[0].type.key_dtype = tv_ml_dtype(labels);
  return tv_infer_check_dim(infer, 0, -1, tv_dim_of(labels->count));
}

#define TAKES(dtypes, flags) .inputs = TV_PORTS(TV_PORT("X", dtypes, 'T', flags))
#define GIVES(dtypes, group) .outputs = TV_PORTS(TV_PORT("Y", dtypes, group, 0))
#define GIVES_FLOATS GIVES(TV_ONLY(TV_FLOAT32), 0)
#define FEATURES (TV_ML_NUMBERS | TV_ONLY(TV_STRING))
#define A_MAP (TV_MAPS | TV_NO_TENSORS)
// clang-format off
#define DEFAULTS {TV_INT("default_int64", -1)}, {TV_TEXT("default_string", "_Unused")}
#define CATEGORIES {TV_MAYBE("cats_int64s", INTS)}, {TV_MAYBE("cats_strings", STRINGS)}
#define LISTS(kind) \
  {TV_MAYBE(kind "_floats", FLOATS)}, {TV_MAYBE(kind "_int64s", INTS)}, {TV_MAYBE(kind "_strings", STRINGS)}, \
  {TV_MAYBE(kind "_tensor", TENSOR), .since = 4}
// clang-format on

static const char encoder_summary[] = "Replaces each element by its value in a table.";

static const tv_op ops[] = {
    {TV_ML_OP("ArrayFeatureExtractor", 1), .summary = "Takes the features that `Y` names from the last axis.",
     .inputs = TV_PORTS(TV_PORT("X", FEATURES, 'T', 0), TV_PORT("Y", TV_ONLY(TV_INT64), 0, 0)),
     .outputs = TV_PORTS(TV_PORT("Z", FEATURES, 'T', 0)), .infer = infer_extractor},
    {TV_ML_OP("Binarizer", 1), .summary = "Gives 1 above a threshold, and otherwise 0.",
     TAKES(TV_ML_NUMBERS, 0), GIVES(TV_ML_NUMBERS, 'T'),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("threshold", 0)}), .infer = tv_infer_same},
    {TV_ML_OP("CastMap", 1), .summary = "Lists a map's values in the order of their keys.",
     TAKES(TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_STRING), A_MAP), GIVES(TV_ML_LABELS | TV_ONLY(TV_FLOAT32), 'U'),
     .attributes =
         TV_ATTRIBUTES({TV_TEXT("cast_to", "TO_FLOAT"), .choices = "TO_FLOAT|TO_STRING|TO_INT64"},
                       {TV_TEXT("map_form", "DENSE"), .choices = "DENSE|SPARSE"}, {TV_INT("max_map", 1)}),
     .infer = infer_cast_map},
    {TV_ML_OP("CategoryMapper", 1), .summary = "Turns strings into integers, or integers into strings.",
     TAKES(TV_ML_LABELS, 0), GIVES(TV_ML_LABELS, 'U'), .attributes = TV_ATTRIBUTES(CATEGORIES, DEFAULTS),
     .infer = infer_table},
    {TV_ML_OP("DictVectorizer", 1), .summary = "Puts a map's values at their keys' places in a vocabulary.",
     TAKES(FEATURES & ~TV_ONLY(TV_INT32), A_MAP), GIVES(FEATURES & ~TV_ONLY(TV_INT32), 'U'),
     .attributes =
         TV_ATTRIBUTES({TV_MAYBE("int64_vocabulary", INTS)}, {TV_MAYBE("string_vocabulary", STRINGS)}),
     .infer = infer_dict_vectorizer},
    {TV_ML_OP("FeatureVectorizer", 1), .summary = "Joins rows of features, cut or padded to given widths.",
     TAKES(TV_ML_NUMBERS, TV_VARIADIC), GIVES_FLOATS,
     .attributes = TV_ATTRIBUTES({TV_MAYBE("inputdimensions", INTS)}), .infer = infer_feature_vectorizer},
    {TV_ML_OP("Imputer", 1), .summary = "Replaces the value that marks a missing feature.",
     TAKES(TV_ML_NUMBERS, 0), GIVES(TV_ML_NUMBERS, 'T'),
     .attributes =
         TV_ATTRIBUTES({TV_MAYBE("imputed_value_floats", FLOATS)}, {TV_MAYBE("imputed_value_int64s", INTS)},
                       {TV_FLOAT("replaced_value_float", 0)}, {TV_INT("replaced_value_int64", 0)}),
     .infer = infer_imputer},
    {TV_ML_OP("LabelEncoder", 1), .summary = encoder_summary, TAKES(TV_ML_LABELS, 0),
     GIVES(TV_ML_LABELS, 'U'), .attributes = TV_ATTRIBUTES({TV_MAYBE("classes_strings", STRINGS)}, DEFAULTS),
     .infer = infer_table},
    {TV_ML_OP("LabelEncoder", 2), .summary = encoder_summary, TAKES(FEATURES | TV_ONLY(TV_INT16), 0),
     GIVES(FEATURES | TV_ONLY(TV_INT16), 'U'),
     .attributes =
         TV_ATTRIBUTES(DEFAULTS, {TV_FLOAT("default_float", -0.0F)},
                       {TV_MAYBE("default_tensor", TENSOR), .since = 4}, LISTS("keys"), LISTS("values")),
     .infer = infer_table},
    {TV_ML_OP("Normalizer", 1), .summary = "Divides each row by its maximum or its norm.",
     TAKES(TV_ML_NUMBERS, 0), GIVES_FLOATS,
     .attributes = TV_ATTRIBUTES({TV_TEXT("norm", "MAX"), .choices = "MAX|L1|L2"}),
     .infer = infer_normalizer},
    {TV_ML_OP("OneHotEncoder", 1), .summary = "Adds an axis that is 1 at each element's category.",
     TAKES(FEATURES, 0), GIVES_FLOATS, .attributes = TV_ATTRIBUTES(CATEGORIES, {TV_INT("zeros", 1)}),
     .infer = infer_one_hot},
    {TV_ML_OP("Scaler", 1), .summary = "Subtracts an offset from each feature, and then scales it.",
     TAKES(TV_ML_NUMBERS, 0), GIVES_FLOATS,
     .attributes = TV_ATTRIBUTES({TV_MAYBE("offset", FLOATS)}, {TV_MAYBE("scale", FLOATS)}),
     .infer = infer_scaler},
    {TV_ML_OP("ZipMap", 1), .summary = "Makes a map from labels to scores of each row.",
     TAKES(TV_ONLY(TV_FLOAT32), 0),
     .outputs = TV_PORTS(TV_PORT("Z", TV_ONLY(TV_FLOAT32), 0, TV_SEQUENCES | A_MAP)),
     .attributes =
         TV_ATTRIBUTES({TV_MAYBE("classlabels_int64s", INTS)}, {TV_MAYBE("classlabels_strings", STRINGS)}),
     .infer = infer_zip_map},
};

TV_DEFINE_OPS(ml_features, ops);
