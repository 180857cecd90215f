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
