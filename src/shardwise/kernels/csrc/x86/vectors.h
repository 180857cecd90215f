// Small operations on 256-bit vectors. The file that includes this defines TARGET.
#pragma once

#include <immintrin.h>

#include "../products/tiles.h"

#define VECTOR TARGET INLINE
#define ROUTINE TARGET static __attribute__((noinline))
// Stops the compiler from regrouping a chain of integer additions, after which it runs out of registers.
#define KEEP_ORDER(vector) __asm__ volatile("" : "+v"(vector))

VECTOR __m256i load32(const void *source) { return _mm256_loadu_si256((const __m256i_u *)source); }
VECTOR __m128i load16(const void *source) { return _mm_loadu_si128((const __m128i_u *)source); }
VECTOR void store32(void *target, __m256i value) { _mm256_storeu_si256((__m256i_u *)target, value); }

VECTOR __m128i load8(const void *source) {
    int64_t value;
    memcpy(&value, source, sizeof value);
    return _mm_cvtsi64_si128(value);
}

VECTOR __m256i repeat4(const void *source) {
    float value; // as a float it takes a load alone, and no shuffle
    memcpy(&value, source, sizeof value);
    return _mm256_castps_si256(_mm256_set1_ps(value));
}

VECTOR __m256i halves(__m128i low, __m128i high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
}

VECTOR __m256i low_halves(__m256i a, __m256i b) { return halves(_mm256_castsi256_si128(a), _mm256_castsi256_si128(b)); }
VECTOR __m256i high_halves(__m256i a, __m256i b) { return _mm256_permute2x128_si256(a, b, 0x31); }
VECTOR __m256i even_bytes(__m256i bytes) { return _mm256_and_si256(bytes, _mm256_set1_epi16(0xFF)); }
VECTOR __m256i odd_bytes(__m256i bytes) { return _mm256_srli_epi16(bytes, 8); }
VECTOR __m256i add_word_pairs(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

VECTOR __m256i low_bits(__m256i bytes, int width) {
    return _mm256_and_si256(bytes, _mm256_set1_epi8((char)((1 << width) - 1)));
}

// In each half, transposes four vectors of four 32-bit values.
VECTOR void transpose_fours(__m256i v[4]) {
    __m256i low01 = _mm256_unpacklo_epi32(v[0], v[1]), high01 = _mm256_unpackhi_epi32(v[0], v[1]);
    __m256i low23 = _mm256_unpacklo_epi32(v[2], v[3]), high23 = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(low01, low23);
    v[1] = _mm256_unpackhi_epi64(low01, low23);
    v[2] = _mm256_unpacklo_epi64(high01, high23);
    v[3] = _mm256_unpackhi_epi64(high01, high23);
}

// The address may lie outside the matrix: a prefetch never faults.
VECTOR void prefetch(uintptr_t address) { _mm_prefetch((const char *)address, _MM_HINT_T0); }
