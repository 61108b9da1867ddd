// The online softmax of a thread's two rows. Four lanes share each row.
namespace ft {

template <class C> struct Softmax {
  static constexpr int Count = C::Columns / 2;
  // Beyond this, the rounding of an exponent's shift would show in the result.
  static constexpr float MostShift = sizeof(typename C::Element) == 2 ? 512 : 0;

  float peak[2], total[2];  // the largest score so far, and this lane's sum of exp(score - peak)
  float shrink[2];          // the factor on the earlier terms, after the last step

  static __device__ __forceinline__ float lowest() { return __uint_as_float(0xff800000); }
  __device__ __forceinline__ void reset() { peak[0] = peak[1] = lowest(), total[0] = total[1] = 0; }

  // Replaces each score by exp(scale * (score - peak)), for a positive scale.
  __device__ __forceinline__ void step(float (&scores)[Count], float scale) {
    const float factor = scale * 1.44269504f;
    float shift[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most[2] = {peak[row], peak[row]};
#pragma unroll
      for (int n = 0; n < Count / 2; ++n) most[n % 2] = fmaxf(most[n % 2], scores[slot(n / 8, row, n % 8)]);
      const float next = ft::Butterfly<4, 1>()(fmaxf(most[0], most[1]), [](float a, float b) { return fmaxf(a, b); });
      shrink[row] = next == peak[row] ? 1 : ft::approx_exp2((peak[row] - next) * factor);
      peak[row] = next, shift[row] = next == lowest() ? 0 : next * -factor;
    }
    if (!(fabs(shift[0]) < MostShift && fabs(shift[1]) < MostShift)) {  // as under a finite mask
#pragma unroll
      for (int n = 0; n < Count; ++n) scores[n] -= peak[n / 2 % 2] == lowest() ? 0 : peak[n / 2 % 2];
      shift[0] = shift[1] = 0;
    }
    float sums[4] = {total[0] * shrink[0], 0, total[1] * shrink[1], 0};
#pragma unroll
    for (int n = 0; n < Count; ++n) sums[n % 4] += scores[n] = ft::approx_exp2(fmaf(scores[n], factor, shift[n / 2 % 2]));
    total[0] = sums[0] + sums[1], total[1] = sums[2] + sums[3];
  }

  template <int Length> __device__ __forceinline__ void rescale(float (&sums)[Length]) const {
#pragma unroll
    for (int n = 0; n < Length; ++n) sums[n] *= shrink[n / 2 % 2];
  }

  // Gives all four lanes their rows' totals. `fmaxf` has passed over any NaN, which is put back.
  __device__ __forceinline__ void finish(float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      total[row] = ft::Butterfly<4, 1>()(total[row], [](float a, float b) { return a + b; });
      peak[row] = total[row] != total[row] && peak[row] != -lowest() ? total[row] : peak[row] * scale;
    }
  }
};

}  // namespace ft
