// The x86 tiles with AVX-512's dot products, on the same 256-bit vectors. EMULATE_VNNI lets AVX2 machines test them.
#ifdef __x86_64__
#ifdef EMULATE_VNNI
#define TARGET __attribute__((target("avx2,fma,f16c")))
#else
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")))
#endif
#define TILE_KERNELS sw_tiles_vnni
#include "../x86/vectors.h"

VECTOR __m256i add_word_products(__m256i sums, __m256i weights, __m256i x) {
#ifdef EMULATE_VNNI
    return _mm256_add_epi32(sums, _mm256_madd_epi16(weights, x));
#else
    return _mm256_dpwssd_epi32(sums, weights, x);
#endif
}

// The weights are unsigned, and the activations signed.
VECTOR __m256i add_byte_products(__m256i sums, __m256i weights, __m256i x) {
#ifdef EMULATE_VNNI
    sums = add_word_products(sums, even_bytes(weights), _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8));
    return add_word_products(sums, odd_bytes(weights), _mm256_srai_epi16(x, 8));
#else
    return _mm256_dpbusd_epi32(sums, weights, x);
#endif
}

VECTOR __m256i total_byte_products(__m256i sums) { return sums; }

#include "../x86/tiles.h"
#endif
