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

template <class C, class Matmuls> struct Multiplier {
  using S = Shared<C>;
  using First = typename S::template Streamed<0>;
  using Second = typename S::template Streamed<1>;
  template <int Which> using Resident = typename S::template Resident<Which>;
  static constexpr int Count = C::Columns / 2;

  float scale;
  S& shared = S::get();
  Ring<C::Stages> stage;
  Ring<C::Holds> hold;
  unsigned weighed;  // the stage that the weights are for
  Softmax<C> softmax;
  Weights<typename C::Element, Count> first_weights, second_weights;
  // With `SumsTiles`, the weights themselves are summed over the runs, in `first_sums`.
  float first_sums[C::SumsTiles ? Count : C::MixesFirst ? First::Padded / 2 : 1], second_sums[C::MixesSecond ? Second::Padded / 2 : 1];

  __device__ __forceinline__ Multiplier(float scale) : scale(scale) {}

  template <class Weigh, class Drop, class Finish> __device__ __forceinline__ void take_items(Weigh weigh, Drop drop, Finish finish) {
    reset();
    while (true) {
      const Step run = next_step();
      if (run.flags & Step::STOP) return;
      const index_t pair = run.row_tile * (C::Rows / 2) + threadIdx.x / 4;  // of rows
      if (take_run(run, weigh(run.member, pair), drop(run.member, pair)) & Step::ENDS_ITEM) {
        if (C::HasSoftmax) softmax.finish(scale);
        finish(run.group, run.split, pair, first_sums, second_sums, softmax.peak, softmax.total);
        reset();
      }
    }
  }

  // Returns the last step's flags. With `Overlaps`, each step's weights are mixed while the next
  // step's are computed. The first has a call of its own, since ptxas would wait for each wgmma if
  // any were under a condition.
  template <class Weigh, class Drop> __device__ __forceinline__ int take_run(Step step, Weigh weigh, Drop drop) {
    if constexpr (C::Overlaps) {
      take_step<false>(step, weigh, drop);
      while (!(step.flags & Step::ENDS_RUN)) take_step<true>(step = next_step(), weigh, drop);
      mix();
    } else {
      while (true) {
        take_step<false>(step, weigh, drop);
        mix();
        if (step.flags & Step::ENDS_RUN) break;
        step = next_step();
      }
    }
    hold.advance();
    return step.flags;
  }

  // Computes a step's weights, and meanwhile mixes those of the last step if `Mixes`.
  template <bool Mixes, class Weigh, class Drop> __device__ __forceinline__ void take_step(const Step& step, Weigh& weigh, Drop& drop) {
    float first[Count], second[Count];
    auto weigh_tile = weigh(step.column_tile);
    if (Mixes) settle_sums();
    Matmuls::begin();
    Matmuls::template score<First, Resident<0>>(first, shared.template resident<0>(hold.place), shared.template streamed<0>(stage.place));
    if constexpr (C::Products == 2) Matmuls::template score<Second, Resident<1>>(second, shared.template resident<1>(hold.place), shared.template streamed<1>(stage.place));
    Matmuls::commit();
    if (Mixes) start_mixing();
    Matmuls::template wait<Mixes>(), Matmuls::settle(first);
    if (C::Products == 2) Matmuls::settle(second);
    if (step.flags & Step::ENDS_RUN) shared.released[hold.place].arrive();

    weigh_tile(step.flags & Step::WHOLE, shared.staged[stage.place], first, second);
    if (C::HasSoftmax) softmax.step(first, scale);
    drop(step.column_tile)(step.flags & Step::WHOLE, shared.staged[stage.place], first, second);

    if (Mixes) finish_mixing();
    if (C::HasSoftmax && (Mixes || !C::Overlaps)) softmax.rescale(second_sums);
    if (C::MixesFirst) first_weights.take(first);
    if (C::MixesSecond) second_weights.take(C::HasSoftmax ? first : second);
#pragma unroll
    for (int n = 0; n < Count * C::SumsTiles; ++n) first_sums[n] += first[n];
    weighed = stage.place, stage.advance();
  }

  __device__ __forceinline__ const Step& next_step() {
    shared.filled[stage.place].wait(stage.lap);
    return shared.steps[stage.place];
  }

  __device__ __forceinline__ void mix() {
    if (!C::SumsTiles) settle_sums(), Matmuls::begin(), start_mixing();
    finish_mixing();
  }

  __device__ __forceinline__ void start_mixing() {
    if constexpr (C::MixesSecond) Matmuls::template mix<Second>(second_sums, second_weights.words, shared.template streamed<1>(weighed));
    if constexpr (C::MixesFirst) Matmuls::template mix<First>(first_sums, first_weights.words, shared.template streamed<0>(weighed));
    Matmuls::commit();
  }

  __device__ __forceinline__ void finish_mixing() {
    if (!C::SumsTiles) Matmuls::template wait<0>(), settle_sums();
    shared.emptied[weighed].arrive();
  }

  __device__ __forceinline__ void settle_sums() {
    if (C::MixesFirst) Matmuls::settle(first_sums);
    if (C::MixesSecond) Matmuls::settle(second_sums);
  }

  __device__ __forceinline__ void reset() {
    softmax.reset(), clear(first_sums), clear(second_sums);
  }

  template <int Length> static __device__ __forceinline__ void clear(float (&sums)[Length]) {
#pragma unroll
    for (int n = 0; n < Length; ++n) sums[n] = 0;
  }
};

// The whole kernel. The last warps load, and the others multiply.
template <class C, class Matmuls, class Closures, class Weigh, class Drop, class Finish>
__device__ __forceinline__ void attend(const Work& work, const Closures& closures, float scale, Weigh weigh, Drop drop, Finish finish) {
  Shared<C>& shared = Shared<C>::get();
  if (threadIdx.x == 0) {
    for (int n = 0; n < C::Stages; ++n) shared.filled[n].expect(C::Loaders + 1), shared.emptied[n].expect(32 * C::Warps);
    for (int n = 0; n < C::Holds; ++n) shared.released[n].expect(32 * C::Warps);
  }
  __syncthreads();
  ft::wait_for_prior_launch();
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) >= C::Warps) {
    Matmuls::template claim_registers<true>();
    load_tiles<C>(work, closures);
    ft::launch_dependents();
  } else {
    Matmuls::template claim_registers<false>();
    Multiplier<C, Matmuls>(scale).take_items(weigh, drop, finish);
  }
}

}  // namespace ft
