// What product.c asks of each instruction set.
#pragma once

#include <math.h>

#include "product.h"
#include "units.h"

enum {
    LANES = 8,
    BANDS = 2,
    TILE_OUTPUTS = BANDS * LANES,
    TILE_INPUTS = 64,
    FEW_INPUTS = 3,  // up to here, the memory sets the pace rather than the arithmetic
    DEEP_BANDS = 32, // with few inputs, a tile has up to this many bands
    NARROW_BITS = 4, // weights of up to this many bits meet 8-bit activations, and the others 16-bit ones
    NARROW_LIMIT = 127,
    WIDE_LIMIT = 32767,
};

// A unit of activations is `scale * codes`. The order of the codes is the instruction set's own business.
struct narrow {
    int8_t codes[UNIT];
    float scale;
    int32_t sum;
};

struct wide {
    int16_t codes[UNIT];
    float scale;
    int32_t sum;
};

// Some rows of the input against some rows of a matrix.
struct tile {
    const struct matrix *matrix;
    int64_t first_row, lane_step, band_step; // see row_of
    int64_t units;
    int outputs, inputs;
    int width; // `outputs`, rounded up to a multiple of TILE_OUTPUTS
    const float *values; // these three start at the tile's first row of the input
    const struct narrow *narrow;
    const struct wide *wide;
    int64_t value_stride;
};

// The row of the matrix behind an output of the tile. Outputs that the tile lacks repeat its last one.
INLINE int64_t row_of(const struct tile *tile, unsigned output) {
    output = min64(output, tile->outputs - 1);
    return tile->first_row + output % LANES * tile->lane_step + output / LANES * tile->band_step;
}

struct tile_kernels {
    void (*prepare_narrow)(const float *values, int64_t columns, struct narrow *);
    void (*prepare_wide)(const float *values, int64_t columns, struct wide *);
    // These fill sums[tile->inputs][tile->width], aligned to 64 bytes. Past tile->outputs they put any value.
    void (*packed)(const struct tile *, float *sums);
    void (*floats)(const struct tile *, float *sums);
};

extern const struct tile_kernels sw_tiles_portable, sw_tiles_avx2, sw_tiles_vnni;

// The scale of a unit of activations, from the bits of its largest magnitude. Returns whether the unit has codes other
// than zero. NaN and infinity give a scale of NaN, which reaches every output of the row.
INLINE int activation_scale(uint32_t largest, float limit, float *scale) {
    int finite = largest < bits_of(INFINITY), usable = finite && largest >= bits_of(0x1p-100f);
    *scale = usable ? float_of(largest) / limit : finite ? 0 : NAN;
    return usable;
}
