#include "passes/precision/rules.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#include "base/map.h"
#include "base/memory.h"
#include "ops/registry.h"
#include "tensor/encoding.h"

tv_status tv_precision_parse_dtype(const char *word, tv_dtype *out_dtype) {
  static const struct {
    const char *word;
    tv_dtype dtype;
  } spellings[] = {{"float32", TV_FLOAT32}, {"float16", TV_FLOAT16}, {"bfloat16", TV_BFLOAT16},
                   {"fp32", TV_FLOAT32},    {"fp16", TV_FLOAT16},    {"bf16", TV_BFLOAT16},
                   {"f32", TV_FLOAT32},     {"f16", TV_FLOAT16},     {"float", TV_FLOAT32},
                   {"single", TV_FLOAT32},  {"half", TV_FLOAT16},    {"int8", TV_INT8},
                   {"i8", TV_INT8}};
  for (size_t index = 0; index < TV_COUNT_OF(spellings); index++) {
    if (strcasecmp(word, spellings[index].word) == 0) {
      *out_dtype = spellings[index].dtype;
      return TV_OK;
    }
  }
  const char *hint = strcasestr(word, "int4") || strcasecmp(word, "i4") == 0
                         ? "; for weights of 4 bits, use the option weights=, which also goes with int8"
                         : "";
  return tv_fail(TV_CONFIG_ERROR, "'%.80s' is no precision: choose float32, float16, bfloat16 or int8%s",
                 word, hint);
}

tv_status tv_precision_add_rule(tv_precision_rules *rules, tv_precision_rule rule) {
  const char *key = rule.key;
  rule.key = key ? tv_region_text(&rules->region, key, strlen(key)) : NULL;
  if (key && !rule.key) {
    return tv_out_of_memory();
  }
  return TV_ARRAY_PUSH_IN(&rules->region, &rules->rules, rule);
}

typedef enum level { UNSET, BLANKET, TYPE, GLOB, PART, NAME } level;

// The rule that a node has so far.
typedef struct choice {
  tv_node *node;
  level level;
  const tv_precision_rule *rule;
  struct choice *next;
} choice;

// A node, under its own name or under that of a source node that it stands for.
typedef struct entry {
  const char *name;
  tv_node *node;
  choice *choice;
  struct entry *namesake;
  struct entry *next;
} entry;

typedef struct resolver {
  tv_region region;
  choice *choices;
  entry *entries;
  tv_map by_name;
  tv_map by_whole;  // The parts of a foreign node that an adapter expanded, under that node's name.
  tv_map by_key;    // The config file's rules so far.
} resolver;

static tv_status add_entry(resolver *work, const char *name, tv_node *node, choice *so_far) {
  entry *added = TV_REGION_NEW(&work->region, entry, 1);
  if (!added) {
    return tv_out_of_memory();
  }
  *added = (entry){name, node, so_far, tv_map_get_name(&work->by_name, name), work->entries};
  work->entries = added;
  return tv_map_put_name(&work->by_name, name, added);
}

// An expansion names its parts "<foreign node>/<operator>_<number>".
static tv_status add_if_part(resolver *work, tv_node *node, choice *so_far) {
  const char *slash = strrchr(node->name, '/');
  const size_t length = strlen(node->op->name);
  if (!slash || strncmp(slash + 1, node->op->name, length) != 0 || slash[1 + length] != '_') {
    return TV_OK;
  }
  const char *number = slash + length + 2;
  if (*number == '\0' || number[strspn(number, "0123456789")] != '\0') {
    return TV_OK;
  }
  const char *whole = tv_region_text(&work->region, node->name, (size_t)(slash - node->name));
  entry *added = TV_REGION_NEW(&work->region, entry, 1);
  if (!whole || !added) {
    return tv_out_of_memory();
  }
  *added = (entry){whole, node, so_far, tv_map_get_name(&work->by_whole, whole), NULL};
  return tv_map_put_name(&work->by_whole, whole, added);
}

static tv_status list_nodes(resolver *work, tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    choice *so_far = TV_REGION_NEW(&work->region, choice, 1);
    if (!so_far) {
      return tv_out_of_memory();
    }
    *so_far = (choice){.node = node, .next = work->choices};
    work->choices = so_far;
    TV_TRY(add_entry(work, node->name, node, so_far));
    TV_TRY(add_if_part(work, node, so_far));
    for (const tv_source *source = node->sources; source; source = source->next) {
      TV_TRY(strcmp(source->name, node->name) != 0 ? add_entry(work, source->name, node, so_far) : TV_OK);
    }
    for (size_t index = 0; index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      TV_TRY(attribute->type == TV_ATTRIBUTE_GRAPH ? list_nodes(work, attribute->graph) : TV_OK);
    }
  }
  return TV_OK;
}

static void assign(const entry *target, level specificity, const tv_precision_rule *rule) {
  if (specificity >= target->choice->level) {
    target->choice->level = specificity;
    target->choice->rule = rule;
  }
}

// What follows "type:", or NULL.
static const char *operator_in(const char *key) {
  static const char word[] = "type";
  if (strncasecmp(key, word, strlen(word)) != 0) {
    return NULL;
  }
  const char *colon = key + strlen(word) + strspn(key + strlen(word), " \t");
  return *colon == ':' ? colon + 1 + strspn(colon + 1, " \t") : NULL;
}

static bool names_operator(const char *text, const tv_op *op) {
  return strcasecmp(text, op->name) == 0 ||
         strcasecmp(text, tv_phrase_format("%s::%s", tv_op_domain(op), op->name).text) == 0;
}

// An operator that the model does not use is no error, so that one set of rules can serve several models.
static tv_status assign_by_type(const resolver *work, const char *type, const tv_precision_rule *rule) {
  bool known = false;
  tv_suggestion nearest = {.wanted = type};
  for (const entry *item = work->entries; item; item = item->next) {
    if (names_operator(type, item->node->op)) {
      assign(item, TYPE, rule);
      known = true;
    }
  }
  for (size_t index = 0; !known && index < tv_registry_count(); index++) {
    const tv_op *op = tv_registry_get(index);
    if (strcmp(tv_op_domain(op), TV_DOMAIN) != 0) {
      known = names_operator(type, op);
      tv_suggestion_offer(&nearest, op->name);
    }
  }
  return known ? TV_OK
               : tv_fail(TV_CONFIG_ERROR, "there is no operator '%s'%s", type,
                         tv_suggestion_phrase(&nearest).text);
}

static bool assign_by_glob(const resolver *work, const char *glob, int flags, const tv_precision_rule *rule) {
  bool matched = false;
  for (const entry *item = work->entries; item; item = item->next) {
    if (fnmatch(glob, item->name, flags) == 0) {
      assign(item, GLOB, rule);
      matched = true;
    }
  }
  return matched;
}

// The glob in which brackets stand for themselves, as they do in "layers[0]/*".
static const char *with_literal_brackets(tv_region *region, const char *glob) {
  char *escaped = tv_region_allocate(region, strlen(glob) + 1, 2);
  for (char *next = escaped; next && *glob; glob++) {
    if (*glob == '[' || *glob == '\\') {
      *next++ = '\\';
    }
    *next++ = *glob;
  }
  return escaped;
}

static tv_status refuse_key(const resolver *work, const char *key) {
  tv_suggestion nearest = {.wanted = key};
  for (const entry *item = work->entries; item; item = item->next) {
    const tv_value *output = tv_node_output(item->node, 0);
    if (output && strcmp(output->name, key) == 0) {
      return tv_fail(TV_CONFIG_ERROR, "'%s' is a tensor and not a node; did you mean its node '%s'?", key,
                     item->node->name);
    }
    if (names_operator(key, item->node->op)) {
      return tv_fail(TV_CONFIG_ERROR,
                     "no node is called '%s'; did you mean '%s', or all of that type, 'type:%s'?", key,
                     item->node->name, item->node->op->name);
    }
    // The call of a function, for one, has given way to nodes with its name as a prefix.
    if (strncmp(item->name, key, strlen(key)) == 0 && item->name[strlen(key)] == '/') {
      return tv_fail(TV_CONFIG_ERROR, "no node is called '%s'; did you mean '%s/*', which matches '%s'?", key,
                     key, item->name);
    }
    tv_suggestion_offer(&nearest, item->name);
  }
  return tv_fail(TV_CONFIG_ERROR, "no node %s '%s'%s", strpbrk(key, "*?") ? "matches" : "is called", key,
                 tv_suggestion_phrase(&nearest).text);
}

static tv_status apply_rule(resolver *work, const tv_precision_rule *rule) {
  const entry *named = rule->key ? tv_map_get_name(&work->by_name, rule->key) : NULL;
  for (const entry *item = named; item; item = item->namesake) {
    assign(item, NAME, rule);
  }
  const entry *parts = named ? tv_map_get_name(&work->by_whole, rule->key) : NULL;
  for (const entry *item = parts; item; item = item->namesake) {
    assign(item, PART, rule);
  }
  for (const entry *item = rule->key ? NULL : work->entries; item; item = item->next) {
    assign(item, BLANKET, rule);
  }
  if (named || !rule->key) {
    return TV_OK;
  }
  if (operator_in(rule->key)) {
    return assign_by_type(work, operator_in(rule->key), rule);
  }
  const char *literal = with_literal_brackets(&work->region, rule->key);
  if (!literal) {
    return tv_out_of_memory();
  }
  const bool matched =
      assign_by_glob(work, literal, 0, rule) || assign_by_glob(work, rule->key, FNM_NOESCAPE, rule);
  return matched ? TV_OK : refuse_key(work, rule->key);
}

static tv_status check_conflict(resolver *work, const tv_precision_rule *rule) {
  const char *key = rule->key;
  if (operator_in(key) && !tv_map_get_name(&work->by_name, key)) {
    char *spelled = tv_region_format(&work->region, "type:%s", operator_in(key));
    if (!spelled) {
      return tv_out_of_memory();
    }
    for (char *letter = spelled; *letter; letter++) {
      *letter = (char)(*letter >= 'A' && *letter <= 'Z' ? *letter - 'A' + 'a' : *letter);
    }
    key = spelled;
  }
  const tv_precision_rule *earlier = tv_map_get_name(&work->by_key, key);
  if (earlier && earlier->dtype != rule->dtype) {
    return tv_fail(TV_CONFIG_ERROR, "'%s' is set to %s, but line %d sets it to %s; remove one of them",
                   rule->key, tv_dtype_name(rule->dtype), earlier->line, tv_dtype_name(earlier->dtype));
  }
  return tv_map_put_name(&work->by_key, key, (void *)rule);
}

// Calls `take` for each node, with a rule of TV_UNDEFINED where none matches. Errors name the `argument`.
static tv_status resolve(const tv_precision_rules *rules, const char *argument, tv_graph *graph,
                         void (*take)(tv_node *node, tv_precision_rule rule, bool named, void *context),
                         void *context) {
  resolver work = {0};
  tv_status status = list_nodes(&work, graph);
  for (size_t index = 0; !status && index < rules->rules.count; index++) {
    const tv_precision_rule *rule = &rules->rules.items[index];
    if (rule->line > 0) {
      status = check_conflict(&work, rule);
      status = tv_status_context(status ? status : apply_rule(&work, rule), "config, line %d", rule->line);
    } else {
      status = tv_status_context(apply_rule(&work, rule), "%s", argument);
    }
  }
  for (const choice *made = work.choices; !status && made; made = made->next) {
    take(made->node, made->rule ? *made->rule : (tv_precision_rule){0},
         made->rule && made->level != GLOB && made->level != BLANKET, context);
  }
  tv_map_free(&work.by_name);
  tv_map_free(&work.by_whole);
  tv_map_free(&work.by_key);
  tv_region_free(&work.region);
  return status;
}

static void take_precision(tv_node *node, tv_precision_rule rule, bool named, void *context) {
  (void)context;
  node->precision = rule.dtype;
  node->precision_named = named;
}

tv_status tv_precision_apply(const tv_precision_rules *rules, tv_graph *graph) {
  return resolve(rules, "precision", graph, take_precision, NULL);
}

static void take_weights(tv_node *node, tv_precision_rule rule, bool named, void *context) {
  tv_encoding *coarsest = context;
  const tv_weights_rule old = node->weights;
  named &= rule.dtype != TV_UNDEFINED;
  const bool changes = old.dtype != rule.dtype || old.block != rule.block || old.named != named;
  node->weights = (tv_weights_rule){rule.dtype, rule.block, named, old.is_new || changes};
  *coarsest = tv_encoding_coarser(*coarsest, (tv_encoding){.dtype = rule.dtype, .block = rule.block});
}

tv_status tv_weights_rules_apply(const tv_precision_rules *rules, tv_graph *graph) {
  tv_encoding coarsest = {0};
  TV_TRY(resolve(rules, "weights", graph, take_weights, &coarsest));
  const tv_phrase option = tv_encoding_option_phrase(coarsest);
  return tv_graph_set_header(graph, TV_WEIGHTS_KEY, coarsest.dtype != TV_UNDEFINED ? option.text : NULL);
}
