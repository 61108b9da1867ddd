// Loads a matmul's tiles. TMA knows the true sizes, and gives zeros beyond them.

struct Params {
  cute::TmaDescriptor maps[2][Pieces::Most];
  alignas(128) Pieces pieces;  // in the last 128 bytes
};

// Returns a function that starts the loads of one step of a tile.
__device__ __forceinline__ auto loader(const Params& params, const Work& work, PanelA a, PanelB b) {
  const Pieces& pieces = params.pieces;
  const Pieces::Place row = pieces.row(work.row, TileM), left = pieces.column(work.column, TileN, 0);
  const Pieces::Place right = pieces.is_folded ? pieces.column(work.column, TileN, 1) : Pieces::Place{left.piece, left.at + TileN / 2};
  return [=, &params](int step, int stage, uint64_t* barrier) {
    const Pieces::Place k = params.pieces.step(step);
    const auto *a_map = params.maps[0] + row.piece + k.piece, *b_maps = params.maps[1] + k.piece;
    a.fill(stage, barrier, {a_map, row.at}, {a_map, row.at + TileM / 2}, false, k.at * Step, work.a_matrix);
    b.fill(stage, barrier, {b_maps + left.piece, left.at}, {b_maps + right.piece, right.at}, params.pieces.is_folded, k.at * Step, work.b_matrix);
  };
}
