// Programmatic dependent launch, which hides a launch's latency behind the kernel before it.
namespace ft {

// Lets the next kernel's blocks start where there is room, once all of this kernel's blocks have
// come this far.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before this one has ended, and all that it wrote can be read.
__device__ __forceinline__ void wait_for_prior_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ft
