// Divides an index by a size that is known only at launch, with a multiplication and a shift. The
// index is never negative where the result is used.
namespace ft {

// For a divisor d: shift = ceil(log2(d)), multiplier = 2^32 * (2^shift - d) / d + 1, and
// near = ceil(2^12 / min(d, 16)).
struct Inverse {
  unsigned multiplier;
  unsigned short shift, near;
};

__device__ __forceinline__ index_t divide(index_t index, index_t divisor, Inverse inverse) {
  if constexpr (sizeof(index_t) == 8) return index / divisor;
  return (__umulhi(index, inverse.multiplier) + unsigned(index)) >> inverse.shift;
}

// (first + lane) / divisor, for a lane below 16. The lanes of a vector share the long division, and
// each counts the rows that it has crossed as if they were at most 16 long.
__device__ __forceinline__ index_t divide_lane(index_t first, int lane, index_t divisor, Inverse inverse) {
  const index_t quotient = divide(first, divisor, inverse);
  const index_t place = first - quotient * divisor - (divisor > 16 ? divisor - 16 : 0);
  return quotient + ((unsigned(place > 0 ? place : 0) + lane) * inverse.near >> 12);
}

}  // namespace ft
