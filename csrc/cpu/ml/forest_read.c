// Reads the two ways in which ONNX lists trees, and checks them.
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "base/map.h"
#include "base/memory.h"
#include "cpu/ml/forest.h"
#include "cpu/ml/predictor.h"
#include "ops/ml.h"
#include "tensor/strings.h"

// By TreeEnsemble's numbers.
static const struct {
  const char *name;
  uint32_t test;
} modes[] = {
    {"BRANCH_LEQ", TV_BELOW | TV_EQUAL},
    {"BRANCH_LT", TV_BELOW},
    {"BRANCH_GTE", TV_ABOVE | TV_EQUAL},
    {"BRANCH_GT", TV_ABOVE},
    {"BRANCH_EQ", TV_EQUAL},
    {"BRANCH_NEQ", TV_BELOW | TV_ABOVE | TV_UNORDERED},
    {"BRANCH_MEMBER", TV_MEMBERSHIP},
};

#define MODE_COUNT ((int64_t)TV_COUNT_OF(modes))

typedef struct reader {
  const tv_prepare *prepare;
  tv_forest *forest;
  int64_t targets;
  tv_region region;  // For what is needed only while reading.
  tv_map ids;
  int64_t count;  // Of the nodes that are listed.
  int64_t *features;
  int64_t *missing_passes;
  int64_t *branches[2];
  double *thresholds;
} reader;

static tv_status integers(reader *r, const char *name, int64_t count, int64_t **out_items) {
  return tv_predictor_numbers(r->prepare, name, count, false, TV_INT64, &r->region, (void *)out_items);
}

static tv_status reals(reader *r, const char *name, int64_t count, double **out_items) {
  return tv_predictor_numbers(r->prepare, name, count, false, TV_FLOAT64, &r->region, (void *)out_items);
}

static int64_t length_of(const reader *r, const char *name) {
  return tv_ml_count(tv_ml_list(r->prepare->node, name));
}

static tv_status check_index(const char *what, int64_t index, int64_t count) {
  if (index < 0 || index >= count) {
    return tv_fail(TV_MODEL_ERROR, "%s %" PRId64 " is out of range: there are %" PRId64, what, index, count);
  }
  return TV_OK;
}

// Every node starts as a leaf.
static tv_status begin(reader *r, const char *thresholds, int64_t more_nodes, int64_t trees,
                       int64_t entries) {
  tv_forest *forest = r->forest;
  tv_region *region = r->prepare->region;
  TV_TRY(integers(r, "nodes_featureids", r->count, &r->features));
  TV_TRY(integers(r, "nodes_falsenodeids", r->count, &r->branches[0]));
  TV_TRY(integers(r, "nodes_truenodeids", r->count, &r->branches[1]));
  TV_TRY(reals(r, thresholds, r->count, &r->thresholds));
  TV_TRY(tv_predictor_numbers(r->prepare, "nodes_missing_value_tracks_true", r->count, true, TV_INT64,
                              &r->region, (void *)&r->missing_passes));
  forest->node_count = r->count + more_nodes;
  TV_TRY(check_index("node", forest->node_count, INT32_MAX));
  forest->nodes = TV_REGION_NEW(region, tv_tree_node, forest->node_count);
  forest->roots = TV_REGION_NEW(region, int32_t, trees);
  forest->starts = TV_REGION_NEW(region, int64_t, forest->node_count + 2);
  forest->entries = TV_REGION_NEW(region, tv_tree_entry, entries);
  if (!forest->nodes || !forest->roots || !forest->starts || !forest->entries) {
    return tv_out_of_memory();
  }
  for (int32_t index = 0; index < forest->node_count; index++) {
    forest->nodes[index] = (tv_tree_node){.next = {index, index}};
  }
  return TV_OK;
}

static tv_status set_test(reader *r, int64_t index, int64_t mode) {
  tv_tree_node *node = &r->forest->nodes[index];
  TV_TRY(check_index("feature", r->features[index], INT32_MAX));
  node->threshold = r->thresholds[index];
  node->feature = (int32_t)r->features[index];
  node->test = modes[mode].test | (r->missing_passes[index] ? TV_UNORDERED : 0);
  r->forest->features = tv_max(r->forest->features, node->feature + 1);
  return TV_OK;
}

static tv_status find_node(const reader *r, int64_t tree, int64_t id, int32_t *out_index) {
  const tv_tree_node *node = tv_map_get(&r->ids, (int64_t[]){tree, id}, 2 * sizeof id);
  if (!node) {
    return tv_fail(TV_MODEL_ERROR, "tree %" PRId64 " has no node %" PRId64, tree, id);
  }
  *out_index = (int32_t)(node - r->forest->nodes);
  return TV_OK;
}

// A tree's root is the first of its nodes in the list.
static tv_status index_nodes(reader *r, const int64_t *trees) {
  int64_t *ids = NULL;
  TV_TRY(integers(r, "nodes_nodeids", r->count, &ids));
  for (int64_t index = 0; index < r->count; index++) {
    int64_t *key = tv_region_copy(&r->region, (int64_t[]){trees[index], ids[index]}, 2, sizeof *key);
    if (!key) {
      return tv_out_of_memory();
    }
    if (tv_map_get(&r->ids, key, 2 * sizeof *key)) {
      return tv_fail(TV_MODEL_ERROR, "tree %" PRId64 " has node %" PRId64 " twice", key[0], key[1]);
    }
    TV_TRY(tv_map_put(&r->ids, key, 2 * sizeof *key, &r->forest->nodes[index]));
    if (!tv_map_get(&r->ids, key, sizeof *key)) {
      TV_TRY(tv_map_put(&r->ids, key, sizeof *key, key));
      r->forest->roots[r->forest->tree_count++] = (int32_t)index;
    }
  }
  return TV_OK;
}

static tv_status link_named_node(reader *r, int64_t index, int64_t tree, const char *name) {
  if (strcmp(name, "LEAF") == 0) {
    return TV_OK;
  }
  for (int64_t mode = 0; modes[mode].test != TV_MEMBERSHIP; mode++) {
    if (strcmp(name, modes[mode].name) == 0) {
      TV_TRY(find_node(r, tree, r->branches[0][index], &r->forest->nodes[index].next[0]));
      TV_TRY(find_node(r, tree, r->branches[1][index], &r->forest->nodes[index].next[1]));
      return set_test(r, index, mode);
    }
  }
  return tv_fail(TV_MODEL_ERROR, "nodes_modes holds '%.40s', which is no comparison and not 'LEAF'", name);
}

// Sorts the weights by their nodes, by counting.
static tv_status attach_weights(reader *r, const char *kind, int64_t count) {
  int64_t *trees = NULL;
  int64_t *owners = NULL;
  int64_t *targets = NULL;
  double *weights = NULL;
  int64_t *starts = r->forest->starts;
  TV_TRY(integers(r, tv_phrase_format("%s_treeids", kind).text, count, &trees));
  TV_TRY(integers(r, tv_phrase_format("%s_nodeids", kind).text, count, &owners));
  TV_TRY(integers(r, tv_phrase_format("%s_ids", kind).text, count, &targets));
  TV_TRY(reals(r, tv_phrase_format("%s_weights", kind).text, count, &weights));
  for (int64_t index = 0; index < count; index++) {
    int32_t owner = 0;
    TV_TRY(check_index(kind, targets[index], r->targets));
    TV_TRY(find_node(r, trees[index], owners[index], &owner));
    owners[index] = owner;
    starts[owner + 2]++;
  }
  for (int64_t node = 0; node < r->count; node++) {
    starts[node + 2] += starts[node + 1];
  }
  for (int64_t index = 0; index < count; index++) {
    r->forest->entries[starts[owners[index] + 1]++] = (tv_tree_entry){targets[index], weights[index]};
  }
  return TV_OK;
}

// TreeEnsembleClassifier and TreeEnsembleRegressor: leaves are nodes, and a node is named by two numbers.
static tv_status read_named(reader *r) {
  const char *kind = tv_op_attribute(r->prepare->node->op, "class_ids") ? "class" : "target";
  const int64_t weights = length_of(r, tv_phrase_format("%s_ids", kind).text);
  const tv_attribute *names = tv_node_attribute(r->prepare->node, "nodes_modes");
  int64_t *trees = NULL;
  TV_TRY(begin(r, "nodes_values", 0, r->count, weights));
  TV_TRY(integers(r, "nodes_treeids", r->count, &trees));
  TV_TRY(index_nodes(r, trees));
  for (int64_t index = 0; index < r->count; index++) {
    TV_TRY(link_named_node(r, index, trees[index], tv_string_bytes(names->strings[index])));
  }
  return attach_weights(r, kind, weights);
}

static tv_status link_numbered_nodes(reader *r, int64_t leaves) {
  static const char *const names[] = {"nodes_falseleafs", "nodes_trueleafs"};
  for (int side = 0; side < 2; side++) {
    int64_t *to_leaf = NULL;
    TV_TRY(integers(r, names[side], r->count, &to_leaf));
    for (int64_t index = 0; index < r->count; index++) {
      const int64_t next = r->branches[side][index];
      TV_TRY(to_leaf[index] ? check_index("leaf", next, leaves) : check_index("node", next, r->count));
      r->forest->nodes[index].next[side] = (int32_t)(next + (to_leaf[index] ? r->count : 0));
    }
  }
  return TV_OK;
}

// The sets of members follow each other, each ended by a NaN.
static tv_status read_numbered_tests(reader *r, int64_t member_count) {
  tv_forest *forest = r->forest;
  int64_t *numbers = NULL;
  double *members = NULL;
  TV_TRY(integers(r, "nodes_modes", r->count, &numbers));
  TV_TRY(reals(r, "membership_values", member_count, &members));
  int64_t next = 0;
  for (int64_t index = 0; index < r->count; index++) {
    TV_TRY(check_index("mode", numbers[index], MODE_COUNT));
    TV_TRY(set_test(r, index, numbers[index]));
    forest->starts[index + 1] = forest->starts[index];
    if (forest->nodes[index].test & TV_MEMBERSHIP) {
      TV_TRY(check_index("membership value", next, member_count));
      for (; next < member_count && !isnan(members[next]); next++) {
        forest->entries[forest->starts[index + 1]++].value = members[next];
      }
      next++;
    }
  }
  return TV_OK;
}

// TreeEnsemble: leaves have a list of their own, and come here after the nodes.
static tv_status read_numbered(reader *r) {
  tv_forest *forest = r->forest;
  const tv_ints roots = tv_node_ints(r->prepare->node, "tree_roots");
  const tv_ints targets = tv_node_ints(r->prepare->node, "leaf_targetids");
  const int64_t member_count = length_of(r, "membership_values");
  double *weights = NULL;
  TV_TRY(begin(r, "nodes_splits", targets.count, roots.count, targets.count + member_count));
  TV_TRY(link_numbered_nodes(r, targets.count));
  TV_TRY(read_numbered_tests(r, member_count));
  TV_TRY(reals(r, "leaf_weights", targets.count, &weights));
  for (int64_t leaf = 0; leaf < targets.count; leaf++) {
    int64_t *start = &forest->starts[r->count + leaf];
    TV_TRY(check_index("target", targets.items[leaf], r->targets));
    forest->entries[start[0]] = (tv_tree_entry){targets.items[leaf], weights[leaf]};
    start[1] = start[0] + 1;
  }
  for (int64_t tree = 0; tree < roots.count; tree++) {
    TV_TRY(check_index("node", roots.items[tree], r->count));
    forest->roots[forest->tree_count++] = (int32_t)roots.items[tree];
  }
  return TV_OK;
}

// Takes away the nodes that nothing leads to, until none are left. What remains is on a cycle.
static tv_status refuse_cycles(reader *r) {
  const tv_forest *forest = r->forest;
  int64_t *parents = TV_REGION_NEW(&r->region, int64_t, forest->node_count);
  int32_t *queue = TV_REGION_NEW(&r->region, int32_t, forest->node_count);
  if (!parents || !queue) {
    return tv_out_of_memory();
  }
  for (const tv_tree_node *node = forest->nodes; node < forest->nodes + forest->node_count; node++) {
    parents[node->next[0]] += node->test != 0;
    parents[node->next[1]] += node->test != 0;
  }
  int64_t queued = 0;
  for (int32_t index = 0; index < forest->node_count; index++) {
    if (parents[index] == 0) {
      queue[queued++] = index;
    }
  }
  for (int64_t place = 0; place < queued; place++) {
    const tv_tree_node *node = &forest->nodes[queue[place]];
    for (int side = 0; side < 2 && node->test != 0; side++) {
      if (--parents[node->next[side]] == 0) {
        queue[queued++] = node->next[side];
      }
    }
  }
  return queued == forest->node_count ? TV_OK : tv_fail(TV_MODEL_ERROR, "a tree's branches form a cycle");
}

tv_status tv_forest_read(const tv_prepare *prepare, int64_t targets, tv_forest *out_forest) {
  *out_forest = (tv_forest){.features = 1};  // A leaf reads the first.
  reader r = {.prepare = prepare, .forest = out_forest, .targets = targets};
  r.count = length_of(&r, "nodes_modes");
  tv_status status = tv_node_attribute(prepare->node, "tree_roots") ? read_numbered(&r) : read_named(&r);
  if (status == TV_OK) {
    status = refuse_cycles(&r);
  }
  tv_map_free(&r.ids);
  tv_region_free(&r.region);
  return status;
}
