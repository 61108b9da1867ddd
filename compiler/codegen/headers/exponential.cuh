// expm1 and log1p, to a relative error of 2^-21 in float32, in fewer instructions than the library's.
namespace ft {

__device__ __forceinline__ float exp_minus_one(float x) {
  float near = fmaf(1.9944874e-4f, x, 1.3982186e-3f);
  near = fmaf(near, x, 8.333236e-3f);
  near = fmaf(near, x, 4.1665792e-2f);
  near = fmaf(near, x, 0.16666667f);
  near = fmaf(near, x, 0.5f);
  near = fmaf(near, x, 1.0f) * x;
  const float far = exp(x) - 1.0f;
  return fabs(x) < 0.5f ? near : far;
}
template <class T> __device__ T exp_minus_one(T x) { return expm1(x); }

// Near 0, it is 2 * atanh(x / (2 + x)).
__device__ __forceinline__ float log_one_plus(float x) {
  float inverse = 2.0f + x, far = 1.0f + x;
#ifdef __CUDACC__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(far));
#else
  inverse = 1 / inverse, far = log2(far);
#endif
  const float z = x * inverse, square = z * z;
  float near = fmaf(0.268515f, square, 0.2823662f);
  near = fmaf(near, square, 0.4000756f);
  near = fmaf(near, square, 0.6666664f);
  near = fmaf(fmaf(near, square, -x), z, x);  // 2 * z is x - x * z
  return fabs(x - 0.25f) < 0.75f ? near : far * 0.69314718f;
}
template <class T> __device__ T log_one_plus(T x) { return log1p(x); }

}  // namespace ft
