#include "daemon/runner/team/servers.h"

#include <xxhash.h>

#include "common/servers.h"
#include "daemon/runner/team/holdings.h"
#include "daemon/runner/team/meeting.h"

void servers_place_shards(struct team *team, const bool *fixed) {
    const struct team_config *config = &config_of(team)->team;
    const uint32_t size = control_of(team)->team.place.world_size;
    struct roster *roster = &team->exchange.roster;
    for (uint32_t i = 0; i < roster->count; i++) {
        if (fixed[i])
            continue;
        struct holding own =
            server_holding(config, team_server(config, team->membership.ranks[i], size));
        /* A node that has been renumbered brings its shard along. */
        for (uint32_t other = 0; other < roster->count; other++)
            if (fixed[other] && holds_any(roster->holding[other]) &&
                roster->holding[other].begin == own.begin)
                own = (struct holding){0};
        roster->holding[i] = own;
    }
}

static char *weights_of(const struct memory *memory, uint32_t tensor, uint64_t *size) {
    *size = buffer_size(&memory->control->tensors[tensor], BUFFER_WEIGHTS);
    return memory_at(memory, &memory->control->tensors[tensor], BUFFER_WEIGHTS, 0);
}

/* What rank 0 and each guest bring for a tensor, after the digest. */
struct likeness {
    uint64_t weights_print;
    double step;
};

static double *step_of(const struct memory *memory, uint32_t tensor) {
    return memory_at(memory, &memory->control->tensors[tensor], BUFFER_STEP, 0);
}

static void describe_tensors(const struct memory *memory, struct likeness *out) {
    for (uint32_t i = 0; i < memory->cuts.count.tensors; i++) {
        uint64_t size;
        const char *weights = weights_of(memory, i, &size);
        out[i] = (struct likeness){size ? XXH3_64bits(weights, size) : 0, *step_of(memory, i)};
        atomic_fetch_add(&memory->control->heartbeat, 1);
    }
}

static struct likeness likeness_of(const struct team *team, uint32_t member, uint32_t tensor) {
    return ((const struct likeness *)((const uint64_t *)team->verdict.data[member] + 1))[tensor];
}

static bool differs(const struct team *team, uint32_t guest, uint32_t tensor) {
    return likeness_of(team, 0, tensor).weights_print !=
           likeness_of(team, guest, tensor).weights_print;
}

static gradd_code send_tensor(struct team *team, uint32_t tensor, gradd_error *error) {
    struct engine *engine = team->engine;
    uint64_t total;
    char *weights = weights_of(team->work->memory, tensor, &total);
    for (uint64_t done = 0; done < total; done += MIB) {
        const uint64_t size = min_u64(MIB, total - done);
        const uint64_t tag = engine->next_tag++;
        for (uint32_t guest = control_of(team)->team.world_size; guest < engine->count; guest++) {
            if (engine->index == 0 && differs(team, guest, tensor))
                engine->type->send(engine, 0, guest, tag, weights + done, size);
            if (engine->index == guest && differs(team, guest, tensor))
                engine->type->receive(engine, 0, 0, tag, weights + done, size);
        }
        TRY(engine->type->finish(engine, 0, error));
    }
    return GRADD_OK;
}

gradd_code servers_follow_weights(struct team *team, gradd_error *error) {
    const struct memory *memory = team->work->memory;
    const struct team_record *record = &memory->control->team;
    const uint32_t tensors = memory->cuts.count.tensors;
    if (!team_guests(&memory->config.team))
        return GRADD_OK;
    if (!team->engine) { /* now, because that takes a meeting, and with it the last verdict */
        TRY(team_check_in(team, TO_FORM, 0, error));
        TRY(team_need_routes(team, error));
        TRY(team_begin_exchange(team, error));
        TRY(team_end_exchange(team, GRADD_OK, error));
    }
    const size_t size = sizeof(uint64_t) + tensors * sizeof(struct likeness);
    AUTO_FREE uint64_t *brought = calloc(1, size);
    if (!brought)
        return FAIL_NO_MEMORY(error);
    if (record->rank == 0 || record->guest.is_one)
        describe_tensors(memory, (struct likeness *)(brought + 1));
    TRY(team_meet(team, TO_COMPARE_WEIGHTS, 0, brought, size, error));
    for (uint32_t i = 0; i < tensors; i++) {
        if (record->guest.is_one)
            *step_of(memory, i) = likeness_of(team, 0, i).step;
        bool any = false;
        for (uint32_t guest = record->world_size; guest < team->membership.count; guest++)
            any |= differs(team, guest, i);
        if (!any)
            continue;
        TRY(team_begin_exchange(team, error));
        TRY(team_end_exchange(team, send_tensor(team, i, error), error));
    }
    return GRADD_OK;
}
