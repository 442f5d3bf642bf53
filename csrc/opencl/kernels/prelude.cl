// What every program starts with. Values are float, whatever they are stored as.

#ifdef STORES_HALF
#define STORED half
#define LOAD(pointer, index) vload_half(0, (pointer) + (index))
#define STORE(pointer, index, value) vstore_half(value, 0, (pointer) + (index))
#else
#define STORED float
#define LOAD(pointer, index) ((pointer)[index])
#define STORE(pointer, index, value) ((pointer)[index] = (value))
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define OPERAND(type, name) global type *name, int name##_start

// Adds to each of the first `count` offsets where the position lies in that operand.
inline void locate(const tv_cl_space *space, int position, int *offsets, int count) {
  for (int axis = space->rank - 1; axis >= 0; axis--) {
    const int rest = axis > 0 ? position / space->dims[axis] : 0;
    const int coordinate = position - rest * space->dims[axis];
    for (int operand = 0; operand < count; operand++) {
      offsets[operand] += coordinate * space->strides[operand][axis];
    }
    position = rest;
  }
}

typedef struct pixel {
  int image;
  int at[TV_CL_SPATIAL_RANK];
} pixel;

inline pixel output_pixel(const tv_cl_window *window, int index) {
  pixel place;
  for (int axis = TV_CL_SPATIAL_RANK - 1; axis >= 0; axis--) {
    place.at[axis] = index % window->axes[axis].output;
    index /= window->axes[axis].output;
  }
  place.image = index;
  return place;
}

inline int pixel_offset(const tv_cl_image *image, pixel place) {
  return place.image * image->batch + place.at[0] * image->spatial[0] + place.at[1] * image->spatial[1] +
         place.at[2] * image->spatial[2];
}

// Unlike fmin and fmax, these pass a NaN on.
#define LEAST(x, y) ((x) < (y) || (x) != (x) ? (x) : (y))
#define GREATEST(x, y) ((x) > (y) || (x) != (x) ? (x) : (y))

inline float clip(float x, float low, float high) {
  const float raised = GREATEST(x, low);
  return LEAST(raised, high);
}

// Ends a block of a long sum: adds it to the total, and leaves in its place what the rounding lost, from
// which the next block starts. A block may be a single term.
#define CARRY(type, total, block)                     \
  do {                                                \
    const type before = (total);                      \
    (total) = before + (block);                       \
    const type lost = (block) - ((total) - before);   \
    (block) = isfinite(lost) ? lost : (type)0;        \
  } while (0)

// Dividing by exp(-x) would overflow where the result is still a subnormal number.
inline float sigmoid(float x) {
  const float power = exp(-fabs(x));
  return (x < 0 ? power : 1) / (1 + power);
}

// The activations, by tv_activation_kind's names.
#define ACTIVATE_NONE(x, alpha, beta) (x)
#define ACTIVATE_RELU(x, alpha, beta) GREATEST(x, 0.0f)
#define ACTIVATE_CLIP(x, alpha, beta) clip(x, alpha, beta)
#define ACTIVATE_LEAKY_RELU(x, alpha, beta) ((x) < 0 ? (alpha) * (x) : (x))
#define ACTIVATE_SIGMOID(x, alpha, beta) sigmoid(x)
#define ACTIVATE_HARD_SIGMOID(x, alpha, beta) clip((alpha) * (x) + (beta), 0, 1)
#define ACTIVATE_HARD_SWISH(x, alpha, beta) ((x) * ACTIVATE_HARD_SIGMOID(x, alpha, beta))
#define ACTIVATE_SWISH(x, alpha, beta) ((x) / (1 + exp(-(alpha) * (x))))
#define ACTIVATE_TANH(x, alpha, beta) tanh(x)
#define ACTIVATE_GELU_ERF(x, alpha, beta) (0.5f * (x) * (1 + erf((x) * M_SQRT1_2_F)))
#define ACTIVATE_GELU_TANH(x, alpha, beta) \
  (0.5f * (x) * (1 + tanh(0.7978845608f * (x) * (1 + 0.044715f * (x) * (x)))))

#ifdef ACTIVATION
inline float epilogue(const tv_cl_epilogue *how, float x) {
  return JOIN(ACTIVATE_, ACTIVATION)(x, how->alpha, how->beta) * how->scale + how->shift;
}
#endif
