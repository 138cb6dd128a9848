// The linear term, sum_i w_i x_i, and the model that has nothing else.
//
// Each model has the members of Lr. add_gradients follows interaction<true> on the same row, and
// may use what that left behind. `slope` is the derivative of the row's weighted loss by its logit.
// A slow model calls `meanwhile` at intervals, to let its collector prefetch.
#pragma once

#include "row.h"
#include "scalar_collector.h"

inline float linear_term(const float* w, const Row& row) {
  using Four = float __attribute__((vector_size(16)));
  Four sums{};
  int64_t i = 0;
  for (; i + 4 <= row.size; i += 4) {
    const int32_t* ids = row.ids + i;
    const float* x = row.values + i;
    sums += Four{w[ids[0]], w[ids[1]], w[ids[2]], w[ids[3]]} * Four{x[0], x[1], x[2], x[3]};
  }
  float rest = 0;
  for (; i < row.size; ++i) rest += w[row.ids[i]] * row.values[i];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]) + rest;
}

class Lr {
 public:
  using Collector = ScalarCollector;

  explicit Lr(const Model&) {}

  // What the row's logit has beyond the bias and `linear`.
  template <bool kTraining, typename Meanwhile>
  float interaction(const Row&, float /* linear */, Meanwhile) {
    return 0;
  }

  void add_gradients(const Row& row, float slope, float weight, Collector& collector) {
    collector.add(row, slope, weight);
  }
};
