// Each item of each phase runs once, and sees what the last phase wrote, however many of the helpers turn up.
#include <sched.h>
#include <stdatomic.h>

#include "driver.h"
#include "team.h"

enum { MOST_ITEMS = 100, MOST_THREADS = 8 };

struct tally {
    int threads, phase, done[MOST_ITEMS];
    _Atomic int busy[MOST_THREADS], met;
};

static void count_item(void *context, int64_t item, int thread) {
    struct tally *tally = context;
    REQUIRE(thread < tally->threads && !tally->busy[thread]++, "thread %d is in use", thread);
    if (tally->phase % 100 == 0 && item == 0) sched_yield();
    tally->done[item]++;
    tally->busy[thread]--;
}

static void count_phases(struct team *team, void *context) {
    struct tally *tally = context;
    for (tally->phase = 0; tally->phase < 2000; tally->phase++) {
        int count = random_bits() % (tally->phase % 2 ? MOST_ITEMS : 4);
        memset(tally->done, 0, sizeof tally->done);
        sw_spread(team, count, count_item, tally);
        for (int i = 0; i < MOST_ITEMS; i++) REQUIRE(tally->done[i] == (i < count), "item %d of %d", i, count);
    }
}

// Returns only if two items run at the same time.
static void meet(void *context, int64_t item, int thread) {
    (void)item, (void)thread;
    struct tally *tally = context;
    for (tally->met++; tally->met < 2;) sched_yield();
}

static void run_without_helpers(void (*body)(void *), void *data, unsigned count, unsigned flags) {
    (void)count, (void)flags;
    body(data);
}

int main(void) {
    sw_borrow_threads(run_without_helpers);
    sw_with_team(4, count_phases, &(struct tally){.threads = 1});
    sw_borrow_threads(run_on_pthreads);
    for (int threads = 1; threads <= MOST_THREADS; threads *= 2)
        sw_with_team(threads, count_phases, &(struct tally){.threads = threads});
    sw_spread_once(2, 2, meet, &(struct tally){0});
    return 0;
}
