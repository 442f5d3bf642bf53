// The placement is greedy. Blocks go in one by one, each into the tightest gap between those of its rivals
// (the blocks alive with it) that are already there. Largest first is usually within a few percent of the
// live peak. Where it is not, two other orders get their turn, and the best of the three stays.
//
// Rivals are found in one sweep over time. Their number is what could make this quadratic, so the sweep
// follows only so many blocks at once: past that, the smallest gets memory of its own and is nobody's rival.
#include "plan/arena.h"

#include <stdlib.h>

#include "base/array.h"
#include "base/checked.h"

#define MAX_FOLLOWED 128
// No machine has this much, and sums of blocks below it cannot overflow.
#define MAX_ARENA_BYTES ((size_t)1 << 60)
// An arena within a sixteenth of the live peak is not worth another try.
#define GOOD_ENOUGH_SHIFT 4

typedef struct rival {
  int block;
  int next;  // In the same block's list, or -1.
} rival;

typedef struct candidate {
  double priority;
  int block;
} candidate;

typedef struct span {
  size_t begin;
  size_t end;
} span;

typedef struct placer {
  tv_block *blocks;
  int count;
  TV_ARRAY(rival) rivals;
  int *first_rival;
  bool *apart;
  size_t *offsets;  // Of the current try; SIZE_MAX until placed.
  candidate *order;
  span *taken;
} placer;

static tv_status add_rival(placer *work, int block, int other) {
  TV_TRY(TV_ARRAY_PUSH(&work->rivals, (rival){other, work->first_rival[block]}));
  work->first_rival[block] = (int)work->rivals.count - 1;
  return TV_OK;
}

static tv_status find_rivals(placer *work) {
  int followed[MAX_FOLLOWED + 1];
  int followed_count = 0;
  for (int block = 0; block < work->count; block++) {
    work->first_rival[block] = -1;
    if (work->blocks[block].bytes == 0) {
      continue;
    }
    int alive = 0;
    for (int index = 0; index < followed_count; index++) {
      if (work->blocks[followed[index]].last >= work->blocks[block].first) {
        followed[alive++] = followed[index];
      }
    }
    followed[alive] = block;
    followed_count = alive + 1;
    if (followed_count > MAX_FOLLOWED) {
      int smallest = alive;
      for (int index = 0; index < alive; index++) {
        smallest =
            work->blocks[followed[index]].bytes < work->blocks[followed[smallest]].bytes ? index : smallest;
      }
      work->apart[followed[smallest]] = true;
      followed[smallest] = followed[--followed_count];
    }
    for (int index = 0; index < followed_count && !work->apart[block]; index++) {
      if (followed[index] != block) {
        TV_TRY(add_rival(work, block, followed[index]));
        TV_TRY(add_rival(work, followed[index], block));
      }
    }
  }
  return TV_OK;
}

static tv_status measure_live_peak(const tv_block *blocks, int count, size_t *out_bytes) {
  int end = 0;
  size_t total = 0;
  for (int block = 0; block < count; block++) {
    end = (int)tv_max(end, blocks[block].last);
    total += blocks[block].bytes;
    if (blocks[block].bytes > MAX_ARENA_BYTES || total > MAX_ARENA_BYTES) {
      return tv_fail(TV_LIMIT_ERROR, "these shapes need more working memory than any machine has");
    }
  }
  int64_t *changes = tv_allocate((size_t)end + 2, sizeof *changes);
  if (!changes) {
    return tv_out_of_memory();
  }
  for (int block = 0; block < count; block++) {
    changes[blocks[block].first] += (int64_t)blocks[block].bytes;
    changes[blocks[block].last + 1] -= (int64_t)blocks[block].bytes;
  }
  int64_t live = 0;
  int64_t peak = 0;
  for (int moment = 0; moment <= end; moment++) {
    live += changes[moment];
    peak = tv_max(peak, live);
  }
  tv_free(changes);
  *out_bytes = (size_t)peak;
  return TV_OK;
}

static int compare_spans(const void *left, const void *right) {
  const span *a = left;
  const span *b = right;
  return (a->begin > b->begin) - (a->begin < b->begin);
}

static size_t tightest_gap(const placer *work, int block) {
  size_t count = 0;
  for (int link = work->first_rival[block]; link >= 0; link = work->rivals.items[link].next) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): without rivals there are no links
    int other = work->rivals.items[link].block;
    if (work->offsets[other] != SIZE_MAX) {
      work->taken[count++] = (span){work->offsets[other], work->offsets[other] + work->blocks[other].bytes};
    }
  }
  qsort(work->taken, count, sizeof(span), compare_spans);
  size_t cursor = 0;
  size_t best = SIZE_MAX;
  size_t best_room = SIZE_MAX;
  for (size_t index = 0; index < count; index++) {
    span next = work->taken[index];
    if (next.begin >= cursor + work->blocks[block].bytes && next.begin - cursor < best_room) {
      best = cursor;
      best_room = next.begin - cursor;
    }
    cursor = next.end > cursor ? next.end : cursor;
  }
  return best == SIZE_MAX ? cursor : best;
}

static double by_size(const tv_block *block) {
  return (double)block->bytes;
}

static double by_area(const tv_block *block) {
  return (double)block->bytes * (block->last - block->first + 1);
}

static double by_birth(const tv_block *block) {
  return -block->first;
}

static int compare_candidates(const void *left, const void *right) {
  const candidate *a = left;
  const candidate *b = right;
  return a->priority != b->priority ? (a->priority < b->priority) - (a->priority > b->priority)
                                    : a->block - b->block;
}

// Fills `offsets`, and returns the arena's size.
static size_t try_order(const placer *work, double (*priority)(const tv_block *)) {
  size_t count = 0;
  for (int block = 0; block < work->count; block++) {
    work->offsets[block] = work->blocks[block].bytes ? SIZE_MAX : 0;
    if (work->blocks[block].bytes && !work->apart[block]) {
      work->order[count++] = (candidate){priority(&work->blocks[block]), block};
    }
  }
  qsort(work->order, count, sizeof(candidate), compare_candidates);
  size_t size = 0;
  for (size_t index = 0; index < count; index++) {
    int block = work->order[index].block;
    work->offsets[block] = tightest_gap(work, block);
    size = (size_t)tv_max((int64_t)size, (int64_t)(work->offsets[block] + work->blocks[block].bytes));
  }
  for (int block = 0; block < work->count; block++) {
    if (work->apart[block]) {
      work->offsets[block] = size;
      size += work->blocks[block].bytes;
    }
  }
  return size;
}

static tv_status place(placer *work, tv_arena_size *size) {
  static double (*const priorities[])(const tv_block *) = {by_size, by_area, by_birth};
  if (!work->first_rival || !work->apart || !work->offsets || !work->order || !work->taken) {
    return tv_out_of_memory();
  }
  TV_TRY(measure_live_peak(work->blocks, work->count, &size->live_bytes));
  TV_TRY(find_rivals(work));
  size_t good_enough = size->live_bytes + (size->live_bytes >> GOOD_ENOUGH_SHIFT);
  size->bytes = SIZE_MAX;
  for (size_t attempt = 0; attempt < TV_COUNT_OF(priorities) && size->bytes > good_enough; attempt++) {
    size_t bytes = try_order(work, priorities[attempt]);
    if (bytes < size->bytes) {
      size->bytes = bytes;
      for (int block = 0; block < work->count; block++) {
        work->blocks[block].offset = work->offsets[block];
      }
    }
  }
  return TV_OK;
}

tv_status tv_arena_place(tv_block *blocks, int count, tv_arena_size *out_size) {
  tv_region region = {0};
  placer work = {.blocks = blocks,
                 .count = count,
                 .first_rival = TV_REGION_NEW(&region, int, count),
                 .apart = TV_REGION_NEW(&region, bool, count),
                 .offsets = TV_REGION_NEW(&region, size_t, count),
                 .order = TV_REGION_NEW(&region, candidate, count),
                 .taken = TV_REGION_NEW(&region, span, count)};
  tv_status status = place(&work, out_size);
  tv_free(work.rivals.items);
  tv_region_free(&region);
  return status;
}
