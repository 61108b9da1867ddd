// Floating-point ops that C does not have, with PyTorch's results.
namespace ft {

// The remainder with the divisor's sign, as in Python.
template <class T> __device__ T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python's floor division. floor(a / b) is not enough: 1 / 0.1 rounds up to 10, but 0.1 goes into 1
// only 9 times.
template <class T> __device__ T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T times = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (times == 0) return copysign(T(0), a / b);
  return floor(times) + (times - floor(times) > T(0.5));
}

// a / b, where many elements share b and so 1 / b. It takes half the instructions, and no branch.
// One Newton step gives the rounding of true division, except in the last bit near underflow and
// overflow.
__device__ __forceinline__ float divide_by_shared(float a, float b) {
  const float scale = fabs(b) > 1e30f ? 0x1p-64f : fabs(b) < 1e-30f ? 0x1p64f : 1.0f;  // keeps 1 / b normal
  a *= scale, b *= scale;
#ifdef __CUDACC__
  float inverse;  // `1 / b` has a branch, which the compiler would not move ahead of a wait for `a`
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  const float better = fmaf(fmaf(-inverse, b, 1.0f), inverse, inverse);
  inverse = better == better ? better : inverse;
#else
  const float inverse = 1 / b;
#endif
  const float approximate = a * inverse;
  const float refined = fmaf(fmaf(-approximate, b, a), inverse, approximate);
  return fabs(refined) > 0 ? refined : approximate;  // the step loses an infinity, and the sign of a zero
}

// pow(a, b), with shortcuts for common exponents. A constant exponent compiles only its own.
template <class T> __device__ __forceinline__ T power(T a, T b) {
  if (b == 2) return a * a;
  if (b == 3) return a * a * a;
  if (b == -1) return 1 / a;
  if (b == T(0.5) && a > 0) return sqrt(a);
  if (b == T(-0.5) && a > 0) return rsqrt(a);
  return pow(a, b);
}

// Linear interpolation from the nearer end, so that weights of 0 and 1 give the ends exactly.
template <class T> __device__ T lerp(T start, T end, T weight) {
  return fabs(weight) < T(0.5) ? start + weight * (end - start) : end - (end - start) * (1 - weight);
}

}  // namespace ft
