#include "../micro_check.h"
#include "base/memory.h"
#include "cpu/conv/clip.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/winograd.h"
#include "cpu/gemm/split_k.h"
#include "passes/precision/int8.h"
#include "tensor/encoded_constant.h"

// A window along one axis. The padding is the same at both ends.
typedef struct window {
  int input;
  int kernel;
  int stride;
  int dilation;
  int pad;
} window;

typedef struct conv_case {
  int images;
  window windows[3];  // zeros stand for an axis of one
  int groups;
  int inputs;
  int outputs;
  bool planar;
  bool transposed;
  bool winograd;
  tv_activation_kind activation;
  bool residual;
  bool int8;  // It rounds windows if it is planar, and otherwise pixels.
} conv_case;

static tv_pool *pool;

static tv_conv describe(const conv_case *c) {
  tv_conv conv = {.channels = {.groups = c->groups, .inputs = c->inputs, .outputs = c->outputs, .phases = 1}};
  int64_t x_stride = c->planar ? 1 : c->groups * c->inputs;
  int64_t y_stride = (int64_t)c->groups * c->outputs;
  int64_t taps = 1;
  for (int axis = TV_CONV_WIDTH; axis > 0; axis--) {
    const window w = c->windows[axis - 1].input > 0 ? c->windows[axis - 1] : (window){1, 1, 1, 1, 0};
    const int extent = (w.kernel - 1) * w.dilation + 1;
    const int output = c->transposed ? (w.input - 1) * w.stride + extent - 2 * w.pad
                                     : (w.input + 2 * w.pad - extent) / w.stride + 1;
    conv.axes[axis] =
        (tv_conv_axis){w.input, output, w.kernel, w.stride, w.dilation, w.pad, x_stride, y_stride, taps};
    x_stride *= w.input;
    y_stride *= output;
    taps *= w.kernel;
  }
  conv.x_channel_stride = c->planar ? x_stride : 1;
  x_stride *= c->planar ? c->groups * c->inputs : 1;
  conv.axes[TV_CONV_BATCH] = (tv_conv_axis){c->images, c->images, 1, 1, 1, 0, x_stride, y_stride, 0};
  conv.channels.w_group_stride = taps * c->inputs * c->outputs;
  conv.channels.w_input_stride = c->transposed ? taps * c->outputs : taps;
  conv.channels.w_output_stride = c->transposed ? taps : taps * c->inputs;
  return conv;
}

// The offset of the input that an output pixel reads through a tap, or -1.
static int64_t find_input(const tv_conv *conv, bool transposed, int64_t pixel, int64_t tap) {
  int64_t offset = 0;
  for (int index = TV_CONV_AXES - 1; index >= 0; index--) {
    const tv_conv_axis *a = &conv->axes[index];
    const int64_t reach = tap % a->kernel * a->dilation - a->pad;
    const int64_t scaled =
        transposed ? pixel % a->output - reach : (pixel % a->output * a->stride + reach) * a->stride;
    if (scaled < 0 || scaled % a->stride != 0 || scaled / a->stride >= a->input) {
      return -1;
    }
    offset += scaled / a->stride * a->x_stride;
    pixel /= a->output;
    tap /= a->kernel;
  }
  return offset;
}

static void check_values(const conv_case *c, const tv_conv *conv, const float *w,
                         const tv_conv_operands *operands) {
  const tv_conv_channels *channels = &conv->channels;
  const int64_t taps = tv_min(channels->w_input_stride, channels->w_output_stride);
  const int64_t width = channels->groups * channels->outputs;
  for (int64_t index = 0; index < tv_conv_pixels(conv) * width; index++) {
    const int64_t group = index % width / c->outputs;
    const float *filter =
        w + group * channels->w_group_stride + index % c->outputs * channels->w_output_stride;
    double sum =
        operands->bias[index % width] + (c->residual ? ((const float *)operands->residual)[index] : 0);
    for (int64_t tap = 0; tap < taps; tap++) {
      const int64_t offset = find_input(conv, c->transposed, index / width, tap);
      for (int64_t i = 0; i < c->inputs && offset >= 0; i++) {
        sum +=
            (double)((const float *)operands->x)[offset + (group * c->inputs + i) * conv->x_channel_stride] *
            filter[tap + i * channels->w_input_stride];
      }
    }
    CHECK_NEAR(((const float *)operands->y)[index], tv_epilogue_apply(operands->epilogue, sum),
               (c->int8 ? 2e-4 : 1e-5) * sqrt((double)(taps * c->inputs)));
  }
}

static void run_with_guard(const tv_convolver *convolver, const float *w, tv_conv_operands operands) {
  const tv_convolver direct = tv_winograd_direct_packing(convolver);
  float *packed = random_floats(direct.packed_bytes / (int64_t)sizeof(float));
  tv_winograd_survey *survey = tv_allocate(1, (size_t)tv_winograd_survey_bytes(&direct.filter));
  tv_conv_filter_pack(micro, &direct.filter, w, packed);
  tv_winograd_survey_filter(&direct.filter, false, w, survey);
  CHECK(survey->suits);
  operands.direct_packed = packed;
  operands.importance = survey->importance;
  tv_convolver_run(convolver, &operands);
  tv_free(survey);
  free(packed);
}

// Also leaves the rounded values in `w`.
static tv_constant *round_weights(const conv_case *c, const tv_conv_channels *channels, float *w) {
  const int64_t length = c->planar ? channels->w_output_stride : c->inputs;
  const tv_encoding encoding = {TV_INT8, tv_int8_block(length), length,
                                c->planar ? 1 : channels->w_input_stride};
  tv_tensor floats;
  tv_constant *exact = NULL;
  tv_constant *rounded = NULL;
  CHECK(tv_tensor_init(&floats, TV_FLOAT32, 1, (int64_t[]){c->groups * channels->w_group_stride}) == TV_OK);
  CHECK(tv_tensor_allocate(&floats, NULL) == TV_OK);
  memcpy(floats.data, w, tv_tensor_bytes(&floats));
  CHECK(tv_constant_create(&floats, 0, &exact) == TV_OK);
  CHECK(tv_constant_encode(exact, encoding, (tv_rounder){tv_tensor_copy, NULL}, &rounded) == TV_OK);
  tv_constant_release(exact);
  tv_tensor_release(&floats);
  CHECK(tv_constant_load(rounded, &floats) == TV_OK);
  memcpy(w, floats.data, tv_tensor_bytes(&floats));
  tv_tensor_release(&floats);
  return rounded;
}

// Returns the name of the last part's method.
static const char *convolve(const conv_case *c, tv_conv whole, const float *w, const tv_constant *rounded,
                            tv_conv_operands operands) {
  tv_weights *store = NULL;
  CHECK(tv_weights_create(false, &store) == TV_OK);
  whole.encoding = c->int8 ? rounded->encoding : whole.encoding;
  tv_region region = {0};
  tv_conv *parts = &whole;
  int64_t count = 1;
  CHECK(!c->transposed || tv_conv_split_transposed(&whole, &region, &parts, &count) == TV_OK);
  tv_convolver convolver = {.name = ""};
  for (int64_t part = 0; part < count; part++) {
    tv_convolver_init(&convolver, micro, &parts[part], c->winograd);
    float *packed = random_floats(convolver.packed_bytes / (int64_t)sizeof(float));
    operands.packed = packed;
    if (c->int8) {
      CHECK(tv_conv_pack_constant(store, rounded, &convolver, &operands.packed) == TV_OK);
    } else {
      tv_conv_filter_pack(micro, &convolver.filter, w, packed);
    }
    operands.scratch_stride = (size_t)tv_round_up(convolver.scratch_bytes, TV_ALIGNMENT);
    operands.scratch = tv_allocate_aligned(operands.scratch_stride * (size_t)tv_team_size(operands.team));
    if (convolver.filter.method == TV_CONV_WINOGRAD) {
      run_with_guard(&convolver, w, operands);
    } else {
      tv_convolver_run(&convolver, &operands);
    }
    tv_free(operands.scratch);
    free(packed);
  }
  tv_region_free(&region);
  tv_weights_release(store);
  return convolver.name;
}

// Checks the values, and that threads change no bit. Returns the method's name.
static const char *check_conv(conv_case c) {
  const window *last = &c.windows[2];
  check_context("%d x %d -> %d, line %d, kernel %d, stride %d, dilation %d, pad %d", c.groups, c.inputs,
                c.outputs, last->input, last->kernel, last->stride, last->dilation, last->pad);
  const tv_conv conv = describe(&c);
  const int64_t count = c.images * conv.axes[TV_CONV_BATCH].y_stride;
  float *arrays[] = {random_floats(c.images * conv.axes[TV_CONV_BATCH].x_stride),
                     random_floats(c.groups * conv.channels.w_group_stride),
                     random_floats((int64_t)c.groups * c.outputs),
                     random_floats(count),
                     random_floats(count),
                     random_floats(count)};
  if (c.winograd) {
    // A third of the first image is empty, so that some tiles are guarded.
    memset(arrays[0], 0, (size_t)(conv.axes[TV_CONV_BATCH].x_stride / 3) * sizeof(float));
  }
  // Bytes hold these exactly.
  for (int64_t i = 0; c.int8 && i < c.images * conv.axes[TV_CONV_BATCH].x_stride; i++) {
    arrays[0][i] = roundf(arrays[0][i]);
  }
  tv_constant *rounded = c.int8 ? round_weights(&c, &conv.channels, arrays[1]) : NULL;
  tv_conv_operands operands = {.x = arrays[0],
                               .bias = arrays[2],
                               .residual = c.residual ? arrays[3] : NULL,
                               .y = arrays[4],
                               .epilogue = &(tv_epilogue){{c.activation, 0.25F, 0.5F}, 1, 0}};
  const char *name = convolve(&c, conv, arrays[1], rounded, operands);
  check_values(&c, &conv, arrays[1], &operands);

  tv_team team = {0};
  const tv_thread_settings saved = tv_team_enter(&team, pool);
  operands.team = &team;
  operands.y = arrays[5];
  convolve(&c, conv, arrays[1], rounded, operands);
  tv_constant_release(rounded);
  tv_team_leave(&team, saved);
  CHECK(memcmp(arrays[4], arrays[5], (size_t)count * sizeof(float)) == 0);
  for (size_t i = 0; i < TV_COUNT_OF(arrays); i++) {
    free(arrays[i]);
  }
  return name;
}

static int pick(int low, int high) {
  return low + (int)((check_random() + 1) / 2 * (float)(high - low + 1));
}

static conv_case pick_case(bool transposed) {
  conv_case c = {.images = pick(1, 2),
                 .groups = pick(0, 2) == 0 ? pick(2, 3) : 1,
                 .inputs = pick(1, 5),
                 .outputs = pick(1, 20),
                 .planar = pick(0, 2) == 0,
                 .transposed = transposed,
                 .activation = (tv_activation_kind)pick(0, TV_ACTIVATION_COUNT - 1),
                 .residual = pick(0, 1)};
  const int first_axis = pick(0, 2);
  for (int axis = first_axis; axis < 3; axis++) {
    window w = {pick(1, 3 + 3 * first_axis), pick(1, 3 + first_axis), pick(1, 2 + first_axis),
                pick(0, 2) == 0 ? pick(2, 4) : 1, pick(0, 3)};
    const int extent = (w.kernel - 1) * w.dilation + 1;
    w.pad = transposed ? (int)tv_min(w.pad, ((w.input - 1) * w.stride + extent - 1) / 2)
                       : (int)tv_max(w.pad, (extent - w.input + 1) / 2);
    c.windows[axis] = w;
  }
  return c;
}

static void test_direct_convolution_of_any_geometry(void) {
  for (int i = 0; i < 150; i++) {
    check_conv(pick_case(false));
  }
}

static void test_transposed_convolution_of_any_geometry(void) {
  for (int i = 0; i < 150; i++) {
    check_conv(pick_case(true));
  }
}

static void test_int8_convolution_of_any_geometry(void) {
  for (int i = 0; i < 120; i++) {
    conv_case c = pick_case(i % 3 == 0);
    c.int8 = true;
    c.planar &= !c.transposed && c.windows[2].kernel > 1;  // With one tap, a window is a pixel.
    c.inputs += i % 4 == 1 ? 70 : 1;
    CHECK(strstr(check_conv(c), "int8") != NULL);
  }
  check_conv((conv_case){1, {{0}, {4, 3, 1, 1, 1}, {3, 3, 1, 1, 1}}, 1, 270, 70, .int8 = true});
  check_conv((conv_case){2, {{0}, {0}, {1500, 1, 1, 1, 0}}, 1, 20, 3, .residual = true, .int8 = true});
}

static void test_depthwise_convolution_of_any_geometry(void) {
  for (int i = 0; i < 60; i++) {
    conv_case c = pick_case(i % 2);
    c.groups = pick(2, 35);
    c.inputs = c.outputs = 1;
    c.planar = false;
    check_conv(c);
  }
}

static void test_narrow_groups_of_any_geometry(void) {
  for (int outputs = 2; outputs <= micro->width; outputs *= 2) {
    for (int inputs = 1; inputs <= tv_min(outputs, micro->width / 2); inputs++) {
      conv_case c = pick_case(false);
      c.groups = micro->width / outputs + pick(1, 4) + (inputs == 2 ? 200 / outputs : 0);
      c.inputs = inputs;
      c.outputs = outputs;
      c.planar = false;
      CHECK_TEXT(check_conv(c), "narrow groups");
      const window line = {pick(1, 30), 3, pick(1, 2), 1, 1};
      check_conv((conv_case){1, {{0}, {3, 3, 1, 1, 1}, line}, c.groups, inputs, outputs, .residual = true});
      c = (conv_case){
          1, {{0}, {4, 3, 2, 1, 1}, {5, 4, 2, 1, 1}}, c.groups, inputs, outputs, .transposed = true};
      check_conv(c);
    }
  }
}

static void test_depthwise_tiles_at_every_edge(void) {
  for (int kernel = 3; kernel <= 7; kernel += 2) {
    for (int width = 1; width <= 40; width += 3) {
      for (int stride = 1; stride <= 2; stride++) {
        const conv_case c = {1,
                             {{0}, {2, 3, 1, 1, 1}, {width, kernel, stride, 1, kernel / 2}},
                             micro->width + width % 3 - 1,
                             1,
                             1,
                             .activation = TV_ACTIVATION_CLIP};
        CHECK_TEXT(check_conv(c), "depthwise");
      }
    }
  }
}

static void test_large_outputs_are_cut_into_boxes(void) {
  check_conv((conv_case){1, {{0}, {50, 3, 1, 1, 1}, {70, 2, 1, 1, 1}}, 1, 2, 3, .planar = true});
  check_conv((conv_case){2, {{0}, {0}, {3000, 3, 1, 1, 1}}, 2, 2, 3, .residual = true});
  check_conv((conv_case){1, {{0}, {0}, {600, 3, 1, 1, 1}}, 17, 1, 1, .residual = true});
  check_conv((conv_case){1, {{0}, {3, 3, 1, 1, 1}, {3, 3, 1, 1, 1}}, 2, 120, 90, .residual = true});
}

static void test_few_outputs_split_their_depth(void) {
  for (int outputs = 1; outputs <= 41; outputs++) {
    for (int inputs = 2; inputs <= 24; inputs += outputs % 2 ? 22 : 10) {
      check_conv((conv_case){1,
                             {{0}, {5, 1 + outputs % 3, 1, 1, outputs % 2}, {13, 3, 1, 1, 1}},
                             1 + (outputs % 4 == 0),
                             inputs,
                             outputs,
                             .activation = outputs % 3 ? TV_ACTIVATION_SIGMOID : TV_ACTIVATION_RELU,
                             .residual = outputs % 5 < 2});
    }
  }
  CHECK(tv_gemm_choose_split_k(tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS), 216, 1, 24) > 1);
  CHECK(tv_gemm_choose_split_k(tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS), 216, 64, 24) == 1);
}

static void test_every_winograd_form(void) {
  const struct {
    window down;
    window along;
    const char *name;
  } cases[] = {
      {{15, 3, 1, 1, 1}, {21, 3, 1, 1, 0}, "winograd F(4x4,3x3)"},
      {{2, 3, 1, 1, 1}, {101, 3, 1, 1, 1}, "winograd F(2x2,3x3)"},
      {{10, 5, 1, 1, 2}, {10, 5, 1, 1, 2}, "winograd F(2x2,5x5)"},
      {{3, 1, 2, 1, 1}, {71, 3, 1, 1, 1}, "winograd F(4,3)"},
      {{161, 5, 1, 1, 2}, {0}, "winograd F(4,5)"},
      {{0}, {85, 7, 1, 1, 3}, "winograd F(2,7)"},
  };
  for (size_t i = 0; i < TV_COUNT_OF(cases); i++) {
    const conv_case c = {1,
                         {{0}, cases[i].down, cases[i].along},
                         1,
                         67,
                         83,
                         .winograd = true,
                         .activation = i % 2 ? TV_ACTIVATION_RELU : TV_ACTIVATION_SWISH,
                         .residual = i % 3 == 0};
    CHECK_TEXT(check_conv(c), cases[i].name);
  }
}

static void test_winograd_under_dilation_and_outer_taps(void) {
  const window windows[][3] = {
      {{0}, {23, 3, 1, 2, 2}, {30, 3, 1, 3, 1}}, {{5, 3, 2, 1, 1}, {12, 3, 1, 1, 1}, {15, 3, 1, 1, 1}},
      {{0}, {40, 7, 1, 1, 3}, {9, 1, 1, 1, 0}},  {{23, 3, 1, 1, 1}, {3, 1, 1, 1, 0}, {5, 1, 1, 1, 0}},
      {{0}, {9, 2, 2, 1, 1}, {60, 5, 1, 3, 6}},
  };
  for (size_t i = 0; i < TV_COUNT_OF(windows); i++) {
    const conv_case c = {1,
                         {windows[i][0], windows[i][1], windows[i][2]},
                         1,
                         50,
                         67,
                         .winograd = true,
                         .activation = i % 2 ? TV_ACTIVATION_RELU : TV_ACTIVATION_SWISH,
                         .residual = i < 3};
    CHECK(strncmp(check_conv(c), "winograd", 8) == 0);
  }
}

static void test_taps_in_the_padding_are_left_out(void) {
  const window windows[][3] = {
      {{0}, {21, 3, 1, 12, 12}, {20, 3, 1, 24, 24}},
      {{2, 3, 1, 1, 1}, {9, 3, 1, 1, 1}, {10, 3, 1, 1, 1}},
      {{0}, {30, 2, 1, 1, 0}, {4, 3, 2, 9, 14}},
  };
  for (size_t i = 0; i < TV_COUNT_OF(windows); i++) {
    const conv_case c = {1,
                         {windows[i][0], windows[i][1], windows[i][2]},
                         1 + (int)i % 2,
                         3,
                         70,
                         .activation = TV_ACTIVATION_SWISH,
                         .residual = true};
    const tv_conv conv = describe(&c);
    unsigned axes = 0;
    CHECK(tv_conv_choose_clipping(&conv, &axes) < 0.9);
    check_conv(c);
  }
}

static void run_tests(void) {
  RUN(test_direct_convolution_of_any_geometry);
  RUN(test_transposed_convolution_of_any_geometry);
  RUN(test_int8_convolution_of_any_geometry);
  RUN(test_depthwise_convolution_of_any_geometry);
  RUN(test_narrow_groups_of_any_geometry);
  RUN(test_depthwise_tiles_at_every_edge);
  RUN(test_large_outputs_are_cut_into_boxes);
  RUN(test_few_outputs_split_their_depth);
  RUN(test_every_winograd_form);
  RUN(test_winograd_under_dilation_and_outer_taps);
  RUN(test_taps_in_the_padding_are_left_out);
}

int main(void) {
  if (tv_pool_create(3, NULL, 0, &pool) != TV_OK) {
    return 1;
  }
  const int status = check_every_table(run_tests);
  tv_pool_destroy(pool);
  return status;
}
