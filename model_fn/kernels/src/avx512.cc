// The arithmetic on 16 lanes.
#ifdef __x86_64__

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // false alarms in GCC 12's intrinsics
#endif
#include <immintrin.h>

#include "arithmetic/prelude.h"

CTR_BEGIN_TARGET("avx512f,avx2,fma")

namespace ctr {
namespace {

constexpr int kLanes = 16;
using Vec = float __attribute__((vector_size(64)));
using Mask = __mmask16;

inline Mask first_lanes(int64_t count) { return count >= kLanes ? 0xffff : (1u << count) - 1; }
inline Vec load(const float* from, Mask mask) { return _mm512_maskz_loadu_ps(mask, from); }
inline void store(float* to, Vec x, Mask mask) { _mm512_mask_storeu_ps(to, mask, x); }
inline uint32_t nonzero_lanes(Vec x) { return _mm512_cmp_ps_mask(x, Vec{}, _CMP_NEQ_UQ); }
inline float sum(Vec x) { return _mm512_reduce_add_ps(x); }

inline Vec inverse_sqrt(Vec x) {
  const Vec estimate = _mm512_maskz_rsqrt14_ps(0xffff, x);
  return estimate * (1.5f - 0.5f * x * estimate * estimate);
}

inline void transpose(Vec (&x)[2]) {
  const Vec low = _mm512_shuffle_f32x4(x[0], x[1], 0x44);
  x[1] = _mm512_shuffle_f32x4(x[0], x[1], 0xee);
  x[0] = low;
}

inline void transpose(Vec (&x)[4]) {
  const Vec low01 = _mm512_shuffle_f32x4(x[0], x[1], 0x44);
  const Vec high01 = _mm512_shuffle_f32x4(x[0], x[1], 0xee);
  const Vec low23 = _mm512_shuffle_f32x4(x[2], x[3], 0x44);
  const Vec high23 = _mm512_shuffle_f32x4(x[2], x[3], 0xee);
  x[0] = _mm512_shuffle_f32x4(low01, low23, 0x88);
  x[1] = _mm512_shuffle_f32x4(low01, low23, 0xdd);
  x[2] = _mm512_shuffle_f32x4(high01, high23, 0x88);
  x[3] = _mm512_shuffle_f32x4(high01, high23, 0xdd);
}

#include "arithmetic/passes.h"

}  // namespace
}  // namespace ctr

CTR_END_TARGET

std::unique_ptr<ctr::Worker> ctr::make_avx512_worker(const Model& model, const Rows& rows) {
  return make_worker(model, rows);
}

#endif
