/* Widens a panel's short runs to float32 with AVX2. Torch's copy waits for memory at the start of each, since the CPU
 * cannot foresee the jump to it. This loop asks for a later run while it converts one. */
#include "module.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum { VECTOR = 8, LINE = 32, AHEAD = 2048 }; /* in elements */

__attribute__((target("avx2,f16c"))) static inline void widen_vector(float *to, const uint16_t *from, bool is_half) {
    __m128i narrow = _mm_loadu_si128((const __m128i *)from);
    if (is_half)
        _mm256_storeu_ps(to, _mm256_cvtph_ps(narrow));
    else
        _mm256_storeu_si256((__m256i *)to, _mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
}

__attribute__((target("avx2,f16c"))) bool widen_runs(float *to, const uint16_t *from, runs of, bool is_half) {
    if (of.length < VECTOR) return false;
    int64_t runs_ahead = (AHEAD + of.length - 1) / of.length;
    for (int64_t run = 0; run < of.count; run++, to += of.length) {
        const uint16_t *source = from + run * of.stride;
        const uint16_t *later = run + runs_ahead < of.count ? source + runs_ahead * of.stride : source;
        int64_t at = 0;
        for (; at + LINE <= of.length; at += LINE) {
            __builtin_prefetch(later + at);
#pragma GCC unroll 4
            for (int i = 0; i < LINE; i += VECTOR) widen_vector(to + at + i, source + at + i, is_half);
        }
        __builtin_prefetch(later + at);
        __builtin_prefetch(later + of.length - 1);
        for (; at + VECTOR < of.length; at += VECTOR) widen_vector(to + at, source + at, is_half);
        /* The last vector may overlap the one before it. */
        widen_vector(to + of.length - VECTOR, source + of.length - VECTOR, is_half);
    }
    return true;
}
#else
bool widen_runs(float *Py_UNUSED(to), const uint16_t *Py_UNUSED(from), runs Py_UNUSED(of), bool Py_UNUSED(is_half)) {
    return false;
}
#endif
