// A row without its padding.
#pragma once

#include "spans.h"

struct Row {
  int64_t size;
  const int32_t* ids;
  const float* values;
  const int32_t* fields;

  // Iterates over the ids.
  const int32_t* begin() const { return ids; }
  const int32_t* end() const { return ids + size; }
};

class RowReader {
 public:
  explicit RowReader(const Model& model)
      : slots_(model.slots),
        slot_fields_(model.slot_fields),
        ids_(slots_),
        values_(slots_),
        fields_(slots_) {}

  // The result is good until the next call.
  Row read(const Rows& rows, int64_t r) {
    const Row whole{slots_, rows.ids + r * slots_, rows.values + r * slots_, slot_fields_};
    uint32_t padding = 0;
    for_each_vector(slots_, [&](int64_t at, Mask mask) {
      const uint32_t lanes = (1u << std::min<int64_t>(slots_ - at, kLanes)) - 1;
      padding |= nonzero_lanes(load(whole.values + at, mask)) ^ lanes;
    });
    return padding ? without_padding(whole) : whole;
  }

  // The processor's own prefetcher loses this stream among the random reads of the tables.
  void prefetch_after(const Rows& rows, int64_t r) const {
    const int64_t soon = std::min(r + 6, rows.count - 1) * slots_;
    prefetch(rows.ids + soon, slots_);
    prefetch(rows.values + soon, slots_);
  }

 private:
  Row without_padding(const Row& whole) {
    int64_t size = 0;
    for_each_vector(slots_, [&](int64_t at, Mask mask) {
      uint32_t lanes = nonzero_lanes(load(whole.values + at, mask));
      for (; lanes != 0; lanes &= lanes - 1, ++size) {
        const int64_t slot = at + __builtin_ctz(lanes);
        ids_[size] = whole.ids[slot];
        values_[size] = whole.values[slot];
        fields_[size] = whole.fields[slot];
      }
    });
    return {size, ids_.data(), values_.data(), fields_.data()};
  }

  const int64_t slots_;
  const int32_t* const slot_fields_;
  Buffer<int32_t> ids_;
  Buffer<float> values_;
  Buffer<int32_t> fields_;
};
