// Activations, in few enough instructions to keep up with memory on 16-bit data.
namespace ft {

// 1 / (1 + exp(-x)). The division is within 2 ulp, and gives 0 once the true result is below
// 2^-126.
__device__ __forceinline__ float sigmoid(float x) {
  float value = 1.0f + exp(-x);
#ifdef __CUDACC__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));  // it is at least 1, so it needs no scaling
  return value;
#else
  return 1.0f / value;
#endif
}
template <class T> __device__ T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// It is given x's sigmoid, which a gate's gradient also needs for `silu` itself.
template <class T> __device__ __forceinline__ T silu_derivative(T x, T share) { return share * fma(x, 1 - share, T(1)); }

// P(Z < x) for a normal Z. The polynomial is a fit of log2 P(Z < -|x|) that falls to -inf. The
// result is within 2e-7, as good as float32's 1 + erf(...), in half the instructions.
__device__ __forceinline__ float normal_below(float x) {
  const float t = fabs(x);
  float power = -1.2439823e-6f;
  power = fmaf(power, t, 2.06839031e-5f);
  power = fmaf(power, t, -1.00305806e-4f);
  power = fmaf(power, t, -3.33829346e-4f);
  power = fmaf(power, t, 7.30156992e-3f);
  power = fmaf(power, t, -5.26433848e-2f);
  power = fmaf(power, t, -0.459167212f);
  power = fmaf(power, t, -1.15110886f);
  const float tail = exp2(fmaf(power, t, -1.0f));
  return x > 0 ? 1.0f - tail : tail;
}
template <class T> __device__ T normal_below(T x) { return erfc(x * T(-0.7071067811865476)) / 2; }

template <class T> __device__ __forceinline__ T gelu(T x) { return x * normal_below(x); }
template <class T> __device__ __forceinline__ T gelu_derivative(T x) {
  return fma(x * T(0.3989422804014327), exp(x * x * T(-0.5)), normal_below(x));
}

// The tanh form of GELU. It uses that (1 + tanh(u)) / 2 is sigmoid(2 * u).
template <class T> __device__ __forceinline__ T gelu_tanh(T x) {
  return x * sigmoid(x * fma(x * x, T(0.07135481627260025), T(1.5957691216057308)));
}
template <class T> __device__ __forceinline__ T gelu_tanh_derivative(T x) {
  const T share = sigmoid(x * fma(x * x, T(0.07135481627260025), T(1.5957691216057308)));
  return fma(x * fma(-share, share, share), fma(x * x, T(0.21406444881780073), T(1.5957691216057308)), share);
}

}  // namespace ft
