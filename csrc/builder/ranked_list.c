// A treap: a binary tree in the list's order, which is also a heap by priority and therefore balanced.
#include "builder/ranked_list.h"

#include <stdbool.h>
#include <stddef.h>

enum { EARLIER, LATER };

static int count_of(const tv_ranked_item *subtree) {
  return subtree != NULL ? subtree->subtree_count : 0;
}

static unsigned marks_of(const tv_ranked_item *subtree) {
  return subtree != NULL ? subtree->subtree_marks : 0;
}

static int own_count(const tv_ranked_item *item) {
  return (item->marks & TV_RANKED_COUNTS) != 0;
}

static int side_of(const tv_ranked_item *item) {
  return item->parent->children[LATER] == item;
}

// Returns whether the summary changed.
static bool summarize(tv_ranked_item *item) {
  int count = count_of(item->children[EARLIER]) + own_count(item) + count_of(item->children[LATER]);
  unsigned marks = marks_of(item->children[EARLIER]) | item->marks | marks_of(item->children[LATER]);
  bool changed = count != item->subtree_count || marks != item->subtree_marks;
  item->subtree_count = count;
  item->subtree_marks = marks;
  return changed;
}

static void summarize_upwards(tv_ranked_item *item) {
  while (item != NULL && summarize(item)) {
    item = item->parent;
  }
}

// Hangs `subtree`, which may be NULL, where `item` hangs.
static void take_place(tv_ranked_list *list, const tv_ranked_item *item, tv_ranked_item *subtree) {
  *(item->parent != NULL ? &item->parent->children[side_of(item)] : &list->root) = subtree;
  if (subtree != NULL) {
    subtree->parent = item->parent;
  }
}

static void attach(tv_ranked_item *parent, int side, tv_ranked_item *subtree) {
  parent->children[side] = subtree;
  if (subtree != NULL) {
    subtree->parent = parent;
  }
}

static void rotate_up(tv_ranked_list *list, tv_ranked_item *item) {
  tv_ranked_item *parent = item->parent;
  int side = side_of(item);
  take_place(list, parent, item);
  attach(parent, side, item->children[!side]);
  attach(item, !side, parent);
  summarize(parent);
  summarize(item);
}

void tv_ranked_insert(tv_ranked_list *list, tv_ranked_item *item, tv_ranked_item *before) {
  *item = (tv_ranked_item){.parent = before, .priority = item->priority, .marks = item->marks};
  tv_ranked_item **place = before != NULL ? &before->children[EARLIER] : &list->root;
  for (; *place != NULL; place = &(*place)->children[LATER]) {
    item->parent = *place;
  }
  *place = item;
  summarize_upwards(item);
  while (item->parent != NULL && item->parent->priority < item->priority) {
    rotate_up(list, item);
  }
}

void tv_ranked_remove(tv_ranked_list *list, tv_ranked_item *item) {
  tv_ranked_item **children = item->children;
  while (children[EARLIER] != NULL && children[LATER] != NULL) {
    rotate_up(list, children[children[LATER]->priority > children[EARLIER]->priority]);
  }
  take_place(list, item, children[children[LATER] != NULL]);
  summarize_upwards(item->parent);
}

void tv_ranked_mark(tv_ranked_item *item, unsigned clear, unsigned set) {
  item->marks = (item->marks & ~clear) | set;
  summarize_upwards(item);
}

int tv_ranked_count(const tv_ranked_list *list) {
  return count_of(list->root);
}

int tv_ranked_position(const tv_ranked_item *item) {
  int position = count_of(item->children[EARLIER]);
  for (; item->parent != NULL; item = item->parent) {
    position += side_of(item) == LATER ? item->parent->subtree_count - item->subtree_count : 0;
  }
  return position;
}

tv_ranked_item *tv_ranked_at(const tv_ranked_list *list, int position) {
  tv_ranked_item *item = list->root;
  while (item != NULL) {
    int earlier = count_of(item->children[EARLIER]);
    if (position == earlier && own_count(item)) {
      break;
    }
    int side = position >= earlier;
    position -= side == LATER ? earlier + own_count(item) : 0;
    item = item->children[side];
  }
  return item;
}

static tv_ranked_item *first_within(tv_ranked_item *item, unsigned marks) {
  while (marks_of(item) & marks) {
    bool has_earlier = marks_of(item->children[EARLIER]) & marks;
    if (!has_earlier && (item->marks & marks)) {
      return item;
    }
    item = item->children[!has_earlier];
  }
  return NULL;
}

tv_ranked_item *tv_ranked_find(const tv_ranked_list *list, const tv_ranked_item *after, unsigned marks) {
  tv_ranked_item *found = first_within(after != NULL ? after->children[LATER] : list->root, marks);
  for (; found == NULL && after != NULL && after->parent != NULL; after = after->parent) {
    tv_ranked_item *parent = after->parent;
    if (side_of(after) == EARLIER) {
      found = parent->marks & marks ? parent : first_within(parent->children[LATER], marks);
    }
  }
  return found;
}
