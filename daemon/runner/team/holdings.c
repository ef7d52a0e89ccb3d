#include "daemon/runner/team/holdings.h"

#include "daemon/runner/team/meeting.h"
#include "daemon/runner/team/servers.h"
#include "daemon/runner/team/speed.h"
#include "daemon/runner/team/spreading.h"

/* What a member says of itself. */
struct claim {
    uint64_t digest;
    uint64_t node;
    uint64_t completed_steps, history;
    struct holding holding;
    bool fixed;  /* it has tensors, which are laid out for that holding */
    bool wanted; /* it has none yet, but would like it */
    bool apart, spreading;
    uint32_t merged; /* the merge after its last step is committed */
    uint64_t merge_attempt;
    struct speed speed;
};

static gradd_code compare_claims(struct team *team, struct speed speed, struct claim *claims,
                                 gradd_error *error) {
    const struct job_control *control = control_of(team);
    const struct team_record *record = &control->team;
    const bool fixed = control->description.extent_count > 0;
    const bool wanted = !fixed && record->holding_is == HOLDING_WANTED;
    struct claim own = {
        .node = record->place.node,
        .completed_steps = control->progress.completed_steps,
        .history = control->progress.history,
        .holding = wanted ? record->holding : team_holding(record),
        .fixed = fixed,
        .wanted = wanted,
        .merged = merge_is_committed(control),
        .merge_attempt = record->merge.attempt,
        .apart = team_steps_alone(&config_of(team)->team) || record->place.apart,
        .spreading = record->spreading,
        .speed = speed,
    };
    TRY(team_meet(team, TO_FORM, 0, &own.digest, sizeof own, error));
    struct roster *roster = &team->exchange.roster;
    *roster = (struct roster){.count = team->membership.count,
                              .guests = team->membership.count - record->world_size};
    for (uint32_t i = 0; i < roster->count; i++) {
        claims[i] = *(const struct claim *)team->verdict.data[i];
        roster->node[i] = claims[i].node;
        roster->holding[i] = claims[i].holding;
    }
    return GRADD_OK;
}

static gradd_code route(struct team *team, gradd_error *error) {
    team->exchange.memory = team->work->memory;
    team->exchange.isa = team->isa;
    return exchange_route(&team->exchange, error);
}

static gradd_code learn_routes(struct team *team, gradd_error *error) {
    struct claim claims[MAX_RANKS];
    if (team->routed)
        return GRADD_OK;
    TRY(compare_claims(team, (struct speed){0}, claims, error));
    TRY(route(team, error));
    team->routed = true;
    return GRADD_OK;
}

gradd_code team_need_routes(struct team *team, gradd_error *error) {
    TRY(learn_routes(team, error));
    if (!roster_is_whole(&team->exchange.roster))
        return FAIL(
            error, GRADD_FAILED_PRECONDITION,
            "a part of the state is on none of the ranks; start them on the nodes that they "
            "had, or all with resume=\"never\", and restore a checkpoint");
    return GRADD_OK;
}

/* Whether a new job is the one to hold state for its node. */
static bool leads(const struct claim *claims, uint32_t count, uint32_t member) {
    if (claims[member].fixed || claims[member].apart)
        return !claims[member].fixed;
    for (uint32_t other = 0; other < count; other++)
        if (claims[other].node == claims[member].node && !claims[other].apart &&
            (claims[other].fixed ? holds_any(claims[other].holding) : other < member))
            return false;
    return true;
}

static void cut_shards(struct roster *roster, const struct claim *claims) {
    struct speed speeds[MAX_RANKS] = {0};
    for (uint32_t i = 0; i < roster->count; i++)
        speeds[i] = claims[i].speed;
    double reached[MAX_RANKS + 1] = {0};
    for (uint32_t i = 0; i < roster->count; i++)
        reached[i + 1] =
            reached[i] +
            (leads(claims, roster->count, i) ? speed_weight(speeds, roster->count, i) : 0);
    for (uint32_t i = 0; i < roster->count; i++)
        roster->holding[i] =
            (struct holding){(uint32_t)(reached[i] / reached[roster->count] * WHOLE_HOLDING),
                             (uint32_t)(reached[i + 1] / reached[roster->count] * WHOLE_HOLDING)};
}

/* Before any step, a job that missed the end of the first Join takes what the others left it. */
static void fill_gaps(struct roster *roster, const struct claim *claims) {
    uint32_t reached = 0;
    for (uint32_t i = 0; i < roster->count; i++) {
        if (leads(claims, roster->count, i)) {
            roster->holding[i] = (struct holding){reached, WHOLE_HOLDING};
            for (uint32_t later = roster->count - 1; later > i; later--)
                if (holds_any(roster->holding[later]))
                    roster->holding[i].end = roster->holding[later].begin;
        }
        if (holds_any(roster->holding[i]))
            reached = roster->holding[i].end;
    }
}

static gradd_code divide(struct team *team, struct claim *claims, gradd_error *error) {
    const struct team_config *config = &config_of(team)->team;
    struct roster *roster = &team->exchange.roster;
    if (team_has_servers(config)) {
        bool fixed[MAX_RANKS] = {false};
        for (uint32_t i = 0; i < roster->count; i++)
            fixed[i] = claims[i].fixed;
        servers_place_shards(team, fixed);
        return GRADD_OK;
    }
    uint32_t leaders = 0;
    bool any_fixed = false;
    bool any_step = false;
    for (uint32_t i = 0; i < roster->count; i++) {
        const bool leader = leads(claims, roster->count, i);
        leaders += leader;
        any_fixed |= claims[i].fixed;
        any_step |= claims[i].completed_steps > 0;
        if (!claims[i].fixed && !(config->sharding && claims[i].wanted))
            roster->holding[i] =
                (struct holding){0, leader && !config->sharding ? WHOLE_HOLDING : 0};
    }
    if (!config->sharding || (roster_is_whole(roster) && (!any_fixed || !any_step)))
        return GRADD_OK;
    for (uint32_t i = 0; i < roster->count; i++) /* the wishes do not fit */
        if (!claims[i].fixed)
            roster->holding[i] = (struct holding){0};
    if (any_fixed && !any_step)
        fill_gaps(roster, claims);
    if (any_fixed)
        return GRADD_OK;
    if (config->load_balancing && leaders > 1) {
        const bool leader = leads(claims, roster->count, control_of(team)->team.rank);
        const struct speed speed =
            leader ? speed_try(team->work->memory->rule, team->isa, team->workers)
                   : (struct speed){0};
        TRY(compare_claims(team, speed, claims, error));
    }
    cut_shards(roster, claims);
    return GRADD_OK;
}

/* If any member has committed it, the others have its mean. Otherwise it is made again. */
static gradd_code finish_merge(struct team *team, const struct claim *claims, gradd_error *error) {
    const struct roster *roster = &team->exchange.roster;
    const struct claim *merged = NULL;
    for (uint32_t i = 0; i < roster->count; i++)
        if (!roster->idle[i] && claims[i].merged)
            merged = &claims[i];
    if (!merged) {
        team->routed = true; /* and stays as it is, with those that are idle */
        const gradd_code code = team_merge(team, error);
        team->routed = false;
        return code;
    }
    for (uint32_t i = 0; i < roster->count; i++)
        if (!roster->idle[i] && claims[i].merge_attempt != merged->merge_attempt)
            return FAIL(
                error, GRADD_FAILED_PRECONDITION,
                "rank %u was lost while the others merged their weights; remove its job with "
                "`gradctl rm`, and start the ranks again",
                team->membership.ranks[i]);
    return roster->idle[control_of(team)->team.rank] ? GRADD_OK : merge_commit(team, error);
}

/* Among the members that have that step. */
static gradd_code finish_spreading(struct team *team, const struct claim *claims,
                                   gradd_error *error) {
    struct roster *roster = &team->exchange.roster;
    const struct claim *owed = NULL;
    for (const struct claim *claim = claims; claim < claims + roster->count; claim++)
        if (claim->spreading && (!owed || claim->completed_steps > owed->completed_steps))
            owed = claim;
    for (uint32_t i = 0; i < roster->count && owed; i++)
        roster->idle[i] = !claims[i].fixed || claims[i].history != owed->history;
    if (!owed || !roster_is_whole(roster))
        return GRADD_OK;
    TRY(route(team, error));
    return team_steps_alone(&config_of(team)->team) ? finish_merge(team, claims, error)
                                                    : team_spread_all(team, error);
}

gradd_code team_divide(struct team *team, gradd_error *error) {
    struct team_record *record = &control_of(team)->team;
    struct claim claims[MAX_RANKS] = {0};
    if (!job_is_replica(config_of(team)))
        return GRADD_OK;
    team->routed = false;
    TRY(compare_claims(team, (struct speed){0}, claims, error));
    TRY(divide(team, claims, error));
    record->holding = team->exchange.roster.holding[record->rank];
    record->holding_is = HOLDING_SETTLED;
    return finish_spreading(team, claims, error);
}
