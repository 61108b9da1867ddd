// Turns a tile's accumulators, which the tensor cores leave scattered over a warp, into vectors
// along the output's rows. They pass through shared memory before the epilogue's arithmetic, so
// each thread has whole vectors, and the rest of the epilogue is an ordinary pointwise loop nest.
namespace ft {

#ifdef __CUDACC__
// These read the PTX registers in which mainloop.cuh leaves a tile's position and accumulators.
#define READ_HOOK(name) \
  __device__ __forceinline__ int hook_##name() { int value; asm volatile("mov.b32 %0, hook_" #name ";" : "=r"(value)); return value; }
READ_HOOK(row) READ_HOOK(column) READ_HOOK(matrix) READ_HOOK(start) READ_HOOK(end)
template <int Place> __device__ __forceinline__ float hook_sum() {
  float value;
  asm volatile("mov.b32 %0, hook_sum%1;" : "=f"(value) : "n"(Place));
  return value;
}
// CUTLASS numbers its own barriers from 8.
__device__ __forceinline__ void sync_consumers(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
#endif

// One thread's accumulators. `Groups` warpgroups share the tile, in slabs of 64 rows, of which a
// warp has 16. If `Transposed`, those rows are columns of the output. A thread takes its share one
// part at a time. A part is `Rows` vectors of `Lanes` elements, and `Across` threads lie side by
// side along a row of the output. If the tile's columns are paired, `Distance` apart, each part has
// two members.
template <class T, int TileM, int TileN, int Groups, bool Transposed, int Distance, int Lanes, int Across, int Rows, int Scratch>
struct Fragments {
  static constexpr int Columns = Distance ? TileN / 2 : TileN;  // of the epilogue's domain
  static constexpr int Width = Across * Lanes, RowStep = 32 / Across, Slabs = TileM / 64 / Groups;
  static constexpr int Stretch = Transposed ? Rows * RowStep : Width, PartsASlab = Columns / Stretch;
  // Eight rows pass through shared memory at a time. A vector of 32 bytes is kept as two pieces, to
  // avoid bank conflicts.
  static constexpr int Piece = Lanes * sizeof(T) > 16 ? Lanes / 2 : Lanes, Pieces = Lanes / Piece;
  static constexpr int Pitch = sizeof(T) == 2 || Pieces == 2 ? 72 : 40;
  static_assert(8 * Pitch * sizeof(T) <= Scratch && Columns % Stretch == 0 && !(Transposed && Distance));

  struct Part {
    Vector<Piece, T> pieces[Rows * Pieces];
    __device__ __forceinline__ T operator[](int place) { return unpack(pieces[place / Piece], place % Piece); }
  };

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 - 4;
  Vector<2, T> pairs[Slabs * TileN / 4];

  // A scale or a bias for each of this thread's accumulators, by its number.
  struct OfRows {
    float values[2 * Slabs];
    __device__ __forceinline__ float operator[](int place) { return values[place / (TileN / 2) * 2 + place / 2 % 2]; }
  };
  template <class S> struct OfColumns {
    Vector<2, S> pairs[TileN / 8];
    __device__ __forceinline__ float operator[](int place) { return float(pairs[place / 4 % (TileN / 8)][place % 2]); }
  };

  __device__ __forceinline__ OfRows of_rows(const float* terms, int length) const {
    OfRows found = {};
    const int first = corner(0, false) + lane / 4;
#pragma unroll
    for (int n = 0; n < 2 * Slabs; ++n)
      if (const int below = n / 2 * 64 * Groups + n % 2 * 8; below < length - first) found.values[n] = terms[first + below];
    return found;
  }

  // The halves of the tile start at the matmul's columns `left` and `right`.
  template <class S> __device__ __forceinline__ OfColumns<S> of_columns(const S* terms, int length, int left, int right) const {
    OfColumns<S> found = {};
#pragma unroll
    for (int j = 0; j < TileN / 8; ++j) {
      const int first = (j < TileN / 16 ? left : right) + lane % 4 * 2, beside = j % (TileN / 16) * 8;
      if (beside < length - first) found.pairs[j] = load<2>(terms + first + beside);
    }
    return found;
  }

  // This branch is never taken. Without it, ptxas might move a rounding ahead of the wait for the
  // tensor cores, and then make up for that by waiting after each of their instructions.
  __device__ __forceinline__ Fragments() {
    if (hook_row() < 0) __trap();
  }

  // Reads the accumulators, and rounds to T what `adjust` makes of each and of its number.
  template <class Adjust> __device__ __forceinline__ void read(Adjust adjust) {
    float sums[Slabs * TileN / 2];
    copy<0, Slabs * TileN / 2>(sums);
#pragma unroll
    for (int n = 0; n < Slabs * TileN / 4; ++n) {
      const T pair[] = {T(adjust(sums[2 * n], 2 * n)), T(adjust(sums[2 * n + 1], 2 * n + 1))};
      pairs[n] = pack<2>(pair);
    }
  }

  // Keeps ptxas from moving code across this point, with another branch that is never taken.
  __device__ __forceinline__ void fence() const {
    if (hook_column() < 0) __trap();
  }

  // Where this thread's first vector of a part lies in the output.
  __device__ __forceinline__ int row(int part) const { return corner(part, Transposed) + lane / Across; }
  __device__ __forceinline__ int vector(int part) const { return unsigned(corner(part, !Transposed)) / Lanes + lane % Across; }

  // Visits every `Step`th vector of each of the tile's rows, or of only the first row if not
  // `AllRows`. The loading warp uses this to prefetch.
  template <bool AllRows, int Step, class Visit> static __device__ __forceinline__ void sample(Visit visit) {
    constexpr int Height = Transposed ? TileN : TileM, Length = (Transposed ? TileM : Columns) / Lanes;
    constexpr int Samples = (Length + Step - 1) / Step;
    const int top = (Transposed ? hook_column() : hook_row()) * Height;
    const int left = (Transposed ? hook_row() : hook_column()) * Length;
#pragma unroll 4
    for (unsigned place = threadIdx.x; place < (AllRows ? Height : 1) * Samples; place += 32)
      visit(top + place / Samples, left + place % Samples * Step);
  }

  // Returns this thread's vectors of one part, after the warp has exchanged them in shared memory.
  __device__ __forceinline__ Part take(int wanted, int member) {
    Part part;
#pragma unroll
    for (int number = 0; number < Slabs * PartsASlab; ++number) {
      if (number != wanted) continue;  // registers have no run-time index
#pragma unroll
      for (int first = 0; first < Rows; first += 8 / RowStep) {
        scatter(pairs + number / PartsASlab * TileN / 4, number % PartsASlab * Stretch / 8, member, first * RowStep / 8);
        __syncwarp();
#pragma unroll
        for (int piece = 0; piece < 8 / RowStep * Pieces; ++piece) {
          const int row = piece / Pieces * RowStep + lane / Across;
          part.pieces[first * Pieces + piece] = load<Piece>(slot(row, lane % Across * Lanes + piece % Pieces * Piece));
        }
        __syncwarp();
      }
    }
    return part;
  }

  // Combines the accumulators of a thread's rows with those of the threads beside it. This follows
  // the last part of a slab. `keep` takes the tile's column, a row of the output, and its result.
  __device__ __forceinline__ static bool ends_slab(int part) { return (part + 1) % PartsASlab == 0; }
  template <class A, class Combine, class Keep> __device__ __forceinline__ void reduce_rows(int part, A* own, Combine combine, Keep keep) const {
    ft::fold_lanes<Rows, 1, Across>(own, combine, [&](int place, A result) { keep(hook_column(), row(part) + place * RowStep, result); });
  }

  // Combines the accumulators of a thread's lanes with those above and below it in its slab. `keep`
  // takes the slab's number in the output, a column, and its result.
  template <class A, class Combine, class Keep> __device__ __forceinline__ void reduce_columns(int part, A* own, Combine combine, Keep keep) const {
    static_assert(Width * sizeof(A) <= Scratch);
    const auto of_warp = [](int number) { return (A*)(arena() + number * Scratch); };
    ft::fold_lanes<Lanes, Across, 32>(own, combine, [&](int place, A result) { of_warp(warp)[lane % Across * Lanes + place] = result; });
    const int top = warp - warp % (4 * Groups), column = (warp - top) * 32 + lane;
    sync_consumers(1 + top / 4, 128 * Groups);
    if (column < Width) {
      A result = of_warp(top)[column];
#pragma unroll
      for (int other = 1; other < 4 * Groups; ++other) result = combine(result, of_warp(top + other)[column]);
      keep(hook_row() * Slabs + part / PartsASlab, corner(part, true) + column, result);
    }
    sync_consumers(1 + top / 4, 128 * Groups);
  }

 private:
  template <int First, int Count> static __device__ __forceinline__ void copy(float* sums) {
    if constexpr (Count == 1) sums[First] = hook_sum<First>();
    else copy<First, Count / 2>(sums), copy<First + Count / 2, Count - Count / 2>(sums);
  }

  __device__ __forceinline__ int corner(int part, bool along_n) const {
    if (along_n) return hook_column() * Columns + part % PartsASlab * Stretch;
    return hook_row() * TileM + part / PartsASlab * 64 * Groups + warp % (4 * Groups) * 16;
  }

  __device__ __forceinline__ T* slot(int row, int column) const {
    return (T*)(arena() + warp * Scratch) + row * Pitch + column % Lanes / Piece * 36 + column / Lanes * Piece + column % Piece;
  }

  // Writes eight rows of a slab to shared memory, from the domain's column 8 * `first`. Pair
  // 2 * j + h is in row lane / 4 + 8 * h of the warp's 16, at the tile's column 8 * j + 2 * (lane % 4).
  __device__ __forceinline__ void scatter(Vector<2, T>* own, int first, int member, int eighth) const {
    if constexpr (Transposed) {
#pragma unroll
      for (int n = 0; n < 4; ++n) *slot(lane % 4 * 2 + n % 2, lane / 4 + n / 2 * 8) = own[2 * (first + eighth) + n / 2][n % 2];
    } else {
      constexpr int Run = (Distance ? Distance : TileN) / 8;
      T* const start = slot(lane / 4, lane % 4 * 2);
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) *as_vector<2>(start + 8 / Pieces * j) = own[2 * (first + j + ((first + j) / Run + member) * Run) + eighth];
    }
  }
};

}  // namespace ft
