// MLR. The first half of sum_i x_i v_i holds the M gates g. Its second half, plus the linear term,
// holds the scores s. With P_m = exp(g_m) sigmoid(s_m) and Q_m = exp(g_m) sigmoid(-s_m):
//
//   linear + interaction = ln sum P - ln sum Q
//   by g_m               = P_m / sum P - Q_m / sum Q
//   by s_m               = sigmoid(-s_m) P_m / sum P + sigmoid(s_m) Q_m / sum Q
#pragma once

#include "vector_collector.h"

// exp(x) for x <= 0. It is 0 below -87, and NaN for NaN.
inline Vec exp_of_negative(Vec x) {
  using Ints = uint32_t __attribute__((vector_size(sizeof(Vec))));
  constexpr float kUnitLast = 0x1.8p23f;  // whose last bit is worth 1
  const Vec shifted = x * 1.44269504f + kUnitLast, twos = shifted - kUnitLast;
  const Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  Vec series = Vec{} + 1.0f / 5040;
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  return x < -87.0f ? Vec{} : series * (Vec)(((Ints)shifted + 127) << 23);
}

class Mlr {
 public:
  using Collector = VectorCollector;

  explicit Mlr(const Model& model)
      : v_(model.v),
        width_(model.width),
        regions_(width_ / 2),
        sums_(round_up(width_, kLanes)),
        by_sums_(round_up(width_, kLanes)),
        parts_(round_up(regions_, kLanes) / kLanes) {}

  template <bool kTraining, typename Meanwhile>
  float interaction(const Row& row, float linear, Meanwhile) {
    for_each_vector(width_, [&](int64_t at, Mask mask) {
      Vec total{};
      for (int64_t i = 0; i < row.size; ++i) {
        total += row.values[i] * load(v_ + row.ids[i] * width_ + at, mask);
      }
      store(&sums_[at], total);
    });

    // sigmoid(s) = exp(min(s, 0)) / (1 + exp(-|s|)). The largest exponents are taken out.
    float most_p = -INFINITY, most_q = -INFINITY;
    for (int64_t m = 0; m < regions_; ++m) {
      const float score = sums_[regions_ + m] + linear;
      most_p = std::max(most_p, sums_[m] + std::min(score, 0.0f));
      most_q = std::max(most_q, sums_[m] + std::min(-score, 0.0f));
    }
    Vec p_total{}, q_total{};
    for_each_vector(regions_, [&](int64_t at, Mask mask) {
      const Vec gates = load(&sums_[at], mask), scores = load(&sums_[regions_ + at], mask) + linear;
      const Vec below = scores < 0 ? scores : Vec{}, above = scores - below;
      const Vec odds = exp_of_negative(below - above), larger = 1 / (1 + odds);
      const auto is_region = load(kOnes, mask) != 0;
      Part& part = parts_[at / kLanes];
      part.p = is_region ? exp_of_negative(gates + below - most_p) * larger : Vec{};
      part.q = is_region ? exp_of_negative(gates - above - most_q) * larger : Vec{};
      part.click = scores < 0 ? odds * larger : larger;
      part.no_click = scores < 0 ? larger : odds * larger;
      p_total += part.p;
      q_total += part.q;
    });
    p_total_ = sum(p_total);
    q_total_ = sum(q_total);
    return most_p - most_q + std::log(p_total_ / q_total_) - linear;
  }

  void add_gradients(const Row& row, float slope, float weight, Collector& collector) {
    Vec by_scores_total{};
    for_each_vector(regions_, [&](int64_t at, Mask mask) {
      const Part& part = parts_[at / kLanes];
      const Vec p = part.p * (slope / p_total_), q = part.q * (slope / q_total_);
      const Vec by_scores = part.no_click * p + part.click * q;
      store(&by_sums_[at], p - q, mask);
      store(&by_sums_[regions_ + at], by_scores, mask);
      by_scores_total += by_scores;
    });
    const float by_linear = sum(by_scores_total);
    const float* by_sums = by_sums_.data();
    const int64_t count = round_up(width_, kLanes);
    for (int64_t i = 0; i < row.size; ++i) {
      const float x = row.values[i];
      add_scaled(collector.writer.add(row.ids[i], linear_sums(x, by_linear, weight)), x, by_sums,
                 count);
    }
  }

 private:
  // Of kLanes regions.
  struct Part {
    Vec p, q, click, no_click;
  };

  static constexpr float kOnes[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

  const float* const v_;
  const int64_t width_;
  const int64_t regions_;
  Buffer<float> sums_;
  Buffer<float> by_sums_;  // the weighted loss's derivatives
  Buffer<Part> parts_;
  float p_total_ = 0;
  float q_total_ = 0;
};
