// FM. With s = sum_i x_i v_i:
//
//   interaction = (|s|^2 - sum_i |x_i v_i|^2) / 2
//   by v_i      = x_i s - x_i^2 v_i
//
// The gradient's second part is a multiple of v_i, so only that multiple is summed (kSelfPairs).
#pragma once

#include "vector_collector.h"

// kVectors is the number of vectors that hold K floats, or 0 if known only at run time.
template <int kVectors>
class Fm {
 public:
  using Collector = VectorCollector;

  explicit Fm(const Model& model) : v_(model.v), k_(model.width), s_(round_up(k_, kLanes)) {}

  template <bool kTraining, typename Meanwhile>
  float interaction(const Row& row, float, Meanwhile) {
    Vec twice{};
    for (int64_t at = 0; at < padded_k(); at += kLanes) {
      const Mask mask = first_lanes(k_ - at);
      Vec s{}, squares{};
      for (int64_t i = 0; i < row.size; ++i) {
        const Vec term = row.values[i] * load(v_ + row.ids[i] * k_ + at, mask);
        s += term;
        squares += term * term;
      }
      store(&s_[at], s);
      twice += s * s - squares;
    }
    return 0.5f * sum(twice);
  }

  void add_gradients(const Row& row, float slope, float weight, Collector& collector) {
    const float* s = s_.data();
    const int64_t count = padded_k();
    for (int64_t i = 0; i < row.size; ++i) {
      const float x = row.values[i];
      const Sums sums = linear_sums(x, slope, weight) + x * (x * Sums{0, 0, slope, 0});
      add_scaled(collector.writer.add(row.ids[i], sums), slope * x, s, count);
    }
  }

 private:
  int64_t padded_k() const { return kVectors ? kVectors * kLanes : round_up(k_, kLanes); }

  const float* const v_;
  const int64_t k_;
  Buffer<float> s_;
};
