#include "daemon/runner/checkpoint/ring.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

enum { LEAST_SLOTS = 8, MOST_TAKEN = 16, TICKS_PER_SECOND = 10 };

static char *map_huge_pages(uint64_t size) {
    char *start =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    const uint64_t before = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
    if (before)
        munmap(start, before);
    munmap(start + before + size, HUGE_PAGE - before);
    madvise(start + before, size, MADV_HUGEPAGE);
    return start + before;
}

/* Without the memory, it stays as it is. */
static void grow(struct ring *ring, uint64_t slots) {
    bool *full = realloc(ring->full, slots * sizeof *full);
    if (!full)
        return;
    ring->full = full;
    char *memory = map_huge_pages(slots * BLOCK_SIZE);
    if (!memory)
        return;
    if (ring->memory)
        munmap(ring->memory, ring->slots * BLOCK_SIZE);
    ring->memory = memory;
    ring->slots = slots;
}

gradd_code ring_open(struct ring *ring, const struct image *image, struct job_control *control,
                     gradd_error *error) {
    const uint64_t wanted = min_u64(control->checkpoint_buffer_bytes / BLOCK_SIZE,
                                    image_blocks_through(image, STATE_FILE));
    if (ring->slots < wanted && wanted > LEAST_SLOTS)
        grow(ring, wanted);
    if (!ring->slots)
        grow(ring, LEAST_SLOTS);
    if (!ring->slots)
        return FAIL_NO_MEMORY(error);
    memset(ring->full, 0, ring->slots * sizeof *ring->full);
    ring->image = image;
    ring->control = control;
    ring->claimed = ring->captured = ring->written = 0;
    ring->failure.code = GRADD_OK;
    ring->open = true;
    return GRADD_OK;
}

bool ring_shrink(struct ring *ring) {
    if (ring_is_open(ring))
        return false;
    if (ring->memory)
        munmap(ring->memory, ring->slots * BLOCK_SIZE);
    ring->memory = NULL;
    ring->slots = 0;
    return true;
}

bool ring_is_open(struct ring *ring) {
    pthread_mutex_lock(&ring->lock);
    const bool open = ring->open;
    pthread_mutex_unlock(&ring->lock);
    return open;
}

static void fail_locked(struct ring *ring, const gradd_error *failure) {
    if (ring->failure.code == GRADD_OK)
        ring->failure = *failure;
    pthread_cond_broadcast(&ring->filled);
    pthread_cond_broadcast(&ring->emptied);
}

gradd_code ring_fail(struct ring *ring, const gradd_error *failure, gradd_error *first) {
    pthread_mutex_lock(&ring->lock);
    if (failure)
        fail_locked(ring, failure);
    *first = ring->failure;
    pthread_mutex_unlock(&ring->lock);
    return first->code;
}

/* Time is counted in ticks, so that a runner that was itself suspended blames no disk. */
struct patience {
    uint64_t signs, ticks;
};

/* Returns false if the writer is stuck. */
static bool await_writer(struct ring *ring, struct patience *patience) {
    enum { BILLION = 1000000000 };
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_nsec += BILLION / TICKS_PER_SECOND;
    until.tv_sec += until.tv_nsec / BILLION;
    until.tv_nsec %= BILLION;
    if (pthread_cond_clockwait(&ring->emptied, &ring->lock, CLOCK_MONOTONIC, &until) == ETIMEDOUT)
        patience->ticks++;
    if (patience->signs != ring->signs)
        *patience = (struct patience){ring->signs, 0};
    atomic_fetch_add(&ring->control->heartbeat, 1);
    const double limit = ring->control->runner_timeout / 2;
    if ((double)patience->ticks < limit * TICKS_PER_SECOND)
        return true;
    gradd_error failure;
    error_set(&failure, GRADD_UNAVAILABLE,
              "the disk has made no progress for %g s; check it, or raise runner_timeout", limit);
    fail_locked(ring, &failure);
    return false;
}

static void capture_next(struct ring *ring) {
    const uint64_t block = ring->claimed++;
    const uint64_t slot = block % ring->slots;
    gradd_error failure;
    ring->copying++;
    pthread_mutex_unlock(&ring->lock);
    const gradd_code code =
        image_copy_block(ring->image, block, ring->memory + slot * BLOCK_SIZE, &failure);
    pthread_mutex_lock(&ring->lock);
    ring->copying--;
    if (code != GRADD_OK)
        fail_locked(ring, &failure);
    ring->full[slot] = true;
    while (ring->captured < ring->claimed && ring->full[ring->captured % ring->slots])
        ring->captured++;
    pthread_cond_broadcast(&ring->filled);
}

void ring_capture(struct ring *ring, uint64_t end, bool urgent) {
    pthread_mutex_lock(&ring->lock);
    struct patience patience = {ring->signs, 0};
    while (ring->failure.code == GRADD_OK && ring->claimed < end) {
        if (ring->claimed - ring->written < ring->slots)
            capture_next(ring);
        else if (urgent)
            await_writer(ring, &patience);
        else
            pthread_cond_wait(&ring->emptied, &ring->lock);
        if (urgent)
            atomic_fetch_add(&ring->control->heartbeat, 1);
    }
    while (ring->copying && ring->captured < end)
        pthread_cond_wait(&ring->filled, &ring->lock);
    pthread_mutex_unlock(&ring->lock);
}

bool ring_await_close(struct ring *ring) {
    pthread_mutex_lock(&ring->lock);
    struct patience patience = {ring->signs, 0};
    while (ring->open && await_writer(ring, &patience)) {
    }
    const bool closed = !ring->open;
    pthread_mutex_unlock(&ring->lock);
    return closed;
}

const char *ring_take(struct ring *ring, uint64_t end, uint64_t *blocks) {
    pthread_mutex_lock(&ring->lock);
    while (ring->failure.code == GRADD_OK && ring->captured == ring->written)
        pthread_cond_wait(&ring->filled, &ring->lock);
    const uint64_t slot = ring->written % ring->slots;
    /* At most half, so that the other half fills meanwhile. */
    const uint64_t most = min_u64(min_u64(MOST_TAKEN, ring->slots / 2), ring->slots - slot);
    *blocks = min_u64(min_u64(ring->captured, end) - ring->written, most);
    const char *data = ring->failure.code == GRADD_OK ? ring->memory + slot * BLOCK_SIZE : NULL;
    pthread_mutex_unlock(&ring->lock);
    return data;
}

void ring_advance(struct ring *ring, uint64_t blocks) {
    pthread_mutex_lock(&ring->lock);
    for (uint64_t i = 0; i < blocks; i++)
        ring->full[ring->written++ % ring->slots] = false;
    ring->signs++;
    pthread_cond_broadcast(&ring->emptied);
    pthread_mutex_unlock(&ring->lock);
}

void ring_close(struct ring *ring) {
    pthread_mutex_lock(&ring->lock);
    ring->open = false;
    pthread_cond_broadcast(&ring->emptied);
    pthread_mutex_unlock(&ring->lock);
}
