// Hands a tile's accumulators to the epilogue, in vectors that lie along the output's rows. They
// cross shared memory, where the parts of K from a block's slices and from a cluster's blocks are
// added. That order is fixed, and unlike atomics it leaves no counter to clear.
namespace ft {

// A tile's accumulators in shared memory, by lines of the output. If `Crosswise`, those are the
// tile's columns. If it has two `Members`, the two halves of a line are paired.
template <class Tiles, bool Crosswise, int Lanes, int Members> struct Sums {
  static constexpr int Lines = Crosswise ? Tiles::TileN : Tiles::TileM, Length = Crosswise ? Tiles::TileM : Tiles::TileN;
  static constexpr int Pitch = Length + (Crosswise ? 4 : 8), Vectors = Length / Members / Lanes, Piece = Lanes < 4 ? Lanes : 4;
  float* const tile = (float*)ft::arena();
  const int down, across;  // the tile's position in the output, in tiles

  __device__ __forceinline__ Sums(const Work& work, const Accumulators<Tiles>& acc)
      : down(Crosswise ? work.column : work.row), across(Crosswise ? work.row : work.column) {
    using Left = Side<Tiles, true>;
    using Right = Side<Tiles, false>;
    constexpr int Down = Crosswise ? 1 : Pitch, Across = Crosswise ? Pitch : 1, Gap = Right::row(0, 1) * Across;
    const int row = Tiles::warp_row() + Left::row(0, threadIdx.x % 32 / 4), column = Tiles::warp_column() + Right::row(0, threadIdx.x % 4 * 2);
    float* const corner = tile + Tiles::slice() * Lines * Pitch + row * Down + column * Across;
#pragma unroll
    for (int i = 0; i < Tiles::WarpM / 8; ++i) {
#pragma unroll
      for (int j = 0; j < Tiles::WarpN / 8; ++j) {
        const float* pair = acc.blocks[i / 2][j] + i % 2 * 2;
        float* const place = corner + Left::row(i, 0) * Down + Right::row(j, 0) * Across;
        if constexpr (Gap == 1) ft::store<2>(place, pair);
        else place[0] = pair[0], place[Gap] = pair[1];
      }
    }
    if constexpr (Tiles::Cluster > 1) ft::sync_cluster();
    else __syncthreads();
  }

  // Adds up one vector of each member.
  __device__ __forceinline__ void read(int line, int vector, float* sums) const {
#pragma unroll
    for (int part = 0; part < Tiles::Cluster * Tiles::Slices; ++part) {
      const float* terms = tile + (part % Tiles::Slices * Lines + line) * Pitch + vector * Lanes;
      if constexpr (Tiles::Cluster > 1) terms = ft::in_block(terms, part / Tiles::Slices);
#pragma unroll
      for (int piece = 0; piece < Members * Lanes; piece += Piece) {
        auto loaded = ft::load<Piece>(terms + piece / Lanes * (Length / 2) + piece % Lanes);
#pragma unroll
        for (int lane = 0; lane < Piece; ++lane) sums[piece + lane] = part ? sums[piece + lane] + loaded[lane] : loaded[lane];
      }
    }
  }
};

// Runs an epilogue with no reduction. `start(row, vector)` starts its own loads, and returns a
// closure that takes the accumulators.
template <class Tiles, bool Crosswise, int Lanes, int Members, int Batch, class Start>
__device__ __forceinline__ void finish(const Work& work, const Accumulators<Tiles>& acc, Start start) {
  using All = Sums<Tiles, Crosswise, Lanes, Members>;
  constexpr int Count = All::Lines * All::Vectors, Stride = Tiles::Threads * Tiles::Cluster;
  const All all(work, acc);
  // The blocks of a cluster interleave warp by warp, so that all have a share of even a small tile.
  const unsigned own = (threadIdx.x / 32 * Tiles::Cluster + blockIdx.y) * 32 + threadIdx.x % 32;
#pragma unroll 1
  for (unsigned first = own; first < Count; first += Batch * Stride) {
    Pending<decltype(start(0, 0))> epilogues[Batch];
    float sums[Batch][Members * Lanes] = {};
#pragma unroll
    for (int item = 0; item < Batch; ++item) {
      const unsigned number = first + item * Stride, line = number / All::Vectors, vector = number % All::Vectors;
      if (Count % (Batch * Stride) && number >= Count) continue;
      epilogues[item] = start(all.down * All::Lines + line, all.across * All::Vectors + vector);
      all.read(line, vector, sums[item]);
    }
#pragma unroll
    for (int item = 0; item < Batch; ++item) {
      if (Count % (Batch * Stride) && first + item * Stride >= Count) continue;
      // No block may end while another reads its shared memory. Storing a value that depends on
      // those reads makes the last barrier wait for them.
      if constexpr (Tiles::Cluster > 1)
        ((volatile float*)all.tile)[Tiles::Slices * All::Lines * All::Pitch + threadIdx.x] = sums[item][0] + sums[item][Members * Lanes - 1];
      epilogues[item].finish(sums[item]);
    }
  }
  if constexpr (Tiles::Cluster > 1) ft::sync_cluster();
}

// A warp's share of a tile whose epilogue reduces: some whole lines, or if it reduces `Down` the
// lines, some whole columns. `Across` of its threads lie side by side.
template <class All, int Lanes, bool Down> struct Strip {
  static constexpr int Across = All::Vectors % 4 == 0 ? 4 : All::Vectors % 2 == 0 ? 2 : 1, Height = 32 / Across;
  static constexpr int Count = Down ? All::Vectors / Across : (All::Lines + Height - 1) / Height;
  const All& all;
  const int line, vector;  // this thread's first

  __device__ __forceinline__ Strip(const All& all, int number)
      : all(all), line(!Down * number * Height + threadIdx.x % 32 / Across), vector(Down * number * Across + threadIdx.x % Across) {}

  template <class Visit> __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll 2
    for (int own = line, at = vector; own < All::Lines && at < All::Vectors; Down ? own += Height : at += Across) {
      float sums[Lanes];
      all.read(own, at, sums);
      visit(all.down * All::Lines + own, all.across * All::Vectors + at, sums);
    }
  }

  // Combines the threads' accumulators. `keep` takes the tile's number along the reduced side, a
  // position on the other, and its result.
  template <class A, class Combine, class Keep> __device__ __forceinline__ void reduce(A* own, Combine combine, Keep keep) const {
    ft::fold_lanes<Down ? Lanes : 1, Down ? Across : 1, Down ? 32 : Across>(own, combine, [&](int lane, A result) {
      if constexpr (Down) keep(all.down, (all.across * All::Vectors + vector) * Lanes + lane, result);
      else if (line < All::Lines) keep(all.across, all.down * All::Lines + line, result);
    });
  }
};

template <class Tiles, bool Crosswise, int Lanes, bool Down> using StripOf = Strip<Sums<Tiles, Crosswise, Lanes, 1>, Lanes, Down>;

// Runs an epilogue that reduces, by calling `run` with each of this warp's strips.
template <class Tiles, bool Crosswise, int Lanes, bool Down, class Run>
__device__ __forceinline__ void finish_in_strips(const Work& work, const Accumulators<Tiles>& acc, Run run) {
  static_assert(Tiles::Cluster == 1);
  using Own = StripOf<Tiles, Crosswise, Lanes, Down>;
  const Sums<Tiles, Crosswise, Lanes, 1> all(work, acc);
#pragma unroll 1
  for (int number = threadIdx.x / 32; number < Own::Count; number += Tiles::Threads / 32) run(Own(all, number));
}

}  // namespace ft
