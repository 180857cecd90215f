// The decoder's loops for any processor, on vectors as wide as those of SSE2 and NEON.
#include "decoder.h"
#include "../halves.h"

#define TARGET
#define VECTOR INLINE

enum { LANES = 4 };
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t masks __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

VECTOR floats splat(float value) { return (floats){value, value, value, value}; }
VECTOR floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
VECTOR floats larger(floats a, floats b) { return (floats)(((a > b) & (masks)a) | (~(a > b) & (masks)b)); }

VECTOR floats load_halves(const void *from) {
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
    const words bits = __builtin_convertvector(narrow, words), size = bits & 0x7FFF;
    const words finite = (words)((floats)(size << 13) * 0x1p112f); // the factor moves the exponent, of subnormals too
    return (floats)(finite | ((words)((masks)size >= 0x7C00) & 0x7F800000) | (bits & 0x8000) << 16);
}

VECTOR void save_halves(void *to, floats x) {
    for (int lane = 0; lane < LANES; lane++) ((uint16_t *)to)[lane] = to_f16(x[lane]);
}

#include "decoder_pages.h"
#include "decoder_rows.h"

const struct decoder_loops sw_decoder_portable = {
    normalize, activate, activate_limited, rotate, store, attend, merge, finish,
};
