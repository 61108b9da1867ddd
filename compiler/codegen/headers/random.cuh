// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
namespace ft {

// A float in [0, 1), from one of the four words at a counter. The lanes of a vector that share a
// counter share the rounds too, once the compiler has merged what they have in common.
__device__ __forceinline__ float uniform(unsigned long long seed, unsigned long long offset, unsigned long long counter, int word) {
  unsigned a = counter, b = counter >> 32, c = offset, d = offset >> 32, key_low = seed, key_high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
    a = unsigned(second >> 32) ^ b ^ key_low, b = second;
    c = unsigned(first >> 32) ^ d ^ key_high, d = first;
    key_low += 0x9E3779B9, key_high += 0xBB67AE85;
  }
  return ((word == 0 ? a : word == 1 ? b : word == 2 ? c : d) >> 8) * 0x1p-24f;
}

}  // namespace ft
