// Integer ops that are defined for every input: overflow wraps, and division by zero gives 0, as in
// NumPy. On the host, check.cuh also reports a division by zero.
namespace ft {

using Bits = unsigned long long;  // signed overflow is undefined, so arithmetic is done in this

template <class T> __device__ T add(T a, T b) { return T(Bits(a) + Bits(b)); }
template <class T> __device__ T subtract(T a, T b) { return T(Bits(a) - Bits(b)); }
template <class T> __device__ T multiply(T a, T b) { return T(Bits(a) * Bits(b)); }
template <class T> __device__ T negate(T a) { return T(-Bits(a)); }
template <class T> __device__ T magnitude(T a) { return a < 0 ? negate(a) : a; }

template <class T> __device__ T bitwise_not(T a) { return ~a; }
__device__ inline bool bitwise_not(bool a) { return !a; }

// The most negative value divided by -1 overflows, which kills the process on a CPU. The divisor is
// replaced, since a branch around each of many divisions can keep NVRTC busy for minutes.
template <class T> __device__ T safe_divisor(T b) { return (b == 0) | ((b < 0) & (b == T(-1))) ? T(1) : b; }
template <class T> __device__ T quotient(T a, T b) { return multiply(T(a / safe_divisor(b)), safe_divisor(b) == b ? T(1) : b); }
template <class T> __device__ T rest(T a, T b) { return a % safe_divisor(b); }

template <class T> __device__ bool rounded_up(T a, T b) { return rest(a, b) != 0 && (a < 0) != (b < 0); }
template <class T> __device__ T floor_quotient(T a, T b) { return quotient(a, b) - rounded_up(a, b); }
template <class T> __device__ T floor_rest(T a, T b) { return rest(a, b) + (rounded_up(a, b) ? b : 0); }

template <class T> __device__ T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == T(-1) ? (exponent & 1 ? base : 1) : 0;
  T result = 1;
  for (; exponent != 0; exponent >>= 1, base = multiply(base, base)) {
    if (exponent & 1) result = multiply(result, base);
  }
  return result;
}

template <class T> __device__ T gcd(T a, T b) {
  while (b != 0) {
    const T next = rest(a, b);
    a = b;
    b = next;
  }
  return magnitude(a);
}

// Whether a shift moves every bit out. A negative count does, like one of the width or more.
template <class T> __device__ bool shifts_out(T count) { return Bits(count) >= 8 * sizeof(T); }
template <class T> __device__ T shift_left(T a, T count) { return shifts_out(count) ? 0 : T(Bits(a) << count); }
template <class T> __device__ T shift_right(T a, T count) { return shifts_out(count) ? T(a < 0 ? -1 : 0) : a >> count; }
template <class T> __device__ T shift_in_zeros(T a, T count) {
  return shifts_out(count) ? 0 : T((Bits(a) & ~Bits(0) >> (64 - 8 * sizeof(T))) >> count);
}

}  // namespace ft
