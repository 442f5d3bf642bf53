// Attention that appends to a cache becomes PagedAttention. It comes in three forms: ONNX's operator with a
// past, ONNX Runtime's GroupQueryAttention, and fused attention after a Concat.
#include <math.h>
#include <string.h>

#include "ops/attention.h"
#include "ops/group_query.h"
#include "ops/paged_attention.h"
#include "passes/clean/clean.h"
#include "passes/decoding/decoding.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"
#include "tensor/attention.h"

// A model in 16 bits has casts around its caches.
static tv_value *before_casts(tv_value *value) {
  while (value != NULL && tv_node_is(value->producer, "Cast") && tv_value_is_float(value) &&
         tv_value_is_float(tv_node_input(value->producer, 0))) {
    value = tv_node_input(value->producer, 0);
  }
  return value;
}

// Indices of a decoding's caches, or -1.
typedef struct cache_pair {
  int64_t keys;
  int64_t values;
} cache_pair;

static int64_t find_cache(const tv_decoding *decoding, tv_value *past) {
  past = before_casts(past);
  for (size_t index = 0; past != NULL && past->is_input && index < decoding->cache_count; index++) {
    if (strcmp(past->name, decoding->caches[index]) == 0) {
      return (int64_t)index;
    }
  }
  return -1;
}

static bool find_caches(const tv_decoding *decoding, tv_value *keys, tv_value *values, cache_pair *out_pair) {
  *out_pair = (cache_pair){find_cache(decoding, keys), find_cache(decoding, values)};
  return out_pair->keys >= 0 && out_pair->values >= 0;
}

static tv_value *cast_to(tv_edit *edit, tv_value *value, tv_dtype dtype) {
  if (value == NULL || tv_value_dtype(value) == dtype) {
    return value;
  }
  tv_value *cast = TV_ADD(edit, "Cast", {value}, {TV_SET_INT("to", dtype)});
  if (cast != NULL && cast->producer != NULL) {
    cast->producer->precision = TV_UNDEFINED;
  }
  return cast;
}

// The draft's first two attributes are left for the caches.
static void replace_root(tv_edit *edit, cache_pair caches, tv_draft *draft) {
  draft->prototype = &tv_paged_attention;
  draft->like = edit->root;
  draft->attributes[0] = (tv_attribute)TV_SET_INT("keys", caches.keys);
  draft->attributes[1] = (tv_attribute)TV_SET_INT("values", caches.values);
  for (int input = 0; input < TV_PAGED_MASKS; input++) {
    draft->inputs[input] = cast_to(edit, draft->inputs[input], TV_FLOAT32);
  }
  tv_edit_replace_root(edit, cast_to(edit, tv_edit_add(edit, draft), tv_value_dtype(edit->root->outputs[0])));
}

// The past and the new part that a Concat joins along the length, or NULL for anything else.
static tv_value *part_of(tv_value *whole, int which) {
  const tv_node *concat = before_casts(whole)->producer;
  const bool appends = tv_node_is(concat, "Concat") && concat->input_count == 2 &&
                       tv_value_shape(whole)->rank == 4 && (tv_node_int(concat, "axis") + 4) % 4 == 2;
  return appends ? tv_node_input(concat, which) : NULL;
}

static void page_fused(tv_edit *edit, const tv_decoding *decoding) {
  const tv_node *node = edit->root;
  tv_value *keys = tv_node_input(node, TV_ATTENTION_KEY);
  tv_value *values = tv_node_input(node, TV_ATTENTION_VALUE);
  cache_pair caches;
  const bool is_cached = find_caches(decoding, part_of(keys, 0), part_of(values, 0), &caches);
  if (!is_cached || tv_value_shape(tv_node_input(node, TV_ATTENTION_QUERY))->rank != 4 ||
      tv_value_shape(node->outputs[0])->rank != 4) {
    return;
  }
  tv_draft draft = {.inputs = {tv_node_input(node, TV_ATTENTION_QUERY), part_of(keys, 1), part_of(values, 1)},
                    .attributes = {[2] = TV_SET_FLOAT("scale", tv_node_float(node, "scale")),
                                   TV_SET_INT("guard", tv_node_int(node, "guard"))}};
  for (int index = 0; index < TV_ATTENTION_MAX_MASKS; index++) {
    draft.inputs[TV_PAGED_MASKS + index] = tv_node_input(node, TV_ATTENTION_MASK + index);
  }
  replace_root(edit, caches, &draft);
}

static void page_standard(tv_edit *edit, const tv_decoding *decoding) {
  const tv_node *node = edit->root;
  cache_pair caches;
  const bool is_cached = find_caches(decoding, tv_node_input(node, TV_ATTENTION_PAST_KEY),
                                     tv_node_input(node, TV_ATTENTION_PAST_VALUE), &caches);
  if (!is_cached) {
    return;
  }
  tv_value *mask = tv_node_input(node, TV_ATTENTION_MASK);
  const int64_t kind = mask != NULL && tv_value_dtype(mask) == TV_BOOL ? TV_MASK_KEEP : TV_MASK_ADD;
  const tv_attribute *right = tv_node_attribute(node, "right_window_size");
  tv_draft draft = {.inputs = {tv_node_input(node, TV_ATTENTION_QUERY), tv_node_input(node, TV_ATTENTION_KEY),
                               tv_node_input(node, TV_ATTENTION_VALUE), [TV_PAGED_MASKS] = mask},
                    .attributes = {[2] = TV_SET_INT("heads", tv_node_int(node, "q_num_heads")),
                                   TV_SET_INT("shared_heads", tv_node_int(node, "kv_num_heads")),
                                   TV_SET_INT("right_window_size", tv_node_int(node, "is_causal") != 0 ? 0
                                                                   : right != NULL ? right->integer
                                                                                   : -1),
                                   TV_SET_INTS("mask_kinds", &kind, mask != NULL),
                                   {.name = "mask_fills",
                                    .type = TV_ATTRIBUTE_FLOATS,
                                    .count = mask != NULL,
                                    .numbers = &(float){-INFINITY}}}};
  replace_root(edit, caches, &draft);
}

// Where the queries hold the keys and the values too.
static void unpack_heads(tv_edit *edit, int64_t heads, int64_t shared, tv_draft *draft) {
  const int64_t depth = tv_shape_dim(tv_value_shape(draft->inputs[0]), -1).value / (heads + 2 * shared);
  const int64_t widths[] = {heads * depth, shared * depth, shared * depth};
  const tv_value *first = TV_ADD(edit, "Split", {draft->inputs[0], tv_edit_ints(edit, widths, 3)},
                                 {TV_SET_INT("axis", -1)}, .output_count = 3);
  for (int index = 0; first != NULL && index < 3; index++) {
    first->producer->precision = TV_UNDEFINED;
    draft->inputs[index] = first->producer->outputs[index];
  }
}

// The lengths and the positions that the node is told are those of the pages.
static void page_grouped(tv_edit *edit, const tv_decoding *decoding) {
  const tv_node *node = edit->root;
  cache_pair caches;
  const bool is_cached = find_caches(decoding, tv_node_input(node, TV_GROUP_PAST_KEY),
                                     tv_node_input(node, TV_GROUP_PAST_VALUE), &caches);
  const tv_value *positions = tv_node_input(node, TV_GROUP_POSITIONS);
  if (!is_cached || tv_node_input(node, TV_GROUP_BIAS) != NULL ||
      (positions != NULL && !positions->is_input) ||
      !tv_dim_is_known(tv_shape_dim(tv_value_shape(tv_node_input(node, TV_GROUP_QUERY)), -1))) {
    return;
  }
  const int64_t heads = tv_node_int(node, "num_heads");
  const int64_t shared = tv_node_int(node, "kv_num_heads");
  const int64_t window = tv_node_int(node, "local_window_size");
  const int64_t depth = tv_shape_dim(tv_value_shape(node->outputs[0]), -1).value / heads;
  const float scale = tv_node_float(node, "scale");
  const bool rotates = tv_node_int(node, "do_rotary") == 1;
  tv_draft draft = {
      .inputs = {tv_node_input(node, TV_GROUP_QUERY), tv_node_input(node, TV_GROUP_KEY),
                 tv_node_input(node, TV_GROUP_VALUE), rotates ? tv_node_input(node, TV_GROUP_COS) : NULL,
                 rotates ? tv_node_input(node, TV_GROUP_SIN) : NULL, tv_node_input(node, TV_GROUP_SINKS)},
      .attributes = {[2] = TV_SET_INT("heads", heads),
                     TV_SET_INT("shared_heads", shared),
                     TV_SET_FLOAT("scale", scale != 0 ? scale : (float)(1 / sqrt((double)depth))),
                     TV_SET_INT("left_window_size", window > 0 ? window - 1 : -1),
                     TV_SET_INT("right_window_size", tv_node_int(node, "causal") != 0 ? 0 : -1)}};
  if (draft.inputs[TV_PAGED_KEY] == NULL) {
    unpack_heads(edit, heads, shared, &draft);
  }
  if (draft.inputs[TV_PAGED_SINKS] == NULL && tv_node_int(node, "smooth_softmax") == 1) {
    draft.inputs[TV_PAGED_SINKS] =
        TV_ADD(edit, "Expand", {tv_edit_scalar(edit, TV_FLOAT32, 0), tv_edit_ints(edit, &heads, 1)});
  }
  replace_root(edit, caches, &draft);
}

static void page_node(tv_edit *edit, const tv_decoding *decoding) {
  const tv_node *node = edit->root;
  if (node->device != NULL || !tv_node_is_plain(node) || tv_node_output(node, 0) == NULL ||
      !tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(node->outputs[0]))) {
    return;
  }
  if (tv_node_is(node, "FusedAttention") || tv_node_is(node, "WideningAttention")) {
    page_fused(edit, decoding);
  } else if (tv_op_is(node->op, "com.microsoft", "GroupQueryAttention")) {
    page_grouped(edit, decoding);
  } else if (tv_node_is(node, "Attention")) {
    page_standard(edit, decoding);
  }
}

// `writers` counts the nodes that append to each cache.
static tv_status page_nodes(tv_graph *graph, const tv_decoding *decoding, int *writers) {
  TV_FOR_EACH_NODE (node, graph) {
    tv_edit edit = tv_edit_begin(node);
    page_node(&edit, decoding);
    TV_TRY(tv_edit_finish(&edit));
  }
  tv_remove_unused(graph);
  TV_FOR_EACH_NODE (node, graph) {
    if (node->op == &tv_paged_attention) {
      writers[tv_node_int(node, "keys")]++;
      writers[tv_node_int(node, "values")]++;
    }
  }
  for (size_t index = 0; index < decoding->cache_count; index++) {
    // Not even a Shape may stay, since a hook or a device would copy its input, which has no memory.
    if (writers[index] != 1 || tv_value_is_used(tv_find_input(graph, decoding->caches[index]))) {
      return tv_fail(TV_UNSUPPORTED, "'%s' is not the cache of one attention on the CPU",
                     decoding->caches[index]);
    }
  }
  return TV_OK;
}

tv_status tv_page_caches(tv_graph *graph, const tv_decoding *decoding) {
  if (decoding->cache_count == 0) {
    return TV_OK;
  }
  int *writers = tv_allocate(decoding->cache_count, sizeof *writers);
  tv_status status = writers != NULL ? page_nodes(graph, decoding, writers) : tv_out_of_memory();
  tv_free(writers);
  return status;
}
