// Stands in for mainloop.cuh on the CPU: it reads the operands as TMA would, and leaves each thread
// the accumulators that the PTX manual's figure for wgmma gives it. All else is the real code.

struct Map {
  const Element* start;
  long long sizes[3], strides[2], is_transposed;

  float at(long long own, long long k, long long matrix) const {
    const long long inner = is_transposed ? own : k, outer = is_transposed ? k : own;
    if (matrix >= sizes[2]) __builtin_trap();
    if (inner >= sizes[0] || outer >= sizes[1]) return 0;
    return float(((const Element*)((const char*)start + outer * strides[0] + matrix * strides[1]))[inner]);
  }
};

struct Call {
  Map a, b;
  Schedule schedule;
};
static thread_local const Call* call;
static thread_local unsigned clusters;

template <class... Arguments> void mainloop(Arguments... arguments) {
  if (threadIdx.x < 128) return;
  const int group = threadIdx.x / 128 - 1, warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  for (int number = blockIdx.z, turn = 0; number < call->schedule.total; number += clusters, ++turn) {
    if (Groups == 1 && turn % 2 != group) continue;
    const Work work = call->schedule[number];
    if (work.steps < 1) __builtin_trap();
    ft::Hooks& own = ft::hooks[threadIdx.x];
    own.row = work.row, own.column = work.column, own.matrix = work.matrix;
    prepare(arguments...);
    for (int place = 0; place < TileM * TileN / 128 / Groups; ++place) {
      const int slab = place / (TileN / 2) * Groups + group % Groups, within = place % (TileN / 2);
      const long long m = work.row * TileM + 64 * slab + 16 * warp + lane / 4 + within / 2 % 2 * 8;
      const long long n = work.column * TileN + within / 4 * 8 + lane % 4 * 2 + within % 2;
      const bool is_inside = m < call->a.sizes[!call->a.is_transposed] && n < call->b.sizes[!call->b.is_transposed];
      own.sums[place] = 0;
      for (int k = work.first_step * Step; is_inside && k < (work.first_step + work.steps) * Step; ++k)
        own.sums[place] += call->a.at(m, k, work.a_matrix) * call->b.at(n, k, work.b_matrix);
    }
    finish(arguments...);
  }
}

template <class... Arguments> auto around(void (*)(Arguments...)) { return mainloop<Arguments...>; }

extern "C" int launch(const char* arguments, const host::Shape* shape, const Call* given) {
  call = given, clusters = shape->grid.z;
  return host::launch<true>(around(finish), arguments, *shape);
}
