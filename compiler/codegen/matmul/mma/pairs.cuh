// Makes floats of the fields of a word with few instructions, none of which is a slow conversion. A
// field goes into the mantissa of a float whose last bit is then worth 1, and that float is subtracted.
namespace ft {

template <class A, class B> constexpr bool IsSame = false;
template <class A> constexpr bool IsSame<A, A> = true;

// (word & mask) ^ flip, in one instruction where the compiler would use two.
__device__ __forceinline__ unsigned masked_and_flipped(unsigned word, unsigned mask, unsigned flip) {
#ifdef __CUDACC__
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
#else
  return (word & mask) ^ flip;
#endif
}

template <class T> __device__ __forceinline__ T element_of(unsigned word, int place) {
  const typename ft::Word<sizeof(T)>::Type bits = word >> 8 * sizeof(T) * place;
  return *(const T*)&bits;
}

template <int Offset, int Bits, bool IsSigned> __device__ __forceinline__ float field_as_float(unsigned word, int bias) {
  constexpr unsigned Shift = Offset % 16, Zero = (150 - Shift) << 23 | IsSigned << (Shift + Bits - 1);
  return __uint_as_float(masked_and_flipped(word >> (Offset - Shift), ((1 << Bits) - 1) << Shift, Zero)) - (__uint_as_float(Zero) - bias);
}

// Two 16-bit floats in one register. Each op rounds once.
template <class T> struct Pair {
  static constexpr bool IsBfloat = IsSame<T, ft::bfloat16>;
  static constexpr unsigned Both = 0x10001, One = IsBfloat ? 0x3f80 : 0x3c00;
  unsigned bits;

  static __device__ __forceinline__ Pair of(T low, T high) {
    const T both[] = {low, high};
    return {ft::pack<2>(both).words[0]};
  }

  // Two fields, each of which starts at the given byte of its word, plus `Bias`.
  template <int Bits, bool IsSigned, int Bias> static __device__ __forceinline__ Pair of_fields(unsigned low, int low_byte, unsigned high, int high_byte) {
    constexpr unsigned Zero = IsBfloat ? 0x4300 : 0x6400, Top = 1 << (Bits - 1);  // 128 or 1024
    const unsigned both = __byte_perm(low, high, low_byte | (4 + high_byte) << 8);
    if constexpr (IsBfloat && Bits == 8) {
      // The mantissa has room for seven bits. The eighth makes 256 of the 128 that is subtracted.
      const Pair rest{masked_and_flipped(both, 0x7f * Both, Zero * Both)}, top{masked_and_flipped(both, Top * Both, (Zero | !IsSigned * Top) * Both)};
      constexpr int Left = Bias + !IsSigned * 128;
      return Left ? rest - top + whole<Left>() : rest - top;
    } else {
      const Pair found{masked_and_flipped(both, (2 * Top - 1) * Both, (Zero | IsSigned * Top) * Both)};
      return found - whole<(IsBfloat ? 128 : 1024) + IsSigned * int(Top) - Bias>();
    }
  }

  // Two of a word's 8-bit floats.
  template <class Byte> static __device__ __forceinline__ Pair of_bytes(unsigned word, int low, int high) {
#if __CUDA_ARCH__ >= 890
    const unsigned short both = __byte_perm(word, 0, low | high << 4);
    Pair<ft::float16> halves;
    if constexpr (IsSame<Byte, ft::float8_e4m3fn>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves.bits) : "h"(both));
    else halves.bits = __byte_perm(word, 0, 0x0404 | low << 4 | high << 12);
    return IsBfloat ? of(T(halves[0]), T(halves[1])) : Pair{halves.bits};
#else
    return of(T(float(element_of<Byte>(word, low))), T(float(element_of<Byte>(word, high))));
#endif
  }

  __device__ __forceinline__ float operator[](int half) const { return float(element_of<T>(bits, half)); }
  __device__ __forceinline__ Pair operator-() const { return {bits ^ 0x8000 * Both}; }
  __device__ __forceinline__ Pair operator+(Pair other) const { return other.times_plus({One * Both}, *this); }
  __device__ __forceinline__ Pair operator-(Pair other) const { return other.times_plus(-Pair{One * Both}, *this); }
  __device__ __forceinline__ Pair operator*(Pair other) const { return times_plus(other, -Pair{0}); }

  // Before Hopper this is the only instruction for pairs of bfloat16.
  __device__ __forceinline__ Pair times_plus(Pair factor, Pair term) const {
#ifdef __CUDACC__
    if constexpr (IsBfloat) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(term.bits) : "r"(bits), "r"(factor.bits));
    else asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(term.bits) : "r"(bits), "r"(factor.bits));
    return term;
#else
    return of(T(fmaf((*this)[0], factor[0], term[0])), T(fmaf((*this)[1], factor[1], term[1])));
#endif
  }

 private:
  // A whole number that T holds, twice.
  template <int Number> static __device__ __forceinline__ constexpr Pair whole() {
    constexpr int Digits = IsBfloat ? 7 : 10;
    unsigned size = Number < 0 ? -Number : Number, power = 0;
    while (size >> power > 1) ++power;
    return {Number ? ((Number < 0) << 15 | (One + ((power - 1) << Digits) + (size << Digits >> power))) * Both : 0};
  }
};

}  // namespace ft
