// Checks on the values that tensors hold: a gather's indices, a grouped matmul's offsets, and the
// divisors of integers.
#ifdef __CUDACC__
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, decltype(sizeof 0));
#endif

namespace ft {

// A gather's index, counted from the start. One that is out of range gives `size`, at which nothing
// is read.
template <bool CountsFromEnd> __device__ __forceinline__ long long position(long long index, long long size) {
  const long long from_start = CountsFromEnd && index < 0 ? index + size : index;
  return from_start >= 0 && from_start < size ? from_start : size;
}

// Reports an index that is out of range. A GPU stops with a device-side assert, and the host raises
// an error once the kernel has ended.
__device__ __forceinline__ void check_indices(bool are_in_range) {
  if (are_in_range) return;
#if defined(__CUDACC__) && defined(FT_NO_CALLS)
  __trap();
#elif defined(__CUDACC__)
  __assertfail("an index is out of range", "fusetune", 0, "gather", 1);
  __builtin_unreachable();
#else
  host::status |= host::INDEX_OUT_OF_RANGE;
#endif
}

// Reports, in the same way, a group that ends before it starts or beyond its axis.
__device__ __forceinline__ void check_offsets(bool are_valid) {
  if (are_valid) return;
#if defined(__CUDACC__) && defined(FT_NO_CALLS)
  __trap();
#elif defined(__CUDACC__)
  __assertfail("offsets decrease, or lie outside the axis that they divide", "fusetune", 0, "grouped_mm", 1);
  __builtin_unreachable();
#else
  host::status |= host::BAD_OFFSETS;
#endif
}

// Reports an integer division by zero. Only the host does, since neither PyTorch nor CuPy checks a
// tensor's divisors on a GPU.
__device__ __forceinline__ void check_divisor(bool is_nonzero) {
#ifndef __CUDACC__
  if (!is_nonzero) host::status |= host::DIVISION_BY_ZERO;
#endif
}

}  // namespace ft
