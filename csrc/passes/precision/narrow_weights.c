// Each use of a constant wants an encoding of its own. So a table of embeddings that is also the last layer's
// weights may become two constants, as it becomes two packed forms anyway.
#include "passes/precision/narrow_weights.h"

#include "cpu/common/convert.h"
#include "graph/precision.h"
#include "passes/precision/int8_layers.h"
#include "passes/precision/source_weights.h"
#include "passes/precision/weight_wishes.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_constant.h"

enum { MAX_WISHES = 8 };  // for one constant. The uses that have yet other wishes share what is left.

typedef struct narrowing {
  tv_team *team;
  bool is_for_file;
} narrowing;

// Gives NULL if the constant is to stay as it is.
static tv_status grant(tv_team *team, const tv_constant *constant, tv_wish wanted,
                       tv_constant **out_constant) {
  const tv_tensor *weights = &constant->tensor;
  const tv_dtype held = constant->stored != NULL ? constant->encoding.dtype : weights->dtype;
  *out_constant = NULL;
  if (wanted.kind != TV_NARROW || tv_dtype_bits(wanted.dtype) >= tv_dtype_bits(held) ||
      (constant->encoding.block > 0 && !wanted.coarsens)) {
    return TV_OK;
  }
  tv_encoding encoding = {.dtype = wanted.dtype, .block = wanted.block};
  if (wanted.block > 0) {
    const int first = __builtin_ctz(wanted.axes);
    const int end = first + __builtin_popcount(wanted.axes);
    encoding.length = tv_dims_product(weights->dims, first, end);
    encoding.inner = tv_dims_product(weights->dims, end, weights->rank);
  }
  return tv_constant_encode(constant, encoding, (tv_rounder){tv_cpu_copy, team}, out_constant);
}

// Moves the uses that have this wish to a constant of their own.
static tv_status split_off(tv_team *team, tv_graph *graph, tv_value *value, tv_constant *constant,
                           tv_wish wanted) {
  tv_constant *narrow = NULL;
  TV_TRY(grant(team, constant, wanted, &narrow));
  if (narrow == NULL) {
    return TV_OK;
  }
  const char *name = tv_region_format(&graph->region, "%s/%s", value->name, tv_dtype_name(wanted.dtype));
  tv_value *copy = NULL;
  tv_status status = name != NULL ? tv_graph_add_value(graph, name, &copy) : tv_out_of_memory();
  status = status ? status : tv_graph_set_constant(graph, copy, narrow);
  tv_constant_release(narrow);
  TV_TRY(status);
  for (tv_use *use = value->uses, *next = NULL; use != NULL; use = next) {
    next = use->next;
    if (tv_wishes_are_equal(tv_wish_of_use(use, &constant->tensor), wanted)) {
      tv_node_set_input(use->node, (int)(use - use->node->inputs), copy);
    }
  }
  return TV_OK;
}

// The uses' different wishes for a narrow form, apart from `known`. Returns their number.
static int list_wishes(const tv_value *value, const tv_tensor *weights, tv_wish known,
                       tv_wish out_wishes[MAX_WISHES]) {
  int count = 0;
  for (const tv_use *use = value->uses; use != NULL && count < MAX_WISHES; use = use->next) {
    out_wishes[count] = tv_wish_of_use(use, weights);
    bool is_new = out_wishes[count].kind == TV_NARROW && !tv_wishes_are_equal(out_wishes[count], known);
    for (int earlier = 0; earlier < count; earlier++) {
      is_new &= !tv_wishes_are_equal(out_wishes[earlier], out_wishes[count]);
    }
    count += is_new;
  }
  return count;
}

// Leaves the value with the uses that have the wish `kept`, and those whose wish cannot be granted. It never
// loses its last uses, or its name would go with them.
static tv_status split_uses(tv_team *team, tv_graph *graph, tv_value *value, tv_constant *constant,
                            tv_wish kept) {
  tv_wish others[MAX_WISHES];
  const int count = list_wishes(value, &constant->tensor, kept, others);
  for (int index = 0; index < count; index++) {
    if (!tv_wishes_are_equal(tv_wish_of_value(value, &constant->tensor), others[index])) {
      TV_TRY(split_off(team, graph, value, constant, others[index]));
    }
  }
  return TV_OK;
}

// Of the forms that the uses want, together.
static double bits_of_forms(const tv_value *value, const tv_tensor *weights) {
  enum { BITS_OF_A_GRID = 40 };
  tv_wish forms[MAX_WISHES];
  const int count = list_wishes(value, weights, (tv_wish){.kind = TV_INDIFFERENT}, forms);
  bool stays = value->output_count > 0;
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    stays |= tv_wish_of_use(use, weights).kind == TV_AS_IT_IS;
  }
  double bits = stays ? tv_dtype_bits(weights->dtype) : 0;
  for (int index = 0; index < count; index++) {
    bits += tv_dtype_bits(forms[index].dtype);
    bits += forms[index].block > 0 ? (double)BITS_OF_A_GRID / (double)forms[index].block : 0;
  }
  return bits;
}

static tv_status narrow_value(void *context, tv_graph *graph, tv_value *value, tv_constant *constant) {
  const narrowing *work = context;
  const tv_tensor *weights = &constant->tensor;
  if (!tv_dtypes_have(TV_FLOATS_TO_32, weights->dtype) || weights->rank < 2 ||
      tv_tensor_count(weights) == 0) {
    return TV_OK;
  }
  if (work->is_for_file && constant->stored == NULL &&
      bits_of_forms(value, weights) > tv_dtype_bits(weights->dtype)) {
    return TV_OK;
  }
  // All uses of an input's default must see what is fed in its place.
  if (!value->is_input) {
    TV_TRY(split_uses(work->team, graph, value, constant, tv_wish_of_value(value, weights)));
  }
  tv_constant *narrow = NULL;
  TV_TRY(grant(work->team, constant, tv_wish_of_value(value, weights), &narrow));
  return tv_replace_weight(graph, value, narrow);
}

static bool asks_anew(const tv_node *node) {
  return node->weights.is_new || tv_node_is_int8(node);
}

static bool asks_at_all(const tv_node *node) {
  return node->weights.dtype != TV_UNDEFINED || tv_node_is_int8(node);
}

bool tv_graph_awaits_narrowing(const tv_graph *source) {
  return tv_graph_has_node(source, asks_anew);
}

tv_status tv_narrow_weights(tv_graph *graph) {
  return tv_graph_has_node(graph, asks_at_all) ? tv_visit_weights(graph, narrow_value, &(narrowing){0})
                                               : TV_OK;
}

static tv_status narrow_for_int8(void *context, tv_graph *graph, tv_value *value, tv_constant *constant) {
  return value->uses != NULL && tv_node_is_int8(value->uses->node)
             ? narrow_value(context, graph, value, constant)
             : TV_OK;
}

tv_status tv_narrow_merged_weights(tv_graph *graph) {
  return tv_visit_weights(graph, narrow_for_int8, &(narrowing){0});
}

static void mark_applied(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    node->weights.is_new = false;
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        mark_applied(node->attributes.items[index].graph);
      }
    }
  }
}

tv_status tv_narrow_for_file(tv_graph *graph, tv_team *team) {
  TV_TRY(tv_visit_weights(graph, narrow_value, &(narrowing){.team = team, .is_for_file = true}));
  mark_applied(graph);
  return TV_OK;
}

tv_status tv_narrow_source(const tv_graph *source, tv_team *team, tv_graph **out_graph) {
  tv_graph *graph = NULL;
  TV_TRY(tv_graph_clone(source, &graph));
  tv_status status = tv_visit_weights(graph, narrow_value, &(narrowing){.team = team});
  mark_applied(graph);
  // A graph holds every constant that it ever had, but its clone does not.
  status = status ? status : tv_graph_clone(graph, out_graph);
  tv_graph_release(graph);
  return status;
}

static tv_status hold_in_16_bits(tv_node *layer, int input) {
  const tv_value *value = tv_node_input(layer, input);
  const tv_constant *blocks = tv_value_constant(value);
  tv_constant *halves = NULL;
  if (blocks != NULL && blocks->encoding.block > 0 && blocks->tensor.dtype == TV_FLOAT32) {
    TV_TRY(tv_constant_blocks_as_float16(blocks, &halves));
  }
  if (halves == NULL) {
    return TV_OK;
  }
  tv_value *held = NULL;
  tv_status status = tv_graph_add_value(layer->graph, value->name, &held);
  status = status ? status : tv_graph_set_constant(layer->graph, held, halves);
  tv_constant_release(halves);
  TV_TRY(status);
  tv_node_set_input(layer, input, held);
  return TV_OK;
}

tv_status tv_hold_filters_in_16_bits(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    const bool holds = node->weights.block > 0 && tv_node_is_plain(node) && !tv_node_is_int8(node) &&
                       !tv_is_narrow(node->precision);
    for (int input = 1; holds && input <= tv_layer_weight_count(node); input++) {
      TV_TRY(hold_in_16_bits(node, input));
    }
  }
  return TV_OK;
}
