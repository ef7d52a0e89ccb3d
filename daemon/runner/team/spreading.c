#include "daemon/runner/team/spreading.h"

#include "common/crash.h"
#include "daemon/runner/exchange/staged.h"
#include "daemon/runner/team/gpus.h"
#include "daemon/runner/team/holdings.h"
#include "daemon/runner/team/meeting.h"

static gradd_code send_weights(struct team *team, uint32_t count, bool just_updated,
                               gradd_error *error) {
    const struct load load = {.parts = team->work->load_parts, .count = count};
    if (just_updated && team->gpu_engine)
        return team_spread_on_gpus(team, &load, error);
    TRY(staged_fetch_weights(team->device, &load, just_updated, error));
    TRY(team_begin_exchange(team, error));
    TRY(team_end_exchange(team, exchange_weights(&team->exchange, team->engine, &load, error),
                          error));
    return staged_return_weights(team->device, &load, error);
}

gradd_code team_spread(struct team *team, gradd_error *error) {
    struct team_record *record = &control_of(team)->team;
    if (team_steps_alone(&config_of(team)->team))
        return team_merge(team, error);
    uint32_t count = 0;
    for (uint32_t i = 0; i < team->work->memory->cuts.count.tensors; i++)
        if (record->marks[i] & MARK_READY)
            team->work->load_parts[count++] = (struct load_part){.tensor = i};
    /* An update may take longer than a transfer is given. */
    TRY(team_check_in(team, TO_SPREAD, 0, error));
    TRY(team_need_routes(team, error));
    TRY(team_choose_way(team, error));
    TRY(send_weights(team, count, true, error));
    crash_point("spread");
    TRY(team_check_in(team, TO_END_SPREAD, 0, error));
    crash_point("all_spread");
    record->spreading = false;
    team->failures = 0;
    return GRADD_OK;
}

gradd_code team_spread_all(struct team *team, gradd_error *error) {
    struct job_control *control = control_of(team);
    const bool idle = team->exchange.roster.idle[control->team.rank];
    uint32_t count = 0;
    for (; !idle && count < team->work->memory->cuts.count.tensors &&
           control->tensors[count].extent < control->progress.extent_count;
         count++)
        team->work->load_parts[count] = (struct load_part){.tensor = count};
    TRY(device_return_weights(team->device, error)); /* a latecomer may come within a step */
    TRY(send_weights(team, count, false, error));
    if (!idle)
        control->team.spreading = false;
    return team_check_in(team, TO_FORM, 0, error);
}

bool team_has_spread(struct team *team) {
    struct team_record *record = &control_of(team)->team;
    uint64_t agreed;
    gradd_error ignored;
    if (!record->spreading || !team->member ||
        member_is_current(team->member, team->membership.epoch) ||
        member_ask_agreed(team->member, &agreed, &ignored) != GRADD_OK ||
        agreed != facts_digest((struct agenda){team->work->memory, TO_END_SPREAD, 0}))
        return false;
    if (team_steps_alone(&config_of(team)->team)) /* after a failure, the team is asked again */
        return merge_commit(team, &ignored) == GRADD_OK;
    record->spreading = false;
    return true;
}

bool team_give_up_spread(struct team *team) {
    struct job_control *control = control_of(team);
    struct team_record *record = &control->team;
    if (!record->spreading || !record->over || record->prepared || control->committing ||
        !holds_all(team_holding(record)) || team_steps_alone(&config_of(team)->team))
        return false;
    record->spreading = false;
    return true;
}
