// A row without its padding.
#pragma once

#include "spans.h"

struct Row {
  int size;
  const int32_t* ids;
  const float* values;
  const int32_t* fields;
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
  Row read(const Rows& rows, int64_t index) {
    const Row whole{slots_, rows.ids + index * slots_, rows.values + index * slots_, slot_fields_};
    int size = 0;
    for_each_vector(slots_, [&](int64_t at, Mask mask) {
      size += __builtin_popcount(nonzero_lanes(load(whole.values + at, mask)));
    });
    return size == slots_ ? whole : without_padding(whole);
  }

 private:
  Row without_padding(const Row& whole) {
    int size = 0;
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

  const int slots_;
  const int32_t* const slot_fields_;
  Buffer<int32_t> ids_;
  Buffer<float> values_;
  Buffer<int32_t> fields_;
};
