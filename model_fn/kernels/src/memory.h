// Aligned scratch memory, and huge pages for tables that are read at random.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace ctr {

constexpr int kLineBytes = 64;
constexpr int kLineFloats = kLineBytes / sizeof(float);

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Both are hints, and do nothing where the system has no transparent huge pages.
void prefer_huge_pages(void* start, size_t bytes);   // for pages not yet touched
void move_to_huge_pages(void* start, size_t bytes);  // for pages in use; copies them

// A zeroed array on cache lines of its own. Large ones take memory only as they are touched,
// so an array can be sized for the worst case.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count) {
    const size_t bytes = round_up(count * sizeof(T), kLineBytes);
    block_.reset(std::calloc(bytes + kLineBytes, 1));
    if (!block_) throw std::bad_alloc();
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(block_.get()), kLineBytes));
    prefer_huge_pages(data_, bytes);
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };

  std::unique_ptr<void, Free> block_;
  T* data_;
};

}  // namespace ctr
