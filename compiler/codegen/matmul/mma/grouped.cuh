// Gives a block its work in a grouped matmul, whose grid has room for any offsets.
namespace ft {

struct GroupedWork : Work {
  ft::Group group;
  int member;  // the matrix of B for a group of rows, or -1 if the block has nothing to do
};

template <class Tiles> __device__ __forceinline__ GroupedWork work_along_k(const ft::Groups& groups, unsigned m, unsigned n, unsigned splits) {
  const Group group = groups[Tiles::work(m, n, 0, splits).matrix / splits];
  return {Tiles::work(m, n, group.end - group.start, splits), group, 0};
}

// If the operands are swapped, the groups lie along the tiles' N, and `width` is their M.
template <class Tiles, bool IsSwapped> __device__ __forceinline__ GroupedWork work_in_rows(const ft::Groups& groups, int width, unsigned k, unsigned splits) {
  constexpr int Height = IsSwapped ? Tiles::TileN : Tiles::TileM, Width = IsSwapped ? Tiles::TileM : Tiles::TileN;
  const auto [group, row, column] = ft::GroupedTiles<Height>{groups, (width + Width - 1) / Width}.template find<Tiles::Band>(blockIdx.x / splits);
  Work work = Tiles::work_at(IsSwapped ? column : row, IsSwapped ? row : column, blockIdx.x % splits, k, splits);
  const bool is_past = group.number == groups.count;  // the rows after the last group are zeros
  if (is_past) work.end = work.first;
  return {work, group, group.number - is_past};
}

}  // namespace ft
