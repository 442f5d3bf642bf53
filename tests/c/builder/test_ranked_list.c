// The list agrees with a plain array after any sequence of changes.
#include <string.h>

#include "../check.h"
#include "base/map.h"
#include "builder/ranked_list.h"

enum { ITEMS = 64, ROUNDS = 4000, OTHER_MARK = 2 };

static void check_against(const tv_ranked_list *list, tv_ranked_item *const *order, int length) {
  int position = 0;
  const tv_ranked_item *marked = NULL;
  for (int index = 0; index < length; index++) {
    if (order[index]->marks & TV_RANKED_COUNTS) {
      CHECK(tv_ranked_position(order[index]) == position && tv_ranked_at(list, position) == order[index]);
      position++;
    }
    if (order[index]->marks & OTHER_MARK) {
      CHECK(tv_ranked_find(list, marked, OTHER_MARK) == order[index]);
      marked = order[index];
    }
  }
  CHECK(tv_ranked_count(list) == position && tv_ranked_at(list, position) == NULL);
  CHECK(tv_ranked_find(list, marked, OTHER_MARK) == NULL);
}

static void test_random_changes(void) {
  tv_ranked_item items[ITEMS] = {0};
  tv_ranked_item *order[ITEMS + 1] = {0};
  tv_ranked_list list = {0};
  int length = 0;
  for (uint64_t round = 0; round < ROUNDS; round++) {
    uint64_t chance = tv_hash(0, &round, sizeof round);
    tv_ranked_item *item = &items[chance % ITEMS];
    int place = 0;
    while (place < length && order[place] != item) {
      place++;
    }
    if (place == length) {
      place = (int)((chance >> 8) % (uint64_t)(length + 1));
      item->priority = chance;
      tv_ranked_insert(&list, item, order[place]);
      memmove((void *)&order[place + 1], (void *)&order[place], (size_t)(length++ - place) * sizeof(void *));
      order[place] = item;
    } else if ((chance >> 16) % 3 == 0) {
      tv_ranked_remove(&list, item);
      memmove((void *)&order[place], (void *)&order[place + 1], (size_t)(length-- - place) * sizeof(void *));
    } else {
      tv_ranked_mark(item, ~0U, (unsigned)(chance >> 24) % 4);
    }
    check_against(&list, order, length);
  }
}

int main(void) {
  RUN(test_random_changes);
  return check_report();
}
