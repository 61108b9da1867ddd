// Turns an index that a tensor holds into a position that is safe to test.
namespace ft {

// A negative index counts from the end. One that is out of range gives `size`.
__device__ __forceinline__ long long position(long long index, long long size) {
  const long long from_start = index < 0 ? index + size : index;
  return from_start >= 0 && from_start < size ? from_start : size;
}

}  // namespace ft
