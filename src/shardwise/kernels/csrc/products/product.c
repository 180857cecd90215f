// Cuts products into tiles, and spreads those over a team.
#include <stdlib.h>

#include "tiles.h"

enum {
    LINE = 64,
    CACHE_WAY = 4096,       // bytes
    PREPARED_BY_ONE = 8192, // fewer activations are not worth a phase
    MULTIPLIED_BY_ONE = 1 << 17,
    SLAB_ROWS = 512, // bounds the scratch memory of sw_linear
};

static const struct tile_kernels *kernels(void) {
#ifdef __x86_64__
    if (sw_instructions == USE_AVX512_VNNI) return &sw_tiles_vnni;
    if (sw_instructions == USE_AVX2) return &sw_tiles_avx2;
#endif
    return &sw_tiles_portable;
}

int64_t sw_scratch_bytes(int64_t rows, int64_t columns) {
    return LINE + rows * divide_up(columns, UNIT) * (int64_t)(sizeof(struct wide) + sizeof(struct narrow));
}

static struct wide *wide_row(const struct input *input, int64_t row) {
    char *aligned = (char *)input->scratch + -(uintptr_t)input->scratch % LINE;
    return (struct wide *)aligned + row * divide_up(input->columns, UNIT);
}

static struct narrow *narrow_row(const struct input *input, int64_t row) {
    return (struct narrow *)wide_row(input, input->rows) + row * divide_up(input->columns, UNIT);
}

static int any_has_bits(const struct product *products, int count, int least, int most) {
    for (int i = 0; i < count; i++)
        if (products[i].matrix->bits >= least && products[i].matrix->bits <= most) return 1;
    return 0;
}

void sw_prepare_row(const struct input *input, int64_t row, const struct product *products, int count) {
    const float *values = input->values + row * input->stride;
    if (any_has_bits(products, count, 1, NARROW_BITS))
        kernels()->prepare_narrow(values, input->columns, narrow_row(input, row));
    if (any_has_bits(products, count, NARROW_BITS + 1, 8))
        kernels()->prepare_wide(values, input->columns, wide_row(input, row));
}

struct job {
    const struct input *input;
    const struct product *products;
    int count;
    int64_t tiles_across, block_rows, span_tiles;
};

static void prepare_item(void *context, int64_t row, int thread) {
    (void)thread;
    const struct job *job = context;
    sw_prepare_row(job->input, row, job->products, job->count);
}

// Where each output's row follows the last one's.
INLINE void store_run(const struct product *product, int64_t row, int64_t first, int count, float *restrict sums) {
    float *restrict out = product->out + row * product->out_stride + first;
    if (product->bias)
        for (int i = 0; i < count; i++) sums[i] += product->bias[first + i];
    if (product->gain)
        for (int i = 0; i < count; i++) sums[i] *= product->gain;
    if (product->accumulate)
        for (int i = 0; i < count; i++) sums[i] += out[i];
    memcpy(out, sums, count * sizeof(float));
}

static void store_sums(const struct product *product, const struct tile *tile, int64_t row, float *sums) {
    if (tile->band_step == 1) {
        float run[DEEP_BANDS];
        int64_t bands = tile->outputs / LANES;
        for (int lane = 0; lane < LANES; lane++) {
            for (int64_t band = 0; band < bands; band++) run[band] = sums[band * LANES + lane];
            store_run(product, row, tile->first_row + lane * tile->lane_step, bands, run);
        }
    } else if (tile->outputs == TILE_OUTPUTS) {
        store_run(product, row, tile->first_row, TILE_OUTPUTS, sums);
    } else {
        store_run(product, row, tile->first_row, tile->outputs, sums);
    }
}

static void multiply_tile(const struct product *product, const struct tile *tile, int64_t row) {
    _Static_assert(FEW_INPUTS * DEEP_BANDS * LANES <= TILE_INPUTS * TILE_OUTPUTS, "deep tiles need more room");
    _Alignas(LINE) float sums[TILE_INPUTS * TILE_OUTPUTS];
    for (int i = 0; i < tile->inputs && tile->band_step != 1; i++) // they arrive while it computes
        __builtin_prefetch(product->out + (row + i) * product->out_stride + tile->first_row, 1);
    if (tile->units)
        (product->matrix->bits ? kernels()->packed : kernels()->floats)(tile, sums);
    else
        memset(sums, 0, sizeof sums);
    for (int i = 0; i < tile->inputs; i++) store_sums(product, tile, row + i, sums + i * tile->width);
}

// Multiplies the block of the input that starts at `row` by at most `count` tiles, and returns how many it took.
static int64_t multiply_tiles(const struct job *job, const struct product *product, int64_t row, int64_t first,
                              int64_t count) {
    const struct input *input = job->input;
    const struct matrix *matrix = product->matrix;
    struct tile tile = {
        .matrix = matrix,
        .first_row = first * TILE_OUTPUTS,
        .lane_step = 1,
        .band_step = LANES,
        .units = divide_up(input->columns, UNIT),
        .outputs = min64(TILE_OUTPUTS, matrix->rows - first * TILE_OUTPUTS),
        .inputs = min64(job->block_rows, input->rows - row),
        .width = TILE_OUTPUTS,
        .values = input->values + row * input->stride,
        .narrow = matrix->bits ? narrow_row(input, row) : NULL,
        .wide = matrix->bits ? wide_row(input, row) : NULL,
        .value_stride = input->stride,
    };
    if (input->rows > FEW_INPUTS || tile.outputs < TILE_OUTPUTS) {
        multiply_tile(product, &tile, row);
        return 1;
    }
    // A core draws half as much again from the memory through eight distant sequential streams as through one. So a
    // span of the matrix is cut into eight parts, one for each lane, and each tile takes the next rows of every part.
    int64_t done = first % job->span_tiles, start = first - done;
    int64_t span = min64(job->span_tiles, matrix->rows / TILE_OUTPUTS - start);
    // Streams that lie a multiple of a page apart compete for one set of the cache. Then the last tile goes alone.
    if (span % 2 == 0 && span * BANDS * matrix->data_stride % CACHE_WAY == 0) {
        span--;
        if (done == span) start += span, done = 0, span = 1;
    }
    tile.first_row = start * TILE_OUTPUTS + done * BANDS;
    tile.lane_step = span * BANDS;
    tile.band_step = 1;
    count = min64(min64(count, span - done), DEEP_BANDS / BANDS);
    tile.outputs = tile.width = count * TILE_OUTPUTS;
    multiply_tile(product, &tile, row);
    return count;
}

static void multiply_run(void *context, int64_t item, int64_t end, int thread) {
    (void)thread;
    const struct job *job = context;
    while (item < end) {
        const struct product *product = job->products;
        int64_t row = item / job->tiles_across * job->block_rows, across = item % job->tiles_across, tiles;
        for (; across >= (tiles = divide_up(product->matrix->rows, TILE_OUTPUTS)); product++) across -= tiles;
        item += multiply_tiles(job, product, row, across, end - item);
    }
}

// Blocks of about equal size, in multiples of the four rows that the kernels take at once.
static int64_t block_rows_of(const struct input *input) {
    return 4 * divide_up(input->rows, 4 * divide_up(input->rows, TILE_INPUTS));
}

void sw_multiply_prepared(struct team *team, const struct input *input, const struct product *products, int count) {
    if (!input->rows) return;
    int64_t block_rows = block_rows_of(input);
    struct job job = {input, products, count, 0, block_rows, 0};
    for (int i = 0; i < count; i++) job.tiles_across += divide_up(products[i].matrix->rows, TILE_OUTPUTS);
    job.span_tiles = divide_up(job.tiles_across, sw_team_size(team));
    sw_spread_runs(team, job.tiles_across * divide_up(input->rows, block_rows), multiply_run, &job);
}

static void multiply_run_of_each(void *context, int64_t item, int64_t end, int thread) {
    const struct job *all = context;
    const int64_t tiles = all->tiles_across;
    for (int64_t index = item / tiles; index * tiles < end; index++) {
        struct job job = {all->input + index, all->products + index, 1, tiles, 0, all->span_tiles};
        job.block_rows = block_rows_of(job.input);
        const int64_t first = item > index * tiles ? item - index * tiles : 0, stop = min64(tiles, end - index * tiles);
        for (int64_t block = 0; block * job.block_rows < job.input->rows; block++)
            multiply_run(&job, block * tiles + first, block * tiles + stop, thread);
    }
}

void sw_multiply_each(struct team *team, const struct input *inputs, const struct product *products, int count) {
    const int64_t tiles = divide_up(products->matrix->rows, TILE_OUTPUTS);
    const int64_t span = min64(tiles, divide_up(count * tiles, sw_team_size(team)));
    sw_spread_runs(team, count * tiles, multiply_run_of_each, &(struct job){inputs, products, count, tiles, 0, span});
}

void sw_multiply(struct team *team, const struct input *input, const struct product *products, int count) {
    if (any_has_bits(products, count, 1, 8)) {
        struct team *preparers = input->rows * input->columns < PREPARED_BY_ONE ? NULL : team;
        sw_spread(preparers, input->rows, prepare_item, &(struct job){input, products, count, 0, 0, 0});
    }
    sw_multiply_prepared(team, input, products, count);
}

INLINE void packed_row(const struct matrix *matrix, int bits, int64_t row, float *restrict out) {
    const uint8_t *data = matrix->data + row * matrix->data_stride;
    for (int64_t start = 0; start < matrix->columns; start += UNIT, data += 4 * bits) {
        int64_t group = start / matrix->group_size, count = min64(UNIT, matrix->columns - start);
        float scale = from_f16(half_at(matrix->scales + row * matrix->scale_stride, group));
        int zero = matrix->zeros ? matrix->zeros[row * matrix->zero_stride + group] : 1 << (bits - 1);
        uint8_t codes[UNIT];
        unpack_unit(data, bits, codes);
        for (int64_t i = 0; i < count; i++) out[start + i] = (codes[i] - zero) * scale;
    }
}

void sw_matrix_row(const struct matrix *matrix, int64_t row, float *out) {
    if (!matrix->bits) widen_floats(matrix->data + row * matrix->data_stride, matrix->dtype, matrix->columns, out);
    UNROLLED // so that each width's planes are known to the compiler
    for (int bits = 2; bits <= 8; bits++)
        if (matrix->bits == bits) packed_row(matrix, bits, row, out);
}

enum { ROWS_TO_WIDEN = 16 }; // in one item of work

struct widening {
    const struct matrix *matrix;
    float *out;
};

static void widen_rows(void *context, int64_t item, int thread) {
    (void)thread;
    const struct widening *job = context;
    int64_t end = min64(job->matrix->rows, (item + 1) * ROWS_TO_WIDEN);
    for (int64_t row = item * ROWS_TO_WIDEN; row < end; row++)
        sw_matrix_row(job->matrix, row, job->out + row * job->matrix->columns);
}

void sw_dequantize(const struct matrix *matrix, float *out, int threads) {
    sw_spread_once(threads, divide_up(matrix->rows, ROWS_TO_WIDEN), widen_rows, &(struct widening){matrix, out});
}

struct linear {
    struct input input;
    struct product product;
};

static void lead_linear(struct team *team, void *context) {
    const struct linear *whole = context;
    for (int64_t row = 0; row < whole->input.rows; row += SLAB_ROWS) {
        struct linear slab = *whole;
        slab.input.values += row * slab.input.stride;
        slab.input.rows = min64(SLAB_ROWS, slab.input.rows - row);
        slab.product.out += row * slab.product.out_stride;
        sw_multiply(team, &slab.input, &slab.product, 1);
    }
}

int sw_linear(const struct matrix *matrix, const float *bias, const float *x, int64_t rows, float *out, int threads) {
    void *scratch = malloc(sw_scratch_bytes(matrix->bits ? min64(rows, SLAB_ROWS) : 0, matrix->columns));
    if (!scratch) return 0;
    struct linear linear = {{x, rows, matrix->columns, matrix->columns, scratch}, {matrix, bias, out, matrix->rows, 0}};
    sw_with_team(rows * matrix->rows * matrix->columns < MULTIPLIED_BY_ONE ? 1 : threads, lead_linear, &linear);
    free(scratch);
    return 1;
}
