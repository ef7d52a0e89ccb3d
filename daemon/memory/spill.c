#include "daemon/memory/spill.h"

enum { MOST_PAGES_A_MOVE = 256, LEAST_WORTHWHILE = 8 };

uint64_t spill_cost(const struct spill_inputs *inputs, const struct spill *spill) {
    const uint64_t gone = spill_pages(spill) + (spill->shelved ? inputs->gradient_pages : 0);
    return excess(inputs->bytes + spill->frames * PAGE_BYTES, gone * PAGE_BYTES);
}

/* Adds pages to the best disks, up to this many in all, as far as they have room. */
static struct spill fill(const struct spill_inputs *inputs, struct spill spill, uint64_t pages) {
    for (unsigned i = 0; i < MAX_DISKS; i++) {
        const unsigned disk = inputs->order[i];
        spill.pages[disk] += min_u64(excess(pages, spill_pages(&spill)),
                                     excess(inputs->disk_room[disk], spill.pages[disk]));
    }
    spill.frames = min_u64(spill.frames, spill_pages(&spill));
    return spill;
}

/* The pages that bring a job with these frames down to `cost`. */
static uint64_t pages_for(const struct spill_inputs *inputs, struct spill spill, uint64_t cost) {
    const struct spill bare = {.frames = spill.frames, .shelved = spill.shelved};
    return divide_up(excess(spill_cost(inputs, &bare), cost), PAGE_BYTES);
}

struct spill spill_for_training(const struct spill_inputs *inputs, bool adding) {
    struct spill spill = adding ? inputs->now : (struct spill){0};
    if (!inputs->all_out && inputs->bytes + inputs->tight <= inputs->room && !spill_pages(&spill))
        return spill;
    spill.frames = frames_for(inputs->room / PAGE_BYTES, inputs->state_pages, inputs->all_out);
    const uint64_t pages = pages_for(inputs, spill, inputs->all_out ? 0 : inputs->comfortable_room);
    spill = fill(inputs, spill, min_u64(pages, inputs->state_pages));
    const uint64_t over = divide_up(excess(spill_cost(inputs, &spill), inputs->room), PAGE_BYTES);
    spill.frames = max_u64(min_u64(LEAST_FRAMES, spill.frames), excess(spill.frames, over));
    /* A few pages on disk save no more than their frames take. */
    const bool pointless = !inputs->all_out && spill_cost(inputs, &spill) >= inputs->bytes;
    return pointless && !(adding && spill_pages(&inputs->now)) ? (struct spill){0} : spill;
}

struct spill spill_to_free(const struct spill_inputs *inputs, uint64_t bytes, bool may_shelve) {
    const uint64_t before = spill_cost(inputs, &inputs->now);
    const uint64_t cost = excess(before, bytes);
    struct spill spill = inputs->now;
    if (!spill.shelved) {
        spill.frames = LEAST_FRAMES;
        spill = fill(inputs, spill, min_u64(pages_for(inputs, spill, cost), inputs->state_pages));
    }
    if (may_shelve && spill_cost(inputs, &spill) > cost) {
        spill.shelved = true;
        spill.frames = SHELVED_FRAMES;
        spill = fill(
            inputs, spill,
            min_u64(pages_for(inputs, spill, cost), inputs->state_pages + inputs->weight_pages));
    }
    return spill_cost(inputs, &spill) < before ? spill : inputs->now;
}

static uint64_t distance(uint64_t a, uint64_t b) { return excess(a, b) + excess(b, a); }

bool spill_is_worthwhile(const struct spill *now, const struct spill *goal) {
    uint64_t moves = 0;
    for (unsigned disk = 0; disk < MAX_DISKS; disk++)
        moves += distance(now->pages[disk], goal->pages[disk]);
    return (moves && !spill_pages(goal)) || goal->frames >= 2 * max_u64(now->frames, 1) ||
           moves >= max_u64(LEAST_WORTHWHILE, spill_pages(now) / 32);
}

struct spill spill_next(const struct spill *now, const struct spill *goal) {
    struct spill next = *goal;
    uint64_t in = MOST_PAGES_A_MOVE;
    uint64_t out = MOST_PAGES_A_MOVE;
    for (unsigned disk = 0; disk < MAX_DISKS; disk++) {
        const uint64_t more = min_u64(out, excess(goal->pages[disk], now->pages[disk]));
        const uint64_t fewer = min_u64(in, excess(now->pages[disk], goal->pages[disk]));
        next.pages[disk] = now->pages[disk] + more - fewer;
        out -= more;
        in -= fewer;
    }
    /* Half way there, what is left on disk still needs its frames. */
    if (!next.shelved && next.frames < LEAST_FRAMES)
        next.frames = LEAST_FRAMES;
    next.frames = min_u64(next.frames, spill_pages(&next));
    return next;
}
