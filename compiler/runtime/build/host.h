// Lets a CPU compile and run a generated CUDA kernel. It includes next to nothing, because
// standard headers would take longer to compile than the kernel does.
#include <ucontext.h>

// These are declared here because the fortified versions in <setjmp.h> refuse a jump to another
// stack.
extern "C" __attribute__((returns_twice)) int _setjmp(void*);
extern "C" __attribute__((noreturn)) void _longjmp(void*, int);

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__ &
#define __cluster_dims__(x, y, z)
#define memcpy __builtin_memcpy
#define __shared__ static thread_local

inline void* operator new(__SIZE_TYPE__, void* place) { return place; }

struct Dim3 {
  unsigned x, y, z;
};
static thread_local Dim3 threadIdx, blockIdx, blockDim, gridDim;

// CUDA's math library

#define UNARY(name)                \
  extern "C" double name(double); \
  inline float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name)                       \
  extern "C" double name(double, double); \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }

UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor)
UNARY(lgamma) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(sin) UNARY(sinh)
UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(hypot) BINARY(nextafter) BINARY(pow)

extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

template <class To, class From> To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }

// The least x in [0, 28] at which `is_past(x)` holds. Positive doubles sort as their bits do.
template <class Test> double bisect(Test is_past) {
  long long low = 0, high = same_bits<long long>(28.0);
  while (low < high) {
    const long long middle = low + (high - low) / 2;
    if (is_past(same_bits<double>(middle))) high = middle;
    else low = middle + 1;
  }
  return same_bits<double>(low);
}

template <class T> T erfinv(T y);
template <class T> T erfcinv(T y) {
  if (!(y >= 0 && y <= 2)) return __builtin_nan("");
  if (y > 1.5) return -erfcinv(2 - y);
  if (y >= 0.5) return erfinv(1 - y);
  return y == 0 ? __builtin_inf() : bisect([=](double x) { return erfc(x) <= y; });
}
template <class T> T erfinv(T y) {
  if (!(fabs(y) <= 0.5)) return copysign(erfcinv(fabs(y) <= 1 ? 1 - fabs(y) : -1), y);
  return copysign(T(bisect([=](double x) { return erf(x) >= fabs(y); })), y);
}

namespace host {

// Conversions, which round to the nearest even value

inline unsigned short round_to_float16(float value) {
  const unsigned sign = same_bits<unsigned>(value) >> 16 & 0x8000;
  const float size = fabs(value);
  if (value != value) return 0x7fff;
  if (size >= 65520.0f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | unsigned(rint(size * 0x1p24f));
  const unsigned bits = same_bits<unsigned>(size * 0x1p-112f);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline float widen_float16(unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
  if (rest >= 0x7c00 << 13) return __uint_as_float(sign | 0x7f800000 | rest);
  return __uint_as_float(sign | rest) * 0x1p112f;
}

// A misaligned vector access faults on a GPU, so it must not pass here.
inline void require_alignment(const void* address, unsigned alignment) {
  if ((unsigned long long)address % alignment != 0) __builtin_trap();
}

// Threads

inline Dim3 coordinates(unsigned long long number, Dim3 shape) {
  return {unsigned(number % shape.x), unsigned(number / shape.x % shape.y), unsigned(number / shape.x / shape.y)};
}

// The scope of the barrier that a thread waits at. No barrier is under a predicate, so all the
// threads that wait together wait at the same scope. A warp may also `POLL` an mbarrier by itself.
enum Scope { WARP, POLL, BLOCK, CLUSTER, END };
static thread_local unsigned long long arrivals;  // at any mbarrier, so that a deadlock shows

// A thread's pending asynchronous copies. A copy's target holds NaN until the thread waits for it,
// so that a missing wait shows in the results.
struct Copies {
  struct Copy {
    void* target;
    const void* source;
    unsigned bytes, size, group;
  }* pending;
  unsigned count, room, groups;

  void start(void* target, const void* source, unsigned bytes, unsigned size = 16) {
    require_alignment(target, size), require_alignment(source, size);
    if (count == room) pending = (Copy*)__builtin_realloc(pending, (room = 2 * room + 16) * sizeof(Copy));
    pending[count++] = {__builtin_memset(target, 0xff, size), source, bytes, size, groups};
  }

  // Completes all the copies except those of the `latest` most recent groups.
  void wait(unsigned latest) {
    unsigned kept = 0;
    for (unsigned n = 0; n < count; ++n) {
      const Copy copy = pending[n];
      if (copy.group + latest >= groups) pending[kept++] = copy;
      else __builtin_memcpy(__builtin_memset(copy.target, 0, copy.size), copy.source, copy.bytes);
    }
    count = kept;
  }
};

// One thread of a kernel that has barriers or shuffles. It runs until it meets one, and then yields
// to the scheduler.
struct Fiber {
  alignas(16) char registers[1024];  // a jmp_buf
  Scope waits_for;
  Copies copies;
  unsigned exchanges;
  // Double-buffered, since a lane may offer its next value before another has read its last.
  alignas(16) char offered[2][48];
  alignas(16) char stack[256 * 1024];
};
static thread_local Fiber* running;
static thread_local Copies lone_copies;  // of a kernel that needs no fibers
inline Copies& copies() { return running ? running->copies : lone_copies; }
static thread_local const void* thread_body;
alignas(16) static thread_local char scheduler[sizeof(Fiber::registers)];

// The dynamic shared memory of a cluster's blocks.
static thread_local char* arenas;
static thread_local unsigned arena_bytes, rank;
inline char* arena() { return arenas + rank * arena_bytes; }
inline const void* in_block(const void* memory, int other) { return (const char*)memory + (other - int(rank)) * long(arena_bytes); }

// Switches from one fiber to another. ucontext is used only to start a fiber, because each of its
// switches is a system call.
__attribute__((noinline)) static void pass(void* from, void* to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void wait(Scope scope) {
  running->waits_for = scope;
  pass(running->registers, scheduler);
}

inline int lane() { return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32; }

// Offers a value to the warp, and waits for all its lanes. Returns a function from a lane to the
// value which that lane offered.
template <class T> auto exchange(const T& offer) {
  static_assert(sizeof(T) <= sizeof(Fiber::offered[0]));
  Fiber* const first = running - lane();
  const unsigned turn = running->exchanges++ % 2;
  __builtin_memcpy(running->offered[turn], &offer, sizeof offer);
  wait(WARP);
  return [=](int lane) -> const T& { return *(const T*)first[lane].offered[turn]; };
}

// The warp's matrix instructions. Lane 4 * g + t has row g of an 8x8 matrix, at columns 2 * t and
// 2 * t + 1, as in the PTX manual's figures.

// Emulates ldmatrix. Lane 8 * i + r gives the address of row r of matrix i.
template <int Count> void load_matrices(unsigned* words, const void* row, bool transposes) {
  require_alignment(row, 16);
  const auto rows = exchange((const unsigned short*)row);
  const int g = lane() / 4, t = lane() % 4;
  for (int i = 0; i < Count; ++i) {
    const auto at = [&](int column) -> unsigned { return transposes ? rows(8 * i + column)[g] : rows(8 * i + g)[column]; };
    words[i] = at(2 * t) | at(2 * t + 1) << 16;
  }
}

// Emulates mma.sync for m16n8k16. A is 16x16, with its upper and lower left quarters first. B has
// the two halves of K, and row g of each is a column of the result. `sums` has the upper half's two
// accumulators, and then the lower half's.
template <bool IsBfloat> void multiply_add(float* sums, const unsigned* a, const unsigned* b) {
  struct { float pairs[6][2]; } own;
  for (int n = 0; n < 12; ++n) {
    const unsigned bits = (n < 8 ? a[n / 2] : b[n / 2 - 4]) >> n % 2 * 16 & 0xffff;
    own.pairs[n / 2][n % 2] = IsBfloat ? __uint_as_float(bits << 16) : widen_float16(bits);
  }
  const auto lanes = exchange(own);
  const int g = lane() / 4, t = lane() % 4;
  for (int n = 0; n < 4; ++n) {
    float total = 0;
    for (int pair = 0; pair < 8; ++pair) {
      const float* left = lanes(4 * g + pair % 4).pairs[n / 2 + pair / 4 * 2];
      const float* right = lanes(4 * (2 * t + n % 2) + pair % 4).pairs[4 + pair / 4];
      total += left[0] * right[0] + left[1] * right[1];
    }
    sums[n] += total;
  }
}

// Emulates mma.sync for m16n8k8 on TF32. A lane's words are those of a 16-bit operand's pairs.
inline void multiply_add_tf32(float* sums, const unsigned* a, const unsigned* b) {
  struct { float words[6]; } own;
  for (int n = 0; n < 6; ++n) own.words[n] = __uint_as_float((n < 4 ? a[n] : b[n - 4]) & 0xffffe000);
  const auto lanes = exchange(own);
  const int g = lane() / 4, t = lane() % 4;
  for (int n = 0; n < 4; ++n) {
    float total = 0;
    for (int k = 0; k < 8; ++k) total += lanes(4 * g + k % 4).words[n / 2 + k / 4 * 2] * lanes(4 * (2 * t + n % 2) + k % 4).words[4 + k / 4];
    sums[n] += total;
  }
}

// A fiber's main loop, which runs the kernel once for each block that the fiber is used in.
template <class Body> void serve() {
  while (true) {
    wait(END);
    (*static_cast<const Body*>(thread_body))();
  }
}

template <class Body> __attribute__((noinline)) void start(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber->stack;
  context.uc_stack.ss_size = sizeof fiber->stack;
  makecontext(&context, serve<Body>, 0);
  fiber->exchanges = 0, fiber->copies = {};
  running = fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs each of `count` lanes, warps or blocks in turn, over and over, until they all wait at a
// wider scope than `scope`, and returns that. Each runs as far as it can before the next starts,
// and every other cluster runs backward, which exposes a missing barrier in either direction.
template <class Turn> Scope take_turns(Scope scope, unsigned count, bool backward, Turn turn) {
  while (true) {
    Scope reached[32];
    for (unsigned n = 0; n < count; ++n) reached[n] = turn(backward ? count - 1 - n : n);
    for (bool is_polled = scope == BLOCK; is_polled;) {  // the warps that poll take more turns
      const unsigned long long before = arrivals;
      is_polled = false;
      for (unsigned n = 0; n < count; ++n) {
        if (reached[n] == POLL) is_polled |= (reached[n] = turn(backward ? count - 1 - n : n)) == POLL;
      }
      if (is_polled && arrivals == before) __builtin_trap();
    }
    for (unsigned n = 1; n < count; ++n) {
      if (reached[n] != reached[0]) __builtin_trap();
    }
    if (reached[0] != scope) return reached[0];
  }
}

inline void run_cluster(Fiber* fibers, unsigned threads, unsigned blocks, Dim3 first, bool backward) {
  __builtin_memset(arenas, 0xff, blocks * arena_bytes);  // NaN
  take_turns(CLUSTER, blocks, backward, [&](unsigned block) {
    rank = block, blockIdx = {first.x, first.y * blocks + block, first.z};
    const Scope reached = take_turns(BLOCK, (threads + 31) / 32, backward, [&](unsigned warp) {
      return take_turns(WARP, threads - 32 * warp < 32 ? threads - 32 * warp : 32, backward, [&](unsigned lane) {
        threadIdx = coordinates(32 * warp + lane, blockDim);
        running = fibers + block * threads + 32 * warp + lane;
        pass(scheduler, running->registers);
        return running->waits_for;
      });
    });
    if (reached == END) __builtin_memset(arena(), 0xff, arena_bytes);
    return reached;
  });
}

// Reads the next of a kernel's packed arguments, each of which takes 8 bytes.
template <class T> struct Argument {
  static T next(const char*& cursor) {
    T value;
    __builtin_memcpy(&value, cursor, sizeof value);
    cursor += 8;
    return value;
  }
};

// A `__grid_constant__` table has all the arguments, and no thread copies it.
template <class T> struct Argument<const T&> {
  static const T& next(const char* cursor) { return *reinterpret_cast<const T*>(cursor); }
};

template <class... Parameters> struct Call {
  Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};

struct Shape {
  Dim3 grid, block;
  unsigned shared_bytes, cluster;
};

// What went wrong in a launch, as bits. host.py has the same ones.
enum { NO_MEMORY = 1, INDEX_OUT_OF_RANGE = 2, DIVISION_BY_ZERO = 4, BAD_OFFSETS = 8 };
static thread_local int status;

// Runs a kernel over its whole grid, and returns the status bits. `Waits` says whether it has
// barriers or shuffles, and so needs fibers.
template <bool Waits, class... Parameters> int launch(void (*kernel)(Parameters...), const char* arguments, Shape shape) {
  const auto body = [=] {
    const char* cursor = arguments;
    Call<Parameters...>{kernel, Argument<Parameters>::next(cursor)...};  // braces evaluate in order
    copies().count = 0;
  };
  const Dim3 block = blockDim = shape.block, clusters = {shape.grid.x, shape.grid.y / shape.cluster, shape.grid.z};
  const unsigned threads = block.x * block.y * block.z, count = Waits ? threads * shape.cluster : 0;
  arena_bytes = shape.shared_bytes, gridDim = shape.grid;
  Fiber* fibers = static_cast<Fiber*>(__builtin_malloc(count * sizeof(Fiber) + shape.cluster * arena_bytes + 1));
  if (!fibers) return NO_MEMORY;
  status = 0;
  arenas = reinterpret_cast<char*>(fibers + count), rank = 0, thread_body = &body;
  for (unsigned n = 0; n < count; ++n) start<decltype(body)>(fibers + n);
  for (unsigned long long number = 0; number < 1ull * clusters.x * clusters.y * clusters.z; ++number) {
    blockIdx = coordinates(number, clusters);
    if constexpr (Waits) {
      run_cluster(fibers, threads, shape.cluster, blockIdx, number % 2 == 0);
    } else {
      for (unsigned z = 0; z < block.z; ++z)
        for (unsigned y = 0; y < block.y; ++y)
          for (unsigned x = 0; x < block.x; ++x) threadIdx = {x, y, z}, body();
    }
  }
  for (unsigned n = 0; n < count; ++n) __builtin_free(fibers[n].copies.pending);
  __builtin_free(lone_copies.pending), lone_copies = {};
  __builtin_free(fibers);
  return status;
}

}  // namespace host

inline void __syncthreads() { host::wait(host::BLOCK); }

inline void __syncwarp() { host::wait(host::WARP); }

inline float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned word = 0;
  for (int n = 0; n < 4; ++n) word |= unsigned((((unsigned long long)high << 32 | low) >> 8 * (choices >> 4 * n & 7)) & 255) << 8 * n;
  return word;
}
inline int __ffs(unsigned word) { return __builtin_ffs(word); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = host::exchange(vote);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(votes(lane)) << lane;
  return mask;
}

inline unsigned __shfl_xor_sync(unsigned, unsigned word, int distance) { return host::exchange(word)(host::lane() ^ distance); }

inline unsigned __shfl_sync(unsigned, unsigned word, int lane) { return host::exchange(word)(lane); }
