// Products and quantizing over awkward shapes, on buffers that end exactly where their contents do.
#include <math.h>

#include "driver.h"
#include "halves.h"
#include "products/product.h"

int sw_quantize(const struct matrix *source, const struct matrix *target, const float *spans, int threads);

enum { PRODUCTS = 2 };

static void *blocks[64];
static int block_count;

// With `shift` 1 the buffer is misaligned; with 0 a read before its start is caught too.
static void *allocate(int64_t bytes, int shift) {
    blocks[block_count] = malloc(bytes + shift);
    return (char *)blocks[block_count++] + shift;
}

static void *allocate_rows(int64_t rows, int64_t bytes, int gap, int64_t *stride) {
    *stride = bytes + gap;
    return allocate(rows * *stride - gap, gap > 0);
}

// Kinds 0 to 2 are the float dtypes, and 3 to 9 have 2 to 8 bits.
static struct matrix new_matrix(int kind, int64_t rows, int64_t columns) {
    int gap = random_bits() % 3 ? 0 : 301, dtype = kind < 3 ? kind : random_bits() % 3;
    struct matrix floats = {.rows = rows, .columns = columns, .dtype = dtype}, packed = floats;
    uint8_t *data = allocate_rows(rows, columns * dtype_size(dtype), gap, &floats.data_stride);
    floats.data = data;
    for (int64_t i = 0; i < rows * columns; i++) {
        float value = random_float();
        uint16_t half = dtype == BF16 ? to_bf16(value) : to_f16(value);
        uint8_t *target = data + i / columns * floats.data_stride + i % columns * dtype_size(dtype);
        memcpy(target, dtype == F32 ? (void *)&value : (void *)&half, dtype_size(dtype));
    }
    if (kind < 3) return floats;
    packed.bits = kind - 1;
    packed.group_size = random_bits() % 3 ? 32 : 96;
    int64_t groups = divide_up(columns, packed.group_size);
    packed.data = allocate_rows(rows, divide_up(columns, 32) * 4 * packed.bits, gap, &packed.data_stride);
    packed.scales = allocate_rows(rows, 2 * groups, gap, &packed.scale_stride);
    if (random_bits() % 2) packed.zeros = allocate_rows(rows, groups, gap, &packed.zero_stride);
    float spans[8];
    for (int i = 0; i < 8; i++) spans[i] = (1 << (packed.bits - !packed.zeros)) - 0.125f * i;
    use_instructions(random_bits() % 2);
    REQUIRE(sw_quantize(&floats, &packed, spans, 1), "refused");
    return packed;
}

static void round_activations(const float *x, int64_t columns, int bits, double *out) {
    for (int64_t start = 0; start < columns; start += 32) {
        int64_t stop = min64(columns, start + 32);
        float largest = 0, limit = bits <= 4 ? 127 : 32767;
        for (int64_t i = start; i < stop; i++) largest = fmaxf(largest, fabsf(x[i]));
        for (int64_t i = start; i < stop; i++)
            out[i] = bits ? rintf(x[i] * (limit / largest)) * (largest / limit) : x[i];
    }
}

// What the product should give, and by how much float32 may miss that. An output starts at 1.
static void expect(const struct input *input, const struct product *product, double *wanted, double *bounds) {
    const struct matrix *matrix = product->matrix;
    float *weights = allocate(matrix->rows * matrix->columns * sizeof(float), 0);
    sw_dequantize(matrix, weights, 1);
    double *x = allocate(input->rows * input->columns * sizeof(double), 0);
    for (int64_t row = 0; row < input->rows; row++)
        round_activations(input->values + row * input->stride, input->columns, matrix->bits, x + row * input->columns);
    for (int64_t output = 0; output < matrix->rows; output++, weights += matrix->columns) {
        for (int64_t row = 0; row < input->rows; row++) {
            double sum = product->accumulate + (product->bias ? product->bias[output] : 0), size = 2;
            for (int64_t i = 0; i < input->columns; i++) {
                double term = weights[i] * x[row * input->columns + i];
                sum += term;
                size += fabs(term);
            }
            wanted[row * matrix->rows + output] = sum;
            bounds[row * matrix->rows + output] = 1e-6 * size;
        }
    }
}

struct trial {
    struct input input;
    struct product products[PRODUCTS];
};

static void lead(struct team *team, void *context) {
    struct trial *trial = context;
    sw_multiply(team, &trial->input, trial->products, PRODUCTS);
}

static void check(int kind, int64_t rows, int64_t outputs, int64_t columns) {
    int64_t count = (rows - 1) * (columns + 3) + columns;
    float *x = allocate(count * sizeof(float), 0), *bias = allocate(outputs * sizeof(float), 0);
    for (int64_t i = 0; i < count; i++) x[i] = random_float();
    for (int64_t i = 0; i < outputs; i++) bias[i] = random_float();
    struct matrix matrices[PRODUCTS] = {new_matrix(kind, outputs, columns), new_matrix(random_bits() % 10, 3, columns)};
    struct trial trial = {{x, rows, columns, columns + 3, allocate(sw_scratch_bytes(rows, columns), 1)}, {{0}}};
    double *wanted[PRODUCTS], *bounds[PRODUCTS];
    for (int p = 0; p < PRODUCTS; p++) {
        int64_t width = matrices[p].rows;
        float *out = allocate((rows * (width + 1) - 1) * sizeof(float), 0);
        const float *own_bias = p || kind % 2 ? NULL : bias;
        trial.products[p] = (struct product){&matrices[p], own_bias, out, width + 1, random_bits() % 2};
        wanted[p] = allocate(rows * width * sizeof(double), 0);
        bounds[p] = allocate(rows * width * sizeof(double), 0);
        expect(&trial.input, &trial.products[p], wanted[p], bounds[p]);
    }
    for (int set = USE_PORTABLE; set <= USE_AVX512_VNNI && use_instructions(set); set++) {
        for (int p = 0; p < PRODUCTS; p++)
            for (int64_t i = 0; i < rows * trial.products[p].out_stride - 1; i++) trial.products[p].out[i] = 1;
        sw_with_team(random_bits() % 8 ? 1 : 3, lead, &trial);
        for (int p = 0; p < PRODUCTS; p++) {
            for (int64_t i = 0, width = matrices[p].rows; i < rows * width; i++) {
                const float *out = trial.products[p].out + i + i / width;
                int gap_untouched = i < width || i % width || out[-1] == 1;
                REQUIRE(fabs(*out - wanted[p][i]) <= bounds[p][i] && gap_untouched,
                        "instructions %d, %d bits, %d x %d x %d: %g for %g\n", set, matrices[p].bits, (int)rows,
                        (int)width, (int)columns, *out, wanted[p][i]);
            }
        }
    }
    while (block_count) free(blocks[--block_count]);
}

int main(void) {
    static const int shapes[][3] = {
        {1, 1, 1},    {1, 7, 31},  {1, 16, 32}, {2, 17, 33},  {3, 50, 97},   {1, 600, 64}, {1, 100, 256}, {1, 33, 289},
        {2, 16, 800}, {1, 17, 2561}, {4, 1, 1}, {4, 16, 256}, {5, 9, 225},   {7, 17, 641}, {6, 3, 1313},  {67, 18, 40},
    };
    sw_borrow_threads(run_on_pthreads);
    for (int kind = 0; kind < 10; kind++)
        for (unsigned i = 0; i < sizeof shapes / sizeof *shapes; i++)
            check(kind, shapes[i][0], shapes[i][1], shapes[i][2]);
    return 0;
}
