// The maximum and the minimum of two floats. NaN wins, and +0 is above -0, so the result has the
// same bits whichever operand comes first.
namespace ft {

template <class T> __device__ __forceinline__ T greater(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a || (a == b && signbit(b)) ? a : b;
}

template <class T> __device__ __forceinline__ T lesser(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || a != a || (a == b && signbit(a)) ? a : b;
}

}  // namespace ft
