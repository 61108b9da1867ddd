// The 8-bit floats. Like the 16-bit ones, they are only stored and converted.
namespace ft {

// The bits of the nearest 8-bit float, ties to even, with `Digits` mantissa bits and this exponent
// bias. The magnitude saturates at the bit pattern `Largest`.
template <int Digits, int Bias, unsigned Largest> __device__ __forceinline__ unsigned round_to_byte(float value) {
  constexpr int DROPPED = 23 - Digits;
  const float size = fabs(value);
  const unsigned bits = __float_as_uint(size) - ((127u - Bias) << 23);
  const unsigned normal = (bits + (1u << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const unsigned rounded = size * (1 << Bias - 1) < 1 ? unsigned(rint(size * (1 << Bias - 1 + Digits))) : normal;
  return __float_as_uint(value) >> 31 << 7 | (value != value ? 0x7f : rounded < Largest ? rounded : Largest);
}

// Four exponent bits and three mantissa bits. There is no infinity: anything too large becomes 448.
struct float8_e4m3fn {
  unsigned char bits;
  float8_e4m3fn() = default;
  __device__ explicit float8_e4m3fn(float value) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
    bits = pair;
#else
    bits = round_to_byte<3, 7, 0x7e>(value);
#endif
  }
  __device__ explicit operator float() const {
#if __CUDA_ARCH__ >= 890
    float value;
    asm("{.reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 pair, %1; mov.b32 {low, high}, pair; cvt.f32.f16 %0, low;}" : "=f"(value) : "h"((unsigned short)bits));
    return value;
#else
    const unsigned moved = unsigned(bits >> 7) << 31 | (bits & 0x7f) << 20;
    return (bits & 0x7f) == 0x7f ? __uint_as_float(moved | 0x7f800000u) : __uint_as_float(moved) * 0x1p120f;
#endif
  }
};

// The upper byte of a float16.
struct float8_e5m2 {
  unsigned char bits;
  float8_e5m2() = default;
  __device__ explicit float8_e5m2(float value) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
    bits = pair + (fabs(value) >= 61440.0f);  // infinity follows the largest number
#else
    bits = round_to_byte<2, 15, 0x7c>(value);
#endif
  }
  __device__ explicit operator float() const {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(bits << 8)));
    return value;
#else
    return host::widen_float16(bits << 8);
#endif
  }
};

// A power of two, with no sign and no zero. Halfway rounds up, and too large is NaN.
struct float8_e8m0fnu {
  unsigned char bits;
  float8_e8m0fnu() = default;
  __device__ explicit float8_e8m0fnu(float value) {
    const unsigned size = __float_as_uint(fabs(value));
    bits = size >= 0x7f800000u ? 0xff : size <= 0x400000u ? 0 : (size + 0x400000u) >> 23;
  }
  __device__ explicit operator float() const { return __uint_as_float(unsigned(bits) << 23 | (bits == 0 || bits == 0xff) << 22); }
};

}  // namespace ft
