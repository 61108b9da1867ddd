// Stands in for mainloop.cuh on the CPU: it reads the operands as TMA would, and leaves each thread
// the accumulators that the PTX manual's figure for wgmma gives it. All else is the real code.

struct Map {
  const char* start;
  long long sizes[3], strides[2], is_transposed;

  template <class Element> float at(long long own, long long k, long long matrix) const {
    const long long inner = is_transposed ? own : k, outer = is_transposed ? k : own;
    if (matrix >= sizes[2] && Grouped != Depth) __builtin_trap();
    if (inner >= sizes[0] || outer < 0 || outer >= sizes[1] || matrix >= sizes[2]) return 0;
    return float(((const Element*)(start + outer * strides[0] + matrix * strides[1]))[inner]);
  }
};

#ifdef IM2COL
// A tensor map in im2col mode, as the PTX manual describes it. A 4-d one has a depth of 1 here.
struct Images {
  const ElementA* start;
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
    return float(((const ElementA*)pixel)[channel]);
  }
};

struct Call {
  Images a;
  Map b;
  Windows windows;
  char padding[128 - sizeof(Windows)];
  Schedule schedule;

  const Schedule& order() const { return schedule; }

  float sum(const Work& work, long long m, long long n, int) const {
    const Windows::Corner corner = a.after(windows.corner(work.row * TileM), m - work.row * TileM);
    float total = 0;
    for (int step = work.first_step; n < b.sizes[1] && corner.image < a.sizes[4] && step < work.first_step + work.steps; ++step) {
      const Windows::Tap tap = windows.tap(step);
      for (int channel = tap.panel * Step; channel < (tap.panel + 1) * Step; ++channel)
        total += a.at(corner, tap.offsets, channel) * b.at<ElementB>(n, channel, tap.number);
    }
    return total;
  }
};
#else
struct Call {
  Map maps[2][Pieces::Most];
  Arrays arrays;
  Pieces pieces;
  GroupSizes groups;
  TableSizes table;
  ScaleLayout scales[2];
  char padding[128 - sizeof pieces - sizeof groups - sizeof table - sizeof scales];
  Schedule schedule;

  decltype(auto) order() const { return order_of({arrays.offsets, groups.count, groups.limit}, groups.columns, schedule); }

  template <int Side, class Element> float factor(const Work& work, int piece, long long line, int step, int k) const {
    const Stretch stretch(work, step);
    if (Side == Gathered) {
      const long long at = Grouped == Depth ? stretch.start + stretch.shift + k : line, column = Grouped == Depth ? line : step * Step + k;
      const bool is_inside = at < work.end && (Grouped != Depth || at >= stretch.start) && column * sizeof(Element) < table.width;
      return is_inside ? float(((const Element*)(arrays.table + (long long)arrays.positions[at] * table.stride))[column]) : 0;
    }
    const Map& map = maps[Side][piece];
    if (!map.start) __builtin_trap();
    if (Grouped == Rows && Side == 0 && map.is_transposed && work.start * sizeof(Element) % 16) __builtin_trap();
    if (Grouped == Depth) return map.at<Element>(line, stretch.shift + k, stretch.start);
    return map.at<Element>(line, step * Step + k, Side ? work.b_matrix : work.a_matrix);
  }

  float sum(const Work& work, long long m, long long n, int place) const {
    m -= work.row * TileM, n -= work.column * TileN;
    const Pieces::Place row = pieces.row(work.row, TileM), column = pieces.column(work.column, TileN, n >= TileN / 2);
    const int halves[] = {pieces.column(work.column, TileN, 0).at, pieces.column(work.column, TileN, 1).at};
    m += row.at + (Grouped == Rows ? work.start : 0), n = column.at + n % (TileN / 2);
    float total = 0;
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
      const Pieces::Place own = pieces.step(step);
      float scale = 1;
      for (int k = 0; k < Step; ++k) {
        const int slab = place / (TileN / 2), first = m - slab * 64 * Groups - place / 2 % 2 * 8;
        if (Summing >= ByBlocks && k % 128 == 0) {
          const auto of_lane = [&](int lane) {
            BlockScales<TileM / 64 / Groups> found;
            return found.load(arrays.scales, scales, first, halves, (step * Step + k) / 128, lane), found;
          };
          const auto mine = of_lane(threadIdx.x % 32);
          const int column = place % (TileN / 2) / 4 * 2 + place % 2;
          scale = mine.of_row(slab, place / 2 % 2) * mine.of_column(column, [&](int n, int lane) { return of_lane(lane).of_columns[n]; });
        }
        const float a = factor<0, ElementA>(work, row.piece + own.piece, m, own.at, k);
        total += a * factor<1, ElementB>(work, column.piece + own.piece, n, own.at, k) * scale;
      }
    }
    return total;
  }
};
#endif
static thread_local const Call* call;
static thread_local unsigned clusters;

template <class... Arguments> void consume(Arguments... arguments) {
  const int group = threadIdx.x / 128 - 1, warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  auto&& order = call->order();
  for (int number = blockIdx.z, turn = 0; number < order.total; number += clusters, ++turn) {
    if (Groups == 1 && turn % 2 != group) continue;
    const Work work = order[number];
    if (work.steps < 1) __builtin_trap();
    ft::Hooks& own = ft::hooks[threadIdx.x];
    own.row = work.row, own.column = work.column, own.matrix = work.matrix, own.start = work.start, own.end = work.end;
    prepare(arguments...);
    for (int place = 0; place < TileM * TileN / 128 / Groups; ++place) {
      const int slab = place / (TileN / 2) * Groups + group % Groups, within = place % (TileN / 2);
      const long long m = work.row * TileM + 64 * slab + 16 * warp + lane / 4 + within / 2 % 2 * 8;
      const long long n = work.column * TileN + within / 4 * 8 + lane % 4 * 2 + within % 2;
      own.sums[place] = call->sum(work, m, n, place);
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
