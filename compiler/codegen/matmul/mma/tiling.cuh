// Divides a matmul among blocks, and a block's tile among its warps.
namespace ft {

// A block's work: one tile, over one range of K. `row` and `column` count tiles, and `first`, `end`
// and `past` count steps of `TileK`.
struct Work {
  int row, column;
  int matrix;  // the batch member times the splits of K, plus this block's split
  int first, end;
  int past;  // a step that lies beyond K, where operands read nothing

  __device__ __forceinline__ int step(int number) const { return number < end ? number : past; }
};

template <int M, int N, int K, int WarpRows, int WarpColumns, int WarpDepth, int StageCount, int ClusterBlocks, int RunLength, int LeftRows, int RightRows>
struct Tiling {
  static constexpr int TileM = M, TileN = N, TileK = K, WarpM = WarpRows, WarpN = WarpColumns, WarpK = WarpDepth;
  static constexpr int Stages = StageCount, Cluster = ClusterBlocks;
  // A thread takes a run of adjacent elements along K, and a warp takes a span at a time.
  static constexpr int Run = RunLength, Span = Run == 8 ? 32 : 16;
  // It takes so many adjacent rows of the left operand, and of the right one.
  static constexpr int LeftHeight = LeftRows, RightHeight = RightRows;
  static constexpr int Down = M / WarpM, Across = N / WarpN, Slices = K / WarpK, Threads = 32 * Down * Across * Slices;
  // Blocks go along bands of this many rows of tiles, to share what L2 holds.
  static constexpr unsigned Band = 8;

  // Where this warp's part of the tile starts.
  static __device__ __forceinline__ int warp_row() { return threadIdx.x / 32 % Down * WarpM; }
  static __device__ __forceinline__ int warp_column() { return threadIdx.x / (32 * Down) % Across * WarpN; }
  static __device__ __forceinline__ int slice() { return Slices == 1 ? 0 : threadIdx.x / (32 * Down * Across); }

  static __device__ __forceinline__ Work work(unsigned m, unsigned n, unsigned k, unsigned splits) {
    const unsigned rows = (m + M - 1) / M, columns = (n + N - 1) / N;
    const unsigned matrix = blockIdx.x / (rows * columns), tile = blockIdx.x % (rows * columns);
    const unsigned top = tile / Band / columns * Band, place = tile - top * columns;
    const unsigned height = rows - top < Band ? rows - top : Band;
    return work_at(top + place % height, place / height, matrix, k, splits);
  }

  static __device__ __forceinline__ Work work_at(int row, int column, unsigned matrix, unsigned k, unsigned splits) {
    const unsigned steps = (k + K - 1) / K, parts = splits * Cluster, part = matrix % splits * Cluster + blockIdx.y;
    const unsigned each = steps / parts, longer = steps % parts, first = part * each + (part < longer ? part : longer);
    return {row, column, int(matrix), int(first), int(first + each + (part < longer)), int(steps)};
  }
};

// A thread's run of 16-bit elements, in pairs.
template <int Pairs> struct alignas(4 * Pairs) Run { unsigned words[Pairs]; };

// One operand's side of a tile: A's if `Left`, and else B's. Its rows go along M or N.
template <class T, bool Left> struct Side {
  using Tiles = T;
  static constexpr bool IsLeft = Left;
  // `Eighths` counts a warp's groups of 8 rows.
  static constexpr int Rows = Left ? T::TileM : T::TileN, Eighths = (Left ? T::WarpM : T::WarpN) / 8, Height = Left ? T::LeftHeight : T::RightHeight;

  static __device__ __forceinline__ int warp_row() { return Left ? T::warp_row() : T::warp_column(); }
  static __device__ __forceinline__ int first_row(const Work& work) { return (Left ? work.row : work.column) * Rows; }
  // Which of a warp's rows the matrix instruction takes as row `g` of an eighth.
  static __device__ __forceinline__ constexpr int row(int eighth, int g) { return (eighth / Height * 8 + g) * Height + eighth % Height; }

  // The number of an 8x8 block's register among those for 16 of K, in the order that the matrix
  // instruction takes them.
  static __device__ __forceinline__ constexpr int word(int eighth, int half) { return Left ? eighth / 2 * 4 + half * 2 + eighth % 2 : eighth * 2 + half; }
  struct Fragments {
    unsigned words[T::Span / 16][2 * Eighths];

    template <int Pairs> __device__ __forceinline__ void put(int eighth, Run<Pairs> run) {
#pragma unroll
      for (int n = 0; n < Pairs; ++n) words[n / 2][word(eighth, n % 2)] = run.words[n];
    }
  };
};

// Storage for a closure, which C++ can neither assign nor default-construct. A closure that has
// captured the results of loads holds them in registers, and waits for them only when it is called.
template <class Closure> union Pending {
  Closure finish;
  __device__ __forceinline__ Pending() {}
  __device__ __forceinline__ void operator=(const Closure& started) { new (&finish) Closure(started); }
};

}  // namespace ft
