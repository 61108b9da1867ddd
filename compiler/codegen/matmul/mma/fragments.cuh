// An operand's second load: from its panel to the registers of the matrix instruction, a span of K
// at a time. Lane 4 * g + t has a word for each 8x8 block: two elements of row g.
//
// Which two does not matter, if both operands agree. A span is four runs, and the lane has run t. So
// a packed operand's word never leaves the thread that loaded it.
namespace ft {

// The second load for 16-bit elements, by the warp-wide matrix load `Load` where that can serve.
template <class P, class Load> struct Matrices {
  using Side = typename P::Side;
  using Tiles = typename P::Tiles;
  using Read = typename Side::Fragments;

  __device__ __forceinline__ void fetch(int, int, bool) {}
  __device__ __forceinline__ Read finish(const Read& read, int, int) { return read; }

  __device__ __forceinline__ Read read(char* stage, int span) const {
    Read read;
    if constexpr (Tiles::Run > 2 && !P::Crosswise) {
      const unsigned byte = 2 * (Tiles::slice() * Tiles::WarpK + span * Tiles::Span + threadIdx.x % 4 * Tiles::Run);
      const char* const first = P::at(stage, Side::warp_row() + threadIdx.x % 32 / 4, byte / 16, byte % 16);
#pragma unroll
      for (int eighth = 0; eighth < Side::Eighths; ++eighth) read.put(eighth, *(const Run<Tiles::Run / 2>*)(first + eighth * P::Eighth));
    } else {
#pragma unroll
      for (int part = 0; part < Tiles::Span / 16; ++part) {
        unsigned* const words = read.words[part];
#pragma unroll
        for (int first = 0; first + 1 < Side::Eighths; first += 2) Load::template matrices<4>(words + 2 * first, place(stage, first, span, part, 4));
        if constexpr (Side::Eighths % 2) Load::template matrices<2>(words + 2 * Side::Eighths - 2, place(stage, Side::Eighths - 1, span, part, 2));
      }
    }
    return read;
  }

  // Lane 8 * i + r points at line r of the block that goes into word i.
  static __device__ __forceinline__ char* place(char* stage, int first, int span, int part, int count) {
    const unsigned block = threadIdx.x / 8 % count, line = threadIdx.x % 8;
    const unsigned eighth = Side::warp_row() / 8 + (Side::IsLeft ? block % 2 : block / 2), half = Side::IsLeft ? block / 2 : block % 2;
    if (!P::Crosswise) return P::at(stage, 8 * eighth + line, Tiles::slice() * (Tiles::WarpK / 8) + half + 2 * span) + first * P::Eighth;
    const unsigned k = Tiles::Run == 2 ? 8 * half + line : line / 2 * Tiles::Run + 4 * part + 2 * half + line % 2;
    return P::at(stage, Tiles::slice() * Tiles::WarpK + k, eighth + first) + span * Tiles::Span / 8 * P::Eighth;
  }
};

// A value that is loaded long before its use. Moving a short one to another register would wait for
// the load, so it is kept as a whole word.
template <class T> struct Early {
  Vector<(sizeof(T) + 3) / 4, unsigned> kept;
  __device__ __forceinline__ T value() { return *(T*)kept.words; }
};

template <class T> __device__ __forceinline__ Early<T> load_early(const T* global, index_t offset) {
  Early<T> early;
#ifdef __CUDACC__
  if constexpr (sizeof offset == 4) asm("" : "+r"(*(int*)&offset));  // so that one instruction widens and adds it
  const auto address = __cvta_generic_to_global(global + offset);
  if constexpr (sizeof(T) == 1) asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(early.kept.words[0]) : "l"(address) : "memory");
  else if constexpr (sizeof(T) == 2) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(early.kept.words[0]) : "l"(address) : "memory");
  else
#endif
    *(T*)early.kept.words = global[offset];
  return early;
}

// The closures that unpack a thread's words: one for each `Height` of its rows, and each `Chunk` of K.
// `start(rows, chunk)` loads what those share, such as a scale, and returns the closure. A `Chunk` of 0
// is all of K.
template <class P, int Chunk, bool IsRagged, class Start> struct Unpackers {
  using Side = typename P::Side;
  using Tiles = typename P::Tiles;
  static constexpr int Chunks = Chunk ? Tiles::WarpK / Chunk : 1, Spans = Tiles::WarpK / Tiles::Span, Count = Side::Eighths / Side::Height * Chunks;

  Start start;
  int depth;  // K
  Pending<decltype(start(0, 0))> current[Count], next[Count];

  // Makes the last fetch's closures the current ones, and starts the loads for `step`.
  __device__ __forceinline__ void fetch(int first_row, int step, bool is_first) {
    const int line = unsigned(first_row + Side::warp_row()) / Side::Height + threadIdx.x % 32 / 4, chunk = Chunk ? (step * Tiles::Slices + Tiles::slice()) * Chunks : 0;
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      if (!is_first) current[n] = next[n].finish;
      if (is_first || Chunk) next[n] = start(line + n / Chunks * 8, chunk + n % Chunks);
    }
  }

  // Unpacks the words of a run that is `k` into its span. A closure takes that run's number in its chunk.
  template <class... Words> __device__ __forceinline__ auto unpack(int eighth, int span, unsigned k, Words... words) {
    return current[eighth / Side::Height * Chunks + span * Chunks / Spans].finish((span % (Spans / Chunks) * Tiles::Span + k) / Tiles::Run, words...);
  }

  // Zeroes what lies beyond K in a pair that is `k` into its span, since the prologue has changed the zeros there.
  __device__ __forceinline__ unsigned inside(unsigned pair, int step, int span, int k) const {
    const int left = depth - step * Tiles::TileK - Tiles::slice() * Tiles::WarpK - span * Tiles::Span - k;
    return pair & (!IsRagged || left > 1 ? ~0u : left > 0 ? 0xffff : 0);
  }
};

// The second load for elements of 8 or 4 bits, as words along K that the prologue then takes apart.
template <class P, class Own> struct WordsAlong : Own {
  using Side = typename P::Side;
  using Tiles = typename P::Tiles;
  static constexpr int Size = sizeof(typename P::Element), Pieces = P::Crosswise ? 4 / Size : 1;
  struct Read { unsigned pieces[Pieces][Side::Eighths]; };  // of each word

  __device__ __forceinline__ Read read(char* stage, int span) const {
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first = Tiles::slice() * Own::Spans;
    Read read;
    if constexpr (P::Crosswise) {
#pragma unroll
      for (int n = 0; n < Pieces * Side::Eighths; ++n) {
        // Half of the lanes take their bytes in another order, and so from other banks.
        const unsigned byte = (Side::warp_row() + n / Pieces * 8 + g) * Size, piece = Size == 1 ? n % 4 ^ t / 2 : 0;
        const char* const own = P::at(stage, ((first + span) * 4 + t) * Pieces + piece, byte / 16, byte % 16);
        read.pieces[n % Pieces][n / Pieces] = Size == 1 ? *(const unsigned char*)own : *(const unsigned*)own;
      }
    } else {
      constexpr int Count = Side::Eighths % 4 ? 2 : 4;
      const auto at = [&](int line, int byte) { return P::at(stage, Side::warp_row() + line, first + span, byte); };
#pragma unroll
      for (int n = 0; n + Count <= Side::Eighths; n += Count) ft::LoadRows::matrices<Count>(read.pieces[0] + n, at(threadIdx.x % (8 * Count), 0) + n * P::Eighth);
      if constexpr (Side::Eighths % 2) read.pieces[0][Side::Eighths - 1] = *(const unsigned*)(at(g, 4 * t) + (Side::Eighths - 1) * P::Eighth);
    }
    return read;
  }

  __device__ __forceinline__ typename Side::Fragments finish(const Read& read, int step, int span) {
    typename Side::Fragments fragments;
#pragma unroll
    for (int eighth = 0; eighth < Side::Eighths; ++eighth) {
      unsigned word = read.pieces[0][eighth];
      if constexpr (Pieces == 4) {
        const auto two = [&](int first) { return __byte_perm(read.pieces[first][eighth], read.pieces[first + 1][eighth], 0x40); };
        word = __byte_perm(two(0), two(2), threadIdx.x % 4 < 2 ? 0x5410 : 0x4501);
      }
      auto run = Own::unpack(eighth, span, threadIdx.x % 4 * Tiles::Run, word);
#pragma unroll
      for (int n = 0; n < Tiles::Run / 2; ++n) run.words[n] = Own::inside(run.words[n], step, span, threadIdx.x % 4 * Tiles::Run + 2 * n);
      fragments.put(eighth, run);
    }
    return fragments;
  }
};

// The same, where a word has eight rows. A thread keeps them all, as its row in each of eight eighths,
// and two words that are neighbours along K give it a pair for each.
template <class P, class Own> struct WordsAcross : Own {
  using Side = typename P::Side;
  using Tiles = typename P::Tiles;
  static constexpr int Count = Side::Eighths / 8 * 2;
  struct Read { unsigned words[Count][2]; };  // for each half of a span, in each 64 rows

  __device__ __forceinline__ Read read(char* stage, int span) const {
    Read read;
#pragma unroll
    for (int n = 0; n < 2 * Count; ++n) {
      const unsigned byte = Side::warp_row() / 2 + n / 4 * 32 + threadIdx.x % 32 / 4 * 4;
      const char* const own = P::at(stage, Tiles::slice() * Tiles::WarpK + threadIdx.x % 4 * 2 + n % 2, byte / 16, byte % 16);
      read.words[n / 2][n % 2] = *(const unsigned*)(own + (2 * span + n / 2 % 2) * P::Eighth);
    }
    return read;
  }

  __device__ __forceinline__ typename Side::Fragments finish(const Read& read, int step, int span) {
    typename Side::Fragments fragments;
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int first = n / 2 * 8, half = n % 2, k = 8 * half + threadIdx.x % 4 * 2;
      const auto pairs = Own::unpack(first, span, k, read.words[n][0], read.words[n][1]);
#pragma unroll
      for (int row = 0; row < 8; ++row) fragments.words[0][Side::word(first + row, half)] = Own::inside(pairs.words[row], step, span, k);
    }
    return fragments;
  }
};

template <class P, int Chunk, bool IsRagged, class Start> __device__ __forceinline__ auto packed(int depth, Start start) {
  using Own = Unpackers<P, Chunk, IsRagged, Start>;
  if constexpr (P::Side::Height > 1) return WordsAcross<P, Own>{{start, depth}};
  else return WordsAlong<P, Own>{{start, depth}};
}

}  // namespace ft
