// Attention's two matmuls by mma.sync, in which each warp has 16 rows.
//
// `score` multiplies a resident tile by a streamed one's transpose. `mix` adds to some sums the
// product of the weights, which are in registers, and a streamed tile.
namespace ft {

// A thread's weights, as the left operand of `mix`: 16-bit floats in pairs, or else floats.
template <class T, int Count> struct Weights {
  unsigned words[Count * sizeof(T) / 4];

  __device__ __forceinline__ void take(const float (&weights)[Count]) {
#pragma unroll
    for (int n = 0; n < Count; n += 2) {
      if constexpr (sizeof(T) == 4) {  // K is in the order of the accumulators' columns
        words[n / 4 * 4 + n % 4 / 2] = __float_as_uint(weights[n]), words[n / 4 * 4 + n % 4 / 2 + 2] = __float_as_uint(weights[n + 1]);
      } else {
        const T pair[2] = {T(weights[n]), T(weights[n + 1])};
        words[n / 2] = ft::pack<2>(pair).words[0];
      }
    }
  }
};

// Floats as the sums of two TF32 numbers. If `high` is used alone, rounding must not lose a NaN.
template <int Count, bool IsAlone = false> struct Halves {
  unsigned high[Count], low[Count];

  __device__ __forceinline__ Halves(const unsigned* words) {
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      high[n] = (words[n] + 0x1000 * (!IsAlone || fabs(__uint_as_float(words[n])) < 3.4e38f)) & 0xffffe000;
      low[n] = __float_as_uint(__uint_as_float(words[n]) - __uint_as_float(high[n]));
    }
  }
};

template <class C> struct WarpMatmuls {
  using T = typename C::Element;

  static __device__ __forceinline__ void multiply_add(float* sums, const unsigned* a, const unsigned* b) {
    if constexpr (sizeof(T) == 2) {
      ft::multiply_add<C::IsBfloat>(sums, a, b);
    } else if constexpr (C::IsTf32) {
      ft::multiply_add_tf32(sums, Halves<4, true>(a).high, Halves<2, true>(b).high);
    } else {  // Three products have float32's precision. Tensor cores truncate, so these are added apart.
      const Halves<4> left(a);
      const Halves<2> right(b);
      float own[4] = {};
      ft::multiply_add_tf32(own, left.low, right.high), ft::multiply_add_tf32(own, left.high, right.low), ft::multiply_add_tf32(own, left.high, right.high);
#pragma unroll
      for (int n = 0; n < 4; ++n) sums[n] += own[n];
    }
  }

  template <class Own, class Resident> static __device__ __forceinline__ void score(float (&scores)[Own::Lines / 2], const char* rows, const char* tile) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < Own::Lines / 2; ++n) scores[n] = 0;
    constexpr int Unrolled = sizeof(T) == 4 ? 2 : Own::Depth;  // or the code would outgrow its cache
#pragma unroll Unrolled
    for (int step = 0; step < Own::Depth; ++step) {
      unsigned left[4];
      ft::LoadRows::matrices<4>(left, rows + Resident::offset(threadIdx.x / 32 * 16 + lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int line = 0; line < Own::Lines; line += 16) {
        unsigned right[4];
        ft::LoadRows::matrices<4>(right, tile + Own::offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) + 128 * line);
        multiply_add(scores + line / 2, left, right), multiply_add(scores + line / 2 + 4, left, right + 2);
      }
    }
  }

  template <class Own> static __device__ __forceinline__ void mix(float* sums, const unsigned* weights, const char* tile) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < Own::Lines * sizeof(T) / 32; ++step) {
#pragma unroll
      for (int column = 0; column < Own::Vectors * Own::Lanes; column += 16) {
        unsigned right[4];
        if constexpr (sizeof(T) == 2) {
          ft::LoadColumns::matrices<4>(right, tile + Own::offset(lane % 16, column / 8 + lane / 16) + 2048 * step);
        } else {
#pragma unroll
          for (int n = 0; n < 4; ++n) right[n] = *(const unsigned*)(tile + Own::offset(lane % 4 * 2 + n % 2, column / 4 + n / 2 * 2 + lane / 16) + lane / 4 % 4 * 4 + 1024 * step);
        }
        multiply_add(sums + column / 2, weights + 4 * step, right), multiply_add(sums + column / 2 + 4, weights + 4 * step, right + 2);
      }
    }
  }

  // These are for matmuls that run in the background, which a warp's own do not.
  static __device__ __forceinline__ void begin() {}
  static __device__ __forceinline__ void commit() {}
  template <int Latest> static __device__ __forceinline__ void wait() {}
  template <int Count> static __device__ __forceinline__ void settle(float (&)[Count]) {}
  template <bool IsLoading> static __device__ __forceinline__ void claim_registers() {}
};

}  // namespace ft
