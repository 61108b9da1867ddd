// The loading warps. They choose a block's work, find the tiles that are not wholly masked, and
// copy those to shared memory some steps ahead of the warps that multiply.
//
// An item is one tile of rows of a group's results, or one split of its columns. It has a run for
// each member of the batch that is summed into the group, and a run has a step for each tile of
// columns. Blocks stay resident, and take many items.
namespace ft {

struct Work {
  int groups, repeats, rows, columns, splits;
  int parts;    // so many adjacent groups are one in truth, and take its runs in turn
  int section;  // so many groups run at a time, since L2 holds their streamed operands
  int period;   // groups that lie this far apart read the same bias, and so run together
  int* queue;   // if not null, counts the items that have been taken after each block's first
};

template <class C> struct Item {
  int group, row_tile, split;

  // Within a section the longest items come first, as a causal mask would have them.
  __device__ __forceinline__ Item(const Work& work, unsigned number) {
    const unsigned tiles = (work.rows + C::Rows - 1) / C::Rows, own = number / work.splits;
    const unsigned first = own / (tiles * work.section) * work.section, within = own - first * tiles;
    const unsigned width = work.groups - first < work.section ? work.groups - first : work.section;
    const unsigned place = first + within % width, sharing = unsigned(work.groups) / work.period;
    group = place % sharing * work.period + place / sharing;
    row_tile = C::IsTransposed ? within / width : tiles - 1 - within / width;
    split = number % work.splits;
  }
};

// The generated closures that the loading warps call.
template <class A, class B, class C, class D, class E, class F, class G> struct Sources {
  A member;  // of a group, for one of its runs
  B survey;  // the range of the mask over a tile
  C first_resident;
  D second_resident;
  E first_streamed;
  F second_streamed;
  G stage;  // starts to copy one column's values
};
template <class... Closures> __device__ __forceinline__ Sources<Closures...> sources(Closures... closures) { return {closures...}; }

// Goes through an item's live steps. Each lane surveys one of the next 32 tiles.
template <class C> struct Cursor {
  int repeat, first = -32;
  unsigned live = 0, whole = 0;

  // Moves `step` to the next live one, and returns whether there is one.
  template <class Closures> __device__ __forceinline__ bool advance(const Work& work, const Closures& closures, Step& step) {
    while (!live) {
      if ((step.split + (first += 32) * work.splits) * C::Columns >= work.columns) first = 0, repeat += work.parts;
      if (repeat >= work.repeats) return false;
      step.member = closures.member(step.group / work.parts, repeat);
      const int row = step.row_tile * C::Rows, column = (step.split + (first + threadIdx.x % 32) * work.splits) * C::Columns;
      const Interval rows = {row, Interval::least(row + C::Rows, work.rows) - 1}, columns = {column, Interval::least(column + C::Columns, work.columns) - 1};
      const Interval passes = column < work.columns ? closures.survey(step.member, rows, columns) : Interval{0, 0};
      live = __ballot_sync(~0u, passes.high), whole = __ballot_sync(~0u, passes.low && column + C::Columns <= work.columns);
    }
    const int next = __ffs(live) - 1;
    live &= live - 1;
    step.column_tile = step.split + (first + next) * work.splits, step.flags = whole >> next & Step::WHOLE;
    return true;
  }
};

// The number of a block's next item. Without a queue, every other round goes backward, which evens
// out items of falling length.
template <class C> __device__ __forceinline__ int next_item(const Work& work, int round) {
  if (!C::HasQueue) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  Shared<C>& shared = Shared<C>::get();
#ifdef __CUDACC__
  if (threadIdx.x == 32 * C::Warps) shared.next_items[round % 2] = gridDim.x + atomicAdd(work.queue, 1);
  asm volatile("bar.sync 4, %0;" ::"n"(C::Loaders) : "memory");
  return shared.next_items[round % 2];
#else  // where blocks run one after another
  return round * gridDim.x + blockIdx.x;
#endif
}

template <class C, class Closures> __device__ __forceinline__ void load_tiles(const Work& work, const Closures& closures) {
  using S = Shared<C>;
  S& shared = S::get();
  const int thread = threadIdx.x - 32 * C::Warps, items = work.groups * ((work.rows + C::Rows - 1) / C::Rows) * work.splits;
  Ring<C::Stages> stage;
  Ring<C::Holds> hold;

  const auto post = [&](const Step& step) {
    shared.filled[stage.place].arrive_after_copies();
    if (thread == 0) shared.steps[stage.place] = step, shared.filled[stage.place].arrive();
    stage.advance();
  };

  for (int round = 0, number = blockIdx.x; number < items; number = next_item<C>(work, ++round)) {
    const Item<C> item(work, number);
    Cursor<C> cursor = {item.group % work.parts};
    // An item with no live tile takes one step beyond the last column, which reads nothing.
    Step step = {0, (work.columns + C::Columns - 1) / C::Columns, 0, item.row_tile, item.group, item.split};
    bool is_live = cursor.advance(work, closures, step), starts_run = true;
    do {
      const index_t member = step.member, row = step.row_tile * C::Rows, column = step.column_tile * C::Columns;
      shared.emptied[stage.place].wait(stage.lap ^ 1);
      copy_tile<typename S::template Streamed<0>, ColumnOrder, C::Loaders, true>(shared.template streamed<0>(stage.place), thread, column, member, closures.first_streamed);
      copy_tile<typename S::template Streamed<1>, ColumnOrder, C::Loaders, true>(shared.template streamed<1>(stage.place), thread, column, member, closures.second_streamed);
#pragma unroll
      for (int first = 0; first < C::Columns; first += C::Loaders) {
        if (first + thread < C::Columns) closures.stage(shared.staged[stage.place], member, step.column_tile, first + thread);
      }
      if (starts_run) {
        shared.released[hold.place].wait(hold.lap ^ 1);
        copy_tile<typename S::template Resident<0>, RowOrder, C::Loaders, !C::IsPacked>(shared.template resident<0>(hold.place), thread, row, member, closures.first_resident);
        copy_tile<typename S::template Resident<1>, RowOrder, C::Loaders, !C::IsPacked>(shared.template resident<1>(hold.place), thread, row, member, closures.second_resident);
        hold.advance();
      }
      Step own = step;  // which ends a run or the item if the next one says so
      const int repeat = cursor.repeat;
      is_live = is_live && cursor.advance(work, closures, step);
      starts_run = !is_live || cursor.repeat != repeat;
      own.flags |= starts_run * Step::ENDS_RUN | !is_live * Step::ENDS_ITEM;
      post(own);
    } while (is_live);
  }
  shared.emptied[stage.place].wait(stage.lap ^ 1);
  post({Step::STOP});
  ft::end_copies(), ft::wait_for_copies<0>();  // a thread must outlive its copies
}

}  // namespace ft
