// Asynchronous copies and prefetches: reads of global memory that hold no registers in flight.
namespace ft {

// Copies 16 aligned bytes to shared memory. This thread may read them after `wait_for_copies`. L2
// fetches the whole 128-byte line, which helps the neighbouring blocks when each takes a narrow
// strip of columns.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(__cvta_generic_to_global(global)) : "memory");
#elif defined(__CUDACC__)
  *(uint4*)shared = *(const uint4*)global;
#else
  host::copies().start(shared, global, 16);
#endif
}

// Copies the first `bytes` of 16, and fills the rest with zeros. It needs sm_80.
__device__ __forceinline__ void copy_async(void* shared, const void* global, int bytes) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(__cvta_generic_to_global(global)), "r"(bytes) : "memory");
#elif !defined(__CUDACC__)
  host::copies().start(shared, global, bytes);
#endif
}

// Copies 16 bytes if they are `wanted`, and else zeros, in fewer instructions than a count of bytes
// takes. It needs sm_80. A hint to evict streamed weights first would gain a little, but ptxas 13.0
// makes illegal instructions of some copies that have one.
__device__ __forceinline__ void copy_async_or_zeros(void* shared, const void* global, bool wanted) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(address), "l"(__cvta_generic_to_global(global)), "r"(int(wanted)) : "memory");
#elif !defined(__CUDACC__)
  host::copies().start(shared, global, 16 * wanted);
#endif
}

// Copies one element of 4 or 8 bytes if it `is_wanted`, and else zeros. It needs sm_80.
template <class T> __device__ __forceinline__ void copy_element_async(T* shared, const T* global, bool is_wanted) {
  const int bytes = is_wanted ? sizeof(T) : 0;
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(__cvta_generic_to_global(global)), "r"(bytes), "n"(sizeof(T)) : "memory");
#elif !defined(__CUDACC__)
  host::copies().start(shared, global, bytes, sizeof(T));
#endif
}

// Commits the copies since the last call as one group.
__device__ __forceinline__ void end_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#elif !defined(__CUDACC__)
  ++host::copies().groups;
#endif
}

// Waits for all of this thread's groups of copies but the `Latest` most recent ones.
template <int Latest> __device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
#elif !defined(__CUDACC__)
  host::copies().wait(Latest);
#endif
}

template <int Level> __device__ __forceinline__ void prefetch(const void* global) {
#ifdef __CUDACC__
  if (Level == 1) asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(global)));
  if (Level == 2) asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
#endif
}

// Starts to bring an array's first bytes to L2, with a sector for each of the grid's first threads.
__device__ __forceinline__ void prefetch_by_grid(const void* global, index_t bytes) {
  const long long first = 32 * ((long long)blockIdx.x * blockDim.x + threadIdx.x);
  if (first < bytes) prefetch<2>((const char*)global + first);
}

}  // namespace ft
