// Three things stay on the host whatever the devices support: what follows from shapes and constants alone,
// which a plan mostly settles; what the host has to read, such as a target shape or the indices that it
// checks; and islands between host nodes that would take longer to copy than to compute.
#include "plan/placement.h"

#include <math.h>

#include "passes/rewrite/query.h"

// A device is taken to compute this many operations in the time that it takes to copy an element to it.
#define OPERATIONS_PER_COPY 16
// And this many in the time that it takes to launch a kernel and wait for its result.
#define OPERATIONS_PER_WAIT 1e5
// What a size that is not known yet is taken to be.
#define ORDINARY_SIZE 32

typedef struct notes {
  bool follows_from_shapes;
  bool read_by_host;
  int island;  // The id of another node of its island, or its own.
  // For the node that stands for an island.
  double work;
  double border;
  bool touches_host_arithmetic;
} notes;

static bool is_arithmetic(const tv_node *node, const notes *all) {
  return !all[node->id].follows_from_shapes && !all[node->id].read_by_host && !tv_node_is_view(node) &&
         !tv_node_has_subgraphs(node);
}

static bool follows_from_shapes(const tv_node *node, const notes *all) {
  for (int input = 0; input < node->input_count + node->capture_count; input++) {
    const tv_value *value = node->inputs[input].value;
    const bool shape_only =
        input < node->input_count && (tv_op_input(node->op, input)->flags & TV_SHAPE_ONLY);
    if (value != NULL && !shape_only &&
        (value->is_input || (value->producer != NULL && !all[value->producer->id].follows_from_shapes))) {
      return false;
    }
  }
  return !(node->op->flags & TV_OP_RANDOM);
}

static bool is_read_by_host(const tv_use *use) {
  const tv_node *user = use->node;
  const int input = (int)(use - user->inputs);
  const tv_kernel *kernel = user->device != NULL ? user->device->find_kernel(user->device, user) : NULL;
  return input < user->input_count && ((tv_op_input(user->op, input)->flags & TV_SHAPING) ||
                                       (kernel != NULL && tv_kernel_reads_on_host(kernel, input)));
}

// Either a user must read a result on the host, or the results are integers that only such nodes use.
static bool serves_host(const tv_node *node, const notes *all) {
  bool only_indices = true;
  for (int output = 0; output < node->output_count; output++) {
    const tv_value *value = node->outputs[output];
    for (const tv_use *use = value != NULL ? value->uses : NULL; use != NULL; use = use->next) {
      if (is_read_by_host(use)) {
        return true;
      }
      only_indices &= all[use->node->id].read_by_host;
    }
    only_indices &= value == NULL || (value->output_count == 0 && !tv_dtype_is_float(tv_value_dtype(value)));
  }
  return only_indices;
}

static tv_status keep_on_host(tv_node *node, const char *reason) {
  node->device = NULL;
  node->fallback = reason;
  return reason != NULL ? TV_OK : tv_out_of_memory();
}

static tv_status choose_device(tv_node *node, const tv_devices *devices) {
  const tv_value *first = tv_node_input(node, 0);
  tv_phrase refusers = {0};
  node->device = NULL;
  for (int index = 0; index < devices->count && node->device == NULL; index++) {
    const tv_backend *backend = devices->items[index].backend;
    if (backend->find_kernel(backend, node) != NULL) {
      node->device = backend;
    } else {
      refusers = tv_phrase_format("%s%s%s", refusers.text, index > 0 ? " or " : "", backend->name);
    }
  }
  if (refusers.text[0] == '\0') {
    return TV_OK;
  }
  node->fallback = tv_region_format(&node->graph->region, "no %s kernel takes this %s%s%s", refusers.text,
                                    node->op->name, first != NULL ? " on " : "",
                                    first != NULL ? tv_dtype_name(tv_value_dtype(first)) : "");
  return node->fallback != NULL ? TV_OK : tv_out_of_memory();
}

// A partition is, and so is what has been sent to the host.
static bool is_settled(const tv_node *node) {
  return node->device != NULL ? tv_node_has_subgraphs(node) : node->fallback != NULL;
}

static tv_status choose_devices(tv_graph *graph, const tv_devices *devices, notes *all) {
  TV_FOR_EACH_NODE (node, graph) {
    all[node->id].follows_from_shapes = follows_from_shapes(node, all);
  }
  for (tv_node *node = graph->last; node != NULL; node = node->previous) {
    all[node->id].read_by_host = serves_host(node, all);
    if (is_settled(node)) {
      continue;
    }
    if ((all[node->id].follows_from_shapes && !node->sealed) || all[node->id].read_by_host) {
      TV_TRY(keep_on_host(node, "arithmetic on shapes and indices stays on the host"));
    } else {
      TV_TRY(choose_device(node, devices));
    }
  }
  return TV_OK;
}

static double estimate_elements(const tv_value *value) {
  double count = 1;
  for (int axis = 0; value != NULL && axis < tv_value_shape(value)->rank; axis++) {
    const tv_dim size = tv_value_shape(value)->dims[axis];
    count *= tv_dim_is_known(size) ? (double)size.value : ORDINARY_SIZE;
  }
  return count;
}

// Operands of M * K and K * N elements and a result of M * N make M * K * N multiplications, which is the
// root of the three counts' product. That is near enough for convolutions and attention too.
static double estimate_work(const tv_node *node) {
  const double first = estimate_elements(tv_node_input(node, 0));
  const double result = estimate_elements(tv_node_output(node, 0));
  if (tv_node_is_view(node) || (node->op->flags & TV_OP_ELEMENTWISE)) {
    return tv_node_is_view(node) ? 0 : result;
  }
  const bool multiplies =
      tv_node_input(node, 1) != NULL && tv_value_shape(tv_node_input(node, 1))->rank >= 2 &&
      tv_dtype_is_float(tv_value_dtype(tv_node_input(node, 1))) && !tv_node_is(node, "Concat");
  return multiplies ? 2 * sqrt(first * result * estimate_elements(tv_node_input(node, 1)))
                    : fmax(first, result);
}

static notes *island_of(const tv_node *node, notes *all) {
  int id = node->id;
  while (all[id].island != id) {
    id = all[id].island = all[all[id].island].island;
  }
  return &all[id];
}

static bool has_own_memory(const tv_node *node) {
  return node != NULL && node->device != NULL && node->device->memory != NULL;
}

static void join_islands(const tv_graph *graph, notes *all) {
  TV_FOR_EACH_NODE (node, graph) {
    all[node->id].island = node->id;
    for (int input = 0; has_own_memory(node) && input < node->input_count; input++) {
      const tv_node *producer = tv_node_predecessor(node, (size_t)input);
      if (producer != NULL && producer->device == node->device) {
        island_of(node, all)->island = island_of(producer, all)->island;
      }
    }
  }
}

static void note_crossing(const tv_node *inside, const tv_node *outside, const tv_value *value, notes *all) {
  if (has_own_memory(inside) && (outside == NULL || outside->device != inside->device)) {
    notes *island = island_of(inside, all);
    island->border += estimate_elements(value);
    island->touches_host_arithmetic |= outside != NULL && is_arithmetic(outside, all);
  }
}

static tv_status return_small_islands(tv_graph *graph, notes *all) {
  join_islands(graph, all);
  TV_FOR_EACH_NODE (node, graph) {
    island_of(node, all)->work += estimate_work(node);
    for (int input = 0; input < node->input_count + node->capture_count; input++) {
      const tv_value *value = node->inputs[input].value;
      if (value != NULL && tv_value_constant(value) == NULL) {
        note_crossing(node, value->producer, value, all);
        note_crossing(value->producer, node, value, all);
      }
    }
  }
  TV_FOR_EACH_NODE (node, graph) {
    const notes *island = island_of(node, all);
    if (has_own_memory(node) && !node->sealed && island->touches_host_arithmetic &&
        island->work < OPERATIONS_PER_COPY * island->border + OPERATIONS_PER_WAIT) {
      TV_TRY(keep_on_host(
          node, tv_region_format(&graph->region, "too little work to pay for the copies to %s and back",
                                 node->device->name)));
    }
  }
  return TV_OK;
}

static tv_status refuse_fallbacks(const tv_graph *graph, const notes *all) {
  TV_FOR_EACH_NODE (node, graph) {
    if (node->fallback != NULL && (is_arithmetic(node, all) || node->device != NULL)) {
      return tv_node_context(node, tv_fail(TV_DEVICE_ERROR, "%s, and the context is strict", node->fallback));
    }
  }
  return TV_OK;
}

tv_status tv_place_nodes(tv_graph *graph, const tv_devices *devices) {
  notes *all = tv_allocate((size_t)graph->node_count, sizeof *all);
  tv_status status = all != NULL ? choose_devices(graph, devices, all) : tv_out_of_memory();
  if (status == TV_OK) {
    status = devices->strict ? refuse_fallbacks(graph, all) : return_small_islands(graph, all);
  }
  tv_free(all);
  return status;
}

void tv_place_precision(tv_graph *graph, const tv_devices *devices) {
  TV_FOR_EACH_NODE (node, graph) {
    for (int index = 0; index < devices->count && node->precision == TV_UNDEFINED; index++) {
      if (devices->items[index].fp16 && devices->items[index].backend == node->device) {
        node->precision = TV_FLOAT16;
      }
    }
  }
}

static tv_status add_reason(tv_node *node, const char *reason) {
  node->reason =
      node->reason != NULL ? tv_region_format(&node->graph->region, "%s; %s", reason, node->reason) : reason;
  return node->reason != NULL ? TV_OK : tv_out_of_memory();
}

tv_status tv_place_explain(tv_graph *graph, const tv_devices *devices) {
  TV_FOR_EACH_NODE (node, graph) {
    const tv_value *result = tv_node_output(node, 0);
    if (devices->cpu_fp16 && node->device == NULL && node->precision == TV_UNDEFINED && result != NULL &&
        tv_value_dtype(result) == TV_FLOAT32) {
      TV_TRY(
          add_reason(node, "the CPU kernels do no arithmetic in float16, so fp16=True would gain nothing"));
    }
    TV_TRY(node->fallback != NULL ? add_reason(node, node->fallback) : TV_OK);
    TV_TRY(devices->absent != NULL ? add_reason(node, devices->absent) : TV_OK);
  }
  return TV_OK;
}

void tv_devices_retain(const tv_devices *devices) {
  for (int index = 0; index < devices->count; index++) {
    tv_delegate_retain(devices->items[index].delegate);
  }
}

void tv_devices_release(const tv_devices *devices) {
  for (int index = 0; index < devices->count; index++) {
    tv_delegate_release(devices->items[index].delegate);
  }
}
