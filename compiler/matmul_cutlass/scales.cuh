// Finds the scales of 8-bit floats that change with each block of 128 along K.

// One operand's. A `shift` of 7 gives 128 lines one scale. gemm.py packs the fields in order.
struct ScaleLayout {
  int line_stride, shift, last_line, block_stride, last_block;

  __device__ __forceinline__ float at(const float* scales, int line, int block) const {
    return scales[((line < last_line ? line : last_line) >> shift) * line_stride + (block < last_block ? block : last_block) * block_stride];
  }
};

// The scales of one thread's accumulators, for one block. B has one for each half of the tile, or
// else one for each column.
template <int Slabs> struct BlockScales {
  static constexpr int Count = Summing == ByColumns ? TileN / 4 : 2;
  float of_rows[Slabs][2], of_columns[Count];

  // `row` is the thread's first, and `halves` has the first column of each half.
  __device__ __forceinline__ void load(const float* const* scales, const ScaleLayout* layouts, int row, const int* halves, int block) {
#pragma unroll
    for (int n = 0; n < 2 * Slabs; ++n) of_rows[n / 2][n % 2] = layouts[0].at(scales[0], row + n / 2 * (TileM / Slabs) + n % 2 * 8, block);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int within = n % (Count / 2), column = Summing == ByColumns ? within / 2 * 8 + threadIdx.x % 4 * 2 + within % 2 : 0;
      of_columns[n] = layouts[1].at(scales[1], halves[n / (Count / 2)] + column, block);
    }
  }

  // The factor for accumulator number `place` of a slab.
  __device__ __forceinline__ float operator()(int slab, int place) const {
    return of_rows[slab][place / 2 % 2] * of_columns[Summing == ByColumns ? place / 4 * 2 + place % 2 : place / (TileN / 4)];
  }
};
