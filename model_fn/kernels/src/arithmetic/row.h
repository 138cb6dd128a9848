// A row without its padding.
#pragma once

#include "spans.h"

struct Row {
  int64_t size;
  const int32_t* ids;
  const float* values;
  const int32_t* slots;

  // Iterates over the ids.
  const int32_t* begin() const { return ids; }
  const int32_t* end() const { return ids + size; }
};

class RowReader {
 public:
  RowReader(const Model& model, const Rows& rows)
      : rows_(rows),
        may_have_padding_(!rows.same_values || has_padding(rows.values, rows.length)),
        every_slot_(rows.starts ? 0 : model.slots),
        ids_(model.slots),
        values_(model.slots),
        slots_(model.slots) {
    if (!rows.starts) std::iota(&every_slot_[0], &every_slot_[model.slots], 0);
  }

  // The result is good until the next call.
  Row read(int64_t r) {
    const int64_t start = rows_.start(r);
    const Row whole{rows_.start(r + 1) - start, rows_.ids + start,
                    rows_.values + (rows_.same_values ? 0 : start),
                    rows_.starts ? rows_.slots + start : every_slot_.data()};
    const bool padded = may_have_padding_ && has_padding(whole.values, whole.size);
    return padded ? without_padding(whole) : whole;
  }

  // Returns a row that comes soon after r, to prefetch for. It is empty near the end.
  Row read_ahead(int64_t r) {
    if (r + 2 >= rows_.count) return {};
    return read(r + 2);
  }

  // The processor's own prefetcher loses this stream among the random reads of the tables.
  void prefetch_after(int64_t r) const {
    if (r + 6 >= rows_.count) return;
    const int64_t start = rows_.start(r + 6), size = rows_.start(r + 7) - start;
    if (size == 0) return;
    prefetch(rows_.ids + start, size);
    if (!rows_.same_values) prefetch(rows_.values + start, size);
  }

 private:
  static bool has_padding(const float* values, int64_t size) {
    uint32_t padding = 0;
    for_each_vector(size, [&](int64_t at, Mask mask) {
      const uint32_t lanes = (1u << std::min<int64_t>(size - at, kLanes)) - 1;
      padding |= nonzero_lanes(load(values + at, mask)) ^ lanes;
    });
    return padding != 0;
  }

  Row without_padding(const Row& whole) {
    int64_t size = 0;
    for_each_vector(whole.size, [&](int64_t at, Mask mask) {
      uint32_t lanes = nonzero_lanes(load(whole.values + at, mask));
      for (; lanes != 0; lanes &= lanes - 1, ++size) {
        const int64_t i = at + __builtin_ctz(lanes);
        ids_[size] = whole.ids[i];
        values_[size] = whole.values[i];
        slots_[size] = whole.slots[i];
      }
    });
    return {size, ids_.data(), values_.data(), slots_.data()};
  }

  const Rows rows_;
  const bool may_have_padding_;
  Buffer<int32_t> every_slot_;
  Buffer<int32_t> ids_;
  Buffer<float> values_;
  Buffer<int32_t> slots_;
};
