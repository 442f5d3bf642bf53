#include "cpu/common/convert.h"

#include "cpu/micro/convert.h"
#include "tensor/walk.h"

static void convert_row(void *context, int64_t count, void *const *data, const int64_t *strides) {
  (void)strides;
  (*(tv_converter *)context)(count, data[1], data[0]);
}

void tv_cpu_copy(const tv_tensor *source, const tv_tensor *target, tv_team *team) {
  tv_converter converter = tv_micro_get()->convert->find(source->dtype, target->dtype);
  if (converter) {
    tv_walk walk;
    tv_walk_init(&walk, (const tv_tensor *[]){target, source}, 2);
    if (walk.strides[0][walk.rank - 1] == 1 && walk.strides[1][walk.rank - 1] == 1) {
      tv_walk_run(&walk, (void *[]){target->data, source->data}, team, 1, convert_row, (void *)&converter);
      return;
    }
  }
  tv_tensor_copy(source, target, team);
}

void tv_cpu_convert(int64_t count, tv_dtype from, const void *source, tv_dtype to, void *target) {
  tv_converter converter = tv_micro_get()->convert->find(from, to);
  if (converter) {
    converter(count, source, target);
  } else {
    tv_dtype_convert(count, from, source, 1, to, target, 1);
  }
}
