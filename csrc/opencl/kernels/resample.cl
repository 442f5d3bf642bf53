// Each output is read from the input through a table for each axis: Gather, Pad, Tile and Resize. With an
// ELEMENT type the one input is copied, and without one several are blended.

#ifndef ELEMENT
#define BLENDS
#define ELEMENT STORED
#endif

kernel void run(tv_cl_resample_arguments resample, OPERAND(ELEMENT, y), OPERAND(const ELEMENT, x),
                OPERAND(const int, tables)) {
  const int position = get_global_id(0);
  if (position >= resample.space.count) {
    return;
  }
  float sum = 0;
  int offset = 0;
  bool inside = true;
  for (int combination = 0; combination < resample.tap_product; combination++) {
    float weight = 1;
    offset = x_start;
    for (int axis = resample.space.rank - 1, rest = position, taps = combination; axis >= 0; axis--) {
      const int size = resample.space.dims[axis];
      const int coordinate = rest % size;
      rest /= size;
      if (resample.tables[axis] < 0) {
        offset += coordinate * resample.space.strides[0][axis];
        continue;
      }
      const int count = resample.taps[axis];
      global const int *entry = tables + tables_start + resample.tables[axis] + coordinate * count + taps % count;
      taps /= count;
      inside &= *entry >= 0;
      offset += *entry * resample.space.strides[0][axis];
#ifdef BLENDS
      weight *= as_float(entry[size * count]);
#endif
    }
#ifdef BLENDS
    sum += inside ? weight * LOAD(x, offset) : 0;
#endif
  }
#ifdef BLENDS
  STORE(y, y_start + position, inside ? sum : as_float(resample.fill[0]));
#else
  y[y_start + position] = inside ? x[offset] : (ELEMENT)upsample((uint)resample.fill[1], (uint)resample.fill[0]);
#endif
}
