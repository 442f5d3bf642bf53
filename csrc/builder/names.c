// Names, and each graph's tables of them.
//
// A node that joins a graph is listed only when a name is next needed. By then the node that it replaces has
// left, so the two may have one name. A node without a name of its own is named after its position.
#include <stdarg.h>
#include <string.h>

#include "builder/internal.h"

enum { NOT_LISTED = TV_MEMBER_UNLISTED | TV_MEMBER_NEEDS_NAME | TV_MEMBER_CLASHES };

tv_status tv_builder_set_text(const char **text, const char *format, ...) {
  tv_text made = {0};
  va_list arguments;
  va_start(arguments, format);
  tv_text_append_list(&made, format, arguments);
  va_end(arguments);
  char *copy = made.failed ? NULL : tv_allocate(made.length + 1, 1);
  if (copy != NULL) {
    memcpy(copy, tv_text_get(&made), made.length + 1);
    tv_free((void *)*text);
    *text = copy;
  }
  tv_text_free(&made);
  return copy != NULL ? TV_OK : tv_out_of_memory();
}

// Writes the name with that number, where 1 stands for none.
static bool is_taken(const char *wanted, size_t number, const tv_map *table, const tv_map *other,
                     tv_text *name) {
  name->length = 0;
  tv_text_append(name, "%s", wanted);
  if (number > 1) {
    tv_text_append(name, "#%zu", number);
  }
  const char *text = tv_text_get(name);
  return !name->failed && (tv_map_get_name(table, text) != NULL || tv_map_get_name(other, text) != NULL);
}

void tv_builder_unused_name(const char *wanted, const tv_map *table, const tv_map *other, tv_text *out_name) {
  // Doubling and then halving, since thousands of nodes may have joined at one position.
  size_t unused = 1;
  while (is_taken(wanted, unused, table, other, out_name)) {
    unused *= 2;
  }
  for (size_t taken = unused / 2; unused - taken > 1;) {
    size_t middle = taken + (unused - taken) / 2;
    *(is_taken(wanted, middle, table, other, out_name) ? &taken : &unused) = middle;
  }
  is_taken(wanted, unused, table, other, out_name);
}

static bool stands_for_first(const tv_op *op, int output_count) {
  // Unique's other outputs are optional, but they are the equals of its first.
  bool has_main_output =
      !(op->outputs[0].flags & (TV_OPTIONAL | TV_VARIADIC)) && !tv_op_is(op, NULL, "Unique");
  for (const tv_port *port = op->outputs + 1; has_main_output && port->name != NULL; port++) {
    has_main_output = (port->flags & (TV_OPTIONAL | TV_VARIADIC)) == TV_OPTIONAL;
  }
  return output_count == 1 || has_main_output;
}

bool tv_builder_stands_for_first(const tv_builder_node *node) {
  return node->base.output_count > 0 && stands_for_first(node->base.op, node->base.output_count);
}

tv_status tv_builder_name_outputs(const tv_builder_node *node, int count) {
  const tv_op *op = node->base.op;
  for (int index = 0; index < count; index++) {
    const char **name = &node->base.outputs[index]->name;
    const tv_port *port = tv_op_output(op, index);
    if (tv_builder_output(node, index)->has_own_name) {
      continue;
    }
    if (index == 0 && stands_for_first(op, count)) {
      TV_TRY(tv_builder_set_text(name, "%s", node->base.name));
    } else if (port->flags & TV_VARIADIC) {
      TV_TRY(tv_builder_set_text(name, "%s:%s%d", node->base.name, port->name,
                                 index - (int)(port - op->outputs)));
    } else {
      TV_TRY(tv_builder_set_text(name, "%s:%s", node->base.name, port->name));
    }
  }
  return TV_OK;
}

// A member has these names, numbered from -1: its own, unless it is a source, and then its outputs'.
static int first_name(const tv_builder_node *node) {
  return tv_builder_is_source(node) ? 0 : -1;
}

static tv_map *table_for(const tv_builder_member *member, int which) {
  return which < 0 ? &member->graph->node_names : &member->graph->value_names;
}

static const char *name_of(const tv_builder_node *node, int which) {
  return which < 0 ? node->base.name : node->base.outputs[which]->name;
}

static void *owner_of(tv_builder_node *node, int which) {
  return which < 0 ? (void *)node : node->base.outputs[which];
}

void tv_builder_unlist(const tv_builder_member *member) {
  tv_builder_node *node = member->node;
  for (int which = first_name(node); which < node->base.output_count; which++) {
    if (tv_map_get_name(table_for(member, which), name_of(node, which)) == owner_of(node, which)) {
      tv_map_remove_name(table_for(member, which), name_of(node, which));
    }
  }
}

void tv_builder_unlist_everywhere(const tv_builder_node *node) {
  TV_FOR_EACH_MEMBERSHIP (member, node) {
    tv_builder_unlist(member);
    tv_ranked_mark(&member->item, NOT_LISTED, TV_MEMBER_UNLISTED);
  }
}

tv_status tv_builder_rename(tv_builder_node *node, const char *name, tv_naming naming) {
  tv_builder_unlist_everywhere(node);
  TV_TRY(tv_builder_set_text(&node->base.name, "%s", name));
  node->naming = naming;
  return tv_builder_name_outputs(node, node->base.output_count);
}

tv_status tv_builder_rename_value(tv_builder_value *value, const char *name) {
  tv_builder_unlist_everywhere(tv_builder_producer(value));
  TV_TRY(tv_builder_set_text(&value->base.name, "%s", name));
  value->has_own_name = true;
  return TV_OK;
}

static bool is_given(const tv_builder_node *node, int which) {
  return node->naming == TV_NAME_GIVEN || (which >= 0 && tv_builder_output(node, which)->has_own_name);
}

// The node that has listed one of the member's names, or NULL. `out_which` is what the name is to that node.
static tv_builder_node *find_rival(const tv_builder_member *member, int which, int *out_which) {
  void *owner = tv_map_get_name(table_for(member, which), name_of(member->node, which));
  *out_which = which < 0 || owner == NULL ? -1 : ((tv_value *)owner)->output_index;
  return *out_which < 0 ? owner : tv_builder_producer(owner);
}

// Lists all of the member's names, or none. Then it gets `mark_if_automatic`, if another name would help.
static tv_status list(tv_builder_member *member, unsigned mark_if_automatic) {
  tv_builder_node *node = member->node;
  tv_status status = TV_OK;
  unsigned mark = 0;
  for (int which = first_name(node); !status && !mark && which < node->base.output_count; which++) {
    int theirs = 0;
    const tv_builder_node *rival = find_rival(member, which, &theirs);
    if (rival != NULL && (rival == node || is_given(rival, theirs) || !is_given(node, which))) {
      mark = is_given(node, which) ? TV_MEMBER_CLASHES : mark_if_automatic;
      break;
    }
    if (rival != NULL) {
      tv_builder_member *yielding = tv_builder_member_of(member->graph, rival);
      tv_builder_unlist(yielding);
      tv_ranked_mark(&yielding->item, 0, TV_MEMBER_NEEDS_NAME);
    }
    status = tv_map_put_name(table_for(member, which), name_of(node, which), owner_of(node, which));
  }
  if (status != TV_OK || mark != 0) {
    tv_builder_unlist(member);
  }
  tv_ranked_mark(&member->item, NOT_LISTED, status != TV_OK ? TV_MEMBER_UNLISTED : mark);
  return status;
}

static tv_status name_by_position(tv_builder_member *member) {
  tv_phrase wanted =
      tv_phrase_format("%s_%d", member->node->base.op->name, tv_ranked_position(&member->item));
  tv_text name = {0};
  tv_builder_unused_name(wanted.text, &member->graph->node_names, &member->graph->value_names, &name);
  tv_status status =
      name.failed ? tv_out_of_memory() : tv_builder_rename(member->node, name.bytes, TV_NAME_AUTOMATIC);
  tv_text_free(&name);
  return status != TV_OK ? status : list(member, TV_MEMBER_CLASHES);
}

tv_status tv_builder_list_names(tv_builder_graph *graph) {
  tv_builder_member *member = NULL;
  while ((member = tv_builder_first_marked(graph, TV_MEMBER_CLASHES)) != NULL) {  // Its rival may have gone.
    tv_ranked_mark(&member->item, NOT_LISTED, TV_MEMBER_UNLISTED);
  }
  while ((member = tv_builder_first_marked(graph, TV_MEMBER_UNLISTED)) != NULL) {
    if (member->node->naming == TV_NAME_PROVISIONAL) {
      tv_ranked_mark(&member->item, NOT_LISTED, TV_MEMBER_NEEDS_NAME);
    } else {
      TV_TRY(list(member, TV_MEMBER_NEEDS_NAME));
    }
  }
  while ((member = tv_builder_first_marked(graph, TV_MEMBER_NEEDS_NAME)) != NULL) {
    TV_TRY(name_by_position(member));
  }
  return TV_OK;
}

tv_status tv_builder_check_names(const tv_builder_graph *graph) {
  const tv_builder_member *member = tv_builder_first_marked(graph, TV_MEMBER_CLASHES);
  if (member == NULL) {
    return TV_OK;
  }
  const tv_builder_node *node = member->node;
  for (int which = first_name(node); which < node->base.output_count; which++) {
    const tv_builder_node *rival = find_rival(member, which, &(int){0});
    if (rival != NULL) {
      return tv_fail(TV_MODEL_ERROR, "duplicate %sname '%s' (%s and %s); give one of them another name",
                     which < 0 ? "node " : "", name_of(node, which), rival->base.op->name,
                     node->base.op->name);
    }
  }
  return tv_node_context(&node->base, tv_fail(TV_MODEL_ERROR, "two of its outputs have one name"));
}

tv_builder_node *tv_builder_find_node(const tv_builder_graph *graph, const char *name) {
  tv_builder_node *node = tv_map_get_name(&graph->node_names, name);
  const tv_builder_value *value = node == NULL ? tv_map_get_name(&graph->value_names, name) : NULL;
  return value != NULL && tv_builder_is_source(tv_builder_producer(value)) ? tv_builder_producer(value)
                                                                           : node;
}

tv_builder_value *tv_builder_find_value(const tv_builder_graph *graph, const char *name) {
  const tv_builder_label *label = tv_map_get_name(&graph->output_names, name);
  if (label != NULL && label - graph->labels.items < graph->root.base.input_count) {
    return tv_builder_input(&graph->root, (int)(label - graph->labels.items));
  }
  tv_builder_value *value = tv_map_get_name(&graph->value_names, name);
  return value != NULL && tv_builder_has_value(graph, value) ? value : NULL;
}
