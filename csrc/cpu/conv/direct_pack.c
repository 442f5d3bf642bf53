// Packs the weights of a direct convolution as the B of its product. The depth runs over (tap, input), or for
// an input that is read by planes over (input, tap).
#include "cpu/conv/methods.h"
#include "cpu/gemm/split_k.h"

enum {
  PIECE_ROWS = 128,  // of a panel, that wait on the stack to be narrowed or split
  INPUT_UNIT = 8,    // whole steps of any kernel, and whole splits
};

int64_t tv_conv_direct_packed_bytes(const tv_conv_filter *filter, int64_t depth, int64_t columns) {
  return tv_gemm_packed_bytes(tv_gemm_kernel_at(filter->gemm_kernel), depth / filter->split_k,
                              columns * filter->split_k);
}

// Some taps of some inputs, for the columns of one panel.
typedef struct panel_piece {
  const tv_gemm_kernel *kernel;
  const tv_gemm_kernel *wide;  // the float32 one, whose panels have the same width
  const tv_conv_filter *filter;
  const float *weights;  // of the group
  tv_span columns;
  int64_t width;  // padded
  tv_span taps;
  tv_span inputs;
} panel_piece;

static void pack_phases(const panel_piece *piece, float *target, int64_t tap_stride, int64_t input_stride) {
  const tv_conv_channels *channels = &piece->filter->channels;
  for (int64_t tap = 0; tap < tv_span_length(piece->taps); tap++) {
    for (int64_t i = 0; i < piece->width; i++) {
      const int64_t column = piece->columns.first + i;
      const int64_t offset = tv_conv_tap_offset(piece->filter, piece->taps.first + tap) +
                             piece->inputs.first * channels->w_input_stride +
                             column / channels->outputs * channels->w_phase_stride +
                             column % channels->outputs * channels->w_output_stride;
      for (int64_t input = 0; input < tv_span_length(piece->inputs); input++) {
        target[tap * tap_stride + input * input_stride + i] =
            column < piece->columns.end ? piece->weights[offset + input * channels->w_input_stride] : 0;
      }
    }
  }
}

// Writes the piece as if it were the whole panel.
static void pack_piece(const panel_piece *piece, float *target) {
  const tv_conv_filter *filter = piece->filter;
  const tv_conv_channels *channels = &filter->channels;
  const int64_t taps = tv_span_length(piece->taps);
  const int64_t inputs = tv_span_length(piece->inputs);
  const int64_t tap_stride = piece->width * (filter->variant ? 1 : inputs);
  const int64_t input_stride = piece->width * (filter->variant ? taps : 1);
  if (channels->phases > 1) {
    pack_phases(piece, target, tap_stride, input_stride);
    return;
  }
  const float *source = piece->weights + piece->columns.first * channels->w_output_stride +
                        piece->inputs.first * channels->w_input_stride;
  // Transposes along whichever of taps and inputs is contiguous in the source.
  if (tv_conv_taps_are_dense(filter) && taps > 1) {
    for (int64_t input = 0; input < inputs; input++) {
      piece->wide->pack_b(
          &(tv_gemm_piece){source + channels->w_offset + piece->taps.first + input * channels->w_input_stride,
                           1, channels->w_output_stride, taps, tv_span_length(piece->columns),
                           target + input * input_stride, tap_stride});
    }
    return;
  }
  for (int64_t tap = 0; tap < taps; tap++) {
    piece->wide->pack_b(&(tv_gemm_piece){source + tv_conv_tap_offset(filter, piece->taps.first + tap),
                                         channels->w_input_stride, channels->w_output_stride, inputs,
                                         tv_span_length(piece->columns), target + tap * tap_stride,
                                         input_stride});
  }
}

// Packs a piece on the stack, and converts each run of its rows into its place in the panel.
static void convert_piece(const panel_piece *piece, char *panel) {
  const tv_conv_filter *filter = piece->filter;
  float rows[PIECE_ROWS * TV_GEMM_MAX_COLUMNS];
  pack_piece(piece, rows);
  const tv_span outer = filter->variant ? piece->inputs : piece->taps;
  const tv_span inner = filter->variant ? piece->taps : piece->inputs;
  const int64_t whole_inner = filter->variant ? tv_conv_taps(filter) : filter->channels.inputs;
  for (int64_t run = 0; run < tv_span_length(outer); run++) {
    const int64_t row = (outer.first + run) * whole_inner + inner.first;
    const float *source = rows + run * tv_span_length(inner) * piece->width;
    void *target = panel + tv_conv_direct_packed_bytes(filter, row, tv_span_length(piece->columns));
    if (filter->split_k > 1) {
      tv_gemm_pack_split_k(piece->kernel, (int)filter->split_k, source, tv_span_length(inner),
                           tv_span_length(piece->columns), target);
    } else {
      piece->kernel->pack_b(&(tv_gemm_piece){source, piece->width, 1, tv_span_length(inner), piece->width,
                                             target, piece->width});
    }
  }
}

static void pack_panel(panel_piece piece, void *panel) {
  const int64_t taps = tv_conv_taps(piece.filter);
  const int64_t inputs = piece.filter->channels.inputs;
  if (piece.kernel == piece.wide && piece.filter->split_k == 1) {
    piece.taps = (tv_span){0, taps};
    piece.inputs = (tv_span){0, inputs};
    pack_piece(&piece, panel);
    return;
  }
  const int64_t tap_step = tv_min(taps, PIECE_ROWS / INPUT_UNIT);
  const int64_t input_step = PIECE_ROWS / tap_step / INPUT_UNIT * INPUT_UNIT;
  for (int64_t input = 0; input < inputs; input += input_step) {
    for (int64_t tap = 0; tap < taps; tap += tap_step) {
      piece.taps = (tv_span){tap, tv_min(tap + tap_step, taps)};
      piece.inputs = (tv_span){input, tv_min(input + input_step, inputs)};
      convert_piece(&piece, panel);
    }
  }
}

void tv_conv_direct_pack(const tv_conv_filter *filter, const float *weights, void *packed) {
  const tv_gemm_kernel *kernel = tv_gemm_kernel_at(filter->gemm_kernel);
  const tv_conv_channels *channels = &filter->channels;
  const int64_t depth = tv_conv_taps(filter) * channels->inputs;
  const int64_t columns = channels->outputs * channels->phases;
  for (int64_t group = 0; group < channels->groups && depth > 0; group++) {
    for (int64_t panel = 0; panel < tv_gemm_panel_count(kernel, columns); panel++) {
      panel_piece piece = {.kernel = kernel,
                           .wide = tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS),
                           .filter = filter,
                           .weights = weights + group * channels->w_group_stride,
                           .columns = tv_gemm_panel_columns(kernel, columns, panel)};
      piece.width = tv_gemm_padded_width(kernel, tv_span_length(piece.columns));
      pack_panel(piece, packed);
      packed = (char *)packed + tv_conv_direct_packed_bytes(filter, depth, tv_span_length(piece.columns));
    }
  }
}
