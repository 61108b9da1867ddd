// The tiles in shared memory, and how a thread's accumulators lie in a tile of scores.
//
// Of every 16 rows and 32 columns, the matrix instructions give lane 4 * g + t the rows g and g + 8,
// and the columns 8 * j + 2 * t and the one after, for j up to 4. The operands' lines are shuffled
// as they are loaded, so that those are in truth two adjacent rows and eight adjacent columns. A
// bias or a mask can then be loaded in whole vectors.
namespace ft {

// The true row, or column, at a place in shared memory. Both only move bits.
struct RowOrder {
  static __device__ __forceinline__ constexpr int at(int place) { return (place & ~15) | (place & 7) << 1 | (place & 8) >> 3; }
};
struct ColumnOrder {
  static __device__ __forceinline__ constexpr int at(int place) { return (place & ~30) | (place & 6) << 2 | (place & 24) >> 2; }
};

// Among a thread's accumulators, the one for a row and a lane of its nth vector of columns.
__device__ __forceinline__ constexpr int slot(int n, int row, int lane) { return 16 * n + lane / 2 * 4 + 2 * row + lane % 2; }

// The number of this thread's first vector of columns. It has every fourth.
__device__ __forceinline__ int first_vector() { return threadIdx.x % 4; }

// Some lines of an operand, each of `Width` elements and then zeros up to a multiple of 32. They
// are cut into strips of 128 bytes, with the swizzle that wgmma reads and ldmatrix needs.
template <class T, int LineCount, int Width> struct Tile {
  static constexpr int Lines = LineCount, Lanes = 16 / sizeof(T), Padded = (Width + 31) / 32 * 32;
  static constexpr int Vectors = Width / Lanes, Strips = (Padded / Lanes + 7) / 8;
  static constexpr int StripBytes = 128 * Lines, Bytes = Strips * StripBytes;
  static constexpr int Depth = (Vectors + 1) / 2;  // in steps of 32 bytes, which one instruction takes

  static __device__ __forceinline__ constexpr unsigned offset(unsigned line, unsigned vector) { return vector / 8 * StripBytes + 128 * line + 16 * ((vector ^ line) % 8); }
};

// A line of an operand in global memory.
template <class T> struct Line {
  const T* first;
  bool exists;
};

// `first + count * stride`. Left to itself, the compiler would take that apart, keep the parts from
// step to step, and spill them.
template <class T, class Stride> __device__ __forceinline__ const T* advanced(const T* first, int count, Stride stride) {
#ifdef __CUDACC__
  if constexpr (sizeof(Stride) == 4) {
    asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(stride), "r"(int(count * sizeof(T))));
    return first;
  }
#endif
  return first + (long long)count * stride;
}

// Starts to copy a tile, whose lines `locate` finds. `thread` counts the `Threads` that do so. If
// the lines are `EvenlySpaced`, each address takes one instruction.
template <class Own, class Order, int Threads, bool EvenlySpaced, class Locate>
__device__ __forceinline__ void copy_tile(char* tile, int thread, index_t first_line, index_t member, Locate locate) {
  char* const own = tile + Own::offset(thread / 8, thread % 8);
  const index_t own_line = first_line + Order::at(thread / 8), stride = locate(member, 1).first - locate(member, 0).first;
  const auto* const first = locate(member, own_line).first + thread % 8 * Own::Lanes;
#pragma unroll
  for (int place = 0; place < (Own::Strips ? Own::Lines : 0); place += Threads / 8) {
    const auto line = locate(member, own_line + Order::at(place));
    const auto* const source = EvenlySpaced ? ft::advanced(first, Order::at(place), stride) : line.first + thread % 8 * Own::Lanes;
#pragma unroll
    for (int strip = 0; strip < Own::Strips; ++strip) {
      const bool is_wanted = line.exists && (8 * strip + 8 <= Own::Vectors || 8 * strip + thread % 8 < Own::Vectors);
      ft::copy_async(own + strip * Own::StripBytes + 128 * place, source + 8 * strip * Own::Lanes, is_wanted ? 16 : 0);
    }
  }
}

// Exchanges a row's results among four lanes, which have pairs of columns that lie eight apart, so
// that each has eight adjacent ones.
template <class T> __device__ __forceinline__ void gather_columns(T (&results)[8]) {
  ft::Vector<2, T> pairs[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) pairs[n] = ft::pack<2>(results + 2 * n);
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n & distance) continue;
      const auto low = pairs[n], high = pairs[n + distance], other = ft::from_partner(is_upper ? low : high, distance);
      pairs[n] = is_upper ? other : low, pairs[n + distance] = is_upper ? high : other;
    }
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) results[n] = pairs[n / 2][n % 2];
}

// What the loading warps tell the others with each pair of streamed tiles.
struct alignas(16) Step {
  enum { WHOLE = 1, ENDS_RUN = 2, ENDS_ITEM = 4, STOP = 8 };
  int flags, column_tile, member, row_tile, group, split;
};

// A block's shared memory. `C` is a kernel's configuration, which kernel.py writes.
template <class C> struct Shared {
  using T = typename C::Element;
  template <int Which> using Resident = Tile<T, C::Rows, Which == 0 ? C::FirstWidth : C::Products == 2 ? C::SecondWidth : 0>;
  template <int Which> using Streamed = Tile<T, C::Columns, Which == 0 ? C::FirstWidth : C::SecondWidth>;

  char residents[C::Holds][Resident<0>::Bytes + Resident<1>::Bytes];
  char stages[C::Stages][Streamed<0>::Bytes + Streamed<1>::Bytes];
  alignas(16) char staged[C::Stages][C::Columns * C::StagedBytes + 16];  // the values for each column
  Step steps[C::Stages];
  Barrier filled[C::Stages], emptied[C::Stages], released[C::Holds];
  int next_items[2];

  template <int Which> __device__ __forceinline__ char* resident(unsigned place) { return residents[place] + Which * Resident<0>::Bytes; }
  template <int Which> __device__ __forceinline__ char* streamed(unsigned place) { return stages[place] + Which * Streamed<0>::Bytes; }

  static __device__ __forceinline__ Shared& get() {
    static_assert(sizeof(Shared) <= C::SharedBytes);
#ifdef __CUDACC__
    extern __shared__ __align__(1024) char aligned[];  // as the swizzle needs
    return *(Shared*)aligned;
#else
    return *(Shared*)host::arena();
#endif
  }
};

}  // namespace ft
