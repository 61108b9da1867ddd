// The 16-bit floats. They are only stored and converted: arithmetic is done in float.
namespace ft {

struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else  // to the nearest, and a tie to the even one
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  __device__ explicit operator float() const {
#ifdef __CUDACC__
    float value;
    asm("mov.b32 %0, {0, %1};" : "=f"(value) : "h"(bits));  // one instruction, from either half of a register
    return value;
#else
    return __uint_as_float(unsigned(bits) << 16);
#endif
  }
};

// float(bfloat16(value)), in one instruction: the upper half of a pair is a float as it stands.
__device__ __forceinline__ float round_as_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(value));
  return __uint_as_float(pair);
#else
  return float(bfloat16(value));
#endif
}

struct float16 {
  unsigned short bits;
  float16() = default;
  __device__ explicit float16(float value) {
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    bits = host::round_to_float16(value);
#endif
  }
  __device__ explicit operator float() const {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return host::widen_float16(bits);
#endif
  }
};

}  // namespace ft
