#include "daemon/runner/team/pledge.h"

#include "common/crash.h"
#include "daemon/runner/team/meeting.h"

static void fulfil(struct team *team) {
    struct team_record *record = &control_of(team)->team;
    if (record->pledge.request == JOIN_REQUEST)
        record->welcomed = true;
    else
        record->synced = team->work->memory->cuts.count.tensors;
    atomic_signal_fence(memory_order_seq_cst);
    record->pledge.vote = 0;
}

gradd_code pledge_meet(struct team *team, enum occasion occasion, uint64_t request,
                       gradd_error *error) {
    struct pledge *pledge = &control_of(team)->team.pledge;
    pledge->request = 0;
    atomic_signal_fence(memory_order_seq_cst);
    pledge->vote = facts_digest((struct agenda){team->work->memory, occasion, 0});
    atomic_signal_fence(memory_order_seq_cst);
    pledge->request = request;
    crash_point("pledging");
    TRY(team_check_in(team, occasion, 0, error));
    crash_point("pledged");
    fulfil(team);
    crash_point("fulfilled");
    return GRADD_OK;
}

bool pledge_is_kept(struct team *team, uint64_t request) {
    const struct team_record *record = &control_of(team)->team;
    if (!request || request != record->pledge.request || !team->member || record->over)
        return false;
    uint64_t agreed;
    gradd_error ignored;
    if (record->pledge.vote && (member_ask_agreed(team->member, &agreed, &ignored) != GRADD_OK ||
                                agreed != record->pledge.vote))
        return false;
    fulfil(team);
    return true;
}
