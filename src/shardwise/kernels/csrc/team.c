// Each thread has a share of a phase's items, which keeps its memory accesses in sequence. When that is used up it
// takes from the others' shares, so it does not matter how many helpers are running.
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_THREADS = 256, RUNS = 3, SPINS = 1000, YIELDS = 2000 };

struct share {
    _Alignas(128) _Atomic uint64_t items; // the next item in the low half, the end in the high half
    // Read only by a thread that has taken an item: until that is finished, the leader cannot begin another phase.
    void (*work)(void *, int64_t, int64_t, int);
    void *context;
};

struct team {
    int size;
    pthread_t leader;
    void (*lead)(struct team *, void *);
    void *context;
    _Atomic int helpers, dismissed;
    _Alignas(128) _Atomic int64_t finished; // items that helpers have done, over all phases
    _Alignas(128) int64_t issued;           // all items, less those that the leader has done
    struct share shares[MAX_THREADS];
};

// GOMP_parallel of the runtime that torch has loaded. Borrowing it avoids a second pool that fights the first.
static void (*run_on_threads)(void (*)(void *), void *, unsigned threads, unsigned flags);

void sw_borrow_threads(void *gomp_parallel) { run_on_threads = gomp_parallel; }

static void back_off(int *waited) {
    if (*waited >= SPINS + YIELDS) {
        nanosleep(&(struct timespec){0, 50000}, NULL);
    } else if (++*waited > SPINS) {
        sched_yield();
    } else {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
}

static int any_left(uint64_t items) { return (uint32_t)items < items >> 32; }

static void work_through_shares(struct team *team, int thread) {
    for (int turn = 0; turn < team->size; turn++) {
        struct share *share = &team->shares[(thread + turn) % team->size];
        int64_t finished = 0;
        for (uint64_t items = share->items; any_left(items);) {
            // Long runs first, because taking one stalls the core, and short ones last, so that all finish together.
            int64_t first = (uint32_t)items, count = divide_up((items >> 32) - first, RUNS);
            if (!atomic_compare_exchange_weak(&share->items, &items, items + count)) continue;
            share->work(share->context, first, first + count, thread);
            finished += count;
            items = share->items;
        }
        if (!thread)
            team->issued -= finished;
        else if (finished)
            team->finished += finished;
    }
}

static void join(void *data) {
    struct team *team = data;
    if (pthread_equal(pthread_self(), team->leader)) {
        team->lead(team, team->context);
        team->dismissed = 1;
        return;
    }
    int thread = ++team->helpers;
    for (int waited = 0; thread < team->size && !team->dismissed;) {
        if (any_left(team->shares[thread].items)) {
            work_through_shares(team, thread);
            waited = 0;
        } else {
            back_off(&waited);
        }
    }
}

void sw_with_team(int threads, void (*lead)(struct team *, void *), void *context) {
    if (!run_on_threads || threads < 2) {
        lead(NULL, context);
        return;
    }
    struct team team;
    team.size = min64(threads, MAX_THREADS);
    team.leader = pthread_self();
    team.lead = lead;
    team.context = context;
    team.issued = 0;
    atomic_init(&team.helpers, 0);
    atomic_init(&team.dismissed, 0);
    atomic_init(&team.finished, 0);
    for (int thread = 0; thread < team.size; thread++) atomic_init(&team.shares[thread].items, 0);
    run_on_threads(join, &team, threads, 0); // with another count than torch's, the runtime would end and start threads
}

int sw_team_size(const struct team *team) { return team ? team->size : 1; }

void sw_spread_runs(struct team *team, int64_t count, void (*work)(void *, int64_t, int64_t, int), void *context) {
    if (!team || count < 2) {
        if (count > 0) work(context, 0, count, 0);
        return;
    }
    int64_t sharers = min64(team->size, count);
    for (int64_t thread = sharers - 1; thread >= 0; thread--) {
        struct share *share = &team->shares[thread];
        uint64_t start = count * thread / sharers, end = count * (thread + 1) / sharers;
        share->work = work;
        share->context = context;
        atomic_store_explicit(&share->items, end << 32 | start, memory_order_release);
    }
    team->issued += count;
    work_through_shares(team, 0);
    for (int waited = 0; team->finished != team->issued;) back_off(&waited);
}

struct loop {
    int64_t count;
    void (*work)(void *, int64_t, int);
    void *context;
};

static void run_items(void *data, int64_t first, int64_t end, int thread) {
    const struct loop *loop = data;
    for (int64_t item = first; item < end; item++) loop->work(loop->context, item, thread);
}

void sw_spread(struct team *team, int64_t count, void (*work)(void *, int64_t, int), void *context) {
    sw_spread_runs(team, count, run_items, &(struct loop){count, work, context});
}

static void lead_loop(struct team *team, void *loop) {
    sw_spread_runs(team, ((const struct loop *)loop)->count, run_items, loop);
}

void sw_spread_once(int threads, int64_t count, void (*work)(void *, int64_t, int), void *context) {
    sw_with_team(count > 1 ? threads : 1, lead_loop, &(struct loop){count, work, context});
}
