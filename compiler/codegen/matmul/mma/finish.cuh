// Hands a tile's accumulators to the epilogue, in vectors that lie along the output's rows. They
// cross shared memory, where the parts of K from a block's slices and from a cluster's blocks are
// added. That order is fixed, and unlike atomics it leaves no counter to clear.
namespace ft {

// Runs the epilogue on a tile. If `Crosswise`, the output's rows are the tile's columns.
// `start(row, vector)` starts the epilogue's own loads, and returns a closure that takes the
// accumulators.
template <class Tiles, bool Crosswise, int Lanes, int Batch, class Start>
__device__ __forceinline__ void finish(const Work& work, const Accumulators<Tiles>& acc, Start start) {
  constexpr int Lines = Crosswise ? Tiles::TileN : Tiles::TileM, Length = Crosswise ? Tiles::TileM : Tiles::TileN;
  constexpr int Pitch = Length + (Crosswise ? 4 : 8), Vectors = Length / Lanes, Count = Lines * Vectors;
  constexpr int Stride = Tiles::Threads * Tiles::Cluster, Piece = Lanes < 4 ? Lanes : 4;
  float* const tile = (float*)ft::arena();

  const int row = Tiles::warp_row() + threadIdx.x % 32 / 4, column = Tiles::warp_column() + threadIdx.x % 4 * 2;
  float* const corner = tile + Tiles::slice() * Lines * Pitch + (Crosswise ? column * Pitch + row : row * Pitch + column);
#pragma unroll
  for (int i = 0; i < Tiles::WarpM / 8; ++i) {
#pragma unroll
    for (int j = 0; j < Tiles::WarpN / 8; ++j) {
      const float* pair = acc.blocks[i / 2][j] + i % 2 * 2;
      if constexpr (Crosswise) corner[8 * j * Pitch + 8 * i] = pair[0], corner[(8 * j + 1) * Pitch + 8 * i] = pair[1];
      else ft::store<2>(corner + 8 * i * Pitch + 8 * j, pair);
    }
  }
  if constexpr (Tiles::Cluster > 1) ft::sync_cluster();
  else __syncthreads();

  const int top = (Crosswise ? work.column : work.row) * Lines, left = (Crosswise ? work.row : work.column) * Vectors;
  // The blocks of a cluster interleave warp by warp, so that all have a share of even a small tile.
  const unsigned own = (threadIdx.x / 32 * Tiles::Cluster + blockIdx.y) * 32 + threadIdx.x % 32;
#pragma unroll 1
  for (unsigned first = own; first < Count; first += Batch * Stride) {
    Pending<decltype(start(0, 0))> epilogues[Batch];
    float sums[Batch][Lanes] = {};
#pragma unroll
    for (int item = 0; item < Batch; ++item) {
      const unsigned number = first + item * Stride, line = number / Vectors, vector = number % Vectors;
      if (Count % (Batch * Stride) && number >= Count) continue;
      epilogues[item] = start(top + line, left + vector);
#pragma unroll
      for (int part = 0; part < Tiles::Cluster * Tiles::Slices; ++part) {
        const float* terms = tile + (part % Tiles::Slices * Lines + line) * Pitch + vector * Lanes;
        if constexpr (Tiles::Cluster > 1) terms = ft::in_block(terms, part / Tiles::Slices);
#pragma unroll
        for (int piece = 0; piece < Lanes; piece += Piece) {
          auto loaded = ft::load<Piece>(terms + piece);
#pragma unroll
          for (int lane = 0; lane < Piece; ++lane) sums[item][piece + lane] = part ? sums[item][piece + lane] + loaded[lane] : loaded[lane];
        }
      }
    }
#pragma unroll
    for (int item = 0; item < Batch; ++item) {
      if (Count % (Batch * Stride) && first + item * Stride >= Count) continue;
      // No block may end while another reads its shared memory. Storing a value that depends on
      // those reads makes the last barrier wait for them.
      if constexpr (Tiles::Cluster > 1) ((volatile float*)tile)[Tiles::Slices * Lines * Pitch + threadIdx.x] = sums[item][0] + sums[item][Lanes - 1];
      epilogues[item].finish(sums[item]);
    }
  }
  if constexpr (Tiles::Cluster > 1) ft::sync_cluster();
}

}  // namespace ft
