// Windows that stay within a channel: DEPTHWISE convolution, and pooling by MAXIMUM or by AVERAGE. There is a
// work-item for each output, and neighbours have neighbouring channels.

#define BLOCK_TERMS 256

kernel void run(tv_cl_window_arguments slide, OPERAND(STORED, y), OPERAND(const STORED, x),
                OPERAND(const STORED, weights), OPERAND(const STORED, bias), OPERAND(const STORED, residual)) {
  const int position = get_global_id(0);
  if (position >= slide.count) {
    return;
  }
  const int channel = position % slide.channels;
  const pixel place = output_pixel(&slide.window, position / slide.channels);
  const tv_cl_window_axis *axes = slide.window.axes;

  // On each axis: where tap 0 reads, and the taps that fall inside the input.
  int origin[TV_CL_SPATIAL_RANK];
  int first[TV_CL_SPATIAL_RANK];
  int end[TV_CL_SPATIAL_RANK];
  int counted = 1;
  for (int axis = 0; axis < TV_CL_SPATIAL_RANK; axis++) {
    const tv_cl_window_axis window = axes[axis];
    origin[axis] = place.at[axis] * window.stride - window.pad_begin;
    const int ahead = window.input - origin[axis] + window.dilation - 1;
    first[axis] = max(window.dilation - 1 - origin[axis], 0) / window.dilation;
    end[axis] = clamp(ahead / window.dilation, 0, window.taps);
    counted *= slide.counts_padding ? min((ahead + window.pad_end) / window.dilation, window.taps)
                                    : max(end[axis] - first[axis], 0);
  }

  x += x_start + place.image * slide.x.batch + channel / slide.multiplier * slide.x.channel;
#ifdef MAXIMUM
  float result = -INFINITY;
#else
  float result = 0;
  float total = 0;
  int terms = 0;
#endif
  for (int i = first[0]; i < end[0]; i++) {
    for (int j = first[1]; j < end[1]; j++) {
      const int line = (origin[0] + i * axes[0].dilation) * slide.x.spatial[0] +
                       (origin[1] + j * axes[1].dilation) * slide.x.spatial[1];
      for (int k = first[2]; k < end[2]; k++) {
        const float value = LOAD(x, line + (origin[2] + k * axes[2].dilation) * slide.x.spatial[2]);
#if defined(DEPTHWISE)
        const int tap = (i * axes[1].taps + j) * axes[2].taps + k;
        result += value * LOAD(weights, weights_start + tap * slide.channels + channel);
#elif defined(MAXIMUM)
        result = GREATEST(result, value);
#else
        result += value;
#endif
#ifndef MAXIMUM
        if (++terms % BLOCK_TERMS == 0) {
          CARRY(float, total, result);
        }
#endif
      }
    }
  }
#ifndef MAXIMUM
  result += total;
#endif

#if defined(DEPTHWISE)
  result += bias_start >= 0 ? LOAD(bias, bias_start + channel) : 0;
  if (residual_start >= 0) {
    result += LOAD(residual, residual_start + pixel_offset(&slide.residual, place) + channel * slide.residual.channel);
  }
  result = epilogue(&slide.epilogue, result);
#elif defined(AVERAGE)
  result /= counted;
#endif
  STORE(y, y_start + position, result);
}
