// Joins convolutions into a ConvChain, with the gate before them and the global average after them.
//
// A chain ends where its tensor is narrow, since that is the cheapest place to go through memory. So an
// inverted residual block becomes one chain, or two if squeeze-and-excite stands in its middle; and so does a
// stem with its pooling. A tensor inside may also be added to the chain's result. Windows that suit
// Winograd's method stay outside. Products in int8 share a chain with each other, and with the layers that
// have no use for int8. Convolutions and poolings of bytes become a QuantizedConvChain by the same rules.
#include "cpu/micro/gemm.h"
#include "graph/precision.h"
#include "ops/conv_chain.h"
#include "ops/quantized_product.h"
#include "passes/fuse/fuse.h"
#include "passes/fuse/linear.h"
#include "passes/precision/int8_layers.h"
#include "passes/rewrite/query.h"

enum {
  MAX_DENSE_WEIGHTS = 1 << 16,  // a band is short, so its weights must stay in the cache
  FEW_CHANNELS = 8,             // too few for Winograd's method
  ANY_SIZE = 1 << 20,           // stands for an unknown size, where the padding does not depend on it
  SHARED_ATTRIBUTES = 3,        // of both kinds of chain
};

typedef struct member {
  tv_node *node;
  tv_chain_link link;
  tv_linear product;  // zeros for a pooling
  bool narrows;
  bool shuns_int8;  // It could multiply integers, but is not asked to.
} member;

typedef struct chain {
  member members[TV_CHAIN_MAX_LINKS];
  int count;
  tv_value *data;
  tv_value *gate;  // or NULL
  int shortcut;
} chain;

static bool is_bytes(const tv_value *value) {
  return tv_value_dtype(value) == TV_UINT8;
}

static bool is_image(const tv_value *value) {
  const tv_shape *shape = tv_value_shape(value);
  return shape->rank == 4 && (is_bytes(value) || tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(value))) &&
         tv_dim_is_known(shape->dims[1]) && shape->dims[1].value > 0;
}

static bool is_one_pixel(const tv_value *value) {
  return tv_dim_is(tv_value_shape(value)->dims[2], 1) && tv_dim_is(tv_value_shape(value)->dims[3], 1);
}

// False if the padding cannot be written as numbers.
static bool read_window(const tv_node *node, const tv_tensor *weights, tv_chain_link *link) {
  const tv_shape *shape = tv_value_shape(tv_node_input(node, 0));
  tv_tensor input = {.rank = 4};
  for (int axis = 2; axis < 4; axis++) {
    input.dims[axis] = tv_dim_is_known(shape->dims[axis]) ? shape->dims[axis].value : ANY_SIZE;
  }
  tv_window window;
  const tv_status status = tv_window_resolve(node, &input, weights, false, &window);
  if (status != TV_OK) {
    tv_status_free(status);
    return false;
  }
  const bool rounds_up = tv_node_int(node, "ceil_mode") != 0;
  const bool adapts =
      tv_node_text_is(node, "auto_pad", "SAME_UPPER") || tv_node_text_is(node, "auto_pad", "SAME_LOWER");
  for (int index = 0; index < 2; index++) {
    tv_window_axis *axis = &window.axes[index];
    const int64_t extent = (axis->kernel - 1) * axis->dilation + 1;
    if (!tv_dim_is_known(shape->dims[2 + index]) && (rounds_up || (adapts && axis->stride > 1))) {
      return false;
    }
    if (rounds_up) {
      axis->pad_end = (axis->output - 1) * axis->stride + extent - axis->pad_begin - axis->input;
    }
    // What a window finds in padding alone is the pooling kernel's to say.
    if (weights == NULL && (axis->dilation > 1 || axis->pad_begin >= extent || axis->pad_end >= extent)) {
      return false;
    }
    link->axes[index] = *axis;
  }
  return true;
}

static bool sees_one_pixel(const tv_window_axis *axis) {
  return axis->kernel == 1 && axis->stride == 1 && axis->pad_begin == 0 && axis->pad_end == 0;
}

// Only between tensors of bytes, with constants for all else.
static bool read_quantized(const tv_node *node, tv_linear *out_product) {
  *out_product = (tv_linear){.weights = tv_node_input(node, TV_QUANTIZED_W),
                             .bias = tv_node_input(node, TV_QUANTIZED_BIAS),
                             .residual = tv_node_input(node, TV_QUANTIZED_RESIDUAL),
                             .channels = tv_value_shape(node->outputs[0])->dims[1].value,
                             .epilogue = tv_fused_epilogue(node)};
  bool fits =
      is_bytes(node->outputs[0]) && (out_product->residual == NULL || is_bytes(out_product->residual));
  for (int role = 0; role < node->input_count; role++) {
    const tv_value *value = tv_node_input(node, role);
    fits &= role == TV_QUANTIZED_RESIDUAL || value == NULL ||
            (tv_value_constant(value) == NULL) == (role == TV_QUANTIZED_X);
  }
  return fits;
}

static bool read_convolution(member *read) {
  const tv_linear *product = &read->product;
  const bool is_quantized = tv_node_is(read->node, "QuantizedConv");
  if (!(is_quantized ? read_quantized(read->node, &read->product)
                     : tv_linear_read(read->node, &read->product)) ||
      tv_value_constant(product->weights) == NULL ||
      (product->bias != NULL && tv_value_constant(product->bias) == NULL)) {
    return false;
  }
  const tv_tensor *weights = &tv_value_constant(product->weights)->tensor;
  if (tv_tensor_count(weights) == 0 || !read_window(read->node, weights, &read->link)) {
    return false;
  }
  const tv_window_axis *axes = read->link.axes;
  const int64_t groups = tv_node_int(read->node, "group");
  read->link.epilogue = product->epilogue;
  read->link.is_int8 = !is_quantized && tv_node_is_int8(read->node);
  read->shuns_int8 =
      !is_quantized && !read->link.is_int8 && tv_int8_layer_obstacle(read->node, weights) == NULL;
  if (groups > 1) {
    read->link.kind = TV_CHAIN_LINK_DEPTHWISE;
    // A chain's depthwise stage does not sum in blocks.
    return weights->dims[0] == groups && weights->dims[1] == 1 && product->residual == NULL &&
           axes[0].kernel * axes[1].kernel <= TV_GEMM_LONGEST_CHAIN;
  }
  if (sees_one_pixel(&axes[0]) && sees_one_pixel(&axes[1])) {
    read->link.kind = TV_CHAIN_LINK_POINTWISE;
    read->narrows = weights->dims[0] < weights->dims[1];
    return true;
  }
  read->link.kind = TV_CHAIN_LINK_DENSE;
  return product->residual == NULL && tv_tensor_count(weights) <= MAX_DENSE_WEIGHTS &&
         (is_quantized || axes[0].stride > 1 || axes[1].stride > 1 || weights->dims[1] <= FEW_CHANNELS);
}

static bool read_member(tv_node *node, member *out_member) {
  *out_member =
      (member){.node = node, .link = {.kind = TV_CHAIN_LINK_MAX_POOL, .epilogue = TV_EPILOGUE_NONE}};
  const bool pools = tv_node_is(node, "MaxPool") && tv_node_output(node, 1) == NULL;
  const bool convolves = tv_node_is(node, "Conv") || tv_node_is(node, "FusedConv") ||
                         (tv_node_is(node, "QuantizedConv") && is_bytes(tv_node_input(node, 0)));
  if (!(pools || convolves) || node->device != NULL || !is_image(tv_node_input(node, 0)) ||
      is_one_pixel(tv_node_input(node, 0))) {
    return false;
  }
  return pools ? read_window(node, NULL, &out_member->link) : read_convolution(out_member);
}

// Alone, such a node would have its whole tensors converted to float32 and back; a chain converts band by
// band.
static bool is_widened(const member *read) {
  return tv_dtypes_have(TV_ONLY(TV_FLOAT16) | TV_ONLY(TV_BFLOAT16), tv_value_dtype(read->node->outputs[0])) &&
         (read->link.kind == TV_CHAIN_LINK_DEPTHWISE || read->link.kind == TV_CHAIN_LINK_MAX_POOL);
}

static bool keeps_size(const tv_window_axis *axis) {
  return axis->stride == 1 && axis->pad_begin >= 0 && axis->pad_end >= 0 &&
         axis->pad_begin + axis->pad_end == (axis->kernel - 1) * axis->dilation;
}

// Whether that member's input is used once more, as the chain's residual, and nowhere else.
static bool is_shortcut(const chain *found, int index) {
  const member *last = &found->members[found->count - 1];
  const tv_value *value = tv_node_input(found->members[index].node, 0);
  bool fits = value == last->product.residual && value->use_count == 2 && value->output_count == 0 &&
              tv_dim_is(tv_value_shape(value)->dims[1], last->product.channels);
  for (const member *each = &found->members[index]; each <= last; each++) {
    fits &= keeps_size(&each->link.axes[0]) && keeps_size(&each->link.axes[1]);
  }
  return fits;
}

// The one node that takes the value as its first input, if it has at most so many uses.
static tv_node *find_reader(const tv_value *value, int most_uses) {
  if (value->use_count > most_uses || value->output_count > 0) {
    return NULL;
  }
  tv_node *reader = NULL;
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    if (use == use->node->inputs) {
      if (reader != NULL) {
        return NULL;
      }
      reader = use->node;
    }
  }
  return reader;
}

static bool agrees_on_int8(const chain *found, const member *next) {
  bool agrees = true;
  for (const member *each = found->members; each < found->members + found->count; each++) {
    agrees &= !(each->link.is_int8 && next->shuns_int8) && !(each->shuns_int8 && next->link.is_int8);
  }
  return agrees;
}

// A second window over each channel would multiply the lines that neighbouring bands both compute.
static void extend(chain *found) {
  bool has_channelwise = found->members[0].link.kind == TV_CHAIN_LINK_DEPTHWISE ||
                         found->members[0].link.kind == TV_CHAIN_LINK_MAX_POOL;
  int fork = 0;  // the member whose input has another use, which may prove to be a shortcut
  for (; found->count < TV_CHAIN_MAX_LINKS; found->count++) {
    const member *last = &found->members[found->count - 1];
    const tv_value *result = last->node->outputs[0];
    member *next = &found->members[found->count];
    if (last->narrows || last->product.residual != NULL ||
        !read_member(find_reader(result, fork == 0 ? 2 : 1), next) ||
        !tv_nodes_can_fuse(next->node, last->node) || !agrees_on_int8(found, next) ||
        next->link.kind == TV_CHAIN_LINK_DENSE ||
        (has_channelwise && next->link.kind != TV_CHAIN_LINK_POINTWISE)) {
      break;
    }
    has_channelwise |= next->link.kind != TV_CHAIN_LINK_POINTWISE;
    fork = result->use_count > 1 ? found->count : fork;
  }
  if (fork > 0 && is_shortcut(found, fork)) {
    found->shortcut = fork;
  } else if (fork > 0) {
    found->count = fork;
  }
}

// Looks through a Mul of the image by one factor for each of its channels.
static void find_gate(chain *found) {
  const member *first = &found->members[0];
  const tv_value *data = tv_node_input(first->node, 0);
  const tv_node *product = data->producer;
  const bool forks = is_shortcut(found, 0);
  if (first->link.kind != TV_CHAIN_LINK_POINTWISE || is_bytes(data) || !tv_node_is(product, "Mul") ||
      !tv_nodes_can_fuse(product, first->node) || (tv_value_only_user(data) == NULL && !forks)) {
    return;
  }
  tv_shape expected = *tv_value_shape(data);
  expected.dims[2] = expected.dims[3] = tv_dim_of(1);
  for (int side = 0; side < 2; side++) {
    if (tv_shape_equal(tv_value_shape(tv_node_input(product, side)), tv_value_shape(data)) &&
        tv_shape_equal(tv_value_shape(tv_node_input(product, 1 - side)), &expected)) {
      found->data = tv_node_input(product, side);
      found->gate = tv_node_input(product, 1 - side);
      found->shortcut = forks ? 0 : found->shortcut;
    }
  }
}

static bool averages_channels(const tv_node *node) {
  tv_known_ints axes;
  if (!tv_node_is(node, "ReduceMean")) {
    return tv_node_is(node, "GlobalAveragePool");
  }
  if (!tv_node_known_ints(node, 1, "axes", &axes) || axes.count != 2) {
    return false;
  }
  const int64_t first = (axes.items[0] + 4) % 4;
  const int64_t second = (axes.items[1] + 4) % 4;
  return (first == 2 && second == 3) || (first == 3 && second == 2);
}

static tv_node *find_mean(const tv_node *last) {
  for (const tv_use *use = last->outputs[0]->uses; use != NULL; use = use->next) {
    if (averages_channels(use->node) && tv_nodes_can_fuse(use->node, last)) {
      return use->node;
    }
  }
  return NULL;
}

// A chain is int8 if any of its members is, and then says which convolutions are not.
static tv_status settle_precision(const chain *found, tv_node *fused) {
  const char *first_reason = NULL;
  const char *reasons = NULL;
  bool is_int8 = false;
  for (const member *each = found->members; each < found->members + found->count; each++) {
    const tv_node *node = each->node;
    is_int8 |= each->link.is_int8;
    if (!each->link.is_int8 && node->reason != NULL) {
      first_reason = first_reason != NULL ? first_reason : node->reason;
      reasons = tv_region_format(&fused->graph->region, "%s%s%s is %s", reasons != NULL ? reasons : "",
                                 reasons != NULL ? "; " : "", node->name, node->reason);
      TV_TRY(reasons != NULL ? TV_OK : tv_out_of_memory());
    }
  }
  fused->precision = is_int8 ? TV_INT8 : fused->precision;
  fused->reason = is_int8 ? reasons : first_reason;
  return TV_OK;
}

// What the attributes of a QuantizedConvChain add, and its last inputs.
typedef struct quantized_links {
  int64_t positions[TV_CHAIN_MAX_LINKS][TV_QUANTIZED_ROLE_COUNT];
  tv_quantized_sum sums[TV_CHAIN_MAX_LINKS];
  tv_value *parameters[TV_CHAIN_MAX_LINKS * TV_QUANTIZED_ROLE_COUNT];
  int parameter_count;
} quantized_links;

static void list_quantized_link(const member *each, int index, quantized_links *links) {
  const bool pools = each->link.kind == TV_CHAIN_LINK_MAX_POOL;
  links->sums[index] = tv_quantized_sum_of(each->node);
  for (int role = 0; role < TV_QUANTIZED_ROLE_COUNT; role++) {
    tv_value *value = tv_node_input(each->node, role);
    int64_t *position = &links->positions[index][role];
    if (pools || value == NULL || role == TV_QUANTIZED_X || role == TV_QUANTIZED_RESIDUAL) {
      *position = TV_CHAIN_ABSENT;
    } else if (role == TV_QUANTIZED_W || role == TV_QUANTIZED_BIAS) {
      *position = TV_CHAIN_WEIGHTS + 2 * index + (role == TV_QUANTIZED_BIAS);
    } else {
      *position = TV_CHAIN_PARAMETERS + links->parameter_count;
      links->parameters[links->parameter_count++] = value;
    }
  }
}

// A draft has too few inputs for the parameters, which inference does not need.
static tv_value *add_quantized_chain(tv_edit *edit, const chain *found, tv_draft *draft) {
  quantized_links links = {0};
  for (int index = 0; index < found->count; index++) {
    list_quantized_link(&found->members[index], index, &links);
  }
  draft->op = "QuantizedConvChain";
  draft->attributes[SHARED_ATTRIBUTES] = (tv_attribute)TV_SET_INTS(
      "positions", links.positions[0], (int64_t)found->count * TV_QUANTIZED_ROLE_COUNT);
  draft->attributes[SHARED_ATTRIBUTES + 1] =
      (tv_attribute){.name = "sums",
                     .type = TV_ATTRIBUTE_FLOATS,
                     .count = found->count * (int64_t)(sizeof(tv_quantized_sum) / sizeof(float)),
                     .numbers = (const float *)links.sums};
  tv_value *result = tv_edit_add(edit, draft);
  if (result == NULL ||
      !tv_edit_check(
          edit, tv_node_resize_inputs(result->producer, TV_CHAIN_PARAMETERS + links.parameter_count, 0))) {
    return NULL;
  }
  for (int index = 0; index < links.parameter_count; index++) {
    tv_node_set_input(result->producer, TV_CHAIN_PARAMETERS + index, links.parameters[index]);
  }
  return result;
}

static tv_status fuse(const chain *found) {
  const member *last = &found->members[found->count - 1];
  const tv_node *mean = is_bytes(found->data) ? NULL : find_mean(last->node);
  int64_t integers[TV_CHAIN_MAX_LINKS * TV_CHAIN_LINK_INTEGERS];
  float numbers[TV_CHAIN_MAX_LINKS * TV_CHAIN_LINK_NUMBERS];
  tv_draft draft = {
      .op = "ConvChain",
      .inputs = {found->data, found->gate, found->shortcut == TV_NO_SHORTCUT ? last->product.residual : NULL},
      .attributes = {TV_SET_INTS("links", integers, (int64_t)found->count * TV_CHAIN_LINK_INTEGERS),
                     {.name = "numbers",
                      .type = TV_ATTRIBUTE_FLOATS,
                      .count = (int64_t)found->count * TV_CHAIN_LINK_NUMBERS,
                      .numbers = numbers},
                     TV_SET_INT("shortcut", found->shortcut)},
      .like = found->members[0].node,
      .output_count = mean != NULL ? 2 : 1};
  if (found->count == 1 && mean == NULL && found->gate == NULL && !is_widened(last)) {
    return TV_OK;
  }
  for (ptrdiff_t index = 0; index < found->count; index++) {
    const member *each = &found->members[index];
    tv_chain_link_write(&each->link, integers + index * TV_CHAIN_LINK_INTEGERS,
                        numbers + index * TV_CHAIN_LINK_NUMBERS);
    draft.inputs[TV_CHAIN_WEIGHTS + 2 * index] = each->product.weights;
    draft.inputs[TV_CHAIN_WEIGHTS + 2 * index + 1] = each->product.bias;
  }
  tv_edit edit = tv_edit_begin(last->node);
  tv_value *result =
      is_bytes(found->data) ? add_quantized_chain(&edit, found, &draft) : tv_edit_add(&edit, &draft);
  if (result != NULL) {
    tv_edit_check(&edit, settle_precision(found, result->producer));
  }
  tv_edit_replace_root(&edit, result);
  if (result != NULL && mean != NULL) {
    tv_value *averages = result->producer->outputs[TV_CHAIN_MEAN];
    const bool flat = tv_value_shape(mean->outputs[0])->rank == 2;
    tv_edit_replace(&edit, mean->outputs[0], flat ? TV_ADD(&edit, "Flatten", {averages}) : averages);
  }
  return tv_edit_finish(&edit);
}

tv_status tv_fuse_conv_chains(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    chain found = {.count = 1, .shortcut = TV_NO_SHORTCUT};
    if (read_member(node, &found.members[0]) &&
        (found.members[0].link.kind != TV_CHAIN_LINK_MAX_POOL || is_widened(&found.members[0]))) {
      found.data = tv_node_input(node, 0);
      extend(&found);
      find_gate(&found);
      TV_TRY(fuse(&found));
    }
  }
  return TV_OK;
}
