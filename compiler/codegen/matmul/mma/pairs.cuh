// Makes floats of the fields of a word with few instructions, none of which is a slow conversion. A
// field goes into the mantissa of a float whose last bit is then worth 1, and that float is subtracted.
// Or, in bfloat16, it is taken for a subnormal number, and multiplied.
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

// Two of eight bytes, as the low ones of a word's halves. Byte `Clear`, if there is one, has no sign.
template <int Low, int High, int Clear> __device__ __forceinline__ unsigned spread_bytes(unsigned first, unsigned second) {
#ifdef __CUDACC__
  if constexpr (Clear >= 0) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "n"(Low | High << 8 | (8 | Clear) * 0x1010));
    return first;
  }
#endif
  return __byte_perm(first, second, Low | High << 8) & 0x00ff00ff;
}

template <class T> struct Shrunk;

// Two 16-bit floats in one register. Each op rounds once.
template <class T> struct Pair {
  static constexpr bool IsBfloat = IsSame<T, ft::bfloat16>;
  static constexpr unsigned Both = 0x10001, One = IsBfloat ? 0x3f80 : 0x3c00;
  unsigned bits;

  static __device__ __forceinline__ Pair of(T low, T high) {
    const T both[] = {low, high};
    return {ft::pack<2>(both).words[0]};
  }

  // Two fields, which start at the bits `Low` and `High` of their words, plus `Bias`.
  template <int Bits, bool IsSigned, int Bias, int Low, int High> static __device__ __forceinline__ auto of_fields(unsigned low, unsigned high) {
    constexpr unsigned Top = 1 << (Bits - 1), Mask = 2 * Top - 1;
    constexpr int Added = Bias - IsSigned * int(Top);
    if constexpr (IsBfloat) {
      // The first 256 bfloat16 numbers are evenly spaced, so a field may lie anywhere in its byte.
      constexpr int Left = Low % 8 + Bits > 8 ? 0 : Low % 8, Right = High % 8 + Bits > 8 ? 0 : High % 8;
      low = masked_and_flipped(low >> (Low % 8 - Left), 0x01010101 * Mask << Left, IsSigned * 0x01010101 * Top << Left);
      high = masked_and_flipped(high >> (High % 8 - Right), 0x01010101 * Mask << Right, IsSigned * 0x01010101 * Top << Right);
      const unsigned both = spread_bytes<Low / 8, 4 + High / 8, (Left + Bits < 8) ? 0 : (Right + Bits < 8) ? 4 : -1>(low, high);
      return Shrunk<T>{{both}, {(254 - Left) << 7 | (254 - Right) << 23}, whole<Added, -6>(), Added == 0};
    } else {
      const unsigned both = __byte_perm(low >> Low % 8, high >> High % 8, Low / 8 | (4 + High / 8) << 8);
      return Pair{masked_and_flipped(both, Mask * Both, (0x6400 | IsSigned * Top) * Both)} - whole<1024 - Added>();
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

  // A whole number that T holds, times two to the `Power`, twice.
  template <int Number, int Power = 0> static __device__ __forceinline__ constexpr Pair whole() {
    constexpr int Digits = IsBfloat ? 7 : 10;
    unsigned size = Number < 0 ? -Number : Number, power = 0;
    while (size >> power > 1) ++power;
    return {Number ? ((Number < 0) << 15 | (One + ((power - 1 + Power) << Digits) + (size << Digits >> power))) * Both : 0};
  }
};

// A pair of bfloat16 that is kept at a 64th of its size, as `raw * unit + term`, since no factor makes
// more of a subnormal one. Its scale makes up for that, and so must be under 2^122.
template <class T> struct Shrunk {
  Pair<T> raw, unit, term;
  bool lacks_term;

  __device__ __forceinline__ Shrunk operator+(Pair<T> other) const { return plus(other * Pair<T>::template whole<1, -6>()); }
  __device__ __forceinline__ Shrunk operator-(Pair<T> other) const { return plus(other * Pair<T>::template whole<-1, -6>()); }
  __device__ __forceinline__ Pair<T> operator*(Pair<T> scale) const { return times_plus(scale, -Pair<T>{0}); }
  __device__ __forceinline__ Pair<T> times_plus(Pair<T> scale, Pair<T> offset) const { return value().times_plus(scale * Pair<T>::template whole<64>(), offset); }
  __device__ __forceinline__ operator Pair<T>() const { return value() * Pair<T>::template whole<64>(); }

 private:
  __device__ __forceinline__ Pair<T> value() const { return raw.times_plus(unit, term); }
  __device__ __forceinline__ Shrunk plus(Pair<T> own) const { return lacks_term ? Shrunk{raw, unit, own} : Shrunk{value(), Pair<T>::template whole<1>(), own}; }
};

}  // namespace ft
