// Reads N consecutive elements that may be misaligned, or hang over the end of a row.
namespace ft {

// A window loads the aligned pieces around its elements and shifts them into place. That needs no
// test for each lane, but the caller must ignore the lanes that it did not want. Nothing outside
// the tensor's span is read: near its two ends, the lanes are loaded one by one. `Shift` is the
// bytes from a piece's start to the first lane, or -1 if that varies.
template <int N, class T, int Shift> struct Window {
  static constexpr bool ALIGNED = Shift == 0;
  static constexpr int SIZE = sizeof(T), BYTES = N * SIZE < 16 ? N * SIZE : 16;  // of a piece
  static constexpr int WORDS = BYTES / 4, PIECES = N * SIZE / BYTES, MARGIN = ALIGNED ? 0 : BYTES / SIZE;
  struct alignas(BYTES) Piece { unsigned words[WORDS]; };

  Piece pieces[PIECES + !ALIGNED];
  const T* memory;
  index_t offset, low, high;  // the span is [low, high)
  bool is_at_edge;

  __device__ __forceinline__ T& operator[](int lane) { return reinterpret_cast<T*>(pieces)[lane]; }
  __device__ __forceinline__ unsigned& word(int n) { return pieces[n / WORDS].words[n % WORDS]; }

  // Starts the loads. `is_whole` says that the pieces hold nothing but wanted lanes.
  __device__ __forceinline__ void fetch(const T* memory_, index_t offset_, index_t low_, index_t high_, bool wanted, bool is_whole = false) {
    memory = memory_, offset = offset_, low = low_, high = high_;
    const bool is_inside = is_whole | ((offset >= low + MARGIN) & (offset <= high - N - MARGIN));
    is_at_edge = wanted & !is_inside;
    const char* first = (const char*)(memory + offset);
    const Piece* source = (const Piece*)(first - (Shift >= 0 ? Shift : (unsigned long long)first % BYTES));
#ifndef __CUDACC__
    if (wanted & is_inside) host::require_alignment(source, BYTES);
#endif
#pragma unroll
    for (int piece = 0; piece < PIECES + !ALIGNED; ++piece) {
      pieces[piece] = {};
      if (wanted & is_inside) pieces[piece] = source[piece];
    }
  }

  // Waits for the loads and shifts the lanes into place, or loads them one by one at an edge.
  __device__ __forceinline__ void finish() {
    if constexpr (!ALIGNED) {
      const unsigned shift = Shift >= 0 ? Shift : (unsigned long long)(memory + offset);  // only its last bits count
#pragma unroll
      for (int step = WORDS / 2; step >= 1 && step * 4 >= SIZE; step /= 2) {
#pragma unroll
        for (int n = 0; n < PIECES * WORDS + step; ++n) word(n) = shift & step * 4 ? word(n + step) : word(n);
      }
      if constexpr (SIZE < 4) {
#pragma unroll
        for (int n = 0; n < PIECES * WORDS; ++n) word(n) = __funnelshift_r(word(n), word(n + 1), shift * 8);
      }
    }
    if (is_at_edge) {
      // The elements are pushed in from the top, in a loop that costs the usual path no registers.
      constexpr int UNIT = SIZE < 4 ? SIZE : 4, LAST = PIECES * WORDS - 1;
#pragma unroll 1
      for (int part = 0; part < N * SIZE / UNIT; ++part) {
        const index_t element = offset + part / (SIZE / UNIT);
        unsigned next = 0;
        if (element >= low && element < high) {
          const char* bytes = (const char*)(memory + offset) + part * UNIT;
          next = UNIT == 1 ? *(const unsigned char*)bytes : UNIT == 2 ? *(const unsigned short*)bytes : *(const unsigned*)bytes;
        }
#pragma unroll
        for (int n = 0; n <= LAST; ++n) {
          const unsigned above = n < LAST ? word(n + 1) : next;
          word(n) = UNIT == 4 ? above : __funnelshift_r(word(n), above, UNIT * 8);
        }
      }
    }
  }
};

}  // namespace ft
