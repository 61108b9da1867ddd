// Atomic updates of 32-bit and 64-bit integers. Their order does not change the result.
namespace ft {

template <class T> __device__ __forceinline__ void atomic_add(T* place, T value) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 8) atomicAdd((unsigned long long*)place, (unsigned long long)value);
  else atomicAdd(place, value);
#else
  *place = T((unsigned long long)*place + value);
#endif
}

// These two look first, so that many values for one place cost few atomics.
template <class T> __device__ __forceinline__ void atomic_maximum(T* place, T value) {
  if (*(volatile T*)place >= value) return;
#ifdef __CUDACC__
  atomicMax(place, value);
#else
  *place = value;
#endif
}
template <class T> __device__ __forceinline__ void atomic_minimum(T* place, T value) {
  if (*(volatile T*)place <= value) return;
#ifdef __CUDACC__
  atomicMin(place, value);
#else
  *place = value;
#endif
}

}  // namespace ft
