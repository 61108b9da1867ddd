// Finds the best entries of a row, in order, by a bitonic network over a team's registers.
//
// An entry is a key above the complement of its label, as one unsigned number. So no two are equal,
// the greater one is better, and the lower label wins a tie. An entry of 0 ranks last.
namespace ft {

template <int Bytes> struct Unsigned { using Type = unsigned long long; };
template <> struct Unsigned<4> { using Type = unsigned; };
template <> struct Unsigned<2> { using Type = unsigned short; };
template <> struct Unsigned<1> { using Type = unsigned char; };

// A key's bits, changed so that a better key is a greater unsigned number. Both zeros are alike,
// and so are all NaNs, which count as the largest values.
template <class T> __device__ __forceinline__ auto ordered(T key, bool is_descending) {
  using Bits = typename Unsigned<sizeof(T)>::Type;
  constexpr Bits SIGN = Bits(1) << (8 * sizeof(T) - 1);
  Bits bits;
  memcpy(&bits, &key, sizeof key);
  if constexpr (__is_class(T)) {  // a 16-bit float
    const float wide = float(key);
    bits = wide != wide ? Bits(~0) : wide < 0 ? Bits(~bits) : Bits(bits | SIGN);
  } else if constexpr (T(0.5) != 0) {
    bits = key != key ? ~Bits(0) : key < 0 ? ~bits : bits | SIGN;
  } else if constexpr (T(-1) < 0) {
    bits ^= SIGN;
  }
  return is_descending ? bits : Bits(~bits);
}

struct LongEntry {
  unsigned long long key, label;
  __device__ __forceinline__ bool operator>(LongEntry other) const { return key > other.key || (key == other.key && unsigned(label) > unsigned(other.label)); }
};

template <class Bits> __device__ __forceinline__ void pack_entry(unsigned& entry, Bits key, unsigned label) { entry = unsigned(key) << 16 | (~label & 0xffff); }
template <class Bits> __device__ __forceinline__ void pack_entry(unsigned long long& entry, Bits key, unsigned label) { entry = 1ull * key << 32 | ~label; }
template <class Bits> __device__ __forceinline__ void pack_entry(LongEntry& entry, Bits key, unsigned label) { entry = {key, ~label}; }
__device__ __forceinline__ int label_of(unsigned entry) { return ~entry & 0xffff; }
__device__ __forceinline__ int label_of(unsigned long long entry) { return ~unsigned(entry); }
__device__ __forceinline__ int label_of(LongEntry entry) { return ~unsigned(entry.label); }

template <class Entry> __device__ __forceinline__ Entry better(Entry a, Entry b) { return a > b ? a : b; }
template <class Entry> __device__ __forceinline__ Entry worse(Entry a, Entry b) { return a > b ? b : a; }

// Puts each pair of a thread's first `Count` entries in order, whose places differ by xor `mask`.
template <int Count, class Entry> __device__ __forceinline__ void order_pairs(Entry* entries, int mask) {
#pragma unroll
  for (int n = 0; n < Count; ++n) {
    if (n < (n ^ mask)) {
      const Entry a = entries[n], b = entries[n ^ mask];
      entries[n] = better(a, b), entries[n ^ mask] = worse(a, b);
    }
  }
}

// Sorts each bitonic run of `length` among them.
template <int Count, class Entry> __device__ __forceinline__ void merge_runs(Entry* entries, int length) {
#pragma unroll
  for (int distance = Count / 2; distance > 0; distance /= 2) {
    if (distance < length) order_pairs<Count>(entries, distance);
  }
}

// Leaves the best `Kept` of a thread's `Count` entries first, in order.
template <int Kept, int Count, class Entry> __device__ __forceinline__ void keep_best(Entry* entries) {
  if constexpr (Count > 1) {
    constexpr int HALF = Count / 2, EACH = Kept < HALF ? Kept : HALF;
    keep_best<EACH, HALF>(entries), keep_best<EACH, HALF>(entries + HALF);
    if constexpr (Kept == Count) {
      order_pairs<Count>(entries, Count - 1), merge_runs<Count>(entries, HALF);
    } else {
#pragma unroll
      for (int n = 0; n < Kept; ++n) entries[n] = better(entries[n], entries[HALF + Kept - 1 - n]);
      merge_runs<Kept>(entries, Kept);
    }
  }
}

// Pairs a thread's entries with those of the thread whose rank differs by xor `mask`, taken backward
// if `Crosses`. It keeps the better of each pair, or else the worse.
template <int Count, bool Crosses, int Block, class Entry, int Extent, int Stride, int Lanes>
__device__ __forceinline__ void trade(Entry* entries, ft::Team<Extent, Stride, Lanes> team, int mask, bool keeps_better, Entry* slots) {
  Entry theirs[Count];
  if (Lanes == Extent || mask < Lanes) {
#pragma unroll
    for (int n = 0; n < Count; ++n) theirs[n] = ft::from_partner(entries[n], mask * Stride);
  } else {
#pragma unroll
    for (int n = 0; n < Count; ++n) slots[n * Block + team.thread] = entries[n];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < Count; ++n) theirs[n] = slots[n * Block + (team.thread ^ mask * Stride)];
    __syncthreads();
  }
#pragma unroll
  for (int n = 0; n < Count; ++n) {
    const Entry other = theirs[Crosses ? Count - 1 - n : n];
    if ((other > entries[n]) == keeps_better) entries[n] = other;
  }
}

// Writes the labels of a team's `Best` entries to `labels`, in order. All the sizes are powers of
// two. Runs of `Best` are sorted first, and then pairs of runs keep only their better half.
template <int Best, int Block, int Count, class Entry, int Extent, int Stride, int Lanes>
__device__ __forceinline__ void rank_entries(Entry (&entries)[Count], ft::Team<Extent, Stride, Lanes> team, char* scratch, int* labels) {
  constexpr int KEPT = Best < Count ? Best : Count, SHARERS = Best / KEPT;  // of one run
  const int rank = team.rank();
  keep_best<KEPT, Count>(entries);
#pragma unroll 1
  for (int half = 1; half < Extent; half *= 2) {
    const bool grows = half < SHARERS;
    const int width = grows ? half : SHARERS;
    trade<KEPT, true, Block>(entries, team, half | (width - 1), !grows || !(rank & half), (Entry*)scratch);
#pragma unroll 1
    for (int distance = width / 2; SHARERS > 1 && distance > 0; distance /= 2) {
      trade<KEPT, false, Block>(entries, team, distance, !(rank & distance), (Entry*)scratch);
    }
    merge_runs<KEPT>(entries, KEPT);
  }
  if (rank < SHARERS) {
#pragma unroll
    for (int n = 0; n < KEPT; ++n) labels[rank * KEPT + n] = label_of(entries[n]);
  }
  __syncthreads();
}

}  // namespace ft
