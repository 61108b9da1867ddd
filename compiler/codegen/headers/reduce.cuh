// Reduces in a fixed order, within a thread and across the threads of a block.
namespace ft {

// Kahan's sum: what one addition loses to rounding goes into the next.
template <class T> __device__ __forceinline__ void add_compensated(T& total, T& lost, T term) {
  const T addend = term + lost, sum = total + addend;
  lost = isfinite(sum) ? addend - (sum - total) : 0;
  total = sum;
}

// All of a kernel's reductions take turns in this.
template <int Threads> __device__ __forceinline__ void* scratch() {
  __shared__ long long memory[Threads];
  return memory;
}

// Reduces along one dimension of the block, in which this thread is number `place` of `extent`, and
// neighbours are `stride` threads apart. Every thread must call it, and each gets its result.
template <int Threads, class T, class Combine>
__device__ T block_reduce(T value, int place, int extent, int stride, Combine combine) {
  T* partial = (T*)scratch<Threads>();
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  partial[thread] = value;
  __syncthreads();
  for (int live = extent; live > 1; live = (live + 1) / 2) {
    const int half = (live + 1) / 2;
    if (place + half < live) partial[thread] = combine(partial[thread], partial[thread + half * stride]);
    __syncthreads();
  }
  const T result = partial[thread - place * stride];
  __syncthreads();
  return result;
}

}  // namespace ft
