// The arithmetic on 4 lanes, which the compiler maps to SSE2, NEON or scalar code.
#include "arithmetic/prelude.h"

namespace ctr {
namespace {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Mask = int;  // a count

inline Mask first_lanes(int64_t count) { return count >= kLanes ? kLanes : count; }

inline Vec load(const float* from, Mask mask) {
  if (mask < kLanes) return Vec{from[0], mask > 1 ? from[1] : 0, mask > 2 ? from[2] : 0, 0};
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Vec x, Mask mask) {
  if (mask == kLanes) {
    std::memcpy(to, &x, sizeof x);
    return;
  }
  to[0] = x[0];
  if (mask > 1) to[1] = x[1];
  if (mask > 2) to[2] = x[2];
}

inline uint32_t nonzero_lanes(Vec x) {
  const auto nonzero = x != Vec{};
  return (nonzero[0] & 1) | (nonzero[1] & 2) | (nonzero[2] & 4) | (nonzero[3] & 8);
}

inline float sum(Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }

inline Vec inverse_sqrt(Vec x) {
  return 1.0f / Vec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}

#include "arithmetic/passes.h"

}  // namespace

std::unique_ptr<Worker> make_portable_worker(const Model& model, const Rows& rows) {
  return make_worker(model, rows);
}

}  // namespace ctr
