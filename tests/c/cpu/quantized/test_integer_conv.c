// Convolutions of bytes on every kernel that the processor runs, against plain loops.
#include "../micro_check.h"
#include "base/memory.h"
#include "cpu/quantized/integer_depthwise.h"

enum { RANK = 3, RESULT_ZERO_POINT = 100, RESULT_SCALE = 256 };

typedef struct problem {
  int rank;
  int64_t groups;
  int64_t inputs;  // both of one group
  int64_t outputs;
  tv_window_axis axes[RANK];  // without their outputs
  int zero_point;
  bool x_is_signed;
  bool w_is_unsigned;
  bool asymmetric;
  bool by_planes;
  bool to_bytes;
} problem;

typedef struct operands {
  tv_tensor x;
  tv_tensor w;
  const uint8_t *zero_points;
  const int32_t *bias;
} operands;

static int pick(int low, int high) {
  return low + (int)((check_random() + 1) / 2 * (float)(high - low + 1));
}

// Exactly so many, where a sanitizer sees any access beyond them.
static uint8_t *random_bytes(int64_t count) {
  uint8_t *bytes = malloc((size_t)count);
  for (int64_t i = 0; i < count; i++) {
    bytes[i] = (uint8_t)pick(0, UINT8_MAX);
  }
  return bytes;
}

static void *allocate_aligned(size_t bytes) {
  void *memory = NULL;
  CHECK(posix_memalign(&memory, TV_ALIGNMENT, bytes + 1) == 0);
  return memory;
}

static int value_of(uint8_t byte, bool is_signed) {
  return is_signed ? (int8_t)byte : byte;
}

static int32_t expected_sum(const problem *p, const operands *given, int64_t pixel, int64_t column) {
  const int64_t taps = tv_dims_product(given->w.dims, 2, given->w.rank);
  const int w_zero_point = value_of(given->zero_points[column], !p->w_is_unsigned);
  int32_t sum = given->bias[column];
  for (int64_t tap = 0; tap < taps; tap++) {
    int64_t offset = 0;
    bool is_inside = true;
    for (int64_t axis = p->rank - 1, outputs = pixel, rest = tap; axis >= 0; axis--) {
      const tv_window_axis *a = &p->axes[axis];
      const int64_t position =
          outputs % a->output * a->stride + rest % a->kernel * a->dilation - a->pad_begin;
      is_inside &= position >= 0 && position < a->input;
      offset += position * given->x.strides[2 + axis];
      outputs /= a->output;
      rest /= a->kernel;
    }
    for (int64_t input = 0; is_inside && input < p->inputs; input++) {
      const int64_t channel = column / p->outputs * p->inputs + input;
      const uint8_t x = ((const uint8_t *)given->x.data)[offset + channel * given->x.strides[1]];
      const uint8_t w = ((const uint8_t *)given->w.data)[(column * p->inputs + input) * taps + tap];
      sum += (value_of(x, p->x_is_signed) - p->zero_point) * (value_of(w, !p->w_is_unsigned) - w_zero_point);
    }
  }
  return sum;
}

// Returns it packed, once that has turned out to be a whole copy.
static void *pack_filter(const tv_integer_conv *conv, const tv_tensor *w) {
  const tv_int8_filter *filter = &conv->filter;
  void *packed = allocate_aligned(
      (size_t)(conv->depthwise ? tv_integer_depthwise_bytes(filter) : tv_int8_filter_bytes(filter)));
  uint8_t *restored = random_bytes(tv_tensor_count(w));
  (conv->depthwise ? tv_integer_depthwise_pack : tv_int8_filter_pack)(filter, w->data,
                                                                      (tv_span){0, conv->panels}, packed);
  (conv->depthwise ? tv_integer_depthwise_unpack : tv_int8_filter_unpack)(filter, packed, restored);
  CHECK(memcmp(restored, w->data, (size_t)tv_tensor_count(w)) == 0);
  free(restored);
  return packed;
}

static void check_results(const problem *p, const operands *given, int64_t pixels) {
  const int64_t columns = p->groups * p->outputs;
  const float one = 1;
  const tv_gemm_quantization quantization = {.a_zero_point = p->zero_point,
                                             .a_scale = 1,
                                             .b_zero_points = given->zero_points,
                                             .b_zero_point_stride = 1,
                                             .b_is_unsigned = p->w_is_unsigned,
                                             .b_scales = &one,
                                             .c_zero_point = RESULT_ZERO_POINT,
                                             .c_scale = RESULT_SCALE};
  tv_gemm gemm = {
      .c = {.dtype = p->to_bytes ? TV_UINT8 : TV_INT32}, .bias = given->bias, .quantization = &quantization};
  tv_region region = {0};
  tv_integer_conv conv = tv_integer_conv_describe(&given->x, &given->w, p->groups);
  conv.window.rank = p->rank;
  memcpy(conv.window.axes, p->axes, sizeof p->axes);
  CHECK(tv_integer_conv_settle(&conv, &gemm, &region) == TV_OK);
  void *packed = pack_filter(&conv, &given->w);
  void *y = random_bytes(pixels * columns * tv_real_size(gemm.c.dtype));
  gemm.a.data = given->x.data;
  gemm.b.data = packed;
  gemm.c.data = y;
  gemm.scratch = allocate_aligned(conv.scratch_bytes);
  tv_integer_conv_run(&conv, &gemm);
  for (int64_t i = 0; i < pixels * columns; i++) {
    const int32_t sum = expected_sum(p, given, i / columns, i % columns);
    if (p->to_bytes) {
      CHECK_EQUAL(((uint8_t *)y)[i],
                  fmin(fmax(rint((double)sum / RESULT_SCALE) + RESULT_ZERO_POINT, 0), UINT8_MAX));
    } else {
      CHECK_EQUAL(((int32_t *)y)[i], sum);
    }
  }
  free(gemm.scratch);
  free(y);
  free(packed);
  tv_region_free(&region);
}

static void check_convolution(problem p) {
  const int64_t columns = p.groups * p.outputs;
  int64_t x_dims[2 + RANK] = {1, p.groups * p.inputs};
  int64_t w_dims[2 + RANK] = {columns, p.inputs};
  int64_t pixels = 1;
  for (int axis = 0; axis < p.rank; axis++) {
    tv_window_axis *a = &p.axes[axis];
    const int64_t extent = tv_integer_conv_span(a, 1);
    a->input = x_dims[2 + axis] = tv_max(a->input, extent - a->pad_begin - a->pad_end);
    a->output = (a->input + a->pad_begin + a->pad_end - extent) / a->stride + 1;
    w_dims[2 + axis] = a->kernel;
    pixels *= a->output;
  }
  const tv_window_axis *last = &p.axes[p.rank - 1];
  check_context("rank %d, %d groups of %d to %d, lines of %d under %d taps, stride %d, dilation %d", p.rank,
                (int)p.groups, (int)p.inputs, (int)p.outputs, (int)last->input, (int)last->kernel,
                (int)last->stride, (int)last->dilation);
  uint8_t *zero_points = random_bytes(columns);
  int32_t *bias = malloc((size_t)columns * sizeof *bias);
  for (int64_t column = 0; column < columns; column++) {
    zero_points[column] = p.asymmetric ? zero_points[column] : p.w_is_unsigned ? 0x80 : 0;
    bias[column] = pick(-9000, 9000);
  }
  operands given = {.zero_points = zero_points, .bias = bias};
  CHECK(tv_tensor_init(&given.x, p.x_is_signed ? TV_INT8 : TV_UINT8, 2 + p.rank, x_dims) == TV_OK);
  CHECK(tv_tensor_init(&given.w, p.w_is_unsigned ? TV_UINT8 : TV_INT8, 2 + p.rank, w_dims) == TV_OK);
  if (!p.by_planes) {
    tv_tensor_set_order(&given.x, tv_order_channels_last(given.x.rank));
  }
  given.x.data = random_bytes(tv_tensor_count(&given.x));
  given.w.data = random_bytes(tv_tensor_count(&given.w));
  check_results(&p, &given, pixels);
  free(given.w.data);
  free(given.x.data);
  free(bias);
  free(zero_points);
}

static problem any_window(int rank) {
  problem p = {.rank = rank,
               .groups = 1,
               .inputs = 1,
               .outputs = 1,
               .zero_point = 9,
               .x_is_signed = pick(0, 3) == 0,
               .w_is_unsigned = pick(0, 3) == 0,
               .asymmetric = pick(0, 3) == 0,
               .to_bytes = pick(0, 1)};
  for (int axis = 0; axis < rank; axis++) {
    p.axes[axis] = (tv_window_axis){.input = pick(1, axis + 1 == rank ? 60 / rank : 6),
                                    .kernel = pick(1, 9 - 2 * rank),
                                    .stride = pick(0, 7) == 0 ? 5 : pick(1, 2),
                                    .dilation = pick(0, 3) == 0 ? pick(2, 7) : 1,
                                    .pad_begin = pick(0, 3),
                                    .pad_end = pick(0, 3)};
  }
  return p;
}

// The usual windows have loops of their own.
static problem square_window(int64_t kernel, int64_t stride, int64_t width) {
  problem p = {.rank = 2, .groups = 1, .inputs = 1, .outputs = 1, .to_bytes = true};
  p.axes[0] = p.axes[1] = (tv_window_axis){pick(1, 7), 0, kernel, stride, 1, kernel / 2, kernel / 2};
  p.axes[1].input = width;
  return p;
}

static void test_depthwise_convolutions_under_any_window(void) {
  for (int index = 0; index < 90; index++) {
    problem p = any_window(1 + index % RANK);
    p.groups = p.rank < RANK ? 2 + index * 3 / 2 : pick(2, 40);
    check_convolution(p);
  }
}

static void test_depthwise_convolutions_under_the_usual_windows(void) {
  for (int index = 0; index < 48; index++) {
    problem p = square_window(3 + index % 2 * 2, 1 + index / 2 % 2, index < 40 ? 1 + index / 2 : 2 * index);
    p.groups = 8 * pick(1, 18) - (index % 5 == 0);
    check_convolution(p);
  }
}

static void test_depthwise_convolutions_of_single_pixels(void) {
  for (int index = 0; index < 24; index++) {
    problem p = any_window(1 + index % RANK);
    for (int axis = 0; axis < p.rank; axis++) {
      p.axes[axis] = (tv_window_axis){p.axes[axis].input, 0, 1, 1 + index / 2 % 2, 1, 0, index % 7 == 0};
    }
    p.groups = pick(64, 150);
    check_convolution(p);
  }
}

static void test_convolutions_to_few_channels(void) {
  for (int index = 0; index < 60; index++) {
    problem p = any_window(1 + index % 2);
    p.inputs = index % 3 == 0 ? pick(1, 40) : 16 * pick(1, 3);
    p.outputs = 1 + index / 2;
    check_convolution(p);
  }
}

static void test_first_convolutions_read_planes(void) {
  for (int index = 0; index < 16; index++) {
    problem p = square_window(1 + index % 4 * 2, 1 + index / 4 % 2, pick(10, 70));
    p.inputs = index < 12 ? 3 : index - 11;
    p.outputs = 8 * pick(1, 3);
    p.by_planes = true;
    p.x_is_signed = index % 3 == 0;
    check_convolution(p);
  }
}

static void test_groups(void) {
  for (int index = 0; index < 24; index++) {
    problem p = any_window(1 + index % RANK);
    p.groups = pick(2, 4);
    p.inputs = pick(1, 9);
    p.outputs = pick(1, 20);
    check_convolution(p);
  }
}

// The kernels that subtract 128 from each byte see zeros where that is the zero point.
static void test_padding_that_is_multiplied_as_zeros_may_be_left_out(void) {
  for (int index = 0; index < 48; index++) {
    problem p = any_window(2 + (index % 4 == 0));
    p.zero_point = (index % 2 == 0 ? 0 : 128) - (p.x_is_signed ? 128 : 0);
    p.groups = 1 + (index % 5 == 0);
    p.inputs = pick(1, 9);
    p.outputs = index % 3 == 0 ? 70 : pick(1, 20);
    check_convolution(p);
  }
}

static void run_tests(void) {
  RUN(test_depthwise_convolutions_under_any_window);
  RUN(test_depthwise_convolutions_under_the_usual_windows);
  RUN(test_depthwise_convolutions_of_single_pixels);
  RUN(test_convolutions_to_few_channels);
  RUN(test_first_convolutions_read_planes);
  RUN(test_groups);
  RUN(test_padding_that_is_multiplied_as_zeros_may_be_left_out);
}

int main(void) {
  return check_every_table(run_tests);
}
