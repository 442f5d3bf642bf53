// Choosing the opsets of an exported model: the lowest that has every operator, attribute and type in it.
#include <string.h>

#include "base/checked.h"
#include "formats/onnx/export.h"
#include "ops/registry.h"

// Below this opset, negative axes and indices are not allowed, and nothing here looks for them.
enum { LOWEST_TARGET = 11 };
// Runtimes have their fullest sets of kernels from here on, so only a graph with older nodes goes lower.
enum { USUAL_TARGET = 13 };
// Every maintained runtime reads this opset. Nodes from later ones are tried against older prototypes.
enum { WIDELY_READ = 21 };

static const struct {
  int opset;
  int first;
  tv_dtypes dtypes;
  unsigned flags;
  const char *names;  // Each after a space.
} added_types[] = {
#define TV_OPSET_TYPES(opset, first, dtypes, flags, names) {opset, first, dtypes, flags, names " "},
#include "formats/onnx/opset_types.def"
#undef TV_OPSET_TYPES
};

static const struct {
  const char *op;
  const char *attribute;
  const char *choice;
  int opset;
} added_choices[] = {
    {"Pad", "mode", "wrap", 19},
    {"Resize", "coordinate_transformation_mode", "half_pixel_symmetric", 19},
    {"ScatterElements", "reduction", "max", 18},
    {"ScatterElements", "reduction", "min", 18},
    {"ScatterND", "reduction", "max", 18},
    {"ScatterND", "reduction", "min", 18},
};

static const tv_type *input_type(const tv_node *node, int index) {
  return &tv_node_input(node, index)->fact.type;
}

// What later opsets allow or define that the schemas do not show.
static int opset_for_use(const tv_node *node) {
  const tv_op *op = node->op;
  if (tv_op_is(op, NULL, "BatchNormalization")) {
    tv_dtype dtype = input_type(node, 0)->dtype;
    return input_type(node, 1)->dtype != dtype || input_type(node, 3)->dtype != dtype ? 15 : 0;
  }
  if (tv_op_is(op, NULL, "OptionalGetElement") || tv_op_is(op, NULL, "OptionalHasElement")) {
    return !tv_node_input(node, 0) || !input_type(node, 0)->optional ? 18 : 0;
  }
  if (tv_op_attribute(op, "ceil_mode")) {
    // Only from then on do the schemas drop a last window that starts in the padding.
    return tv_node_int(node, "ceil_mode") ? 22 : 0;
  }
  if (tv_op_is(op, NULL, "Mod")) {
    return tv_dtype_is_float(input_type(node, 0)->dtype) && !tv_node_int(node, "fmod") ? 28 : 0;
  }
  if (tv_op_is(op, NULL, "Gemm")) {
    const tv_shape *shape = &input_type(node, 0)->shape;
    return tv_shape_has_rank(shape) && shape->rank != 2 ? 29 : 0;
  }
  for (size_t index = 0; index < TV_COUNT_OF(added_choices); index++) {
    if (tv_op_is(op, NULL, added_choices[index].op) &&
        tv_node_text_is(node, added_choices[index].attribute, added_choices[index].choice)) {
      return added_choices[index].opset;
    }
  }
  return 0;
}

static bool has_type(const tv_value *value, tv_dtypes dtypes, unsigned flags) {
  if (!value) {
    return false;
  }
  const tv_type *type = &value->fact.type;
  return tv_dtypes_have(dtypes, type->dtype) || ((flags & TV_SEQUENCES) && type->kind == TV_SEQUENCE) ||
         ((flags & TV_OPTIONALS) && type->optional);
}

static int opset_for_types(const tv_node *node) {
  tv_phrase name = tv_phrase_format(" %s ", node->op->name);
  int opset = 0;
  for (size_t row = 0; row < TV_COUNT_OF(added_types); row++) {
    bool used = false;
    for (int index = added_types[row].first; index < node->input_count; index++) {
      used |= has_type(tv_node_input(node, index), added_types[row].dtypes, added_types[row].flags);
    }
    for (int index = 0; added_types[row].first == 0 && index < node->output_count; index++) {
      used |= has_type(node->outputs[index], added_types[row].dtypes, added_types[row].flags);
    }
    if (used && strstr(added_types[row].names, name.text)) {
      opset = (int)tv_max(opset, added_types[row].opset);
    }
  }
  return opset;
}

// Moves the node to the oldest prototype that it needs, as far as that makes the file more widely read.
static tv_status step_back(tv_node *node) {
  while (node->op->since > WIDELY_READ) {
    const tv_op *newer = node->op;
    const tv_op *older = tv_registry_find(NULL, newer->name, newer->since - 1);
    if (!older || tv_export_meaning_differs(older, newer)) {
      break;
    }
    node->op = older;
    tv_status misfit = tv_node_verify(node);
    if (misfit) {
      node->op = newer;
      if (tv_status_code(misfit) == TV_LIMIT_ERROR) {
        return misfit;
      }
      tv_status_free(misfit);
      break;
    }
  }
  return TV_OK;
}

static const char *domain_of(const tv_node *node) {
  return node->op->domain ? node->op->domain : "";
}

static int lowest_opset(const tv_node *node) {
  int64_t opset = tv_max(node->op->since, 1);
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute_spec *spec = tv_op_attribute(node->op, node->attributes.items[index].name);
    opset = tv_max(opset, spec ? spec->since : 0);
  }
  if (!*domain_of(node)) {
    opset = tv_max(opset, tv_min(node->opset, tv_max(opset_for_types(node), opset_for_use(node))));
  }
  return (int)opset;
}

static tv_opset *find_opset(const tv_exporter *exporter, const char *domain) {
  for (size_t index = 0; index < exporter->opsets.count; index++) {
    if (strcmp(exporter->opsets.items[index].domain, domain) == 0) {
      return &exporter->opsets.items[index];
    }
  }
  return NULL;
}

typedef struct survey {
  int oldest;  // The default domain's opsets that the nodes speak.
  int newest;
  const tv_node *neediest;  // The node that decides the default domain's opset.
} survey;

static tv_status survey_node(tv_exporter *exporter, tv_node *node, survey *survey) {
  const char *domain = domain_of(node);
  if (strcmp(domain, TV_DOMAIN) == 0) {
    return tv_fail(TV_UNSUPPORTED, "a fused operator cannot be saved");
  }
  if (!*domain) {
    survey->oldest = (int)tv_min(survey->oldest, node->opset);
    survey->newest = (int)tv_max(survey->newest, node->opset);
    TV_TRY(step_back(node));
  }
  if (!find_opset(exporter, domain)) {
    TV_TRY(TV_ARRAY_PUSH(&exporter->opsets, (tv_opset){domain, 0}));
  }
  tv_opset *opset = find_opset(exporter, domain);
  int lowest = lowest_opset(node);
  if (lowest > opset->version) {
    opset->version = lowest;
    survey->neediest = *domain ? survey->neediest : node;
  }
  return TV_OK;
}

static tv_status move_node(const tv_exporter *exporter, tv_node *node, const survey *survey) {
  int target = find_opset(exporter, domain_of(node))->version;
  if (*domain_of(node)) {
    const tv_op *op = tv_registry_find(node->op->domain, node->op->name, target);
    if (node->opset < target && (!op || op->since != node->op->since)) {
      return tv_fail(TV_UNSUPPORTED, "it cannot be converted to opset %d of '%s', which another node needs",
                     target, node->op->domain);
    }
    return TV_OK;
  }
  tv_status status = tv_export_upgrade(node, target);
  if (survey->neediest == NULL) {
    return status;
  }
  return tv_status_context(status,
                           "it cannot be converted from opset %d to opset %d, which node '%s' (%s) needs",
                           node->opset, target, survey->neediest->name, survey->neediest->op->name);
}

tv_status tv_export_settle_opsets(tv_exporter *exporter) {
  TV_TRY(TV_ARRAY_PUSH(&exporter->opsets, (tv_opset){"", 0}));
  survey survey = {.oldest = TV_NEWEST_OPSET};
  for (size_t index = 0; index < exporter->graphs.count; index++) {
    TV_FOR_EACH_NODE (node, exporter->graphs.items[index]) {
      TV_TRY(tv_node_context(node, survey_node(exporter, node, &survey)));
    }
  }
  int64_t floor = tv_clamp(survey.oldest, LOWEST_TARGET, USUAL_TARGET);
  tv_opset *standard = &exporter->opsets.items[0];
  standard->version = (int)tv_max(standard->version, survey.neediest ? tv_min(floor, survey.newest) : floor);
  for (size_t index = 0; index < exporter->graphs.count; index++) {
    TV_FOR_EACH_NODE (node, exporter->graphs.items[index]) {
      TV_TRY(tv_node_context(node, move_node(exporter, node, &survey)));
    }
  }
  return TV_OK;
}
