// Sums across the threads of a block, in a fixed order.
namespace ft {

// Sums along one dimension of the block, in which this thread is number `place` of `extent`, and
// neighbours are `stride` threads apart. Every thread must call it, and each gets its total.
template <int Threads, class T> __device__ T block_sum(T value, int place, int extent, int stride) {
  __shared__ T partial[Threads];
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  partial[thread] = value;
  __syncthreads();
  for (int live = extent; live > 1; live = (live + 1) / 2) {
    const int half = (live + 1) / 2;
    if (place + half < live) partial[thread] += partial[thread + half * stride];
    __syncthreads();
  }
  const T total = partial[thread - place * stride];
  __syncthreads();
  return total;
}

}  // namespace ft
