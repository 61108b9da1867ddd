// Folds values into a table in shared memory that one warp owns. Only integers take atomics. For
// floats the order is fixed, so a sum has the same bits on every run.
namespace ft {

__device__ __forceinline__ unsigned lane_number() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

// The mask of the warp's lanes whose key is this lane's, in its low `Bits` bits.
template <int Bits> __device__ __forceinline__ unsigned peers_by(unsigned key) {
  unsigned peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < Bits; ++bit) {
    const bool is_set = key >> bit & 1;
    const unsigned votes = __ballot_sync(~0u, is_set);
    peers &= is_set ? votes : ~votes;
  }
  return peers;
}

__device__ constexpr int bits_for(unsigned most) { return most ? 1 + bits_for(most / 2) : 0; }

// A value, and its position in a table of `Size` entries. One at `Size` is left out.
template <int Size, class T> struct Tallied {
  T value = {};
  int position = Size;
};

template <int Size, class T> __device__ __forceinline__ void clear_table(T* table, T identity) {
  for (int position = lane_number(); position < Size; position += 32) table[position] = identity;
  __syncwarp();
}

// Joins the values of each set of peers into its first lane, by pairs, and then pairs of pairs.
template <class T, class Combine> __device__ __forceinline__ T joined_with_peers(T value, unsigned peers, Combine combine) {
  const unsigned lane = lane_number();
  unsigned place = __popc(peers & ~(~0u << lane)), later = peers & ~1u << lane;
  while (__ballot_sync(~0u, later != 0)) {
    const T other = ft::from_partner(value, later ? (__ffs(later) - 1) ^ lane : 0);
    if (later) value = combine(value, other);
    later &= __ballot_sync(~0u, place % 2 == 0), place /= 2;  // the odd ones have handed theirs on
  }
  return value;
}

template <int Size, int Count, class T, class Combine> __device__ __forceinline__ void tally(T* table, Tallied<Size, T> (&terms)[Count], Combine combine) {
  const unsigned lane = lane_number();
#pragma unroll
  for (Tallied<Size, T>& term : terms) {
    const unsigned peers = peers_by<bits_for(Size)>(term.position);
    term.value = joined_with_peers(term.value, term.position < Size ? peers : 0, combine);
    if (peers & ~(~0u << lane)) term.position = Size;
  }
#pragma unroll
  for (const Tallied<Size, T>& term : terms) {
    if (unsigned(term.position) < Size) table[term.position] = combine(table[term.position], term.value);
    __syncwarp();
  }
}

template <int Size, int Count, class T, class Update> __device__ __forceinline__ void tally_atomically(T* table, Tallied<Size, T> (&terms)[Count], Update update) {
#pragma unroll
  for (const Tallied<Size, T>& term : terms) {
    if (unsigned(term.position) < Size) update(table + term.position, term.value);
  }
  __syncwarp();
}

}  // namespace ft
