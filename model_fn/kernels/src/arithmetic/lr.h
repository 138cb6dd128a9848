// The linear term, sum_i w_i x_i, and the model that has nothing else.
//
// Each model has the two methods of Lr. add_gradients follows interaction on the same row, and may
// use what that left behind. `slope` is the derivative of the row's weighted loss by its logit.
#pragma once

#include "row.h"

inline float linear_term(const float* w, const Row& row) {
  float even = 0, odd = 0;  // two chains of additions, to overlap their latency
  int i = 0;
  for (; i + 1 < row.size; i += 2) {
    even += w[row.ids[i]] * row.values[i];
    odd += w[row.ids[i + 1]] * row.values[i + 1];
  }
  if (i < row.size) even += w[row.ids[i]] * row.values[i];
  return even + odd;
}

// What a slot of value x adds to the sums of its id.
inline Sums linear_sums(float x, float slope, float weight) {
  return x * Sums{slope, 0, 0, 0} + Sums{0, weight, 0, 0};
}

class Lr {
 public:
  explicit Lr(const Model&) {}

  float interaction(const Row&) { return 0; }

  void add_gradients(const Row& row, float slope, float weight, Gradients::Writer& gradients) {
    for (int i = 0; i < row.size; ++i) {
      gradients.add(row.ids[i], linear_sums(row.values[i], slope, weight));
    }
  }
};
