// Approximate float32 math, for results that are then rounded to 16 bits. Each function's error
// bound is in ir/ops/pointwise.py. All treat NaN, infinities and subnormal numbers as the exact
// functions do.
namespace ft {

// 2^x, or 0 where that is subnormal.
__device__ __forceinline__ float approx_exp2(float x) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2(x);
#endif
}

// exp(x), as the square of exp(x / 2), which reaches the subnormal results.
__device__ __forceinline__ float approx_exp(float x) {
  const float root = approx_exp2(x * 0.72134752f);
  return root * root;
}

// 1 / (1 + 2^value)
__device__ __forceinline__ float approx_logistic(float value) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;\n\tadd.f32 %0, %0, 1.0;\n\trcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / (1 + exp2(value));
#endif
}

__device__ __forceinline__ float approx_sigmoid(float x) { return approx_logistic(x * -1.44269504f); }

__device__ __forceinline__ float approx_gelu_tanh(float x) {
  return x * approx_logistic(x * fmaf(x * x, -0.102943240f, -2.30220820f));
}

__device__ __forceinline__ float approx_gelu_tanh_derivative(float x) {
  const float share = approx_logistic(x * fmaf(x * x, -0.102943240f, -2.30220820f));
  return fmaf(x * fmaf(-share, share, share), fmaf(x * x, 0.214064449f, 1.59576912f), share);
}

// GELU's derivative at -t is (root - t) * 2^P(t), and at t it is 1 less that. With its root taken
// out, the error is relative even there, until the derivative is under 2e-7.
__device__ __forceinline__ float approx_gelu_derivative(float x) {
  const float t = fabs(x);
  float tail = fmaf(-4.57095031e-4f, t, 6.61203486e-3f);
  tail = fmaf(tail, t, -4.09746672e-2f);
  tail = fmaf(tail, t, -0.571821091f);
  tail = fmaf(tail, t, -0.379844438f);
  tail = approx_exp2(fmaf(tail, t, -0.588568045f)) * (0.751791525f - t);
  return x > 0 ? 1.0f - tail : tail;
}

// `gelu` with a shorter polynomial. Its error bound adds to `gelu`'s 2e-7 in the probability.
__device__ __forceinline__ float approx_gelu(float x) {
  const float t = fabs(x);
  float tail = fmaf(-4.90332524e-4f, t, 7.2102204e-3f);
  tail = fmaf(tail, t, -5.21665168e-2f);
  tail = fmaf(tail, t, -0.459584662f);
  tail = fmaf(tail, t, -1.15099631f);
  tail = approx_exp2(fmaf(tail, t, -1.00000471f));
  return x * fabs((x > 0 ? 1.0f : 0.0f) - tail);
}

__device__ __forceinline__ float approx_divide(float a, float b) {
#ifdef __CUDACC__
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif
}

__device__ __forceinline__ float approx_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanh(x);
#endif
}

}  // namespace ft
