// Complex numbers. The functions are friends, so they are found only for a complex argument, and
// hide no real function of the same name. Branch cuts and infinities are those of C's <complex.h>.
namespace ft {

template <class T> struct alignas(2 * sizeof(T)) Complex {
  using Z = Complex;
  static constexpr T LOG_2 = 0.6931471805599453, LOG_10 = 2.302585092994046, RIGHT_ANGLE = 1.5707963267948966;
  static constexpr T FAR = 1e9;  // past this, adding 1 to a square changes nothing
  T re, im;

  Complex() = default;
  __device__ Complex(T re, T im = 0) : re(re), im(im) {}
  template <class U> __device__ explicit Complex(Complex<U> z) : re(z.re), im(z.im) {}

  friend __device__ bool operator==(Z a, Z b) { return a.re == b.re && a.im == b.im; }
  friend __device__ bool operator!=(Z a, Z b) { return !(a == b); }
  friend __device__ bool isfinite(Z z) { return isfinite(z.re) && isfinite(z.im); }
  friend __device__ bool isinf(Z z) { return isinf(z.re) || isinf(z.im); }
  friend __device__ T fabs(Z z) { return hypot(z.re, z.im); }

  friend __device__ Z operator-(Z z) { return {-z.re, -z.im}; }
  friend __device__ Z operator+(Z a, Z b) { return {a.re + b.re, a.im + b.im}; }
  friend __device__ Z operator-(Z a, Z b) { return {a.re - b.re, a.im - b.im}; }
  friend __device__ Z operator*(Z a, Z b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
  __device__ void operator+=(Z other) { *this = *this + other; }

  // Smith's algorithm, which forms no square that could overflow.
  friend __device__ Z operator/(Z a, Z b) {
    if (b == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
    if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
    const T slope = b.im / b.re, length = b.re + b.im * slope;
    return {(a.re + a.im * slope) / length, (a.im - a.re * slope) / length};
  }

  friend __device__ Z sqrt(Z z) {
    if (z == 0 || isinf(z.im)) return {fabs(z.im), z.im};
    const T scale = z.is_far() ? T(0.5) : T(1024), x = fabs(z.re) * scale * scale;
    const T larger = sqrt((x + hypot(x, z.im * scale * scale)) / 2) / scale, smaller = fabs(z.im) / larger / 2;
    return z.re >= 0 ? Z(larger, copysign(smaller, z.im)) : Z(smaller, copysign(larger, z.im));
  }
  friend __device__ Z rsqrt(Z z) { return 1 / sqrt(z); }

  friend __device__ Z exp(Z z) { return z.turned(exp(z.re), exp(z.re)); }
  friend __device__ Z exp2(Z z) { return Z(z.re, z.im * LOG_2).turned(exp2(z.re), exp2(z.re)); }
  friend __device__ Z expm1(Z z) {
    const T half = sin(z.im / 2);
    return fabs(z) < 1 ? Z(expm1(z.re) * cos(z.im) - 2 * half * half, exp(z.re) * sin(z.im)) : exp(z) - 1;
  }

  friend __device__ Z log(Z z) { return {z.is_far() ? log(hypot(z.re / 2, z.im / 2)) + LOG_2 : log(fabs(z)), atan2(z.im, z.re)}; }
  friend __device__ Z log2(Z z) { return z = log(z), Z(z.re / LOG_2, z.im / LOG_2); }
  friend __device__ Z log10(Z z) { return z = log(z), Z(z.re / LOG_10, z.im / LOG_10); }
  friend __device__ Z log1p(Z z) {
    return fabs(z) < T(0.5) ? Z(log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)) : log(Z(1 + z.re, z.im));
  }

  friend __device__ Z pow(Z a, Z b) {
    if (b == 0) return 1;
    if (b == 1) return a;
    if (b == 2) return a * a;
    if (b == 3) return a * a * a;
    if (b == -1) return 1 / a;
    return a == 0 && b.re > 0 ? 0 : exp(b * log(a));
  }

  friend __device__ Z sinh(Z z) { return z.turned(sinh(z.re), cosh(z.re)); }
  friend __device__ Z cosh(Z z) { return z.turned(cosh(z.re), sinh(z.re)); }
  friend __device__ Z tanh(Z z) {
    if (z.im == 0 || isinf(z.re)) return {tanh(z.re), z.im == 0 ? z.im : 0};
    const T t = tan(z.im), secant2 = 1 + t * t;
    if (z.re == 0) return {z.re, t};
    if (fabs(z.re) > 20 && t == t) return {tanh(z.re), 4 * t / secant2 * exp(-2 * fabs(z.re))};
    const T s = sinh(z.re), below = 1 / secant2 + s * s;
    return {s * cosh(z.re) / below, t / secant2 / below};
  }
  friend __device__ Z sin(Z z) { return sinh(z.swapped()).swapped(); }
  friend __device__ Z cos(Z z) { return cosh(Z(-z.im, z.re)); }
  friend __device__ Z tan(Z z) { return tanh(z.swapped()).swapped(); }

  // Kahan's forms, from the roots of 1 - z and 1 + z, in which nothing cancels.
  friend __device__ Z asin(Z z) {
    if (z.re == 0) return {z.re, asinh(z.im)};
    if (z.is_far()) return {atan2(z.re, fabs(z.im)), copysign(log(z).re + LOG_2, z.im)};
    const Z a = sqrt(Z(1 - z.re, -z.im)), b = sqrt(Z(1 + z.re, z.im));
    return {atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
  }
  friend __device__ Z acos(Z z) {
    if (z.re == 0 || z.is_far()) return {z.re == 0 ? RIGHT_ANGLE : atan2(fabs(z.im), z.re), -asin(z).im};
    const Z a = sqrt(Z(1 - z.re, -z.im)), b = sqrt(Z(1 + z.re, z.im));
    return {2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
  }
  friend __device__ Z atanh(Z z) {
    if (z.re == 0) return {z.re, atan(z.im)};
    if (z.is_far()) return {isinf(z) ? copysign(T(0), z.re) : z.re / fabs(z) / fabs(z), z.im == z.im ? copysign(RIGHT_ANGLE, z.im) : z.im};
    const T x = fabs(z.re), to_pole = hypot(1 - x, z.im);
    const T size = to_pole < 1 ? (log(hypot(1 + x, z.im)) - log(to_pole)) / 2 : 0;
    return {copysign(size > 1 ? size : log1p(4 * x / to_pole / to_pole) / 4, z.re), atan2(2 * z.im, (1 - x) * (1 + x) - z.im * z.im) / 2};
  }
  friend __device__ Z asinh(Z z) { return asin(z.swapped()).swapped(); }
  friend __device__ Z atan(Z z) { return atanh(z.swapped()).swapped(); }
  friend __device__ Z acosh(Z z) {
    const Z angle = acos(z);
    return {fabs(angle.im), copysign(angle.re, z.im)};
  }

  __device__ Z swapped() const { return {im, re}; }
  __device__ bool is_far() const { return fabs(re) > FAR || fabs(im) > FAR; }

  // (a cos(im), b sin(im)), where a and b come from re. An exact 0 or infinity survives any angle.
  __device__ Z turned(T a, T b) const {
    if (im == 0) return {a, b < 0 ? -im : im};
    const bool is_exact = !isfinite(im) && (re == 0 || isinf(re));
    return {is_exact && (a == 0 || isinf(a)) ? fabs(a) : a * cos(im), is_exact && b == 0 ? b : b * sin(im)};
  }
};

template <class T> __device__ __forceinline__ Complex<T> from_parts(T re, T im) { return {re, im}; }

}  // namespace ft
