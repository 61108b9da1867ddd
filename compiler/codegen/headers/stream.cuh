// Starts reads from global memory that take no registers while they are on their way.
namespace ft {

// Copies 16 aligned bytes to shared memory. This thread may read them after `wait_for_copies`.
// L2 fetches the whole line, the rest of which is another block's if strips of columns are narrow.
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

// The same for the first so many bytes, with zeros for the rest. It needs sm_80.
__device__ __forceinline__ void copy_async(void* shared, const void* global, int bytes) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(__cvta_generic_to_global(global)), "r"(bytes) : "memory");
#elif !defined(__CUDACC__)
  host::copies().start(shared, global, bytes);
#endif
}

// The copies since the last call are one group.
__device__ __forceinline__ void end_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#elif !defined(__CUDACC__)
  ++host::copies().groups;
#endif
}

// For all but the latest groups.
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

}  // namespace ft
