#include "cpu/convert.h"

#include "cpu/micro/formula.h"
#include "tensor/walk.h"

#define HALVES (TV_ONLY(TV_FLOAT16) | TV_ONLY(TV_BFLOAT16))

static void widen_row(void *context, int64_t count, void *const *data, const int64_t *strides) {
  (void)strides;
  tv_micro_get()->formula->load(&(tv_source_block){*(tv_dtype *)context, data[1], 1, 0, count, 1}, data[0]);
}

static void narrow_row(void *context, int64_t count, void *const *data, const int64_t *strides) {
  (void)strides;
  tv_micro_get()->formula->store(data[1], count, *(tv_dtype *)context, data[0]);
}

void tv_cpu_copy(const tv_tensor *source, const tv_tensor *target, tv_team *team) {
  const bool widens = target->dtype == TV_FLOAT32 && tv_dtypes_have(HALVES, source->dtype);
  const bool narrows = source->dtype == TV_FLOAT32 && tv_dtypes_have(HALVES, target->dtype);
  if (widens || narrows) {
    tv_walk walk;
    tv_walk_init(&walk, (const tv_tensor *[]){target, source}, 2);
    if (walk.strides[0][walk.rank - 1] == 1 && walk.strides[1][walk.rank - 1] == 1) {
      tv_dtype half = widens ? source->dtype : target->dtype;
      tv_walk_run(&walk, (void *[]){target->data, source->data}, team, 1, widens ? widen_row : narrow_row,
                  &half);
      return;
    }
  }
  tv_tensor_copy(source, target, team);
}
