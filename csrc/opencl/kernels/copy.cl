// Copies between any strides. One program serves every dtype, so that no new shape has to wait for a build.

kernel void run(tv_cl_copy_arguments copy, OPERAND(uchar, target), OPERAND(const uchar, source)) {
  const int position = get_global_id(0);
  if (position >= copy.space.count) {
    return;
  }
  int at[] = {target_start, source_start};
  locate(&copy.space, position, at, 2);
  if (copy.target_size < copy.source_size) {
    vstore_half(((global const float *)source)[at[1]], at[0], (global half *)target);
  } else if (copy.target_size > copy.source_size) {
    ((global float *)target)[at[0]] = vload_half(at[1], (global const half *)source);
  } else if (copy.target_size == sizeof(uint)) {
    ((global uint *)target)[at[0]] = ((global const uint *)source)[at[1]];
  } else if (copy.target_size == sizeof(ushort)) {
    ((global ushort *)target)[at[0]] = ((global const ushort *)source)[at[1]];
  } else if (copy.target_size == sizeof(ulong)) {
    ((global ulong *)target)[at[0]] = ((global const ulong *)source)[at[1]];
  } else {
    target[at[0]] = source[at[1]];
  }
}
