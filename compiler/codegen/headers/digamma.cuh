// The derivative of lgamma, which CUDA's library lacks.
namespace ft {

template <class T> __device__ T digamma(T x) {
  const T pi = 3.14159265358979323846;
  T total = 0;
  if (x == 0) return -1 / x;
  if (x < 0) {  // reflected, about the nearest pole
    const T rest = x - rint(x);
    if (rest == 0) return rest / rest;
    total = -pi / tan(pi * rest), x = 1 - x;
  }
  for (; x < 10; x += 1) total -= 1 / x;
  // The asymptotic series, whose coefficients are the Bernoulli numbers B(2k) / 2k.
  const T z = 1 / (x * x);
  T series = T(691.0 / 32760) - z * T(1.0 / 12);
  series = T(1.0 / 132) - z * series;
  series = T(1.0 / 240) - z * series;
  series = T(1.0 / 252) - z * series;
  series = T(1.0 / 120) - z * series;
  series = T(1.0 / 12) - z * series;
  return total + log(x) - T(0.5) / x - z * series;
}

}  // namespace ft
