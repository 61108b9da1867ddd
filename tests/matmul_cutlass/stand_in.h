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

#ifdef IM2COL
// A tensor map in im2col mode, as the PTX manual describes it. A 4-d one has a depth of 1 here.
struct Images {
  const Element* start;
  long long sizes[5], strides[4], lower[3], upper[3], steps[3];

  // The corner that lies so many windows on, within the box that the first taps may be in.
  Windows::Corner after(Windows::Corner corner, int count) const {
    for (int axis = 0; axis < 3; ++axis)
      if (corner.at[axis] < lower[axis] || corner.at[axis] >= sizes[axis + 1] + upper[axis]) __builtin_trap();
    while (count--) {
      int axis = 0;
      for (; axis < 3 && (corner.at[axis] += steps[axis]) >= sizes[axis + 1] + upper[axis]; ++axis) corner.at[axis] = lower[axis];
      corner.image += axis == 3;
    }
    return corner;
  }

  float at(Windows::Corner corner, const int* offsets, int channel) const {
    if (channel >= sizes[0] || corner.image >= sizes[4]) return 0;
    const char* pixel = (const char*)start + corner.image * strides[3];
    for (int axis = 0; axis < 3; ++axis) {
      const int place = corner.at[axis] + offsets[axis];
      if (place < 0 || place >= sizes[axis + 1]) return 0;
      pixel += place * strides[axis];
    }
    return float(((const Element*)pixel)[channel]);
  }
};

struct Call {
  Images a;
  Map b;
  Windows windows;
  char padding[128 - sizeof(Windows)];
  Schedule schedule;

  float sum(const Work& work, long long m, long long n) const {
    const Windows::Corner corner = a.after(windows.corner(work.row * TileM), m - work.row * TileM);
    float total = 0;
    for (int step = work.first_step; n < b.sizes[1] && corner.image < a.sizes[4] && step < work.first_step + work.steps; ++step) {
      const Windows::Tap tap = windows.tap(step);
      for (int channel = tap.panel * Step; channel < (tap.panel + 1) * Step; ++channel)
        total += a.at(corner, tap.offsets, channel) * b.at(n, channel, tap.number);
    }
    return total;
  }
};
#else
struct Call {
  Map maps[2][Pieces::Most];
  Pieces pieces;
  char padding[128 - sizeof(Pieces)];
  Schedule schedule;

  float sum(const Work& work, long long m, long long n) const {
    m -= work.row * TileM, n -= work.column * TileN;
    const Pieces::Place row = pieces.row(work.row, TileM), column = pieces.column(work.column, TileN, n >= TileN / 2);
    m += row.at, n = column.at + (pieces.is_folded ? n % (TileN / 2) : n);
    float total = 0;
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
      const Pieces::Place own = pieces.step(step);
      const Map &a = maps[0][row.piece + own.piece], &b = maps[1][column.piece + own.piece];
      if (!a.start || !b.start) __builtin_trap();
      if (m >= a.sizes[!a.is_transposed] || n >= b.sizes[!b.is_transposed]) continue;
      for (int k = own.at * Step; k < (own.at + 1) * Step; ++k) total += a.at(m, k, work.a_matrix) * b.at(n, k, work.b_matrix);
    }
    return total;
  }
};
#endif
static thread_local const Call* call;
static thread_local unsigned clusters;

template <class... Arguments> void consume(Arguments... arguments) {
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
      own.sums[place] = call->sum(work, m, n);
    }
    finish(arguments...);
  }
}

// The host has only barriers for a whole block, so a thread that is done goes on meeting the others.
template <class... Arguments> void mainloop(Arguments... arguments) {
  static thread_local int done, last;
  int& barriers = ft::hooks[threadIdx.x].barriers = done = last = 0;
  __syncthreads();
  if (threadIdx.x >= 128) consume(arguments...);
  ++done, last = barriers > last ? barriers : last;
  while (done < 384 || barriers <= last) ft::sync_consumers(0, 384);
}

template <class... Arguments> auto around(void (*)(Arguments...)) { return mainloop<Arguments...>; }

extern "C" int launch(const char* arguments, const host::Shape* shape, const Call* given) {
  call = given, clusters = shape->grid.z;
  return host::launch<true>(around(finish), arguments, *shape);
}
