// The arithmetic on 8 lanes.
#ifdef __x86_64__

#include <immintrin.h>

#include "arithmetic/prelude.h"

CTR_BEGIN_TARGET("avx2,fma")

namespace ctr {
namespace {

constexpr int kLanes = 8;
using Vec = float __attribute__((vector_size(32)));
using Mask = int;  // a count, so that whole vectors skip the masked moves, which are slow

inline Mask first_lanes(int64_t count) { return count >= kLanes ? kLanes : count; }

inline __m256i expand(Mask mask) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(mask), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

inline Vec load(const float* from, Mask mask) {
  return mask == kLanes ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, expand(mask));
}

inline void store(float* to, Vec x, Mask mask) {
  mask == kLanes ? _mm256_storeu_ps(to, x) : _mm256_maskstore_ps(to, expand(mask), x);
}

inline uint32_t nonzero_lanes(Vec x) {
  return _mm256_movemask_ps(_mm256_cmp_ps(x, Vec{}, _CMP_NEQ_UQ));
}

inline float sum(Vec x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}

inline Vec inverse_sqrt(Vec x) {
  const Vec estimate = _mm256_rsqrt_ps(x);
  return estimate * (1.5f - 0.5f * x * estimate * estimate);
}

inline void transpose(Vec (&x)[2]) {
  const Vec low = _mm256_permute2f128_ps(x[0], x[1], 0x20);
  x[1] = _mm256_permute2f128_ps(x[0], x[1], 0x31);
  x[0] = low;
}

#include "arithmetic/passes.h"

}  // namespace
}  // namespace ctr

CTR_END_TARGET

std::unique_ptr<ctr::Worker> ctr::make_avx2_worker(const Model& model, const Rows& rows) {
  return make_worker(model, rows);
}

#endif
