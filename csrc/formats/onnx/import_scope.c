// Names to values, and the captures that take the place of ONNX's nested scopes.
#include "formats/onnx/import.h"

// What a function's input is bound to if the call leaves it out.
static char absent;

typedef struct capture {
  tv_value *value;  // Also the key in `positions`.
  size_t position;
} capture;

static void *look_up(const tv_map *map, tv_bytes name) {
  return map && name.size > 0 ? tv_map_get(map, name.data, name.size) : NULL;
}

static tv_status add_value(tv_importer *importer, tv_graph *graph, const char *name, tv_value **out_value) {
  TV_TRY(tv_import_charge(importer, sizeof(tv_value)));
  return tv_graph_add_value(graph, name, out_value);
}

tv_status tv_scope_bind(tv_scope *scope, tv_bytes name, tv_value *value) {
  if (name.size == 0) {
    return tv_fail(TV_MODEL_ERROR, "an input or an initializer has no name");
  }
  if (look_up(&scope->values, name)) {
    return tv_fail(TV_MODEL_ERROR, "the tensor '%.*s' is defined twice", TV_SHOW(name));
  }
  return tv_map_put(&scope->values, name.data, name.size, value ? (void *)value : &absent);
}

tv_status tv_scope_define(tv_scope *scope, tv_bytes name, tv_value **out_value) {
  *out_value = look_up(scope->results, name);
  if (!*out_value) {
    const char *full_name = NULL;
    TV_TRY(tv_import_name(scope->importer, scope->prefix, name, &full_name));
    TV_TRY(add_value(scope->importer, scope->draft->graph, full_name, out_value));
  }
  return tv_scope_bind(scope, name, *out_value);
}

tv_value *tv_scope_local(const tv_scope *scope, tv_bytes name) {
  void *found = look_up(&scope->values, name);
  return found == &absent ? NULL : found;
}

static tv_status capture_position(tv_importer *importer, tv_captures *captures, tv_value *value,
                                  size_t *out_position) {
  capture *entry = tv_map_get(&captures->positions, (const void *)&value, sizeof(tv_value *));
  if (!entry) {
    entry = TV_REGION_NEW(&importer->scratch, capture, 1);
    if (!entry) {
      return tv_out_of_memory();
    }
    *entry = (capture){value, captures->values.count};
    TV_TRY(TV_ARRAY_PUSH(&captures->values, value));
    TV_TRY(tv_map_put(&captures->positions, (const void *)&entry->value, sizeof(tv_value *), entry));
  }
  *out_position = entry->position;
  return TV_OK;
}

static tv_status stand_in(tv_importer *importer, tv_import_draft *draft, size_t position,
                          tv_value **out_value) {
  while (draft->stand_ins.count <= position) {
    TV_TRY(TV_ARRAY_PUSH_IN(&importer->scratch, &draft->stand_ins, NULL));
  }
  tv_value **slot = &draft->stand_ins.items[position];
  if (!*slot) {
    TV_TRY(add_value(importer, draft->graph, draft->captures->values.items[position]->name, slot));
  }
  *out_value = *slot;
  return TV_OK;
}

// Replaces a value of `owner` by its stand-in in `draft`, which is `owner` or lies within it.
static tv_status bring_in(tv_importer *importer, const tv_import_draft *owner, tv_import_draft *draft,
                          tv_value **value) {
  if (draft == owner) {
    return TV_OK;
  }
  TV_TRY(bring_in(importer, owner, draft->captures->draft, value));
  size_t position = 0;
  TV_TRY(capture_position(importer, draft->captures, *value, &position));
  return stand_in(importer, draft, position, value);
}

tv_status tv_scope_find(const tv_scope *scope, tv_bytes name, tv_value **out_value) {
  *out_value = NULL;
  if (name.size == 0) {
    return TV_OK;
  }
  for (const tv_scope *holder = scope; holder; holder = holder->outer) {
    if (look_up(&holder->values, name)) {
      *out_value = tv_scope_local(holder, name);
      return *out_value ? bring_in(scope->importer, holder->draft, scope->draft, out_value) : TV_OK;
    }
  }
  return tv_fail(TV_MODEL_ERROR, "the tensor '%.*s' is not an input, an initializer or any node's output",
                 TV_SHOW(name));
}

tv_status tv_captures_attach(tv_importer *importer, const tv_captures *captures, tv_node *node) {
  if (captures->values.count > 0) {
    TV_TRY(tv_node_resize_inputs(node, node->input_count, (int)captures->values.count));
  }
  for (size_t position = 0; position < captures->values.count; position++) {
    tv_node_set_input(node, node->input_count + (int)position, captures->values.items[position]);
  }
  for (size_t index = 0; index < captures->bodies.count; index++) {
    tv_import_draft *body = captures->bodies.items[index];
    for (size_t position = 0; position < captures->values.count; position++) {
      tv_value *input = NULL;
      TV_TRY(stand_in(importer, body, position, &input));
      TV_TRY(tv_graph_add_input(body->graph, input));
    }
  }
  return TV_OK;
}

void tv_captures_free(tv_captures *captures) {
  for (size_t index = 0; index < captures->bodies.count; index++) {
    if (captures->bodies.items[index]->graph) {
      tv_graph_release(captures->bodies.items[index]->graph);
    }
  }
  tv_free((void *)captures->bodies.items);
  tv_free((void *)captures->values.items);
  tv_map_free(&captures->positions);
}
