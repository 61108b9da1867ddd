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

template <int M, int N, int K, int WarpRows, int WarpColumns, int WarpDepth, int StageCount, int ClusterBlocks> struct Tiling {
  static constexpr int TileM = M, TileN = N, TileK = K, WarpM = WarpRows, WarpN = WarpColumns, WarpK = WarpDepth;
  static constexpr int Stages = StageCount, Cluster = ClusterBlocks;
  static constexpr int Down = M / WarpM, Across = N / WarpN, Slices = K / WarpK, Threads = 32 * Down * Across * Slices;
  // Blocks go along bands of this many rows of tiles, to share what L2 holds.
  static constexpr unsigned Band = 8;

  // Where this warp's part of the tile starts.
  static __device__ __forceinline__ int warp_row() { return threadIdx.x / 32 % Down * WarpM; }
  static __device__ __forceinline__ int warp_column() { return threadIdx.x / (32 * Down) % Across * WarpN; }
  static __device__ __forceinline__ int slice() { return Slices == 1 ? 0 : threadIdx.x / (32 * Down * Across); }

  static __device__ __forceinline__ Work work(unsigned m, unsigned n, unsigned k, unsigned splits) {
    const unsigned rows = (m + M - 1) / M, columns = (n + N - 1) / N, steps = (k + K - 1) / K;
    const unsigned matrix = blockIdx.x / (rows * columns), tile = blockIdx.x % (rows * columns);
    const unsigned top = tile / Band / columns * Band, place = tile - top * columns;
    const unsigned height = rows - top < Band ? rows - top : Band;
    const unsigned parts = splits * Cluster, part = matrix % splits * Cluster + blockIdx.y;
    const unsigned each = steps / parts, longer = steps % parts, first = part * each + (part < longer ? part : longer);
    return {int(top + place % height), int(place / height), int(matrix), int(first), int(first + each + (part < longer)), int(steps)};
  }
};

// One operand's side of a tile: A's if `Left`, and else B's. Its rows go along M or N.
template <class T, bool Left> struct Side {
  using Tiles = T;
  static constexpr bool IsLeft = Left;
  // `Eighths` counts a warp's groups of 8 rows.
  static constexpr int Rows = Left ? T::TileM : T::TileN, Eighths = (Left ? T::WarpM : T::WarpN) / 8;

  static __device__ __forceinline__ int warp_row() { return Left ? T::warp_row() : T::warp_column(); }
  static __device__ __forceinline__ int first_row(const Work& work) { return (Left ? work.row : work.column) * Rows; }

  // The number of an 8x8 block's register among those for 16 of K, in the order that the matrix
  // instruction takes them.
  static __device__ __forceinline__ constexpr int word(int eighth, int half) { return Left ? eighth / 2 * 4 + half * 2 + eighth % 2 : eighth * 2 + half; }
  struct Fragments { unsigned words[2 * Eighths]; };
};

// Storage for a closure, which C++ can neither assign nor default-construct. A closure that has
// captured the results of loads holds them in registers, and waits for them only when it is called.
template <class Closure> union Pending {
  Closure finish;
  __device__ __forceinline__ Pending() {}
  __device__ __forceinline__ void operator=(const Closure& started) { new (&finish) Closure(started); }
};

}  // namespace ft
