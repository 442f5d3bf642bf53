// A list whose items know their positions. Every operation takes time in the logarithm of its length.
//
// Items carry marks, which are bits that the owner chooses, and the list finds the first item with a mark. An
// item without TV_RANKED_COUNTS keeps its place among the others, but has no position of its own.
#pragma once

#include <stdint.h>

#define TV_RANKED_COUNTS 1U

// Zero-initialise it, give it a priority that is as good as random, and then read only `marks`.
typedef struct tv_ranked_item {
  struct tv_ranked_item *parent;
  struct tv_ranked_item *children[2];
  uint64_t priority;
  unsigned marks;
  unsigned subtree_marks;
  int subtree_count;
} tv_ranked_item;

// Zero-initialise it. It does not own its items.
typedef struct tv_ranked_list {
  tv_ranked_item *root;
} tv_ranked_list;

// A `before` of NULL appends.
void tv_ranked_insert(tv_ranked_list *list, tv_ranked_item *item, tv_ranked_item *before);
void tv_ranked_remove(tv_ranked_list *list, tv_ranked_item *item);
// Takes away the marks in `clear`, and then adds those in `set`.
void tv_ranked_mark(tv_ranked_item *item, unsigned clear, unsigned set);

int tv_ranked_count(const tv_ranked_list *list);
int tv_ranked_position(const tv_ranked_item *item);
// These two return NULL if there is no such item.
tv_ranked_item *tv_ranked_at(const tv_ranked_list *list, int position);
// The first item with any of the marks that comes after `after`, or anywhere if that is NULL.
tv_ranked_item *tv_ranked_find(const tv_ranked_list *list, const tv_ranked_item *after, unsigned marks);
