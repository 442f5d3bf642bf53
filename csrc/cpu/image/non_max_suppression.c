// NonMaxSuppression. Each class of each image is one task.
#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/ranking.h"

enum { BOXES, SCORES, MOST_BOXES, OVERLAP_LIMIT, SCORE_LIMIT };

// Testing and sorting one box, in simple operations.
#define COST 16

typedef struct box {
  float low[2];
  float high[2];
  float area;
} box;

typedef struct suppression {
  const tv_call *call;
  int64_t box_count;
  int64_t most;
  float overlap_limit;
  const float *score_limit;
  bool centered;
  int64_t *picks;  // For each task: how many, and then room for `most` indices.
} suppression;

static float smaller(float a, float b) {
  return a < b ? a : b;
}

static float larger(float a, float b) {
  return a > b ? a : b;
}

static box read_box(const float *numbers, bool centered) {
  box result;
  for (int axis = 0; axis < 2; axis++) {
    const float a = numbers[axis];
    const float b = numbers[axis + 2];
    result.low[axis] = centered ? a - b / 2 : smaller(a, b);
    result.high[axis] = centered ? a + b / 2 : larger(a, b);
  }
  result.area = (result.high[0] - result.low[0]) * (result.high[1] - result.low[1]);
  return result;
}

static bool overlaps_any(const box *candidate, const box *kept, int64_t count, float limit) {
  for (const box *other = kept; other < kept + count; other++) {
    const float height =
        smaller(candidate->high[0], other->high[0]) - larger(candidate->low[0], other->low[0]);
    const float width =
        smaller(candidate->high[1], other->high[1]) - larger(candidate->low[1], other->low[1]);
    const float shared = height * width;
    // One branch for all three tests, since only their conjunction is predictable.
    if ((int)(height > 0) & (int)(width > 0) &
        (int)(shared / (candidate->area + other->area - shared) > limit)) {
      return true;
    }
  }
  return false;
}

static void suppress_classes(void *context, int64_t begin, int64_t end, int worker) {
  const suppression *job = context;
  const tv_tensor *all_scores = job->call->inputs[SCORES];
  tv_ranked *candidates = tv_call_worker_scratch(job->call, worker);
  box *kept = (box *)(candidates + 2 * job->box_count);
  tv_pace pace = {.team = job->call->team};
  for (int64_t task = begin; task < end; task++) {
    const float *scores = (const float *)all_scores->data + task * job->box_count;
    const float *boxes =
        (const float *)job->call->inputs[BOXES]->data + task / all_scores->dims[1] * job->box_count * 4;
    int64_t count = 0;
    for (int64_t index = 0; index < job->box_count && !tv_pace_stops(&pace, 1); index++) {
      if (!job->score_limit || scores[index] > *job->score_limit) {
        candidates[count++] = (tv_ranked){~tv_float_key(scores[index]), index};
      }
    }
    tv_ranking_sort(candidates, candidates + count, count, &pace);
    int64_t *picks = job->picks + task * (job->most + 1);
    int64_t picked = 0;
    for (int64_t place = 0; place < count && picked < job->most && !tv_pace_stops(&pace, COST + picked);
         place++) {
      kept[picked] = read_box(boxes + candidates[place].index * 4, job->centered);
      if (!overlaps_any(&kept[picked], kept, picked, job->overlap_limit)) {
        picks[++picked] = candidates[place].index;
      }
    }
    picks[0] = picked;
  }
}

static tv_status resize_suppression(tv_resize *resize) {
  const tv_tensor *scores = resize->inputs[SCORES];
  resize->scratch_bytes = 2 * (size_t)tv_tensor_count(scores) * sizeof(int64_t);
  resize->worker_scratch_bytes = (size_t)scores->dims[2] * (2 * sizeof(tv_ranked) + sizeof(box));
  return TV_OK;
}

static const void *optional_scalar(const tv_call *call, int input) {
  const tv_tensor *tensor = tv_call_input(call, input);
  return tensor && tv_tensor_count(tensor) > 0 ? tensor->data : NULL;
}

static tv_status run_suppression(const tv_call *call) {
  const tv_tensor *scores = call->inputs[SCORES];
  const int64_t *most = optional_scalar(call, MOST_BOXES);
  const float *overlap_limit = optional_scalar(call, OVERLAP_LIMIT);
  suppression job = {.call = call,
                     .box_count = scores->dims[2],
                     .most = most ? tv_clamp(*most, 0, scores->dims[2]) : 0,
                     .overlap_limit = overlap_limit ? *overlap_limit : 0,
                     .score_limit = optional_scalar(call, SCORE_LIMIT),
                     .centered = tv_node_int(call->node, "center_point_box") != 0,
                     .picks = call->scratch};
  if (!(job.overlap_limit >= 0 && job.overlap_limit <= 1)) {
    return tv_fail(TV_RUN_ERROR, "iou_threshold is %g, but must be from 0 to 1", (double)job.overlap_limit);
  }
  const int64_t tasks = job.most > 0 ? scores->dims[0] * scores->dims[1] : 0;
  tv_parallel_range(call->team, tasks, COST * job.box_count + 1, suppress_classes, &job);
  TV_TRY(tv_team_outcome(call->team));
  int64_t total = 0;
  for (int64_t task = 0; task < tasks; task++) {
    total += job.picks[task * (job.most + 1)];
  }
  TV_TRY(tv_call_allocate(call, 0, 2, (const int64_t[]){total, 3}));
  int64_t *triple = call->outputs[0]->data;
  tv_pace pace = {.team = call->team};
  for (int64_t task = 0; task < tasks; task++) {
    const int64_t *picks = job.picks + task * (job.most + 1);
    for (int64_t place = 1; place <= picks[0] && !tv_pace_stops(&pace, COST); place++, triple += 3) {
      triple[0] = task / scores->dims[1];
      triple[1] = task % scores->dims[1];
      triple[2] = picks[place];
    }
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "NonMaxSuppression", .resize = resize_suppression, .run = run_suppression},
};

TV_DEFINE_KERNELS(non_max_suppression, kernels);
