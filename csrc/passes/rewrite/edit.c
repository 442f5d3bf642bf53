#include "passes/rewrite/edit.h"

#include <string.h>

#include "graph/infer.h"
#include "graph/precision.h"
#include "ops/registry.h"
#include "passes/rewrite/fold.h"
#include "passes/rewrite/query.h"

tv_edit tv_edit_begin(tv_node *root) {
  return (tv_edit){.root = root, .first_new_value = root->graph->value_count};
}

bool tv_edit_check(tv_edit *edit, tv_status status) {
  if (edit->status == TV_OK) {
    edit->status = status;
  } else {
    tv_status_free(status);
  }
  return edit->status == TV_OK;
}

static tv_value *add_value(tv_edit *edit) {
  tv_value *value = NULL;
  if (edit->status == TV_OK) {
    edit->status = tv_graph_add_value(edit->root->graph, edit->root->name, &value);
  }
  return edit->status == TV_OK ? value : NULL;
}

static tv_status set_attributes(tv_node *node, const tv_draft *draft) {
  for (size_t index = 0; draft->like != NULL && index < draft->like->attributes.count; index++) {
    const tv_attribute *attribute = &draft->like->attributes.items[index];
    if (tv_op_attribute(node->op, attribute->name) != NULL) {
      TV_TRY(tv_node_set_attribute(node, attribute));
    }
  }
  for (int index = 0; index < TV_DRAFT_ATTRIBUTES && draft->attributes[index].name != NULL; index++) {
    TV_TRY(tv_node_set_attribute(node, &draft->attributes[index]));
  }
  return TV_OK;
}

static tv_status add_node(const tv_edit *edit, const tv_draft *draft, tv_node **out_node) {
  tv_node *root = edit->root;
  const bool copies = draft->op == NULL && draft->prototype == NULL && draft->like != NULL;
  const tv_op *given = copies ? draft->like->op : draft->prototype;
  tv_node_spec spec = {.name = draft->like != NULL ? draft->like->name : root->name,
                       .op = given != NULL ? given : tv_registry_find(NULL, draft->op, TV_NEWEST_OPSET),
                       .opset = copies ? draft->like->opset : TV_NEWEST_OPSET,
                       .output_count = draft->output_count > 0 ? draft->output_count : 1,
                       .before = root};
  if (spec.op == NULL) {
    spec.op = tv_registry_find(TV_DOMAIN, draft->op, 1);
    spec.opset = 1;
  }
  if (spec.op == NULL) {
    return tv_fail(TV_UNSUPPORTED, "a rewrite needs the unknown operator %s", draft->op);
  }
  for (int index = 0; index < TV_DRAFT_INPUTS; index++) {
    spec.input_count = draft->inputs[index] != NULL ? index + 1 : spec.input_count;
  }
  TV_TRY(tv_graph_add_node(root->graph, &spec, out_node));
  tv_node *node = *out_node;
  // The nodes of a group differ in int8 alone, and about that a product decides and not what follows it.
  const bool like_decides = draft->like != NULL && (tv_node_is_int8(draft->like) || tv_node_is_int8(root));
  node->precision = (like_decides ? draft->like : root)->precision;
  node->precision_named = (like_decides ? draft->like : root)->precision_named;
  node->sources->forced = draft->like != NULL && draft->like->precision_named;
  node->weights = (draft->like != NULL ? draft->like : root)->weights;
  node->reason = root->reason;
  node->group = root->group;
  node->device = root->device;
  node->fallback = root->fallback;
  for (int index = 0; index < spec.input_count; index++) {
    tv_node_set_input(node, index, draft->inputs[index]);
  }
  for (int index = 0; index < spec.output_count; index++) {
    tv_value *output = NULL;
    TV_TRY(tv_graph_add_value(root->graph, node->name, &output));
    tv_node_set_output(node, index, output);
  }
  TV_TRY(set_attributes(node, draft));
  TV_TRY(tv_node_verify(node));
  return tv_node_infer(node);
}

tv_value *tv_edit_add(tv_edit *edit, const tv_draft *draft) {
  tv_node *node = NULL;
  if (edit->status != TV_OK || !tv_edit_check(edit, add_node(edit, draft, &node))) {
    return NULL;
  }
  tv_value *result = node->outputs[0];
  size_t allowance = TV_FOLD_GROWTH_BYTES;
  if (node->output_count == 1 && !tv_edit_check(edit, tv_fold(node, &allowance))) {
    return NULL;
  }
  if (!node->removed) {
    edit->last_added = node;
    edit->heir = draft->like != NULL ? node : edit->heir;
  }
  return result;
}

tv_value *tv_edit_constant(tv_edit *edit, const tv_tensor *tensor) {
  tv_value *value = add_value(edit);
  return value != NULL && tv_edit_check(edit, tv_fold_store(edit->root->graph, value, tensor)) ? value : NULL;
}

tv_value *tv_edit_scalar(tv_edit *edit, tv_dtype dtype, double number) {
  int64_t element = 0;
  tv_dtype_convert(1, TV_FLOAT64, &number, 1, dtype, &element, 1);
  return tv_edit_constant(edit, &(tv_tensor){.dtype = dtype, .data = &element});
}

tv_value *tv_edit_ints(tv_edit *edit, const int64_t *items, int count) {
  return tv_edit_constant(
      edit,
      &(tv_tensor){.dtype = TV_INT64, .rank = 1, .data = (void *)items, .dims = {count}, .strides = {1}});
}

tv_value *tv_edit_dims(tv_edit *edit, const tv_dim *items, int count) {
  tv_graph *graph = edit->root->graph;
  tv_value *value = add_value(edit);
  if (value == NULL) {
    return NULL;
  }
  value->fact.type = (tv_type){.dtype = TV_INT64, .shape = {.rank = 1, .dims = {tv_dim_of(count)}}};
  value->fact.elements = tv_region_copy(&graph->region, items, (size_t)count, sizeof *items);
  tv_status status = value->fact.elements != NULL ? tv_fold_elements(graph, value) : tv_out_of_memory();
  return tv_edit_check(edit, status) ? value : NULL;
}

tv_value *tv_edit_reshape(tv_edit *edit, tv_value *value, const tv_shape *shape) {
  if (value != NULL && tv_shape_equal(tv_value_shape(value), shape)) {
    return value;
  }
  return TV_ADD(edit, "Reshape", {value, tv_edit_dims(edit, shape->dims, shape->rank)},
                {TV_SET_INT("allowzero", 1)});
}

static void release_producer(tv_edit *edit, const tv_value *value) {
  if (value != NULL && value->producer != NULL) {
    tv_edit_check(edit, TV_ARRAY_PUSH(&edit->released, value->producer));
  }
}

void tv_edit_replace(tv_edit *edit, tv_value *old, tv_value *replacement) {
  if (edit->status != TV_OK) {
    return;
  }
  if (replacement->id >= edit->first_new_value && replacement->producer != NULL) {
    // Later nodes know the old value's opaque sizes, and users know its name.
    replacement->name = old->name;
    if (tv_shape_has_rank(tv_value_shape(old))) {
      replacement->fact.type.shape = old->fact.type.shape;
    }
  }
  tv_graph_replace_uses(edit->root->graph, old, replacement);
  release_producer(edit, old);
  if (edit->last_added == NULL) {
    edit->last_added = replacement->producer;
  }
}

void tv_edit_replace_root(tv_edit *edit, tv_value *replacement) {
  tv_edit_replace(edit, edit->root->outputs[0], replacement);
}

// A view that an earlier edit has put behind a node bears the name of that node's last source.
static void drop_repeated_source(const tv_node *node, tv_node *later) {
  if (node->sources != NULL && later->sources != NULL &&
      strcmp(node->last_source->name, later->sources->name) == 0) {
    node->last_source->forced |= later->sources->forced;
    node->last_source->sensitive |= later->sources->sensitive;
    later->sources = later->sources->next;
  }
}

// A node goes only after all its users, so putting each one's sources in front leaves them in running order.
static void remove_released(tv_edit *edit, tv_node *out_sources) {
  while (edit->released.count > 0 && edit->status == TV_OK) {
    tv_node *node = edit->released.items[--edit->released.count];
    if (node->removed || !tv_node_is_unused(node)) {
      continue;
    }
    for (int index = 0; index < node->input_count + node->capture_count; index++) {
      release_producer(edit, node->inputs[index].value);
    }
    tv_graph_remove_node(node->graph, node);
    drop_repeated_source(node, out_sources);
    tv_node_take_sources(node, out_sources);
    tv_node_take_sources(out_sources, node);
  }
}

tv_status tv_edit_finish(tv_edit *edit) {
  tv_node removed = {0};
  remove_released(edit, &removed);
  tv_free(edit->released.items);
  tv_node *heir = edit->heir != NULL ? edit->heir : edit->last_added;
  if (heir != NULL && removed.sources != NULL) {
    const tv_value *result = tv_node_output(heir, 0);
    if (result != NULL && result->id >= edit->first_new_value) {
      heir->sources = NULL;
    }
    tv_node_take_sources(heir, &removed);
  }
  return tv_node_context(edit->root, edit->status);
}
