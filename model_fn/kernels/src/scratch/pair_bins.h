// One thread's gradients for POLY2's pair weights, in one mini-batch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../memory.h"
#include "scalar_sums.h"

namespace ctr {

// The table is far larger than the cache, and its buckets are met at random. So gradients are
// filed by bin, which is a run of buckets, and later summed one bin at a time.
class alignas(kLineBytes) PairBins {
 public:
  struct [[gnu::packed, gnu::aligned(4)]] Record {
    int32_t bucket;
    ScalarSum sum;
  };

  static constexpr int kBins = 1024;

  PairBins(int64_t buckets, int64_t capacity)
      : shift_(bin_bits(buckets)),
        ends_(kBins),
        records_(capacity + (kBins + 1) * kChunk),
        earlier_(capacity / kChunk + kBins + 1),
        sums_(int64_t{1} << shift_) {}

  void clear() {
    for (int bin = 0; bin < kBins; ++bin) ends_[bin] = bin * kChunk;
    chunks_ = kBins;
  }

  void add(const int32_t* buckets, const float* products, int64_t count, float slope,
           float weight) {
    // Locals, so that the stores below do not force them to be read again.
    int64_t* const ends = ends_.data();
    Record* const records = records_.data();
    const int shift = shift_;
    for (int64_t i = 0; i < count; ++i) {
      int64_t& end = ends[buckets[i] >> shift];
      records[end] = {buckets[i], ScalarSum{slope * products[i], weight}};
      if (++end % kChunk == 0) {
        earlier_[chunks_] = end / kChunk - 1;
        end = chunks_++ * kChunk;
      }
      __builtin_prefetch(records + end + kLineBytes / sizeof(Record));
    }
  }

  // Calls visit(record) for each record of a bin.
  template <typename Visit>
  void for_each(int bin, Visit visit) const {
    for (int64_t end = ends_[bin], chunk = end / kChunk;; end = (chunk + 1) * kChunk) {
      for (int64_t i = chunk * kChunk; i < end; ++i) visit(records_[i]);
      if (chunk < kBins) return;
      chunk = earlier_[chunk];
    }
  }

  // Room to sum the one bin at hand, which its user leaves zero.
  ScalarSum& sum(int32_t bucket) const { return sums_[bucket & ((1 << shift_) - 1)]; }

 private:
  // A bin is a chain of chunks of records. Its first chunk has the bin's own number.
  static constexpr int64_t kChunk = 128;

  // At least a cache line of weights, so that two threads never write to one.
  static int bin_bits(int64_t buckets) {
    int bits = 4;
    while (int64_t{kBins} << bits < buckets) ++bits;
    return bits;
  }

  int shift_;
  Buffer<int64_t> ends_;  // where each bin's next record goes
  Buffer<Record> records_;
  Buffer<int64_t> earlier_;  // the chunk before each chunk
  Buffer<ScalarSum> sums_;
  int64_t chunks_ = 0;
};

}  // namespace ctr
