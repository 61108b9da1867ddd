// Combines the accumulators of a matmul's epilogue within a warp, in a fixed order.
namespace ft {

// Combines each of `Count` values over the lanes whose numbers differ in the bits from `First` up to
// but not including `Last`. Partners trade half of their values, so each step has half the work of
// the one before. The one lane that ends with value number `place` calls `keep(place, value)`.
template <int Count, int First, int Last, class T, class Combine, class Keep>
__device__ __forceinline__ void fold_lanes(T* values, Combine combine, Keep keep, int place = 0, bool is_keeper = true) {
  if constexpr (First >= Last) {
#pragma unroll
    for (int n = 0; n < Count; ++n)
      if (is_keeper) keep(place + n, values[n]);
  } else {
    constexpr int Traded = Count % 2 ? 0 : Count / 2;
    const bool is_upper = threadIdx.x & First;
#pragma unroll
    for (int n = 0; n < Count - Traded; ++n) {
      const T lower = values[n], upper = values[n + Traded];
      values[n] = combine(is_upper ? T(upper) : T(lower), ft::from_partner(is_upper ? T(lower) : T(upper), First));
    }
    fold_lanes<Count - Traded, 2 * First, Last>(values, combine, keep, place + is_upper * Traded, is_keeper && (Traded || !is_upper));
  }
}

}  // namespace ft
