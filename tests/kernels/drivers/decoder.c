// Decoder steps on buffers that end where their contents do. However tokens are grouped, the logits have the same bits.
#include <math.h>

#include "decoder/decoder.h"
#include "driver.h"

int64_t sw_decoder_floats(const struct network *, int64_t threads);
void sw_decode(struct step *);

enum { HIDDEN = 11, WIDTH = 13, TOKENS = 17, RANK = 3, LAYERS = 2, LENGTH = 2 * PAGE, MOST_HEADS = QUERIES + 1 };
enum { EXPERTS = 6, CHOSEN = 3, EXPERT_WIDTH = 35 };

static void *blocks[512];
static int block_count;

static void *poisoned(int64_t bytes) { return memset(blocks[block_count++] = malloc(bytes), 0xFF, bytes); }

static float *new_floats(int64_t count) {
    float *values = poisoned(count * sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = random_float() / 2;
    return values;
}

static struct matrix new_matrix(int64_t rows, int64_t columns, int bits) {
    const int64_t units = divide_up(columns, 32), stride = bits ? units * 4 * bits : 4 * columns;
    uint16_t *scales = poisoned(rows * units * sizeof *scales);
    for (int64_t i = 0; i < rows * units; i++) scales[i] = (15 - bits) << 10;
    const uint8_t *data = (uint8_t *)new_floats(rows * stride / 4);
    const uint8_t *own_scales = bits ? (uint8_t *)scales : NULL;
    return (struct matrix){data, own_scales, NULL, rows, columns, stride, 2 * units, 0, bits, 32, F32};
}

static struct linear new_linear(int64_t rows, int64_t columns, int bits) {
    return (struct linear){new_matrix(rows, columns, bits), new_matrix(RANK, columns, 0), new_matrix(rows, RANK, 0),
                           new_floats(rows), .scale = 0.5f};
}

// Six experts in three groups, of which this rank has the last four or all.
static struct mixture new_mixture(int bits, int is_odd) {
    const int64_t own = is_odd ? 4 : EXPERTS;
    return (struct mixture){
        .router = {new_matrix(EXPERTS, HIDDEN, 0), .bias = new_floats(EXPERTS)},
        .up = {new_matrix(own * 2 * EXPERT_WIDTH, HIDDEN, bits), .bias = new_floats(own * 2 * EXPERT_WIDTH)},
        .down = {new_matrix(own * HIDDEN, EXPERT_WIDTH, bits), .bias = new_floats(own * HIDDEN)},
        .preferences = is_odd ? new_floats(EXPERTS) : NULL, .first = EXPERTS - own, .own = own, .chosen = CHOSEN,
        .sigmoid = is_odd, .normalizes = is_odd, .groups = 3, .chosen_groups = 3 - is_odd, .gain = 0.5f,
        .limit = is_odd ? 0.3f : 0, .slope = 1.7f,
    };
}

static struct norm new_norm(int64_t size) {
    return (struct norm){new_floats(size), new_floats(size), 1, size % 2, 1e-5f, 1};
}

static struct network new_network(int64_t heads, int64_t kv_heads, int64_t size, int64_t window, int bits) {
    static const int64_t spans[] = {30, 36, 60, 60 + WIDTH - 6};
    const int64_t outputs = (heads + 2 * kv_heads) * size;
    int64_t *starts = poisoned((heads + 2 * kv_heads) * sizeof *starts);
    for (int64_t i = 0; i < heads + 2 * kv_heads; i++) starts[i] = i * size;
    struct block *layers = poisoned(LAYERS * sizeof *layers);
    for (int i = 0; i < LAYERS; i++) {
        layers[i] = (struct block){
            new_norm(HIDDEN), new_norm(size), new_norm(size), new_norm(HIDDEN),
            .qkv = {new_linear(outputs - size, HIDDEN, bits), new_linear(size, HIDDEN, 0)},
            .up = {new_linear(WIDTH, HIDDEN, bits), new_linear(WIDTH, HIDDEN, bits)},
            .output = new_linear(HIDDEN, heads * size, bits), .down = new_linear(HIDDEN, 70, bits),
            .rotates = 1, .window = window, .gated = 1, .activation = (size + i) % 6, .parallel = i, .scaling = 0.1f,
        };
        layers[i].down.spans = spans, layers[i].down.span_count = 2;
        if (!i) layers[i].mixture = new_mixture(bits, heads % 2), layers[i].sinks = new_floats(heads);
    }
    return (struct network){
        .embedding = {new_matrix(TOKENS, HIDDEN, bits), new_matrix(TOKENS, RANK, 0), new_matrix(HIDDEN, RANK, 0),
                      .scale = 1},
        .head = new_linear(TOKENS, HIDDEN, bits), .positions = new_matrix(LENGTH + 2, HIDDEN, 0), .first_position = 2,
        .embedding_norm = new_norm(HIDDEN), .final_norm = new_norm(HIDDEN), .blocks = layers, .layers = LAYERS,
        .queries = starts, .keys = starts + heads, .values = starts + heads + kv_heads, .slopes = new_floats(heads),
        .frequencies = new_floats(size / 2), .pairs = size / 2, .neighbours = size % 2, .rotary_gain = 1,
        .hidden = HIDDEN, .heads = heads, .kv_heads = kv_heads, .head_size = size, .tokens = TOKENS, .leads = 1,
        .page_size = LAYERS * 2 * kv_heads * PAGE * size + TILE, .widest = max64(outputs, 2 * WIDTH),
        .largest_rank = RANK, .padded = 70, .embedding_scale = 2,
        .most_experts = EXPERTS, .most_chosen = CHOSEN, .widest_expert = 2 * EXPERT_WIDTH,
    };
}

// Takes `copies` equal sequences from `start` to `stop`, and returns the logits of each one's last `wanted` tokens.
static float *decode(struct step *step, char **caches, int copies, int64_t start, int64_t stop, int64_t wanted) {
    const int64_t count = stop - start;
    int64_t *tokens = poisoned(copies * count * sizeof *tokens);
    for (int64_t i = 0; i < copies * count; i++)
        tokens[i] = (start + i % count) * 7 % (TOKENS + 1); // one is another rank's
    struct run *runs = poisoned(copies * sizeof *runs);
    for (int i = 0; i < copies; i++) runs[i] = (struct run){caches[i], start, count, wanted};
    step->runs = runs, step->run_count = copies, step->tokens = tokens, step->stage = 0;
    step->logits = poisoned(copies * wanted * TOKENS * sizeof(float));
    do sw_decode(step);
    while (step->unsummed);
    REQUIRE(!step->overflowed, "overflowed");
    return step->logits;
}

static void check(const struct network *network, int half, int threads) {
    char *caches[PARTED_ROWS];
    const int64_t wide = half && network->kv_heads == 1, of_layer = 2 * network->kv_heads * PAGE * network->head_size;
    const int64_t bytes = LENGTH / PAGE * (network->page_size + wide * of_layer) * (half ? 2 : 4);
    for (int i = 0; i < PARTED_ROWS; i++) caches[i] = poisoned(bytes);
    struct step step = {network, .half = half, .threads = threads, .wide_layers = wide};
    step.workspace = poisoned(sw_decoder_floats(network, threads) * sizeof(float));
    decode(&step, caches, 1, 0, CHUNK, 0);
    const float *expected = decode(&step, caches, 1, CHUNK, LENGTH, CHUNK);
    for (int i = 0; i < CHUNK * TOKENS; i++) REQUIRE(isfinite(expected[i]), "logit %d is not finite", i);
    for (int i = 1; i < PARTED_ROWS; i++) memcpy(caches[i], caches[0], bytes);
    static const int steps[][4] = {
        {1, CHUNK, CHUNK + 1, 1},      {1, LENGTH - 1, LENGTH, 1},           {3, CHUNK - 20, CHUNK + 5, 2},
        {2, CHUNK + 40, CHUNK + 41, 0}, {PARTED_ROWS, LENGTH - 1, LENGTH, 1},
    };
    for (unsigned i = 0; i < sizeof steps / sizeof *steps; i++) {
        const int copies = steps[i][0], stop = steps[i][2], wanted = steps[i][3];
        step.is_split = i % 2;
        const float *logits = decode(&step, caches, copies, steps[i][1], stop, wanted);
        const float *same = expected + (stop - wanted - CHUNK) * TOKENS;
        for (int copy = 0; copy < copies; copy++)
            REQUIRE(!memcmp(logits + copy * wanted * TOKENS, same, 4 * wanted * TOKENS),
                    "step %u differs, with heads of %d", i, (int)network->head_size);
    }
}

int main(void) {
    static const int shapes[][5] = {{3, 1, 5, 0, 8}, {2, 2, 34, 130, 4}, {MOST_HEADS, 1, 1, 3, 0}, {4, 1, 2, 1, 3}};
    sw_borrow_threads(run_on_pthreads);
    for (int set = USE_PORTABLE; set <= USE_AVX2 && use_instructions(set); set++)
        for (unsigned i = 0; i < sizeof shapes / sizeof *shapes; i++) {
            const int *shape = shapes[i];
            const struct network network = new_network(shape[0], shape[1], shape[2], shape[3], shape[4]);
            check(&network, (i + set) % 2, 3);
            while (block_count) free(blocks[--block_count]);
        }
    return 0;
}
