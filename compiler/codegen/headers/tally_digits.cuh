// A stable radix sort of a scatter's positions, from the lowest digit up. Each block takes one
// range of the entries. For each digit, one launch counts, and another moves the entries.
namespace ft {

constexpr int DIGIT_THREADS = 512, DIGIT_WARPS = DIGIT_THREADS / 32;

// The entries before a pass. The first pass checks the user's positions, and numbers them.
template <class Key, bool IsFirst, bool CountsFromEnd> struct Entries {
  const Key* keys;
  const int* order;
  index_t stride, count, size;

  // Loads the keys at `first` and each `step` after it. Those from `end` on are -1.
  template <int Items> __device__ __forceinline__ void load_keys(int (&loaded)[Items], index_t first, int step, index_t end) const {
    Key given[Items];
#pragma unroll
    for (int item = 0; item < Items; ++item) given[item] = keys[first + item * step < end ? (first + item * step) * (IsFirst ? stride : 1) : 0];
    bool are_in_range = true;
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      const long long key = IsFirst ? ft::position<CountsFromEnd>(given[item], size) : given[item];
      are_in_range &= key < size;
      loaded[item] = first + item * step >= end ? -1 : key < size ? key : 0;
    }
    if constexpr (IsFirst) ft::check_indices(are_in_range);
  }
  __device__ __forceinline__ int number(index_t place) const { return IsFirst ? place : order[place]; }
};

// The entries of one of the `blocks`, each of which takes a `share`.
struct Range {
  unsigned block, blocks;
  index_t share;
  __device__ __forceinline__ index_t start() const { return block * share; }
  __device__ __forceinline__ index_t end(index_t count) const { return count - start() < share ? count : start() + share; }
};

// Counts each digit in a block's range.
template <int Bits, int Items, class Source> __device__ __forceinline__ void count_digits(Source entries, Range range, int shift, int* counts) {
  constexpr int DIGITS = 1 << Bits;
  __shared__ int own[DIGITS];
  if (threadIdx.x < DIGITS) own[threadIdx.x] = 0;
  __syncthreads();
  const index_t start = range.start(), end = range.end(entries.count);
  for (index_t first = start + threadIdx.x; first < end; first += Items * DIGIT_THREADS) {
    int keys[Items];
    entries.load_keys(keys, first, DIGIT_THREADS, end);
#pragma unroll
    for (int key : keys) {
      if (key >= 0) ft::atomic_add(own + (key >> shift) % DIGITS, 1);
    }
  }
  __syncthreads();
  if (threadIdx.x < DIGITS) counts[range.block * DIGITS + threadIdx.x] = own[threadIdx.x];
}

// The number of entries with a lower digit than this thread's, from the total of each.
__device__ __forceinline__ int with_lower_digits(int total) {
  __shared__ int slots[DIGIT_WARPS];
  int before[1], totals[1] = {total};
  const auto sums = ft::folding(0, [](int a, int b) { return a + b; });
  ft::over_team<false, DIGIT_THREADS>(before, totals, sums, ft::Team<DIGIT_THREADS, 1, 32>{threadIdx.x}, (char*)slots);
  __syncthreads();  // before `slots` is used again
  return before[0];
}

// The first place for a block's entries with this thread's digit. The counts are loaded in batches,
// since a loop that might end after each would wait for each.
template <int Digits> __device__ __forceinline__ int first_place(const int* counts, Range range) {
  constexpr unsigned BATCH = 32;
  int earlier = 0, total = 0;
  for (unsigned first = 0; first < range.blocks; first += BATCH) {
    int batch[BATCH];
#pragma unroll
    for (unsigned n = 0; n < BATCH; ++n) batch[n] = counts[(first + n < range.blocks ? first + n : 0) * Digits + threadIdx.x % Digits];
#pragma unroll
    for (unsigned n = 0; n < BATCH; ++n) total += first + n < range.blocks ? batch[n] : 0, earlier += first + n < range.block ? batch[n] : 0;
  }
  return earlier + with_lower_digits(threadIdx.x < Digits ? total : 0);
}

// Moves a block's entries to their places in the order of one digit. Each tile is first sorted in
// shared memory, so that a warp's stores are adjacent. Thread d keeps the next place for digit d.
// If one tile holds all the entries, there are no `counts`.
template <int Bits, int Items, bool HasCounts, class Source>
__device__ __forceinline__ void move_by_digit(Source entries, Range range, int shift, const int* counts, int* sorted_keys, int* sorted_order) {
  constexpr int DIGITS = 1 << Bits, TILE = Items * DIGIT_THREADS;
  __shared__ int memory[DIGIT_WARPS * DIGITS > 2 * TILE ? DIGIT_WARPS * DIGITS : 2 * TILE], offsets[DIGITS];
  const unsigned digit = threadIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int* const places = memory + warp * DIGITS;
  const auto digit_of = [=](int key) { return unsigned(key >> shift) % DIGITS; };
  const index_t start = range.start(), end = range.end(entries.count);
  int next = 0;
  for (index_t tile = start; tile < end; tile += TILE) {
    const index_t first = tile + warp * Items * 32 + lane;
    int keys[Items], numbers[Items], ranks[Items];
    entries.load_keys(keys, first, 32, end);
#pragma unroll
    for (int item = 0; item < Items; ++item) numbers[item] = entries.number(first + item * 32 < end ? first + item * 32 : 0);
    if (HasCounts && tile == start) next = first_place<DIGITS>(counts, range);
    ft::clear_table<DIGITS>(places, 0);
#pragma unroll
    for (int item = 0; item < Items; ++item) {  // each entry's rank among the warp's with its digit
      const unsigned own = digit_of(keys[item]), peers = ft::peers_by<Bits>(own) & __ballot_sync(~0u, keys[item] >= 0);
      ranks[item] = places[own] + __popc(peers & ~(~0u << lane));
      __syncwarp();
      if (peers >> lane == 1) places[own] = ranks[item] + 1;
      __syncwarp();
    }
    __syncthreads();
    int befores[DIGIT_WARPS], total = 0;
#pragma unroll
    for (int other = 0; other < DIGIT_WARPS; ++other) befores[other] = total, total += digit < DIGITS ? memory[other * DIGITS + digit] : 0;
    const int in_tile = with_lower_digits(total);
    if (digit < DIGITS) {
#pragma unroll
      for (int other = 0; other < DIGIT_WARPS; ++other) memory[other * DIGITS + digit] = in_tile + befores[other];
      offsets[digit] = HasCounts ? next - in_tile : 0, next += total;
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < Items; ++item) ranks[item] += places[digit_of(keys[item])];
    __syncthreads();
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      if (keys[item] >= 0) memory[ranks[item]] = keys[item], memory[TILE + ranks[item]] = numbers[item];
    }
    __syncthreads();
#pragma unroll
    for (int place = threadIdx.x, item = 0; item < Items; ++item, place += DIGIT_THREADS) {
      if (place >= end - tile) continue;
      const int key = memory[place], sorted = offsets[digit_of(key)] + place;
      sorted_keys[sorted] = key, sorted_order[sorted] = memory[TILE + place];
    }
    __syncthreads();
  }
}

// Finds where the run of each position starts or, if `IsSparse`, where that of each entry ends. A
// step of the search tries three places at once, since it mostly waits for memory.
template <bool IsSparse> __device__ __forceinline__ void find_bounds(index_t place, const int* keys, index_t count, int* bounds, index_t length) {
  if (place >= length) return;
  const int sought = IsSparse ? keys[place] + 1 : place;
  unsigned below = 0, step = 1;
  while (step <= count / 4) step *= 4;
  for (; step; step /= 4) {
    unsigned passed = 0;
#pragma unroll
    for (unsigned n = 1; n < 4; ++n) {
      const bool is_inside = below + 1ull * n * step <= count;
      passed += is_inside & (keys[is_inside ? below + n * step - 1 : 0] < sought);
    }
    below += passed * step;
  }
  bounds[place] = below;
}

}  // namespace ft
