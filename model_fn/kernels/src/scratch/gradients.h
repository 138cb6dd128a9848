// One thread's gradients for one mini-batch, summed per id.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../memory.h"

namespace ctr {

// The scalars summed for an id. They form one vector so that a slot costs one addition.
using Sums = float __attribute__((vector_size(16)));
enum SumIndex {
  kWGradient,  // of the loss, by the id's w
  kMass,       // the row weights of its slots, which scale its penalties
  kSelfPairs,  // FM only: this multiple of the id's own v is to come off its gradient
};

// Each id gets an entry at its first touch, so memory follows the mini-batch and not the table.
class alignas(kLineBytes) Gradients {
 public:
  // Where to add to an entry's gradient of v: `after = before + ...`. A new entry's row holds
  // leftovers, and reading zeros in their place saves both clearing it and a branch.
  struct Row {
    const float* before;
    float* after;
  };

  // A view to keep in local variables, where stores to the arrays cannot alias it.
  struct Writer {
    int32_t* entry_of;
    int32_t* ids;
    Sums* sums;
    float* rows;
    int64_t stride;
    int64_t end;
    int32_t* spares;  // a stack of released entries
    int64_t spare_count;

    float* row(int64_t entry) const { return rows + entry * stride; }

    // Written without branches: whether an id is new cannot be predicted.
    Row add(int32_t id, Sums terms) {
      const int64_t known = entry_of[id];
      const int64_t is_new = known == 0;
      const int64_t entry = known | (end & -is_new);
      entry_of[id] = entry;
      ids[end] = id;
      end += is_new;
      sums[entry] += terms;
      return {row(known), row(entry)};
    }

    // As add, but a new id takes the entry released last, which is still in the cache.
    Row add_reusing(int32_t id, Sums terms) {
      if (spare_count == 0) return add(id, terms);
      const int64_t known = entry_of[id];
      const int64_t is_new = known == 0;
      const int64_t entry = known | (spares[spare_count - 1] & -is_new);
      entry_of[id] = entry;
      ids[entry] = id;
      spare_count -= is_new;
      sums[entry] += terms;
      return {row(known), row(entry)};
    }

    void release(int32_t entry) {
      entry_of[ids[entry]] = 0;
      ids[entry] = kReleased;
      sums[entry] = Sums{};
      spares[spare_count++] = entry;
    }
  };

  // Entry 0 stands for "none", and its row stays zero.
  static constexpr int64_t kFirst = 1;
  static constexpr int32_t kReleased = -1;  // in place of an id

  Gradients(int64_t ids, int64_t width, int64_t capacity)
      : stride_(round_up(width, kLineFloats)),
        entry_of_(ids),
        ids_(kFirst + capacity + 1),
        sums_(kFirst + capacity),
        rows_((kFirst + capacity) * stride_),
        spares_(capacity),
        selection_(capacity + 1) {}

  Writer open() const {
    return {entry_of_.data(), ids_.data(), sums_.data(),   rows_.data(),
            stride_,          end_,        spares_.data(), 0};
  }
  void close(const Writer& writer) { end_ = writer.end; }

  // Empties it, for the next mini-batch.
  Writer restart() {
    for (int64_t entry = kFirst; entry < end_; ++entry) {
      if (ids_[entry] != kReleased) entry_of_[ids_[entry]] = 0;
    }
    std::fill(&sums_[kFirst], &sums_[end_], Sums{});
    end_ = kFirst;
    return open();
  }

  // Fixes what other threads see, while this one goes on to merge their entries into its own.
  void publish(const Writer& writer) { published_end_ = end_ = writer.end; }

  int64_t end() const { return end_; }
  int64_t published_end() const { return published_end_; }
  int32_t id(int64_t entry) const { return ids_[entry]; }
  const Sums& sums(int64_t entry) const { return sums_[entry]; }
  const float* row(int64_t entry) const { return &rows_[entry * stride_]; }

  // Room for a list of entries, this thread's or another's.
  int32_t* selection() { return selection_.data(); }

 private:
  int64_t stride_;
  Buffer<int32_t> entry_of_;  // [N]
  Buffer<int32_t> ids_;
  Buffer<Sums> sums_;
  Buffer<float> rows_;
  Buffer<int32_t> spares_;
  Buffer<int32_t> selection_;
  int64_t published_end_ = kFirst;
  alignas(kLineBytes) int64_t end_ = kFirst;
};

}  // namespace ctr
