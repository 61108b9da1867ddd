// The warps that multiply. For each step they compute one or two tiles of scores, turn those into
// weights by the generated closures, and add the weights' products with the streamed tiles to their
// sums.
//
// A closure is called in three stages, so that its loads start early: with a run's rows, with a
// step's columns, and then on the scores, which it changes in place.
namespace ft {

// The closure that leaves the weights as they are.
struct Unchanged {
  template <class... Any> __device__ __forceinline__ Unchanged operator()(Any...) const { return {}; }
};

template <class C, class Matmuls, class Weigh, class Drop, class Finish> __device__ __forceinline__ void multiply_tiles(float scale, Weigh weigh, Drop drop, Finish finish) {
  using S = Shared<C>;
  using First = typename S::template Streamed<0>;
  using Second = typename S::template Streamed<1>;
  constexpr int Count = C::Columns / 2;
  S& shared = S::get();
  Ring<C::Stages> stage;
  Ring<C::Holds> hold;
  Turns<C::TakesTurns ? C::Warps / 4 : 1> turns(threadIdx.x / 128);

  // With `SumsTiles`, the weights themselves are summed over the runs, in `first_sums`.
  float first_sums[C::SumsTiles ? Count : C::MixesFirst ? First::Padded / 2 : 1] = {}, second_sums[C::MixesSecond ? Second::Padded / 2 : 1] = {};
  Weights<typename C::Element, Count> first_weights, second_weights;
  Softmax<C> softmax;
  softmax.reset();

  const auto next_step = [&]() -> const Step& {
    shared.filled[stage.place].wait(stage.lap);
    Matmuls::see_copies();
    return shared.steps[stage.place];
  };
  const auto settle_sums = [&] {
    if (C::MixesFirst) Matmuls::settle(first_sums);
    if (C::MixesSecond) Matmuls::settle(second_sums);
  };
  const auto start_mixing = [&](unsigned place) {
    if constexpr (C::MixesSecond) Matmuls::template mix<Second>(second_sums, second_weights.words, shared.template streamed<1>(place));
    if constexpr (C::MixesFirst) Matmuls::template mix<First>(first_sums, first_weights.words, shared.template streamed<0>(place));
  };
  const auto mix_now = [&](unsigned place) {
    settle_sums(), Matmuls::begin(), start_mixing(place), Matmuls::commit();
    Matmuls::template wait<0>(), settle_sums();
    shared.emptied[place].arrive_as_warp();
  };

  while (true) {
    const Step run = next_step();
    if (run.flags & Step::STOP) return;
    const index_t pair = run.row_tile * (C::Rows / 2) + threadIdx.x / 4;  // of rows
    auto weigh_rows = weigh(run.member, pair);
    auto drop_rows = drop(run.member, pair);
    Rows<typename S::template Resident<0>, C::InRegisters> first_rows(shared.template resident<0>(hold.place));
    Rows<typename S::template Resident<1>, C::InRegisters> second_rows(shared.template resident<1>(hold.place));
    if (C::InRegisters) shared.released[hold.place].arrive_as_warp();

    // With `Overlaps`, each step's weights are mixed while the next step's are computed.
    int flags = run.flags, column_tile = run.column_tile, mixed = -1;
    while (true) {
      float first[Count], second[Count];
      auto weigh_tile = weigh_rows(column_tile);
      turns.begin();
      settle_sums(), Matmuls::begin();
      Matmuls::template score<First>(first, first_rows, shared.template streamed<0>(stage.place));
      if constexpr (C::Products == 2) Matmuls::template score<Second>(second, second_rows, shared.template streamed<1>(stage.place));
      Matmuls::commit();
      if constexpr (C::Overlaps) {
        if (mixed >= 0) start_mixing(mixed);
        Matmuls::commit();
      }
      turns.end();
      Matmuls::template wait<C::Overlaps>(), Matmuls::settle(first);
      if (C::Products == 2) Matmuls::settle(second);
      if (!C::InRegisters && flags & Step::ENDS_RUN) shared.released[hold.place].arrive_as_warp();

      weigh_tile(flags & Step::WHOLE, shared.staged[stage.place], first, second);
      if (C::HasSoftmax) softmax.step(first, scale);
      drop_rows(column_tile)(false, shared.staged[stage.place], first, second);

      if constexpr (C::Overlaps) {
        Matmuls::template wait<0>(), settle_sums();
        if (mixed >= 0) shared.emptied[mixed].arrive_as_warp();
      }
      if (C::HasSoftmax) softmax.rescale(second_sums);
      if (C::MixesFirst) first_weights.take(first);
      if (C::MixesSecond) second_weights.take(C::HasSoftmax ? first : second);
#pragma unroll
      for (int n = 0; n < Count * C::SumsTiles; ++n) first_sums[n] += first[n];
      mixed = stage.place, stage.advance();
      if (!C::Overlaps) mix_now(mixed);
      if (flags & Step::ENDS_RUN) break;
      const Step& step = next_step();
      flags = step.flags, column_tile = step.column_tile;
    }
    if (C::Overlaps) mix_now(mixed);
    hold.advance();

    if (flags & Step::ENDS_ITEM) {
      if (C::HasSoftmax) softmax.finish(scale);
      finish(run.group, run.split, pair, first_sums, second_sums, softmax.peak, softmax.total);
      softmax.reset();
#pragma unroll
      for (float& sum : first_sums) sum = 0;
#pragma unroll
      for (float& sum : second_sums) sum = 0;
    }
  }
}

// The whole kernel. The last warps load, and the others multiply.
template <class C, class Matmuls, class Closures, class Weigh, class Drop, class Finish>
__device__ __forceinline__ void attend(const Work& work, const Closures& closures, float scale, Weigh weigh, Drop drop, Finish finish) {
  Shared<C>& shared = Shared<C>::get();
  if (threadIdx.x == 0) {
    for (int n = 0; n < C::Stages; ++n) shared.filled[n].expect(C::Loaders + 1), shared.emptied[n].expect(C::Warps);
    for (int n = 0; n < C::Holds; ++n) shared.released[n].expect(C::Warps);
  }
  __syncthreads();
  ft::wait_for_prior_launch();
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) >= C::Warps) {
    Matmuls::template claim_registers<true>();
    load_tiles<C>(work, closures);
    ft::launch_dependents();
  } else {
    Matmuls::template claim_registers<false>();
    multiply_tiles<C, Matmuls>(scale, weigh, drop, finish);
  }
}

}  // namespace ft
