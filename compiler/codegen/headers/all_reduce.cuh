// All-reduces accumulators across the threads of a block, and across the blocks of a cluster. The
// order of combining is fixed, so every run gives the same result.
namespace ft {

// The block's dynamic shared memory.
__device__ __forceinline__ char* arena() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) char memory[];
  return memory;
#else
  return host::arena();
#endif
}

// The two halves of a cluster barrier: arriving, and waiting. It need only order each block's
// accesses to its own shared memory.
__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208 && __CUDA_ARCH__ >= 900
  // A plain arrival would first wait for all the block's writes to global memory.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n\tbarrier.cluster.arrive.relaxed;" ::: "memory");
#elif defined(__CUDACC__)
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}
__device__ __forceinline__ void wait_for_cluster() {
#ifdef __CUDACC__
  asm volatile("barrier.cluster.wait;" ::: "memory");
#else
  host::wait(host::CLUSTER);
#endif
}
__device__ __forceinline__ void sync_cluster() { arrive_in_cluster(), wait_for_cluster(); }

// The address of the same place in the shared memory of the cluster's block `rank`.
template <class T> __device__ __forceinline__ const T* in_block(const T* memory, int rank) {
#ifdef __CUDACC__
  asm("mapa.u64 %0, %0, %1;" : "+l"(memory) : "r"(rank));
  return memory;
#else
  return (const T*)host::in_block(memory, rank);
#endif
}

// The value of the thread whose lane number is this one's xor `distance`.
template <class T> __device__ __forceinline__ T from_partner(T value, int distance) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, distance);
  memcpy(&value, words, sizeof value);
  return value;
}

// All-reduces a value by shuffles, over `Lanes` threads of a warp that lie `Stride` apart.
template <int Lanes, int Stride> struct Butterfly {
  template <class T, class Combine> __device__ __forceinline__ T operator()(T value, Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) value = combine(value, from_partner(value, distance * Stride));
    return value;
  }
};

// All-reduces an accumulator with the butterfly `all`. The running states in reduce.cuh overload
// this with cheaper ways.
template <class T, class Combine, class All> __device__ __forceinline__ T pooled(T accumulator, Combine combine, All all) { return all(accumulator, combine); }

// The threads that all-reduce one value: `Extent` threads that lie `Stride` apart in their block,
// in groups of `Lanes` that share a warp. Every thread of the block must make each call, and all of
// a team get the same result.
template <int Extent, int Stride, int Lanes> struct Team {
  static constexpr int GROUPS = Extent / Lanes;
  unsigned thread;  // its number in the block

  __device__ __forceinline__ unsigned rank() const { return thread / Stride % Extent; }  // in its team
  __device__ __forceinline__ unsigned number() const { return thread / (Stride * Extent) * Stride + thread % Stride; }  // of its team
  __device__ __forceinline__ unsigned lane() const { return thread / Stride % Lanes; }
  __device__ __forceinline__ unsigned own_slot() const { return thread / (Stride * Lanes) * Stride + thread % Stride; }

  template <int Count = Lanes, class T, class Combine> __device__ __forceinline__ T over_group(T accumulator, Combine combine) const {
    return Count > 1 ? pooled(accumulator, combine, Butterfly<Count, Stride>{}) : accumulator;
  }

  // Stores a group's accumulator in its slot. A barrier must follow, and another before the slots
  // are used again.
  template <class T> __device__ __forceinline__ void post(T accumulator, T* slots) const {
    if (lane() == 0) slots[own_slot()] = accumulator;
  }

  template <class T, class Combine> __device__ __forceinline__ T over_block(const T* slots, T identity, Combine combine) const {
    const T* first = slots + thread / (Stride * Extent) * (Stride * GROUPS) + thread % Stride;
    return collect<GROUPS>([=](int group) { return first[group * Stride]; }, identity, combine);
  }

  template <int Blocks, class T, class Combine> __device__ __forceinline__ T over_cluster(const T* slots, T identity, Combine combine) const {
    const T* own = slots + own_slot();
    return collect<Blocks>([=](int rank) { return *in_block(own, rank); }, identity, combine);
  }

  // Stores a digest of what was read from other blocks, so that the next barrier waits for those
  // reads. No block may end before then, and a full fence would wait for global memory too.
  template <class T> __device__ __forceinline__ void acknowledge(T accumulator, char* receipts) const {
    unsigned words[(sizeof(T) + 3) / 4] = {}, digest = 0;
    memcpy(words, &accumulator, sizeof accumulator);
#pragma unroll
    for (unsigned word : words) digest ^= word;
    if (lane() == 0) ((volatile unsigned*)receipts)[own_slot()] = digest;
  }

  // Combines `read(0)` to `read(Count - 1)`. A group's lanes share out the reads. If there are
  // fewer reads than lanes, each set of `Count` lanes makes them all.
  template <int Count, class Read, class T, class Combine> __device__ __forceinline__ T collect(Read read, T identity, Combine combine) const {
    constexpr int READERS = Count < Lanes && Lanes % Count == 0 ? Count : Lanes;
    const int first = lane() % READERS;
    T accumulator = first < Count ? read(first) : identity;
#pragma unroll 8
    for (int step = READERS; step < Count; step += READERS) {
      if (first + step < Count) accumulator = combine(accumulator, read(first + step));
    }
    return over_group<READERS>(accumulator, combine);
  }
};

}  // namespace ft
