// Divides an index, which is never negative, by a size that is known only at launch.
namespace ft {

// For a divisor d: shift = ceil(log2(d)), and multiplier = 2^32 * (2^shift - d) / d + 1.
struct Inverse {
  unsigned multiplier, shift;
};

__device__ __forceinline__ int divide(int index, int, Inverse inverse) {
  return (__umulhi(index, inverse.multiplier) + index) >> inverse.shift;
}

__device__ __forceinline__ long long divide(long long index, long long divisor, Inverse) { return index / divisor; }

}  // namespace ft
