// An elementwise formula. The host defines VALUE, the type to compute in; PARAMETERS, the OPERAND_COUNT
// operands, output first; and BODY, which is written in the macros below.

#ifdef COMPUTES_HALF
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

#define GET(operand) p##operand[at[operand]]
#define GET_HALF(operand) vload_half(at[operand], p##operand)
#define PUT(value) p0[at[0]] = (value)
#define PUT_HALF(value) vstore_half((float)(value), at[0], p0)
#define PUT_BOOL(value) p0[at[0]] = (value) != 0

inline float round_to_half(float x) {
  ushort bits;
  vstore_half(x, 0, (private half *)&bits);
  return vload_half(0, (private const half *)&bits);
}

inline float softplus(float x) {
  return GREATEST(x, 0.0f) + log1p(exp(-fabs(x)));
}

// Integer division that neither a zero nor the one overflow can trap.
inline long divide(long x, long y) {
  return y == 0 ? 0 : (y == -1 ? (long)(0 - (ulong)x) : x / y);
}

kernel void run(tv_cl_space space, PARAMETERS) {
  const int position = get_global_id(0);
  if (position >= space.count) {
    return;
  }
  int at[] = {STARTS};
  locate(&space, position, at, OPERAND_COUNT);
  BODY
}
