// A stable radix sort of a scatter's positions, from the lowest digit up. Each block takes one
// range of the entries. For each digit, one launch counts, and another moves the entries.
namespace ft {

constexpr int DIGIT_THREADS = 512, DIGIT_WARPS = DIGIT_THREADS / 32;

// The entries before a pass. The first pass checks the user's positions, and numbers them.
template <class Key, bool IsFirst, bool CountsFromEnd> struct Entries {
  const Key* keys;
  const int* order;
  index_t stride, count, size;

  __device__ __forceinline__ int key(index_t place) const {
    if constexpr (!IsFirst) return keys[place];
    const long long key = ft::position<CountsFromEnd>(keys[place * stride], size);
    ft::check_indices(key < size);
    return key < size ? key : 0;
  }
  __device__ __forceinline__ int number(index_t place) const { return IsFirst ? place : order[place]; }
};

// Counts each digit in a block's range, which has `share` entries.
template <int Bits, int Items, class Source> __device__ __forceinline__ void count_digits(Source entries, index_t share, int shift, int* counts) {
  constexpr int DIGITS = 1 << Bits;
  __shared__ int own[DIGITS];
  if (threadIdx.x < DIGITS) own[threadIdx.x] = 0;
  __syncthreads();
  const index_t start = blockIdx.x * share, end = entries.count - start < share ? entries.count : start + share;
  for (index_t first = start + threadIdx.x; first < end; first += Items * DIGIT_THREADS) {
    int keys[Items];
#pragma unroll
    for (int item = 0; item < Items; ++item) keys[item] = first + item * DIGIT_THREADS < end ? entries.key(first + item * DIGIT_THREADS) : -1;
#pragma unroll
    for (int key : keys) {
      if (key >= 0) ft::atomic_add(own + (key >> shift) % DIGITS, 1);
    }
  }
  __syncthreads();
  if (threadIdx.x < DIGITS) counts[blockIdx.x * DIGITS + threadIdx.x] = own[threadIdx.x];
}

// The number of entries with a lower digit than this thread's, from the total of each.
__device__ __forceinline__ int with_lower_digits(int total) {
  __shared__ int slots[DIGIT_WARPS];
  int before[1], totals[1] = {total};
  const auto sums = ft::folding(0, [](int a, int b) { return a + b; });
  ft::over_team<false, DIGIT_THREADS>(before, totals, sums, ft::Team<DIGIT_THREADS, 1, 32>{threadIdx.x}, (char*)slots);
  return before[0];
}

// Moves a block's entries to their places in the order of one digit. Thread d keeps the next place
// for digit d. If one tile holds all the entries, there are no `counts`.
template <int Bits, int Items, bool HasCounts, class Source>
__device__ __forceinline__ void move_by_digit(Source entries, index_t share, int shift, const int* counts, int* sorted_keys, int* sorted_order) {
  constexpr int DIGITS = 1 << Bits;
  __shared__ int places[DIGIT_WARPS][DIGITS];
  const unsigned digit = threadIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int next = 0;
  if constexpr (HasCounts) {
    int total = 0;
#pragma unroll 16
    for (unsigned block = 0; digit < DIGITS && block < gridDim.x; ++block) {
      const int count = counts[block * DIGITS + digit];
      total += count, next += block < blockIdx.x ? count : 0;
    }
    next += with_lower_digits(total);
  }
  const index_t start = blockIdx.x * share, end = entries.count - start < share ? entries.count : start + share;
  for (index_t tile = start; tile < end; tile += Items * DIGIT_THREADS) {
    const index_t first = tile + warp * Items * 32 + lane;
    int keys[Items], numbers[Items], ranks[Items];
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      const bool is_entry = first + item * 32 < end;
      keys[item] = is_entry ? entries.key(first + item * 32) : -1, numbers[item] = is_entry ? entries.number(first + item * 32) : 0;
    }
    ft::clear_table<DIGITS>(places[warp], 0);
#pragma unroll
    for (int item = 0; item < Items; ++item) {  // each entry's rank among the warp's with its digit
      const unsigned own = unsigned(keys[item] >> shift) % DIGITS;
      const unsigned peers = ft::peers_by<Bits>(own) & __ballot_sync(~0u, keys[item] >= 0);
      ranks[item] = places[warp][own] + __popc(peers & ~(~0u << lane));
      __syncwarp();
      if (peers >> lane == 1) places[warp][own] = ranks[item] + 1;
      __syncwarp();
    }
    __syncthreads();
    if constexpr (!HasCounts) {
      int total = 0;
      for (int other = 0; digit < DIGITS && other < DIGIT_WARPS; ++other) total += places[other][digit];
      next = with_lower_digits(total);
    }
    for (int other = 0; digit < DIGITS && other < DIGIT_WARPS; ++other) {
      const int count = places[other][digit];
      places[other][digit] = next, next += count;
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      if (keys[item] < 0) continue;
      const int place = places[warp][(keys[item] >> shift) % DIGITS] + ranks[item];
      sorted_keys[place] = keys[item], sorted_order[place] = numbers[item];
    }
    __syncwarp();
  }
}

// Finds where the run of each position starts or, if `IsSparse`, where that of each entry ends. A
// step of the search tries three places at once, since it mostly waits for memory.
template <bool IsSparse> __device__ __forceinline__ void find_bounds(const int* keys, index_t count, int* bounds, index_t length) {
  const index_t place = blockIdx.x * blockDim.x + threadIdx.x;
  if (place >= length) return;
  const int sought = IsSparse ? keys[place] + 1 : place;
  unsigned below = 0, step = 1;
  while (step <= count / 4) step *= 4;
  for (; step; step /= 4) {
    unsigned passed = 0;
#pragma unroll
    for (unsigned n = 1; n < 4; ++n) passed += below + 1ull * n * step <= count && keys[below + n * step - 1] < sought;
    below += passed * step;
  }
  bounds[place] = below;
}

}  // namespace ft
