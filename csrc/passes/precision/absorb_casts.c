// Products sum in float32 whatever their precision, so some of the casts around them only lose bits and time.
//
// A 16-bit matrix product whose result is wanted in float32 alone takes its residual and gives its result in
// float32, which keeps a transformer's residual stream exact. Attention whose operands were bfloat16
// multiplies them as they are, and keeps its softmax and its result in float32. It also reads 16-bit keys and
// values where they lie, so that a cache is not converted for each token. A node that was given its precision
// by name or by type stays as it was asked for.
#include "ops/attention.h"
#include "ops/fused.h"
#include "ops/registry.h"
#include "passes/precision/precision.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"

// What was cast to make the value, if that was for precision's sake and from that dtype.
static tv_value *before_cast(const tv_value *value, tv_dtype dtype) {
  const tv_node *cast = value->producer;
  const bool is_border = tv_node_is(cast, "Cast") && cast->group == TV_BORDER_GROUP;
  return is_border && tv_value_dtype(tv_node_input(cast, 0)) == dtype ? tv_node_input(cast, 0) : NULL;
}

static bool is_only_widened(const tv_value *value) {
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    const tv_value *wide = tv_node_output(use->node, 0);
    if (wide == NULL || before_cast(wide, tv_value_dtype(value)) != value ||
        tv_value_dtype(wide) != TV_FLOAT32 || wide->output_count > 0) {
      return false;
    }
  }
  return value->uses != NULL && value->output_count == 0;
}

static bool is_free_to_change(const tv_node *node) {
  for (const tv_source *source = node->sources; source != NULL; source = source->next) {
    if (source->forced) {
      return false;
    }
  }
  return node->device == NULL;
}

static void replace_input(tv_node *node, int input, tv_value *value) {
  tv_node *cast = tv_node_input(node, input)->producer;
  tv_node_set_input(node, input, value);
  if (cast != NULL && tv_node_is_unused(cast)) {
    tv_graph_remove_node(cast->graph, cast);
  }
}

static tv_status widen_residual(tv_node *node) {
  tv_value *residual = tv_node_input(node, TV_FUSED_RESIDUAL);
  tv_value *wide = before_cast(residual, TV_FLOAT32);
  tv_edit edit = tv_edit_begin(node);
  wide = wide != NULL ? wide : TV_ADD(&edit, "Cast", {residual}, {TV_SET_INT("to", TV_FLOAT32)});
  if (edit.last_added != NULL) {
    edit.last_added->group = TV_BORDER_GROUP;
    edit.last_added->sources = NULL;
  }
  if (wide != NULL) {
    replace_input(node, TV_FUSED_RESIDUAL, wide);
  }
  return tv_edit_finish(&edit);
}

static tv_status widen_product(tv_node *node) {
  tv_value *result = node->outputs[0];
  if (node->group != (int)tv_value_dtype(result) || tv_dtype_size(tv_value_dtype(result)) != 2 ||
      !is_only_widened(result)) {
    return TV_OK;
  }
  const tv_use *use = result->uses;
  for (int casts = result->use_count; casts > 0; casts--) {
    tv_node *cast = use->node;
    use = use->next;
    tv_graph_replace_uses(node->graph, cast->outputs[0], result);
    tv_graph_remove_node(node->graph, cast);
  }
  result->fact.type.dtype = TV_FLOAT32;
  node->op = tv_registry_find(TV_DOMAIN, "WideningMatMul", 1);
  return tv_node_input(node, TV_FUSED_RESIDUAL) != NULL ? widen_residual(node) : TV_OK;
}

static void narrow_attention(tv_node *node) {
  for (int input = TV_ATTENTION_QUERY; input <= TV_ATTENTION_VALUE; input++) {
    if (node->precision != TV_BFLOAT16 || before_cast(tv_node_input(node, input), TV_BFLOAT16) == NULL) {
      return;
    }
  }
  for (int input = TV_ATTENTION_QUERY; input <= TV_ATTENTION_VALUE; input++) {
    replace_input(node, input, before_cast(tv_node_input(node, input), TV_BFLOAT16));
  }
  node->op = tv_registry_find(TV_DOMAIN, "WideningAttention", 1);
}

static bool only_regroups(const tv_node *node) {
  return (tv_node_is(node, "Transpose") || tv_node_is(node, "Reshape") || tv_node_is(node, "Unsqueeze") ||
          tv_node_is(node, "Squeeze")) &&
         node->device == NULL && tv_value_only_user(node->outputs[0]) != NULL;
}

// If the input is a view of a 16-bit value that was widened, makes it the same view of that value itself.
static void read_narrow(tv_node *node, int input) {
  tv_node *reader = node;
  int place = input;
  while (only_regroups(tv_node_input(reader, place)->producer)) {
    reader = tv_node_input(reader, place)->producer;
    place = 0;
  }
  const tv_node *cast = tv_node_input(reader, place)->producer;
  if (!tv_node_is_added_cast(cast) || tv_value_dtype(cast->outputs[0]) != TV_FLOAT32 ||
      tv_dtype_size(tv_value_dtype(tv_node_input(cast, 0))) != 2 ||
      !tv_value_is_float(tv_node_input(cast, 0))) {
    return;
  }
  tv_value *narrow = tv_node_input(cast, 0);
  replace_input(reader, place, narrow);
  for (tv_value *view = tv_node_input(node, input); view != narrow; view = tv_node_input(view->producer, 0)) {
    view->fact.type.dtype = tv_value_dtype(narrow);
  }
  node->op = tv_registry_find(TV_DOMAIN, "WideningAttention", 1);
}

// Backwards, so that a product finds the casts that later ones have asked for.
tv_status tv_absorb_casts(tv_graph *graph) {
  for (tv_node *node = graph->last; node != NULL; node = node->previous) {
    if (tv_node_is(node, "FusedMatMul") && is_free_to_change(node)) {
      TV_TRY(widen_product(node));
    } else if (tv_node_is(node, "FusedAttention") && is_free_to_change(node)) {
      narrow_attention(node);
      for (int input = TV_ATTENTION_KEY; input <= TV_ATTENTION_VALUE; input++) {
        read_narrow(node, input);
      }
    }
  }
  return TV_OK;
}
