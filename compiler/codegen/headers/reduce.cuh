// The accumulators of reductions, and the functions that combine them. All the threads of an
// all-reduce must end with one value, so a combination that they use gives the same bits whichever
// operand comes first.
namespace ft {

// Kahan's sum: what one addition loses to rounding goes into the next.
template <class T> __device__ __forceinline__ void add_compensated(T& accumulator, T& lost, T term) {
  const T addend = term + lost, sum = accumulator + addend;
  lost = isfinite(sum) ? addend - (sum - accumulator) : 0;
  accumulator = sum;
}

// The running state of online softmax: the sum of exp(x - peak), where peak is the largest x so
// far.
template <class T> struct Exponentials {
  T peak = -__uint_as_float(0x7f800000u), exponentials = 0;
};

// A tile's terms, which are merged together so that the peak moves only once. Any that are left
// unset add nothing.
template <int N, class T> struct Exponents {
  T terms[N];
  __device__ __forceinline__ Exponents() {
#pragma unroll
    for (T& term : terms) term = Exponentials<T>{}.peak;
  }
};

// exp(x - peak), or 0 if both are -inf. The error is 2 ulp, and 1/2 more for each factor of e.
template <class T> __device__ __forceinline__ T decay(T x, T peak) {
  x -= ft::greater(peak, T(sizeof(T) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023));
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 4) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
  }
#endif
  return exp(x);
}

template <class T> __device__ __forceinline__ Exponentials<T> merge(Exponentials<T> a, Exponentials<T> b) {
  const T peak = ft::greater(a.peak, b.peak);
  return {peak, a.exponentials * decay(a.peak, peak) + b.exponentials * decay(b.peak, peak)};
}
template <int N, class T> __device__ __forceinline__ Exponentials<T> merge(Exponentials<T> a, const Exponents<N, T>& b) {
  T peak = a.peak, sum = -T(0);
#pragma unroll
  for (T term : b.terms) peak = ft::greater(peak, term);
#pragma unroll
  for (T term : b.terms) sum += decay(term, peak);
  return {peak, fma(a.exponentials, decay(a.peak, peak), sum)};
}
// All-reduces the state. Threads agree on the peak first, which leaves a plain sum.
template <class T, class Combine, class All> __device__ __forceinline__ Exponentials<T> pooled(Exponentials<T> a, Combine, All all) {
  const T peak = all(a.peak, [](T x, T y) { return ft::greater(x, y); });
  return {peak, all(a.exponentials * decay(a.peak, peak), [](T x, T y) { return x + y; })};
}

// The running state of a variance: the sums of x - centre (`drift`) and of its square. Any centre
// would be right, and one near the mean keeps the sums from cancelling. Unlike Welford's mean, the
// centre need not be exact, so its rounding costs nothing. Each centre is computed as a step from
// the one before, so that of a constant row stays exact however large it is.
template <class T> struct Moments {
  T count = 0, centre = 0, drift = 0, squares = 0;
};

template <class T> __device__ __forceinline__ Moments<T> recentred(Moments<T> a, T centre) {
  const T shift = a.centre - centre, drift = fma(a.count, shift, a.drift);
  return {a.count, centre, drift, isinf(a.squares) ? a.squares : fabs(fma(shift, a.drift + drift, a.squares))};
}

template <class T> __device__ __forceinline__ Moments<T> merge(Moments<T> a, Moments<T> b) {
  const T count = a.count + b.count, share = __fdividef(1.0f, count > 0 ? float(count) : 1.0f);
  const T old = a.count > 0 ? a.centre : b.centre;
  const T centre = fma(b.centre - old, b.count * share, fma(a.drift + b.drift, share, old));
  a = recentred(a, centre), b = recentred(b, centre);
  return {count, centre, a.drift + b.drift, a.squares + b.squares};
}
template <class T> __device__ __forceinline__ Moments<T> take(Moments<T> a, T x) {
  const T centre = a.count == 0 ? x : a.centre, deviation = x - centre;
  return {a.count + 1, centre, a.drift + deviation, fma(deviation, deviation, a.squares)};
}
template <class T, class Combine, class All> __device__ __forceinline__ Moments<T> pooled(Moments<T> a, Combine, All all) {
  const auto sum = [=](T term) { return all(term, [](T x, T y) { return x + y; }); };
  const T count = sum(a.count), share = __fdividef(1.0f, count > 0 ? float(count) : 1.0f);
  const T highest = all(a.count > 0 ? a.centre : Exponentials<T>{}.peak, [](T x, T y) { return ft::greater(x, y); });
  const T old = count > 0 ? highest : 0;
  a = recentred(a, old + sum(fma(a.centre - old, a.count * share, a.drift * share)));
  return {count, a.centre, sum(a.drift), sum(a.squares)};
}

}  // namespace ft
