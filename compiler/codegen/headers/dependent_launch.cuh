// Programmatic dependent launch, which hides a launch's latency behind the kernel before it.
namespace ft {

// Lets the next kernel's blocks start where there is room, once all of this kernel's blocks have
// come this far.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, if this kernel leaves most of the GPU free. Behind a larger one, the next kernel's
// blocks would take multiprocessors as those fell free, and so be spread unevenly.
__device__ __forceinline__ void launch_dependents_if_small(unsigned block_threads) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.x * gridDim.y * gridDim.z <= 32768 / block_threads) launch_dependents();
#endif
}

// Waits until the kernel before this one has ended, and all that it wrote can be read.
__device__ __forceinline__ void wait_for_prior_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ft
