// Interval arithmetic, which tells from a tile's corners whether its mask passes none of its
// scores, some or all. A bool is 0 or 1.
namespace ft {

struct Interval {
  long long low, high;

  static __device__ __forceinline__ long long least(long long a, long long b) { return a < b ? a : b; }
  static __device__ __forceinline__ long long most(long long a, long long b) { return a < b ? b : a; }

  // Of a function over a rectangle, if it changes only at the multiples of these steps.
  template <class At> static __device__ __forceinline__ Interval over(Interval rows, index_t row_step, Interval columns, index_t column_step, At at) {
    Interval found = {~0ull >> 1, -(long long)(~0ull >> 1)};
#pragma unroll 1
    for (index_t row = index_t(rows.low) / row_step * row_step; row <= rows.high; row += row_step) {
#pragma unroll 8
      for (index_t column = index_t(columns.low) / column_step * column_step; column <= columns.high; column += column_step) found = either(found, at(row, column));
    }
    return found;
  }

  static __device__ __forceinline__ Interval either(Interval a, Interval b) { return {least(a.low, b.low), most(a.high, b.high)}; }
  static __device__ __forceinline__ Interval where(Interval test, Interval a, Interval b) { return test.low ? a : test.high ? either(a, b) : b; }
  static __device__ __forceinline__ Interval minimum(Interval a, Interval b) { return {least(a.low, b.low), least(a.high, b.high)}; }
  static __device__ __forceinline__ Interval maximum(Interval a, Interval b) { return {most(a.low, b.low), most(a.high, b.high)}; }
  static __device__ __forceinline__ Interval invert(Interval a) { return {1 - a.high, 1 - a.low}; }
  static __device__ __forceinline__ Interval lt(Interval a, Interval b) { return {a.high < b.low, a.low < b.high}; }
  static __device__ __forceinline__ Interval le(Interval a, Interval b) { return invert(lt(b, a)); }
  static __device__ __forceinline__ Interval gt(Interval a, Interval b) { return lt(b, a); }
  static __device__ __forceinline__ Interval ge(Interval a, Interval b) { return le(b, a); }
  static __device__ __forceinline__ Interval eq(Interval a, Interval b) { return minimum(le(a, b), le(b, a)); }
  static __device__ __forceinline__ Interval ne(Interval a, Interval b) { return invert(eq(a, b)); }

  // Arithmetic knows nothing of a result beyond 32 bits, since that may have wrapped.
  static __device__ __forceinline__ Interval unknown() { return {-(long long)(~0ull >> 1) - 1, ~0ull >> 1}; }
  __device__ __forceinline__ bool is_small() const { return low == int(low) && high == int(high); }
  static __device__ __forceinline__ Interval checked(Interval a, Interval b, Interval result) { return a.is_small() && b.is_small() && result.is_small() ? result : unknown(); }
  static __device__ __forceinline__ long long cut(long long a) { return int(a); }

  static __device__ __forceinline__ Interval add(Interval a, Interval b) { return checked(a, b, {cut(a.low) + cut(b.low), cut(a.high) + cut(b.high)}); }
  static __device__ __forceinline__ Interval sub(Interval a, Interval b) { return checked(a, b, {cut(a.low) - cut(b.high), cut(a.high) - cut(b.low)}); }
  static __device__ __forceinline__ Interval neg(Interval a) { return sub({0, 0}, a); }
  static __device__ __forceinline__ Interval abs(Interval a) { return checked(a, a, maximum({0, 0}, maximum(a, neg(a)))); }
  static __device__ __forceinline__ Interval times(Interval a, long long b) { return {least(cut(a.low) * cut(b), cut(a.high) * cut(b)), most(cut(a.low) * cut(b), cut(a.high) * cut(b))}; }
  static __device__ __forceinline__ Interval mul(Interval a, Interval b) { return checked(a, b, either(times(a, b.low), times(a, b.high))); }
  static __device__ __forceinline__ Interval floor_divide(Interval a, Interval b) {
    const int by = b.low;
    if (b.low != b.high || by < 1) return unknown();
    return checked(a, b, {int(a.low) / by - (int(a.low) % by < 0), int(a.high) / by - (int(a.high) % by < 0)});
  }
};

}  // namespace ft
