#include "daemon/runner/team/standings.h"

#include <inttypes.h>
#include <string.h>

struct standing standing_of(const struct job_control *control, struct wish wish) {
    const struct team_record *record = &control->team;
    struct standing own;
    memset(&own, 0, sizeof own); /* its padding is sent too */
    own.progress = control->progress;
    if (!own.progress.history) /* a checkpoint is the rank's own, as far as anyone knows */
        own.progress.author = record->place.rank;
    own.holding = team_holding(record);
    own.fetched = record->fetched;
    own.room = wish.room.size;
    own.want = wish.want;
    own.rank = record->place.rank;
    own.late = record->place.late;
    own.is_guest = record->guest.is_one;
    own.has_tensors = control->description.extent_count > 0;
    return own;
}

const struct standing *standings_newest(const struct standings *all) {
    const struct standing *newest = NULL;
    for (const struct standing *each = all->of; each < all->of + all->count; each++) {
        const struct progress *own = &each->progress;
        if (own->resumable && (!newest || own->completed_steps > newest->progress.completed_steps ||
                               (own->completed_steps == newest->progress.completed_steps &&
                                !newest->progress.history)))
            newest = each;
    }
    return newest;
}

bool standings_is_level(const struct standings *all, uint32_t member) {
    const struct progress *own = &all->of[member].progress;
    return own->resumable &&
           own->completed_steps == standings_newest(all)->progress.completed_steps;
}

/* A job that has loaded a checkpoint and taken no step since has no history, and may be of any. */
static bool are_strangers(const struct progress *a, const struct progress *b) {
    return a->history && b->history &&
           (a->completed_steps == b->completed_steps ? a->history != b->history : a->run != b->run);
}

gradd_code standings_check(const struct standings *all, gradd_error *error) {
    const struct standing *newest = standings_newest(all);
    for (const struct standing *other = all->of; other < all->of + all->count; other++) {
        if (!other->progress.resumable)
            continue;
        const struct standing *first = other < newest ? other : newest;
        const struct standing *second = other < newest ? newest : other;
        const bool strangers = are_strangers(&first->progress, &second->progress);
        const bool apart = !all->replicas && first->progress.history && second->progress.history &&
                           first->progress.completed_steps != second->progress.completed_steps;
        if (strangers || apart)
            return FAIL(error, GRADD_FAILED_PRECONDITION,
                        "rank %u has step %" PRIu64 " of its job, but rank %u has step %" PRIu64
                        "%s; %sstart all ranks with resume=\"never\", and restore a checkpoint",
                        first->rank, first->progress.completed_steps, second->rank,
                        second->progress.completed_steps, strangers ? " of another run" : "",
                        all->replicas ? "remove the unwanted job with `gradctl rm`, or " : "");
    }
    return GRADD_OK;
}

static bool can_donate(const struct standings *all, uint32_t member) {
    return !all->of[member].is_guest && standings_is_level(all, member);
}

uint32_t standings_donor(const struct standings *all, uint32_t member) {
    const uint32_t rank = all->of[member].rank;
    const bool level = standings_is_level(all, member);
    if (!all->replicas || all->of[member].is_guest ||
        (level && all->of[member].progress.author == rank))
        return member;
    for (uint32_t other = 0; other < all->count; other++)
        if (all->of[other].progress.author == rank && can_donate(all, other))
            return other;
    for (uint32_t other = 0; other < all->count && !level; other++)
        if (can_donate(all, other))
            return other;
    return member;
}

static bool level_members_hold_all(const struct standings *all) {
    for (uint32_t reached = 0, before = UINT32_MAX; reached != before;) {
        before = reached;
        for (uint32_t i = 0; i < all->count; i++)
            if (all->of[i].holding.begin <= reached && standings_is_level(all, i))
                reached = max_u64(reached, all->of[i].holding.end);
        if (reached >= WHOLE_HOLDING)
            return true;
    }
    return false;
}

static gradd_situation situation_of(const struct standings *all) {
    uint32_t level = 0;
    bool any_tensors = false;
    bool any_donor = false;
    for (uint32_t i = 0; i < all->count; i++) {
        level += standings_is_level(all, i);
        any_donor |= can_donate(all, i);
        any_tensors |= all->of[i].has_tensors;
    }
    if (!level)
        return any_tensors ? GRADD_LEFTOVERS : GRADD_FRESH;
    if (all->replicas && !(any_donor && level_members_hold_all(all)))
        return GRADD_GAP;
    return level == all->count ? GRADD_LEVEL : all->replicas ? GRADD_UNEVEN : GRADD_GAP;
}

struct outlook standings_outlook(const struct standings *all, uint32_t member) {
    const struct standing *newest = standings_newest(all);
    const struct standing *donor = &all->of[standings_donor(all, member)];
    return (struct outlook){
        .situation = situation_of(all),
        .behind = newest && !standings_is_level(all, member),
        .donor = donor->rank,
        .newest_steps = newest ? newest->progress.completed_steps : 0,
        .newest_at = newest ? newest->progress.reached_at : 0,
        .record_size = donor == &all->of[member] ? 0 : donor->progress.record.size,
    };
}
