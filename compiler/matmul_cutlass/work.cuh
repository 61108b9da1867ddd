// Deals a product's tiles to the blocks of a grid that stays on the GPU until all are done.

// Divides without a division. The fields are those of `ft::Inverse`.
struct Divisor {
  int value;
  unsigned multiplier, shift;

  // Returns the remainder, and leaves the quotient.
  __device__ __forceinline__ int peel(int& number) const {
    const int whole = number;
    number = (__umulhi(whole, multiplier) + whole) >> shift;
    return whole - number * value;
  }
};

// One tile, over one stretch of K. `row` and `column` count tiles.
struct Work {
  int row, column, matrix;  // `matrix` counts the splits of each batch's member too
  int first_step, steps;    // along K
  int a_matrix, b_matrix;   // the operands' batch coordinates
  int start, end;           // of its group, in a grouped matmul. `row` counts from a group of rows' start.
};

// Clusters go along a band a few of them wide, and back along the next, to reuse what L2 holds.
// The fields are packed in this order by gemm.py.
struct Schedule {
  int total, is_along_m, full_bands, steps, longer_splits;
  Divisor per_matrix, per_band, width, last_width, splits, batches[3];
  int length, a_strides[3], b_strides[3];

  __device__ __forceinline__ Work operator[](int number) const {
    int band = per_matrix.peel(number);
    int along = per_band.peel(band);
    const int across = band * width.value + (band < full_bands ? width.peel(along) : last_width.peel(along));
    along = band % 2 ? length - 1 - along : along;

    Work work{};
    work.row = (is_along_m ? along : across) * ClusterM + blockIdx.x;
    work.column = (is_along_m ? across : along) * ClusterN + blockIdx.y;
    work.matrix = number;
    const int split = splits.peel(number);
    work.first_step = split * steps + (split < longer_splits ? split : longer_splits);
    work.steps = steps + (split < longer_splits);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int place = batches[axis].peel(number);
      work.a_matrix += place * a_strides[axis];
      work.b_matrix += place * b_strides[axis];
    }
    return work;
  }
};
