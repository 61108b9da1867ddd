// Loads a matmul's tiles. TMA knows the true sizes, and gives zeros beyond them.

struct Params {
  cute::TmaDescriptor maps[2][Pieces::Most];
  alignas(128) Arrays arrays;
  alignas(128) Pieces pieces;  // from here on in the last 128 bytes
  GroupSizes groups;
  TableSizes table;
  ScaleLayout scales[2];
};
static_assert(sizeof(Pieces) + sizeof(GroupSizes) + sizeof(TableSizes) + sizeof(Params::scales) <= 128);

__device__ __forceinline__ decltype(auto) order_of(const Params& params, const Schedule& schedule) {
  return order_of({params.arrays.offsets, params.groups.count, params.groups.limit}, params.groups.columns, schedule);
}

// Returns a function that loads the scales for each of a tile's blocks along K.
template <int Slabs> __device__ __forceinline__ auto scale_loader(const Params& params, const Work& work, int row) {
  const int halves[] = {params.pieces.column(work.column, TileN, 0).at, params.pieces.column(work.column, TileN, 1).at};
  return [=, &params](int block) {
    BlockScales<Slabs> scales;
    scales.load(params.arrays.scales, params.scales, row, halves, work.first_step * (Step / 128) + block, threadIdx.x % 32);
    return scales;
  };
}

// Returns a function that starts the loads of one step of a tile, once `acquire` has returned. If an
// operand is gathered, a whole warpgroup calls it.
__device__ __forceinline__ auto loader(const Params& params, const Work& work, PanelA a, PanelB b) {
  const Pieces& pieces = params.pieces;
  const Pieces::Place left = pieces.column(work.column, TileN, 0), right = pieces.column(work.column, TileN, 1);
  Pieces::Place row = pieces.row(work.row, TileM);
  Gather<cute::conditional_t<Gathered == 1, PanelB, PanelA>> gather{params.arrays, params.table};
  if constexpr (Grouped == Rows) row.at += work.start;
  if constexpr (Grouped == Rows && Gathered == 0) gather.look_up(row.at, 0, work.end);
  if constexpr (Grouped == Depth && Gathered >= 0) gather.look_up(work, 0);

  return [=, &params](int step, int stage, auto acquire) mutable {
    const Pieces::Place own = params.pieces.step(step);
    const Stretch stretch(work, step);
    const auto current = gather;
    if constexpr (Grouped == Depth && Gathered >= 0) gather.look_up(work, step + 1);
    uint64_t* const barrier = acquire();

    const auto *a_map = params.maps[0] + row.piece + own.piece, *b_maps = params.maps[1] + own.piece;
    const int k = Grouped == Depth ? stretch.shift : own.at * Step;
    const int a_matrix = Grouped == Depth ? stretch.start : work.a_matrix, b_matrix = Grouped == Depth ? stretch.start : work.b_matrix;
    if (Gathered < 0 || threadIdx.x == 0) {
      if constexpr (Gathered != 0) a.fill(stage, barrier, {a_map, row.at}, {a_map, row.at + TileM / 2}, false, k, a_matrix);
      if constexpr (Gathered != 1) b.fill(stage, barrier, {b_maps + left.piece, left.at}, {b_maps + right.piece, right.at}, params.pieces.is_folded, k, b_matrix);
    }
    if constexpr (Gathered >= 0) current.fill(Gathered ? (void*)b.stage(stage) : a.stage(stage), barrier, Gathered ? left.at : Grouped == Depth ? row.at : k);
  };
}
