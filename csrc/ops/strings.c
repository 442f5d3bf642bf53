// Operators on text.
#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_split(tv_infer *infer) {
  TV_TRY(tv_infer_same(infer));
  tv_shape *pieces = tv_infer_output_shape(infer, 0);
  return tv_shape_has_rank(pieces) ? tv_shape_append(pieces, tv_dim_unknown()) : TV_OK;
}

// These languages pair I with a dotless i. All others change case as Unicode does.
static bool is_turkic(const char *locale) {
  static const char *const LANGUAGES[] = {"tr", "az", "crh", "Turkish"};
  for (size_t index = 0; index < TV_COUNT_OF(LANGUAGES); index++) {
    const size_t length = strlen(LANGUAGES[index]);
    if (strncmp(locale, LANGUAGES[index], length) == 0 && strchr("_-.", locale[length]) != NULL) {
      return true;
    }
  }
  return false;
}

static tv_status infer_normalizer(tv_infer *infer) {
  const tv_attribute *locale = tv_node_attribute(infer->node, "locale");
  if (locale != NULL && is_turkic(locale->text)) {
    return tv_fail(TV_UNSUPPORTED, "the locale '%.40s' has case rules of its own, which are not supported",
                   locale->text);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 1, 2));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_set_unknown(output, tv_infer_shape(infer, 0)->rank));
  if (output->rank == 2) {
    output->dims[0] = tv_dim_of(1);
    return tv_infer_check_dim(infer, 0, 0, tv_dim_of(1));
  }
  return TV_OK;
}

static tv_status infer_vectorizer(tv_infer *infer) {
  const tv_ints places = tv_node_ints(infer->node, "ngram_indexes");
  int64_t width = 0;
  for (int64_t index = 0; index < places.count; index++) {
    if (places.items[index] < 0 || places.items[index] >= TV_MAX_ELEMENTS) {
      return tv_fail(TV_MODEL_ERROR, "ngram_indexes holds %" PRId64 ", which is no place in a tensor",
                     places.items[index]);
    }
    width = tv_max(width, places.items[index] + 1);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 1, 2));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = *tv_infer_shape(infer, 0);
  if (tv_shape_has_rank(output)) {
    output->dims[output->rank - 1] = tv_dim_of(width);
  }
  return TV_OK;
}

#define TEXTS(name) TV_PORT(name, TV_ONLY(TV_STRING), 0, 0)

static const tv_op ops[] = {
    {.name = "StringConcat",
     .since = 20,
     .summary = "Joins two strings, element by element.",
     .inputs = TV_PORTS(TEXTS("X"), TEXTS("Y")),
     .outputs = TV_PORTS(TEXTS("Z")),
     .infer = tv_infer_broadcast},
    {.name = "StringSplit",
     .since = 20,
     .summary = "Splits each string at a delimiter, or at white space.",
     .inputs = TV_PORTS(TEXTS("X")),
     .outputs = TV_PORTS(TEXTS("Y"), TV_PORT("Z", TV_ONLY(TV_INT64), 0, 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("delimiter", STRING)}, {TV_MAYBE("maxsplit", INT)}),
     .infer = infer_split},
    {.name = "Tokenizer",
     .domain = "com.microsoft",
     .since = 1,
     .summary = "Cuts each string into tokens by regular expressions.",
     .inputs = TV_PORTS(TEXTS("X")),
     .outputs = TV_PORTS(TEXTS("Y")),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("mark", INT)}, {TV_REQUIRED("mincharnum", INT)},
                                 {TV_REQUIRED("pad_value", STRING)}, {TV_MAYBE("separators", STRINGS)},
                                 {TV_MAYBE("tokenexp", STRING)}),
     .infer = infer_split},
    {.name = "StringNormalizer",
     .since = 10,
     .summary = "Drops stop words from a list of strings, and changes the case of the rest.",
     .inputs = TV_PORTS(TEXTS("X")),
     .outputs = TV_PORTS(TEXTS("Y")),
     .attributes = TV_ATTRIBUTES({TV_TEXT("case_change_action", "NONE"), .choices = "NONE|LOWER|UPPER"},
                                 {TV_INT("is_case_sensitive", 0)}, {TV_MAYBE("locale", STRING)},
                                 {TV_MAYBE("stopwords", STRINGS)}),
     .infer = infer_normalizer},
    {.name = "RegexFullMatch",
     .since = 20,
     .summary = "Tells whether each string, as a whole, matches a regular expression.",
     .inputs = TV_PORTS(TEXTS("X")),
     .outputs = TV_PORTS(TV_PORT("Y", TV_ONLY(TV_BOOL), 0, 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("pattern", STRING)}),
     .infer = tv_infer_same},
    {.name = "TfIdfVectorizer",
     .since = 9,
     .summary = "Counts and weighs the known n-grams in each sequence of tokens.",
     .inputs = TV_PORTS(TV_PORT("X", TV_ONLY(TV_STRING) | TV_INDICES, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_ONLY(TV_FLOAT32), 0, 0)),
     .attributes = TV_ATTRIBUTES(
         {TV_REQUIRED("max_gram_length", INT)}, {TV_REQUIRED("max_skip_count", INT)},
         {TV_REQUIRED("min_gram_length", INT)}, {TV_REQUIRED("mode", STRING), .choices = "TF|IDF|TFIDF"},
         {TV_REQUIRED("ngram_counts", INTS)}, {TV_REQUIRED("ngram_indexes", INTS)},
         {TV_MAYBE("pool_int64s", INTS)}, {TV_MAYBE("pool_strings", STRINGS)}, {TV_MAYBE("weights", FLOATS)}),
     .infer = infer_vectorizer},
};

TV_DEFINE_OPS(strings, ops);
