// Compiles the x86 kernels for each width. The file that includes this defines TILE_KERNELS and the dot products.
#pragma once

#include "activations.h"
#include "floats.h"
#include "panels.h"
#include "single.h"

#define COMPILE_WIDTH(bits)                                                                                      \
    ROUTINE void singly_##bits(const struct tile *tile, float *sums) { multiply_singly(tile, bits, sums); } \
    ROUTINE void panels_##bits(const struct tile *tile, float *sums) { multiply_by_panels(tile, bits, sums); }
COMPILE_WIDTH(2)
COMPILE_WIDTH(3)
COMPILE_WIDTH(4)
COMPILE_WIDTH(5)
COMPILE_WIDTH(6)
COMPILE_WIDTH(7)
COMPILE_WIDTH(8)

static void packed(const struct tile *tile, float *sums) {
    static void (*const kernels[][7])(const struct tile *, float *) = {
        {singly_2, singly_3, singly_4, singly_5, singly_6, singly_7, singly_8},
        {panels_2, panels_3, panels_4, panels_5, panels_6, panels_7, panels_8},
    };
    kernels[tile->inputs > FEW_INPUTS][tile->matrix->bits - 2](tile, sums);
}

const struct tile_kernels TILE_KERNELS = {prepare_narrow, prepare_wide, packed, floats};
