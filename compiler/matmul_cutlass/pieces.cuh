// Where a tile's operands lie, if they are joined from several matrices or B's columns are paired.

// Each matrix has a tensor map of its own. The pieces lie side by side along M or N, or else follow
// each other along K. The fields are packed in this order by gemm.py.
struct Pieces {
  static constexpr int Most = 3;
  int lines[2][Most - 1], steps[Most - 1];  // where the later pieces start, or INT_MAX
  // If `is_folded`, the two halves of a tile's columns are `distance` apart, and not adjacent.
  int is_folded;
  Divisor distance;

  struct Place {
    int piece, at;
  };
  __device__ __forceinline__ Place row(int tile, int height) const { return find(lines[0], tile * height); }
  __device__ __forceinline__ Place column(int tile, int width, int half) const {
    int groups = tile * (width / 2);
    const int within = distance.peel(groups);
    return find(lines[1], is_folded ? (2 * groups + half) * distance.value + within : tile * width + half * (width / 2));
  }
  __device__ __forceinline__ Place step(int number) const { return find(steps, number); }

 private:
  static __device__ __forceinline__ Place find(const int (&starts)[Most - 1], int at) {
    Place found{0, at};
#pragma unroll
    for (int later = 0; later < Most - 1; ++later)
      if (at >= starts[later]) found = {later + 1, at - starts[later]};
    return found;
  }
};
