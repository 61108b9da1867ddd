// Lets a CPU compile and run a generated CUDA kernel. It includes next to nothing, because
// standard headers would take longer to compile than the kernel does.
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static thread_local

struct Dim3 {
  unsigned x, y, z;
};
static thread_local Dim3 threadIdx, blockIdx, blockDim;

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
BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(pow)

extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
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

inline unsigned short round_to_bfloat16(float value) {
  const unsigned bits = same_bits<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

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

// One thread of a block that has barriers. It runs until it meets one, and then gives way.
struct Fiber {
  ucontext_t context;
  bool is_done;
  alignas(16) char stack[256 * 1024];
};
static thread_local ucontext_t scheduler;
static thread_local Fiber* running;
static thread_local const void* thread_body;

template <class Body> void start_fiber() {
  (*static_cast<const Body*>(thread_body))();
  running->is_done = true;
}

// Every other block runs its threads backward, which shows up a missing barrier in either direction.
template <class Body> void run_fibers(const Body& body, Fiber* fibers, unsigned threads, bool backward) {
  thread_body = &body;
  for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
    getcontext(&fiber->context);
    fiber->context.uc_stack.ss_sp = fiber->stack;
    fiber->context.uc_stack.ss_size = sizeof fiber->stack;
    fiber->context.uc_link = &scheduler;
    fiber->is_done = false;
    makecontext(&fiber->context, start_fiber<Body>, 0);
  }
  // No barrier is under a guard, so all the threads finish in the same round.
  while (!fibers[0].is_done) {
    for (unsigned turn = 0; turn < threads; ++turn) {
      const unsigned thread = backward ? threads - 1 - turn : turn;
      threadIdx = coordinates(thread, blockDim);
      running = fibers + thread;
      if (running->is_done) __builtin_trap();
      swapcontext(&scheduler, &running->context);
    }
  }
}

// Each argument has 8 bytes to itself.
template <class T> T next_argument(const char*& cursor) {
  T value;
  __builtin_memcpy(&value, cursor, sizeof value);
  cursor += 8;
  return value;
}

template <class... Parameters> struct Call {
  Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};

// Returns 0, or 1 if there is no memory for the threads' stacks.
template <bool HasBarriers, class... Parameters>
int launch(void (*kernel)(Parameters...), const char* arguments, Dim3 grid, Dim3 block) {
  const auto body = [=] {
    const char* cursor = arguments;
    Call<Parameters...>{kernel, next_argument<Parameters>(cursor)...};  // braces evaluate in order
  };
  const unsigned threads = block.x * block.y * block.z;
  Fiber* fibers = HasBarriers ? static_cast<Fiber*>(__builtin_malloc(threads * sizeof(Fiber))) : nullptr;
  if (HasBarriers && !fibers) return 1;
  blockDim = block;
  for (unsigned long long number = 0; number < 1ull * grid.x * grid.y * grid.z; ++number) {
    blockIdx = coordinates(number, grid);
    if constexpr (HasBarriers) {
      run_fibers(body, fibers, threads, number % 2 == 0);
    } else {
      for (unsigned z = 0; z < block.z; ++z)
        for (unsigned y = 0; y < block.y; ++y)
          for (unsigned x = 0; x < block.x; ++x) threadIdx = {x, y, z}, body();
    }
  }
  __builtin_free(fibers);
  return 0;
}

}  // namespace host

inline void __syncthreads() { swapcontext(&host::running->context, &host::scheduler); }
