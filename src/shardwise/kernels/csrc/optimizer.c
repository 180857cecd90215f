// The optimizer's passes over a shard, spread over torch's own OpenMP threads.
#include "team.h"

enum { MAX_BLOCKS = 256, MIN_BLOCK = 1 << 16 };

struct job {
    void (*run_block)(void *task, int64_t block, int64_t start, int64_t count);
    void *task;
    int64_t count, block_size;
};

static void take_block(void *data, int64_t block, int thread) {
    (void)thread;
    const struct job *job = data;
    int64_t start = block * job->block_size;
    job->run_block(job->task, block, start, min64(job->block_size, job->count - start));
}

// The blocks depend on `count` alone, so results do not depend on the number of threads.
static void run_blocks(void (*run_block)(void *, int64_t, int64_t, int64_t), void *task, int64_t count, int threads) {
    struct job job = {run_block, task, count, (count / MAX_BLOCKS / MIN_BLOCK + 1) * MIN_BLOCK};
    sw_spread_once(threads, divide_up(count, job.block_size), take_block, &job);
}

struct adam_task {
    const struct adam *settings;
    float *weight, *grad, *mean, *variance;
    uint16_t *working;
    int working_dtype;
};

static void adam_block(void *data, int64_t block, int64_t start, int64_t count) {
    (void)block;
    const struct adam_task *task = data;
    sw_loops->adam(task->settings, task->weight + start, task->grad + start, task->mean + start,
                   task->variance + start, task->working ? task->working + start : NULL, task->working_dtype, count);
}

// With `working_dtype` BF16 or F16, the new weights are also written to `working` in that format.
void sw_adam(const struct adam *settings, float *weight, float *grad, float *mean, float *variance,
             uint16_t *working, int working_dtype, int64_t count, int threads) {
    struct adam_task task = {settings, weight, grad, mean, variance, working, working_dtype};
    run_blocks(adam_block, &task, count, threads);
}

struct packed_adam_task {
    struct adam_task plain; // with no moments
    struct moments packed;
};

// The moments are unpacked a tile at a time, which stays in the first-level cache.
static void packed_adam_block(void *data, int64_t block, int64_t start, int64_t count) {
    (void)block;
    const struct packed_adam_task *task = data;
    const struct adam_task *plain = &task->plain;
    enum { TILE = 8 * MOMENT_BLOCK };
    float mean[TILE], variance[TILE];
    for (int64_t at = start; at < start + count; at += TILE) {
        const int64_t size = min64(TILE, start + count - at);
        sw_loops->unpack(&task->packed, at, size, mean, variance);
        sw_loops->adam(plain->settings, plain->weight + at, plain->grad + at, mean, variance,
                       plain->working ? plain->working + at : NULL, plain->working_dtype, size);
        sw_loops->pack(&task->packed, at, size, mean, variance);
    }
}

// `count` is a multiple of MOMENT_BLOCK.
void sw_packed_adam(const struct adam *settings, float *weight, float *grad, int8_t *mean, float *mean_scales,
                    uint8_t *variance, float *variance_scales, uint16_t *working, const float *dither,
                    int working_dtype, int64_t count, int threads) {
    struct packed_adam_task task = {{settings, weight, grad, NULL, NULL, working, working_dtype},
                                    {mean, mean_scales, variance, variance_scales, dither}};
    run_blocks(packed_adam_block, &task, count, threads);
}

struct squares_task {
    const float *values;
    double sums[MAX_BLOCKS];
};

static void squares_block(void *data, int64_t block, int64_t start, int64_t count) {
    struct squares_task *task = data;
    task->sums[block] = sw_loops->sum_squares(task->values + start, count);
}

double sw_sum_squares(const float *values, int64_t count, int threads) {
    struct squares_task task = {values, {0}};
    run_blocks(squares_block, &task, count, threads);
    double total = 0;
    for (int block = 0; block < MAX_BLOCKS; block++) total += task.sums[block];
    return total;
}

void sw_sum(const void *const *terms, int term_count, int dtype, void *out, int64_t count, double scale,
            int accumulate) {
    sw_loops->sum(terms, term_count, dtype, out, count, scale, accumulate);
}

void sw_adopt_edits(float *master, const uint16_t *edited, int dtype, int64_t count) {
    sw_loops->adopt_edits(master, edited, dtype, count);
}
