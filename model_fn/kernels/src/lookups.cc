#include "lookups.h"

#include <algorithm>
#include <cmath>

#include "memory.h"

namespace ctr {
namespace {

// Calls visit(row, position, slot, value) for each entry, padding aside.
template <typename Visit>
void for_each_entry(const Rows& rows, Visit visit) {
  for (int64_t r = 0; r < rows.count; ++r) {
    const int64_t start = rows.start(r), size = rows.start(r + 1) - start;
    const float* values = rows.values + (rows.same_values ? 0 : start);
    for (int64_t i = 0; i < size; ++i) {
      if (values[i] != 0) visit(r, start + i, rows.slots ? rows.slots[start + i] : i, values[i]);
    }
  }
}

void add_scaled(float* __restrict total, float scale, const float* __restrict x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += scale * x[i];
}

void prefetch(const float* row, int64_t width) {
  for (int64_t at = 0; at < width; at += kLineFloats) __builtin_prefetch(row + at);
}

// Without -mpopcnt, the compiler's own is a call.
int count_bits(uint64_t x) {
  x -= x >> 1 & 0x5555555555555555;
  x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333);
  return ((x + (x >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

}  // namespace

int64_t DistinctIds::mark(const Rows& rows) {
  for (const int32_t word : used_) words_[word] = 0;
  used_.clear();
  const int64_t entries = rows.start(rows.count);
  used_.reserve(std::min<int64_t>(entries, words_.size()));  // so that no bit outlives a failure
  for (int64_t i = 0; i < entries; ++i) words_[rows.ids[i] / 64] |= uint64_t{1} << rows.ids[i] % 64;
  int64_t count = 0;
  for (size_t word = 0; word < words_.size(); ++word) {
    if (words_[word] == 0) continue;
    used_.push_back(word);
    before_[word] = count;
    count += count_bits(words_[word]);
  }
  return count;
}

void DistinctIds::write(const Rows& rows, int32_t* distinct, int32_t* index, float* mass) const {
  int64_t count = 0;
  for (const int32_t word : used_) {
    for (uint64_t bits = words_[word]; bits != 0; bits &= bits - 1) {
      distinct[count++] = word * 64 + __builtin_ctzll(bits);
    }
  }
  for (int64_t i = 0, entries = rows.start(rows.count); i < entries; ++i) {
    const uint32_t id = rows.ids[i];
    index[i] = before_[id / 64] + count_bits(words_[id / 64] & ((uint64_t{1} << id % 64) - 1));
  }
  std::fill_n(mass, count, 0);
  for_each_entry(rows,
                 [&](int64_t r, int64_t i, int, float) { mass[index[i]] += rows.weights[r]; });
}

void Pooling::forward(const Rows& rows, const float* table, float* sums) const {
  std::fill_n(sums, rows.count * fields * width, 0);
  for_each_entry(rows, [&](int64_t r, int64_t i, int slot, float x) {
    add_scaled(sums + (r * fields + slot_fields[slot]) * width, x, table + rows.ids[i] * width,
               width);
  });
}

void Pooling::backward(const Rows& rows, const float* by_sums, float* by_table) const {
  std::fill_n(by_table, ids * width, 0);
  for_each_entry(rows, [&](int64_t r, int64_t i, int slot, float x) {
    add_scaled(by_table + rows.ids[i] * width, x,
               by_sums + (r * fields + slot_fields[slot]) * width, width);
  });
}

void adagrad_rows(const RowGradients& rows, float rate, float* table, float* accumulators) {
  constexpr int kAhead = 8;
  const int64_t width = rows.width;
  for (int64_t i = 0; i < rows.count; ++i) {
    if (i + kAhead < rows.count) {
      prefetch(table + rows.ids[i + kAhead] * width, width);
      prefetch(accumulators + rows.ids[i + kAhead] * width, width);
    }
    float* __restrict weights = table + rows.ids[i] * width;
    float* __restrict squares = accumulators + rows.ids[i] * width;
    const float l2 = rows.l2[i];
    for (int64_t k = 0; k < width; ++k) {
      const float gradient = rows.gradients[i * width + k] + l2 * weights[k];
      squares[k] += gradient * gradient;
      weights[k] -= rate * gradient / std::sqrt(squares[k]);
    }
  }
}

}  // namespace ctr
