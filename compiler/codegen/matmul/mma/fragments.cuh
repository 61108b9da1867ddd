// An operand's second load: from its panel to the registers of the matrix instruction, 16 of K at a
// time. Lane 4 * g + t has a word for each 8x8 block: row g, at 2 * t and 2 * t + 1 along K.
namespace ft {

// The second load for 16-bit elements, by the warp-wide matrix load `Load`.
template <class P, class Load> struct Matrices {
  using Side = typename P::Side;
  using Read = typename Side::Fragments;

  __device__ __forceinline__ void fetch(int, int, bool) {}
  __device__ __forceinline__ Read finish(const Read& read, int, int) { return read; }

  __device__ __forceinline__ Read read(char* stage, int sixteenth) const {
    Read read;
#pragma unroll
    for (int first = 0; first + 1 < Side::Eighths; first += 2) Load::template matrices<4>(read.words + 2 * first, place(stage, first, sixteenth, 4));
    if constexpr (Side::Eighths % 2) Load::template matrices<2>(read.words + 2 * Side::Eighths - 2, place(stage, Side::Eighths - 1, sixteenth, 2));
    return read;
  }

  // Lane 8 * i + r points at line r of the block that goes into word i.
  static __device__ __forceinline__ char* place(char* stage, int first, int sixteenth, int count) {
    const unsigned block = threadIdx.x / 8 % count, line = threadIdx.x % 8;
    const unsigned eighth = Side::warp_row() / 8 + (Side::IsLeft ? block % 2 : block / 2);
    const unsigned half = P::Tiles::slice() * (P::Tiles::WarpK / 8) + (Side::IsLeft ? block / 2 : block % 2);
    if (P::Crosswise) return P::at(stage, 8 * half + line, eighth + first) + 2 * sixteenth * P::Eighth;
    return P::at(stage, 8 * eighth + line, half + 2 * sixteenth) + first * P::Eighth;
  }
};

// A value that is loaded long before its use. Moving a short one to another register would wait for
// the load, so it is kept as a whole word.
template <class T> struct Early {
  Vector<(sizeof(T) + 3) / 4, unsigned> kept;
  __device__ __forceinline__ T value() { return *(T*)kept.words; }
};

template <class T> __device__ __forceinline__ Early<T> load_early(const T* global) {
  Early<T> early;
#ifdef __CUDACC__
  const auto address = __cvta_generic_to_global(global);
  if constexpr (sizeof(T) == 1) asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(early.kept.words[0]) : "l"(address) : "memory");
  else if constexpr (sizeof(T) == 2) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(early.kept.words[0]) : "l"(address) : "memory");
  else
#endif
    *(T*)early.kept.words = *global;
  return early;
}

// Loads a short value from shared memory as a whole word, for the same reason as `Early`.
template <class T> __device__ __forceinline__ unsigned load_as_word(const char* shared) {
#ifdef __CUDACC__
  unsigned word, address = __cvta_generic_to_shared(shared);
  if constexpr (sizeof(T) == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  else asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
#else
  return *(const T*)shared;
#endif
}

// The second load for 8-bit elements, by ordinary loads that the prologue then follows.
// `start(row, chunk)` loads what a `Chunk` of K shares, such as a scale, and returns the closure to
// call on each element. A `Chunk` of 0 is all of K.
template <class P, int Chunk, bool IsRagged, class Start> struct Bytes {
  using Side = typename P::Side;
  using Tiles = typename P::Tiles;
  using Element = typename P::Element;
  static constexpr int Chunks = Chunk ? Tiles::WarpK / Chunk : 1, Span = Tiles::WarpK / Chunks;
  struct Read { unsigned words[2 * Side::Eighths][1 + P::Crosswise]; };

  Start start;
  int depth;  // K
  Pending<decltype(start(0, 0))> current[Side::Eighths * Chunks], next[Side::Eighths * Chunks];

  // Makes the last fetch's closures the current ones, and starts the loads for `step`.
  __device__ __forceinline__ void fetch(int first_row, int step, bool is_first) {
    const int row = first_row + Side::warp_row() + threadIdx.x % 32 / 4, chunk = Chunk ? (step * Tiles::Slices + Tiles::slice()) * Chunks : 0;
#pragma unroll
    for (int n = 0; n < Side::Eighths * Chunks; ++n) {
      if (!is_first) current[n] = next[n].finish;
      if (is_first || Chunk) next[n] = start(row + n / Chunks * 8, chunk + n % Chunks);
    }
  }

  __device__ __forceinline__ Read read(char* stage, int sixteenth) const {
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, k = Tiles::slice() * Tiles::WarpK;
    Read read;
#pragma unroll
    for (int n = 0; n < 2 * Side::Eighths; ++n) {
      const int eighth = n / 2, half = n % 2;
      if constexpr (P::Crosswise) {
        const unsigned row = Side::warp_row() + 8 * eighth + g;
#pragma unroll
        for (int e = 0; e < 2; ++e) read.words[n][e] = load_as_word<unsigned char>(P::at(stage, k + 2 * t + e, row / 16, row % 16) + (2 * sixteenth + half) * P::Eighth);
      } else {
        read.words[n][0] = load_as_word<unsigned short>(P::at(stage, Side::warp_row() + g, k / 16 + sixteenth, 2 * t) + eighth * P::Eighth + 8 * half);
      }
    }
    return read;
  }

  __device__ __forceinline__ typename Side::Fragments finish(const Read& read, int step, int sixteenth) {
    typename Side::Fragments fragments;
#pragma unroll
    for (int n = 0; n < 2 * Side::Eighths; ++n) {
      auto& prologue = current[n / 2 * Chunks + sixteenth * 16 / Span].finish;
      decltype(prologue(0, 0)) pair[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const unsigned word = read.words[n][P::Crosswise ? e : 0], shift = P::Crosswise ? 0 : 8 * e;
        pair[e] = prologue(Element(word >> shift), widened(word, shift));
      }
      // Zeroes what lies beyond K again, since the prologue has changed the zeros there.
      const int left = depth - step * Tiles::TileK - Tiles::slice() * Tiles::WarpK - 16 * sixteenth - n % 2 * 8 - int(threadIdx.x % 4) * 2;
      fragments.words[Side::word(n / 2, n % 2)] = ft::pack<2>(pair).words[0] & (!IsRagged || left > 1 ? ~0u : left > 0 ? 0xffff : 0);
    }
    return fragments;
  }

  // Converts a byte to a float. The conversion instruction is slow, so this puts the byte into the
  // mantissa of a float where its last bit is worth 1, and subtracts that float.
  static __device__ __forceinline__ float widened(unsigned word, int shift) {
    const unsigned zero = (shift ? 0x47000000 : 0x4b000000) | (Element(-1) < 0) * 128 << shift;
#ifdef __CUDACC__
    // One instruction does the mask and the xor, where the compiler would use two.
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(255 << shift), "r"(zero));
#else
    word = (word & 255 << shift) ^ zero;
#endif
    return __uint_as_float(word) - __uint_as_float(zero);
  }
};

template <class P, int Chunk, bool IsRagged, class Start> __device__ __forceinline__ Bytes<P, Chunk, IsRagged, Start> bytes(int depth, Start start) { return {start, depth}; }

}  // namespace ft
