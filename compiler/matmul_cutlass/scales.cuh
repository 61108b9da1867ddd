// Finds the scales of 8-bit floats that change with each block of 128 along K.

// One operand's. A `shift` of 7 gives 128 lines one scale. gemm.py packs the fields in order.
struct ScaleLayout {
  int line_stride, shift, last_line, block_stride, last_block;

  __device__ __forceinline__ float at(const float* scales, int line, int block) const {
    return scales[(block < last_block ? block : last_block) * block_stride + ((line < last_line ? line : last_line) >> shift) * line_stride];
  }
};

// The scales of one thread's accumulators, for one block. B has one for each half of the tile. Or it
// has one for each column, and each lane of a warp then holds those of every 32nd.
template <int Slabs> struct BlockScales {
  static constexpr int Count = Summing == ByColumns ? (TileN + 31) / 32 : 2;
  float of_rows[Slabs][2], of_columns[Count];

  // `row` is the thread's first, and `halves` has the first column of each half.
  __device__ __forceinline__ void load(const float* const* scales, const ScaleLayout* layouts, int row, const int* halves, int block, int lane) {
#pragma unroll
    for (int n = 0; n < 2 * Slabs; ++n) of_rows[n / 2][n % 2] = layouts[0].at(scales[0], row + n / 2 * (TileM / Slabs) + n % 2 * 8, block);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int column = Summing == ByColumns ? 32 * n + lane : n * TileN / 2;
      of_columns[n] = layouts[1].at(scales[1], column < TileN / 2 ? halves[0] + column : halves[1] + column - TileN / 2, block);
    }
  }

  __device__ __forceinline__ float of_row(int slab, int row) const { return of_rows[slab][row]; }

  // For one of the thread's `TileN / 4` columns. `from(n, lane)` gives that lane's `of_columns[n]`.
  template <class From> __device__ __forceinline__ float of_column(int column, From from) const {
    if constexpr (Summing == ByColumns) return from(column / 8, column % 8 / 2 * 8 + column % 2 + threadIdx.x % 4 * 2);
    else return of_columns[column / (TileN / 8)];
  }
  __device__ __forceinline__ float of_column(int column) const {
    return of_column(column, [&](int n, int lane) { return __shfl_sync(~0u, of_columns[n], lane); });
  }
};
