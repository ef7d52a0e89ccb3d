#include "daemon/runner/team/catch_up.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "common/crash.h"
#include "daemon/runner/checkpoint/checkpoint.h"
#include "daemon/runner/team/courier.h"
#include "daemon/runner/team/holdings.h"
#include "daemon/runner/team/meeting.h"
#include "daemon/runner/team/pledge.h"

struct round {
    struct team *team;
    struct device *device;
    struct wish wish;
    uint32_t own;
    struct standings standings;
};

static bool wants(const struct round *round, uint32_t member, enum want want) {
    return round->standings.of[member].want == want;
}

static gradd_code serve_join(const struct round *round, gradd_error *error) {
    struct team *team = round->team;
    TRY(team_check_in(team, TO_JOIN, 0, error));
    TRY(standings_check(&round->standings, error));
    TRY(team_divide(team, error));
    return round->wish.want == WANT_JOIN ? pledge_meet(team, TO_END_JOIN, JOIN_REQUEST, error)
                                         : team_check_in(team, TO_END_JOIN, 0, error);
}

static gradd_code check_can_serve(const struct round *round, gradd_error *error) {
    const struct outlook *outlook = &control_of(round->team)->team.outlook;
    if (outlook->situation == GRADD_GAP)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "a part of the state of step %" PRIu64 " is on none of the ranks; start all of "
                    "them again, and they resume from a checkpoint if they have one",
                    outlook->newest_steps);
    if (!standings_newest(&round->standings))
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "no rank has a step to catch up with; start all of them again");
    return standings_check(&round->standings, error);
}

/* ---- Records ---- */

struct window {
    char *start, *bytes;
    uint64_t size;
};

static gradd_code open_window(struct span span, struct window *out, gradd_error *error) {
    const uint64_t before = span.offset % HUGE_PAGE;
    void *start;
    if (!span.size)
        return GRADD_OK;
    TRY(region_map(RUNNER_REGION_FD + REGION_STATE,
                   (struct span){span.offset - before, before + span.size}, &start, error));
    *out = (struct window){start, (char *)start + before, before + span.size};
    return GRADD_OK;
}

static void close_window(struct window *window) {
    if (window->start)
        munmap(window->start, window->size);
}

/* A member whose room has another size learns the right one, and asks again. */
static bool fetches_record(const struct round *round, uint32_t member) {
    return wants(round, member, WANT_RECORD) &&
           round->standings.of[member].room ==
               standings_outlook(&round->standings, member).record_size;
}

static gradd_code carry_records(const struct round *round, struct courier *courier,
                                const struct window *own, const struct window *room,
                                gradd_error *error) {
    const struct standings *all = &round->standings;
    for (uint32_t to = 0; to < all->count; to++)
        if (fetches_record(round, to))
            TRY(courier_carry(courier,
                              (struct parcel){standings_donor(all, to), to, .buffer = BUFFER_COUNT,
                                              .range = {0, all->of[to].room},
                                              .bytes = to == round->own ? room->bytes : own->bytes},
                              error));
    return GRADD_OK;
}

static gradd_code serve_records(const struct round *round, gradd_error *error) {
    struct job_control *control = control_of(round->team);
    struct fetched *fetched = &control->team.fetched;
    const struct span span = round->wish.room;
    __attribute__((cleanup(close_window))) struct window own = {0};
    __attribute__((cleanup(close_window))) struct window room = {0};
    TRY(check_can_serve(round, error));
    TRY(open_window(control->progress.record, &own, error));
    TRY(open_window(span, &room, error));
    if (round->wish.want == WANT_RECORD)
        fetched->valid = false;
    struct courier courier;
    gradd_code code = courier_open(&courier, round->team, round->device, error);
    if (code == GRADD_OK)
        code = carry_records(round, &courier, &own, &room, error);
    TRY(courier_close(&courier, code, error));
    const struct progress *donor =
        &round->standings.of[standings_donor(&round->standings, round->own)].progress;
    if (fetches_record(round, round->own))
        *fetched = (struct fetched){
            donor->completed_steps, donor->history, span.offset, span.size, donor->author, true};
    return GRADD_OK;
}

/* ---- State ---- */

/* What a member has of one tensor. */
struct stock {
    struct range held;
    uint64_t in_use;
};

/* Fills in `out` for each member, and then each tensor. */
static gradd_code take_stock(struct team *team, struct stock *out, gradd_error *error) {
    const uint32_t tensors = team->work->memory->cuts.count.tensors;
    const size_t size = tensors * sizeof *out;
    AUTO_FREE uint64_t *brought = malloc(sizeof *brought + size);
    if (!brought)
        return FAIL_NO_MEMORY(error);
    struct stock *own = (struct stock *)(brought + 1);
    for (uint32_t i = 0; i < tensors; i++) {
        const struct tensor_record *tensor = &control_of(team)->tensors[i];
        own[i] = (struct stock){{tensor->held_first, tensor->held_count}, tensor->in_use};
    }
    TRY(team_meet(team, TO_CATCH_UP, 0, brought, sizeof *brought + size, error));
    for (uint32_t i = 0; i < team->membership.count; i++)
        memcpy(out + (size_t)i * tensors, (const uint64_t *)team->verdict.data[i] + 1, size);
    return GRADD_OK;
}

struct filling {
    const struct round *round;
    struct courier courier;
    const struct stock *stocks;
    bool level[MAX_RANKS];
    uint32_t donor[MAX_RANKS];
};

static const struct stock *stock_of(const struct filling *filling, uint32_t member,
                                    uint32_t tensor) {
    return &filling->stocks[(size_t)member * filling->round->device->memory->cuts.count.tensors +
                            tensor];
}

/* The arrays that are held, or those that are not, of which either member has a use. */
static gradd_code carry_arrays(struct filling *filling, struct parcel parcel, bool held,
                               gradd_error *error) {
    const uint64_t in_use = stock_of(filling, parcel.from, parcel.tensor)->in_use |
                            stock_of(filling, parcel.to, parcel.tensor)->in_use;
    const struct range range = parcel.range;
    for (parcel.buffer = 0; parcel.buffer < BUFFER_COUNT; parcel.buffer++) {
        if (!buffer_in(in_use, parcel.buffer) || buffer_is_held(parcel.buffer) != held ||
            buffer_region(parcel.buffer) == REGION_GRADIENTS ||
            parcel.buffer == BUFFER_RESIDUAL) /* which the sender will yet send itself */
            continue;
        parcel.range = buffer_is_count(parcel.buffer) ? (struct range){0, 1} : range;
        TRY(courier_carry(&filling->courier, parcel, error));
    }
    return GRADD_OK;
}

/* Sets the parcel's sender and range, for the start of `rest`. Each member tries the next one
 * first, so that several are not all filled by the same. */
static bool find_holder(const struct filling *filling, struct range rest, struct parcel *parcel) {
    const uint32_t count = filling->round->standings.count;
    if (team_steps_alone(
            &config_of(filling->round->team)->team)) { /* each has a state of its own */
        parcel->from = filling->donor[parcel->to];
        parcel->range = rest;
        return true;
    }
    for (uint32_t distance = 1; distance < count; distance++) {
        parcel->from = (parcel->to + distance) % count;
        parcel->range = range_overlap(rest, stock_of(filling, parcel->from, parcel->tensor)->held);
        if (filling->level[parcel->from] && parcel->range.count &&
            parcel->range.first == rest.first)
            return true;
    }
    return false;
}

static gradd_code fill_tensor(struct filling *filling, uint32_t to, uint32_t tensor,
                              gradd_error *error) {
    const struct job_control *control = control_of(filling->round->team);
    struct parcel parcel = {filling->donor[to], to, tensor,
                            .range = {0, control->tensors[tensor].elements}};
    TRY(carry_arrays(filling, parcel, false, error));
    for (struct range rest = stock_of(filling, to, tensor)->held; rest.count;
         rest = range_between(rest.first + parcel.range.count, rest.first + rest.count)) {
        if (!find_holder(filling, rest, &parcel))
            return FAIL(error, GRADD_FAILED_PRECONDITION,
                        "no rank has all of the state of \"%.255s\"; start them all again",
                        control->labels[tensor].name);
        TRY(carry_arrays(filling, parcel, true, error));
    }
    return GRADD_OK;
}

static gradd_code fill_all(struct filling *filling, gradd_error *error) {
    const struct round *round = filling->round;
    const struct standings *all = &round->standings;
    for (uint32_t i = 0; i < all->count; i++) {
        filling->level[i] = standings_is_level(all, i);
        filling->donor[i] = standings_donor(all, i);
    }
    for (uint32_t tensor = 0; tensor < round->device->memory->cuts.count.tensors; tensor++)
        for (uint32_t to = 0; to < all->count; to++)
            if (wants(round, to, WANT_STATE) && !filling->level[to])
                TRY(fill_tensor(filling, to, tensor, error));
    return GRADD_OK;
}

/* From here until finish_filling(), nobody takes the job for a whole one. */
static void start_filling(struct job_control *control) {
    control->progress.resumable = false;
    atomic_signal_fence(memory_order_seq_cst);
    control->checkpoints.half_loaded = true;
    control->checkpoints.saved_step = 0;
    control->team.spreading = false;
    control->decision = (struct decision){0};
    control->progress = (struct progress){.loss_scale = control->progress.loss_scale};
    atomic_signal_fence(memory_order_seq_cst);
}

static void finish_filling(struct job_control *control, struct progress progress) {
    const struct fetched *fetched = &control->team.fetched;
    progress.resumable = false;
    progress.record = (struct span){fetched->offset, fetched->size};
    progress.author = fetched->author;
    control->progress.resumable = false;
    atomic_signal_fence(memory_order_seq_cst);
    control->progress = progress;
    control->checkpoints.half_loaded = false;
    atomic_signal_fence(memory_order_seq_cst);
    control->progress.resumable = true;
    control->team.outlook.behind = false;
}

static gradd_code check_fetched(const struct standings *all, gradd_error *error) {
    const uint64_t steps = standings_newest(all)->progress.completed_steps;
    const uint64_t history = standings_newest(all)->progress.history;
    for (const struct standing *each = all->of; each < all->of + all->count; each++)
        if (each->want == WANT_STATE &&
            !(each->fetched.valid && each->fetched.completed_steps == steps &&
              (!each->fetched.history || each->fetched.history == history)))
            return FAIL(error, GRADD_FAILED_PRECONDITION,
                        "rank %u has not fetched the record of step %" PRIu64
                        "; send CatchUp with record_only first",
                        each->rank, steps);
    return GRADD_OK;
}

static gradd_code fill(const struct round *round, struct stock *stocks, gradd_error *error) {
    struct job_control *control = control_of(round->team);
    const struct standings *all = &round->standings;
    TRY(take_stock(round->team, stocks, error));
    const bool wanted = round->wish.want == WANT_STATE;
    const bool behind = wanted && control->team.outlook.behind;
    if (behind) {
        checkpoint_wait();
        start_filling(control);
    }
    struct filling filling = {round, .stocks = stocks};
    gradd_code code = courier_open(&filling.courier, round->team, round->device, error);
    if (code == GRADD_OK)
        code = fill_all(&filling, error);
    TRY(courier_close(&filling.courier, code, error));
    crash_point("filled");
    struct progress progress = behind ? standings_newest(all)->progress : control->progress;
    if (behind) /* its tensors may have come in other declarations */
        progress.extent_count = control->description.extent_count;
    if (behind || (wanted && control->team.fetched.size))
        finish_filling(control, progress);
    if (wanted)
        control->team.synced = round->device->memory->cuts.count.tensors;
    crash_point("caught-up");
    return GRADD_OK;
}

static gradd_code serve_state(const struct round *round, gradd_error *error) {
    TRY(check_can_serve(round, error));
    TRY(check_fetched(&round->standings, error));
    const size_t count = (size_t)round->standings.count * round->device->memory->cuts.count.tensors;
    struct stock *stocks = calloc(count + 1, sizeof *stocks);
    const gradd_code code = stocks ? fill(round, stocks, error) : FAIL_NO_MEMORY(error);
    free(stocks);
    return code;
}

/* ---- Rounds ---- */

/* `served` gets the want that the round is for, and `late` whether only latecomers have it. */
static gradd_code open_round(struct round *round, enum want *served, bool *late,
                             gradd_error *error) {
    struct team *team = round->team;
    struct standings *all = &round->standings;
    struct standing own = standing_of(control_of(team), round->wish);
    TRY(team_meet(team, TO_SETTLE, 0, &own.digest, sizeof own, error));
    all->count = team->membership.count;
    all->replicas = job_is_replica(config_of(team));
    *served = WANT_NOTHING;
    *late = true;
    for (uint32_t i = 0; i < all->count; i++) {
        all->of[i] = *(const struct standing *)team->verdict.data[i];
        *served = (enum want)min_u64(*served, all->of[i].want);
        *late &= all->of[i].want == WANT_NOTHING || all->of[i].late;
    }
    control_of(team)->team.outlook = standings_outlook(all, round->own);
    return GRADD_OK;
}

static gradd_code hold_rounds(struct round *round, gradd_error *error) {
    struct team *team = round->team;
    for (enum want served; !team->settled || round->wish.want != WANT_NOTHING;) {
        bool late;
        TRY(open_round(round, &served, &late, error));
        team->settled = served == WANT_NOTHING;
        team->serves_latecomers = late && round->wish.want == WANT_NOTHING;
        const gradd_code code = served == WANT_JOIN     ? serve_join(round, error)
                                : served == WANT_RECORD ? serve_records(round, error)
                                : served == WANT_STATE  ? serve_state(round, error)
                                                        : GRADD_OK;
        team->serves_latecomers = false;
        /* A latecomer that does not fit leaves again, and the others go on as they were. */
        if (late && (code == GRADD_INVALID_ARGUMENT || code == GRADD_FAILED_PRECONDITION)) {
            if (round->wish.want == WANT_NOTHING)
                continue;
            member_leave(team->member, "could not catch up");
        }
        if (code != GRADD_OK || served == round->wish.want)
            return code;
    }
    return GRADD_OK;
}

gradd_code team_settle(struct team *team, struct device *device, struct wish wish,
                       gradd_error *error) {
    if (team->settled && wish.want == WANT_NOTHING)
        return GRADD_OK;
    struct round round = {team, device, wish, .own = control_of(team)->team.rank};
    const gradd_code code = hold_rounds(&round, error);
    /* It may not be the first to see an exchange fail, and must not hold the others for good. */
    if (code == TEAM_REGROUPS && wish.want != WANT_NOTHING && control_of(team)->team.place.late &&
        team->setbacks++ > config_of(team)->max_retries)
        member_leave(team->member, "could not catch up within fault_tolerance.max_retries; check "
                                   "its firewall");
    if (code == GRADD_OK)
        team->setbacks = 0;
    return code;
}

gradd_code team_admit(struct team *team, gradd_error *error) {
    const struct job_control *control = control_of(team);
    const struct progress *progress = &control->progress;
    /* The last step's record must describe all of the job, and no window may be under way. */
    if (!team->coordinator || !coordinator_has_latecomers(team->coordinator) ||
        !progress->resumable || progress->accumulated_steps ||
        progress->extent_count != control->description.extent_count)
        return GRADD_OK;
    member_admit(team->member, team->membership.epoch);
    return FAIL(error, TEAM_REGROUPS, "the ranks have changed");
}
