// Collectives between the processes of one host, through a small shared segment that stays in the cache.
//
// Data moves in rounds. In a round each rank fills its mailbox, publishes the round's number, waits until every peer
// has published it too, and reads the peers' mailboxes. A rank has two mailboxes and alternates between them: it can
// only start round n + 2 after every peer has published n + 1, which a peer does after it has read all of round n.
//
// No call blocks for long. It returns DONE, or the rank that it still waits for; the caller then checks that the peer
// lives and that time is left, and repeats the same call, which goes on where it stopped.
#ifdef __linux__
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "halves.h"

enum { DONE = -1, SPINS = 200, YIELD_NANOSECONDS = 2000000, SLEEP_NANOSECONDS = 100000000 };

struct signal {
    _Alignas(128) _Atomic uint32_t round;
    _Atomic uint32_t sleepers;
};

// A rank's private view of the segment, which holds MAX_RANKS signals and then the mailboxes.
struct channel {
    char *segment;
    int64_t mailbox_bytes;
    int64_t progress; // how much of the interrupted call is finished
    int32_t rank, size;
    uint32_t round;
    int32_t published;
};

int64_t sw_channel_bytes(int size, int64_t mailbox_bytes) {
    return MAX_RANKS * sizeof(struct signal) + 2 * size * mailbox_bytes;
}

static struct signal *signal_of(const struct channel *channel, int rank) {
    return (struct signal *)channel->segment + rank;
}

static char *mailbox(const struct channel *channel, int rank) {
    return channel->segment + MAX_RANKS * sizeof(struct signal) +
           (2 * rank + (channel->round & 1)) * channel->mailbox_bytes;
}

static void publish(struct channel *channel) {
    struct signal *own = signal_of(channel, channel->rank);
    own->round = channel->round;
    if (own->sleepers) syscall(SYS_futex, &own->round, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    channel->published = 1;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Spins, then gives way to whatever else wants this core, then sleeps.
static int has_arrived(struct signal *peer, uint32_t round) {
    const uint32_t behind = round - 1;
    for (int spin = 0; spin < SPINS; spin++) {
        if (peer->round != behind) return 1;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    for (int64_t deadline = nanoseconds() + YIELD_NANOSECONDS; nanoseconds() < deadline; sched_yield())
        if (peer->round != behind) return 1;
    struct timespec patience = {0, SLEEP_NANOSECONDS};
    peer->sleepers++;
    syscall(SYS_futex, &peer->round, FUTEX_WAIT, behind, &patience, NULL, 0);
    peer->sleepers--;
    return peer->round != behind;
}

static int await_peers(struct channel *channel) {
    for (int peer = 0; peer < channel->size; peer++)
        if (!has_arrived(signal_of(channel, peer), channel->round)) return peer;
    channel->published = 0;
    return DONE;
}

// How much of a rank's part of `total` falls into this round. Every part but the last ones is `chunk` long.
static int64_t round_length(const struct channel *channel, int rank, int64_t total, int64_t chunk, int64_t stride) {
    int64_t left = min64(chunk, total - rank * chunk) - channel->progress;
    return left > 0 ? min64(left, stride) : 0;
}

// Sizes are in bytes. `shard` may be this rank's own part of `whole`.
int sw_all_gather(struct channel *channel, const char *shard, char *whole, int64_t total, int64_t chunk) {
    const int64_t stride = channel->mailbox_bytes;
    for (; channel->progress < chunk; channel->progress += stride) {
        if (!channel->published) {
            int64_t length = round_length(channel, channel->rank, total, chunk, stride);
            channel->round++;
            if (length) {
                char *own = whole + channel->rank * chunk;
                sw_loops->copy(mailbox(channel, channel->rank), shard == own ? NULL : own + channel->progress,
                               shard + channel->progress, length);
            }
            publish(channel);
        }
        int late = await_peers(channel);
        if (late != DONE) return late;
        for (int peer = 0; peer < channel->size; peer++) {
            int64_t length = round_length(channel, peer, total, chunk, stride);
            if (length && peer != channel->rank)
                sw_loops->copy(whole + peer * chunk + channel->progress, NULL, mailbox(channel, peer), length);
        }
    }
    channel->progress = 0;
    return DONE;
}

// Sizes are in elements. A null `whole` counts as zeros. Terms are added in rank order.
int sw_reduce_scatter(struct channel *channel, const char *whole, char *shard, int64_t total, int64_t chunk, int dtype,
                      double scale, int accumulate) {
    const int64_t width = dtype_size(dtype), shard_width = dtype == F64 ? 8 : 4;
    const int64_t compartment = channel->mailbox_bytes / channel->size / 64 * 64, stride = compartment / width;
    const int rank = channel->rank;
    for (; channel->progress < chunk; channel->progress += stride) {
        if (!channel->published) {
            channel->round++;
            for (int peer = 0; peer < channel->size; peer++) {
                char *target = mailbox(channel, rank) + peer * compartment;
                int64_t bytes = round_length(channel, peer, total, chunk, stride) * width;
                if (!whole)
                    memset(target, 0, bytes);
                else if (bytes && peer != rank)
                    sw_loops->copy(target, NULL, whole + (peer * chunk + channel->progress) * width, bytes);
            }
            publish(channel);
        }
        int late = await_peers(channel);
        if (late != DONE) return late;
        int64_t length = round_length(channel, rank, total, chunk, stride);
        if (!length) continue;
        const void *terms[MAX_RANKS];
        for (int peer = 0; peer < channel->size; peer++) terms[peer] = mailbox(channel, peer) + rank * compartment;
        if (whole) terms[rank] = whole + (rank * chunk + channel->progress) * width;
        sw_loops->sum(terms, channel->size, dtype, shard + channel->progress * shard_width, length, scale, accumulate);
    }
    channel->progress = 0;
    return DONE;
}

// Lengths are in bytes, one for each rank. Only its two ends know a message's length, so a mailbox starts with whether
// its rank has more to send after this round.
int sw_all_to_all(struct channel *channel, const char *sent, const int64_t *sent_lengths, char *received,
                  const int64_t *received_lengths) {
    enum { HEADER = 64 };
    const int64_t stride = (channel->mailbox_bytes - HEADER) / channel->size / 64 * 64;
    const int rank = channel->rank;
    for (int more = 1; more; channel->progress += stride) {
        if (!channel->published) {
            channel->round++;
            char *own = mailbox(channel, rank);
            const char *message = sent;
            own[0] = 0;
            for (int peer = 0; peer < channel->size; message += sent_lengths[peer++]) {
                const int64_t left = sent_lengths[peer] - channel->progress;
                if (left <= 0) continue;
                sw_loops->copy(own + HEADER + peer * stride, NULL, message + channel->progress, min64(left, stride));
                own[0] |= left > stride;
            }
            publish(channel);
        }
        int late = await_peers(channel);
        if (late != DONE) return late;
        char *message = received;
        more = 0;
        for (int peer = 0; peer < channel->size; message += received_lengths[peer++]) {
            const char *theirs = mailbox(channel, peer);
            const int64_t length = min64(received_lengths[peer] - channel->progress, stride);
            if (length > 0) sw_loops->copy(message + channel->progress, NULL, theirs + HEADER + rank * stride, length);
            more |= theirs[0];
        }
    }
    channel->progress = 0;
    return DONE;
}

// Adds up the ranks' mailboxes in rank order, so that every rank gets the same bits. 16-bit sums are rounded once.
static void sum_mailboxes(const struct channel *channel, char *out, int64_t count, int dtype) {
    enum { TILE = 1024 };
    const int64_t width = dtype_size(dtype);
    for (int64_t start = 0; start < count; start += TILE) {
        const int64_t length = min64(TILE, count - start);
        const void *terms[MAX_RANKS];
        for (int peer = 0; peer < channel->size; peer++) terms[peer] = mailbox(channel, peer) + start * width;
        float wide[TILE];
        uint16_t *narrow = (uint16_t *)(out + start * width);
        sw_loops->sum(terms, channel->size, dtype, width == 2 ? (void *)wide : (void *)narrow, length, 1, 0);
        if (dtype == BF16)
            for (int64_t i = 0; i < length; i++) narrow[i] = to_bf16(wide[i]);
        if (dtype == F16)
            for (int64_t i = 0; i < length; i++) narrow[i] = to_f16(wide[i]);
    }
}

// Sums `total` elements in place. Every rank reads all of every other's, which suits two ranks or few values.
int sw_all_reduce(struct channel *channel, char *values, int64_t total, int dtype) {
    const int64_t width = dtype_size(dtype), stride = channel->mailbox_bytes / width;
    for (; channel->progress < total; channel->progress += stride) {
        const int64_t length = min64(stride, total - channel->progress);
        char *block = values + channel->progress * width;
        if (!channel->published) {
            channel->round++;
            sw_loops->copy(mailbox(channel, channel->rank), NULL, block, length * width);
            publish(channel);
        }
        int late = await_peers(channel);
        if (late != DONE) return late;
        sum_mailboxes(channel, block, length, dtype);
    }
    channel->progress = 0;
    return DONE;
}
#endif
