// The order in which a block takes its tiles, which for a grouped matmul follows from its offsets.

// The arrays that a mainloop reads without TMA, and their sizes. gemm.py packs the fields in order.
struct Arrays {
  const int *offsets, *positions;
  const char* table;  // of the gathered operand
  const float* scales[2];
};

struct GroupSizes {
  int count, limit, columns;  // `columns` counts clusters
};

struct TableSizes {
  int stride, width;  // of a row, in bytes
};

// An order has the `total` of its tiles, and gives the `Work` for each of them in turn.
struct RowsOrder {
  ft::GroupedTiles<TileM * ClusterM> tiles;
  const Schedule& schedule;
  int total = tiles.total();

  __device__ __forceinline__ Work operator[](int number) {
    const auto [group, row, column] = tiles.find<16>(number);
    // The rows after the last group take one step beyond K, for which TMA gives zeros.
    const bool is_past = group.number == tiles.groups.count;
    return {row * ClusterM + int(blockIdx.x), column * ClusterN + int(blockIdx.y), 0, is_past * schedule.steps, is_past ? 1 : schedule.steps,
            0, (group.number - is_past) * schedule.b_strides[0], group.start, group.end};
  }
};

struct DepthOrder {
  ft::Groups groups;
  const Schedule& schedule;
  int total = schedule.total;

  __device__ __forceinline__ Work operator[](int number) const {
    Work work = schedule[number];
    const ft::Group group = groups[work.matrix];
    work.start = group.start, work.end = group.end;
    work.steps = group.end > group.start ? (group.end - group.start + Step - 1) / Step : 1;
    return work;
  }
};

// A grouped order reads memory, so this must follow the wait for the kernel before.
__device__ __forceinline__ decltype(auto) order_of(const ft::Groups& groups, int columns, const Schedule& schedule) {
  if constexpr (Grouped == Rows) return RowsOrder{{groups, columns}, schedule};
  else if constexpr (Grouped == Depth) return DepthOrder{groups, schedule};
  else return schedule;
}

// Where a step of a group along K lies. Both operands are transposed, and their tensor maps have one
// axis for the `Step` lines of a stage, and one for where those start. The last step's lines are
// shifted down, so that TMA fills the stage with zeros before them, and reads no other group.
struct Stretch {
  int shift, start;

  __device__ __forceinline__ Stretch(const Work& work, int step) : start(work.start + step * Step) {
    shift = work.end - start < Step ? work.end - start - Step : 0;
  }
};
