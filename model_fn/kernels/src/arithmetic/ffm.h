// FFM. Let p[a][b] = sum of x_i v[i][b] over the slots i of field a: an F x F matrix of K-blocks.
//
//   interaction = sum_{a > b} <p[a][b], p[b][a]> + the pairs inside each field
//   by v[i][b]  = x_i p[b][a], for slot i in field a and b != a
//
// So both need p transposed. That is done in registers, a tile of kTile x kTile blocks at a time.
// A field with one slot needs no sum: its row of p is a row of v, scaled as it is read.
#pragma once

#include "lr.h"

// kTile blocks fill a vector exactly, or kTile is 1 and K is anything.
template <int kTile>
class Ffm {
 public:
  explicit Ffm(const Model& model)
      : v_(model.v),
        width_(model.width),
        stride_(round_up(width_, kLineFloats)),
        field_count_(model.fields()),
        k_(width_ / field_count_),
        fields_(round_up(field_count_, kTile)),
        field_sums_(field_count_ * stride_),
        field_gradients_(kTile * stride_),
        zeros_(stride_) {
    for (int j = 0; j < kTile; ++j) {
      for (int lane = 0; lane < kLanes; ++lane) {
        off_diagonal_[j][lane] = lane / (kLanes / kTile) != j;
      }
    }
  }

  float interaction(const Row& row) {
    const float inside_fields = sum_to_fields(row);
    Vec total{};
    for (int a = 0; a < field_count_; a += kTile) {
      for_each_column(a, [&](int64_t at, Mask mask) { total += pairs_up_to(a, at, mask); });
    }
    return sum(total) + inside_fields;
  }

  void add_gradients(const Row& row, float slope, float weight, Gradients::Writer& gradients) {
    for (int a = 0; a < field_count_; a += kTile) {
      // A lone slot takes its gradient directly. Several share one, which is spread afterwards.
      Gradients::Row targets[kTile];
      float scales[kTile];
      for (int j = 0; j < kTile; ++j) {
        const Field& field = fields_[a + j];
        scales[j] = slope * field.scale;
        targets[j] = field.size == 1 ? gradients.add(row.ids[field.first],
                                                     linear_sums(field.scale, slope, weight))
                                     : Gradients::Row{zeros_.data(), &field_gradients_[j * stride_]};
      }
      for_each_column(a, [&](int64_t at, Mask mask) { add_mirrors(a, at, mask, scales, targets); });
      for (int j = 0; j < kTile; ++j) {
        if (fields_[a + j].size > 1) spread(row, a + j, targets[j].after, slope, weight, gradients);
      }
    }
  }

 private:
  struct Field {
    const float* p;  // its row of p, once multiplied by scale
    float scale;
    int first;  // its slots in the row
    int size;
  };

  int64_t k() const { return kTile > 1 ? kLanes / kTile : k_; }

  // Calls body(offset, mask) for each vector across the blocks of the tile that starts at field a.
  template <typename Body>
  [[gnu::always_inline]] void for_each_column(int a, Body body) const {
    if constexpr (kTile == 1) {
      for_each_vector(k_, body);
    } else {
      body(0, first_lanes(width_ - a * k()));
    }
  }

  // Block j' of tile[j] becomes p[b + j'][a + j].
  [[gnu::always_inline]] void load_mirror(int a, int b, int64_t at, Mask mask,
                                          Vec (&tile)[kTile]) const {
    for (int j = 0; j < kTile; ++j) {
      tile[j] = fields_[b + j].scale * load(fields_[b + j].p + a * k() + at, mask);
    }
    if constexpr (kTile > 1) transpose(tile);
    if (a == b) {
      for (int j = 0; j < kTile; ++j) tile[j] *= off_diagonal_[j];
    }
  }

  // The pairs that the fields of tile a form with each other and with all earlier fields.
  [[gnu::always_inline]] Vec pairs_up_to(int a, int64_t at, Mask mask) const {
    Vec sums[kTile] = {}, tile[kTile];
    for (int b = 0; b < a; b += kTile) {
      load_mirror(a, b, at, mask, tile);
      for (int j = 0; j < kTile; ++j) {
        const float* p = fields_[a + j].p + b * k() + at;
        sums[j] += tile[j] * (kTile > 1 ? load(p) : load(p, mask));
      }
    }
    if constexpr (kTile > 1) {
      load_mirror(a, a, at, mask, tile);  // holds each pair twice
      for (int j = 0; j < kTile; ++j) {
        sums[j] += 0.5f * tile[j] * load(fields_[a + j].p + a * k(), mask);
      }
    }
    Vec total{};
    for (int j = 0; j < kTile; ++j) total += fields_[a + j].scale * sums[j];
    return total;
  }

  // Adds scales[j] * p[b][a + j] to block b of targets[j], for every other field b.
  [[gnu::always_inline]] void add_mirrors(int a, int64_t at, Mask mask, const float (&scales)[kTile],
                                          const Gradients::Row (&targets)[kTile]) const {
    const Mask target_mask = kTile > 1 ? first_lanes(kLanes) : mask;  // targets are padded
    for (int b = 0; b < field_count_; b += kTile) {
      Vec tile[kTile];
      load_mirror(a, b, at, mask, tile);
      const int64_t offset = b * k() + at;
      for (int j = 0; j < kTile; ++j) {
        const Vec before = load(targets[j].before + offset, target_mask);
        store(targets[j].after + offset, before + scales[j] * tile[j], target_mask);
      }
    }
  }

  // Fills fields_, and returns the pairs inside fields.
  float sum_to_fields(const Row& row) {
    float inside_fields = 0;
    for (int a = 0, i = 0; a < round_up(field_count_, kTile); ++a) {
      const int first = i;
      while (i < row.size && row.fields[i] == a) ++i;
      if (i - first == 1) {
        fields_[a] = {v_ + row.ids[first] * width_, row.values[first], first, 1};
      } else if (i == first) {
        fields_[a] = {zeros_.data(), 0, first, 0};
      } else {
        fields_[a] = {&field_sums_[a * stride_], 1, first, i - first};
        inside_fields += sum_slots(row, a);
      }
    }
    return inside_fields;
  }

  // Sums p[a], pairing each slot with those already in the sum.
  float sum_slots(const Row& row, int a) {
    const Field& field = fields_[a];
    float* p = &field_sums_[a * stride_];
    const float* so_far = zeros_.data();
    Vec pairs{};
    for (int i = field.first; i < field.first + field.size; ++i, so_far = p) {
      const float* v = v_ + row.ids[i] * width_;
      for_each_vector(k(), [&](int64_t at, Mask mask) {
        pairs += row.values[i] * load(v + a * k() + at, mask) * load(so_far + a * k() + at, mask);
      });
      add_scaled({so_far, p}, row.values[i], v, width_);
    }
    return sum(pairs);
  }

  // Gives each slot of field a its part of the field's gradient, and that of its pairs inside it.
  void spread(const Row& row, int a, const float* field_gradient, float slope, float weight,
              Gradients::Writer& gradients) const {
    const Field& field = fields_[a];
    const int64_t own = a * k();
    for (int i = field.first; i < field.first + field.size; ++i) {
      const float x = row.values[i];
      const float* v = v_ + row.ids[i] * width_;
      const Gradients::Row target = gradients.add(row.ids[i], linear_sums(x, slope, weight));
      add_scaled(target, x, field_gradient, stride_);
      for_each_vector(k(), [&](int64_t at, Mask mask) {
        const Vec others = load(field.p + own + at, mask) - x * load(v + own + at, mask);
        float* gradient = target.after + own + at;
        store(gradient, load(gradient, mask) + slope * x * others, mask);
      });
    }
  }

  const float* const v_;
  const int64_t width_;
  const int64_t stride_;
  const int field_count_;
  const int64_t k_;
  Buffer<Field> fields_;  // padded to whole tiles with empty fields
  Buffer<float> field_sums_;
  Buffer<float> field_gradients_;
  Buffer<float> zeros_;
  Vec off_diagonal_[kTile];  // 0 in block j of vector j, 1 elsewhere
};
