// Loops over runs of floats of any length.
#pragma once

inline Vec load(const float* from) { return load(from, first_lanes(kLanes)); }
inline void store(float* to, Vec x) { store(to, x, first_lanes(kLanes)); }

// Calls body(offset, mask) for each vector of a run. Only the last call has a mask to apply.
template <typename Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, first_lanes(kLanes));
  if (at < count) body(at, first_lanes(count - at));
}

template <int kFirst, size_t... kLane>
inline Vec every_other(Vec low, Vec high, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (kFirst + 2 * kLane)...);
#else
  return __builtin_shuffle(low, high, decltype(low < high){(kFirst + 2 * kLane)...});
#endif
}

// Lanes kFirst, kFirst + 2, and so on, of the two vectors joined.
template <int kFirst>
inline Vec every_other(Vec low, Vec high) {
  return every_other<kFirst>(low, high, std::make_index_sequence<kLanes>());
}

// after = before + scale * x
inline void add_scaled(Gradients::Row row, float scale, const float* x, int64_t count) {
  for_each_vector(count, [&](int64_t at, Mask mask) {
    store(row.after + at, load(row.before + at, mask) + scale * load(x + at, mask), mask);
  });
}

// The run need not start on a cache line.
template <typename T>
[[gnu::always_inline]] inline void prefetch(const T* start, int64_t count) {
  for (int64_t at = 0; at < count; at += kLineBytes / sizeof(T)) __builtin_prefetch(start + at);
  __builtin_prefetch(start + count - 1);
}
