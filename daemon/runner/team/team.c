#include "daemon/runner/team/team.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "common/crash.h"
#include "daemon/runner/paging/pager.h"
#include "daemon/runner/team/facts.h"

static struct job_control *control_of(const struct team *team) {
    return team->work->memory->control;
}

static const struct job_config *config_of(const struct team *team) {
    return &team->work->memory->config;
}

gradd_code team_start(struct team *team, gradd_error *error) {
    struct team_record *record = &control_of(team)->team;
    if (record->hosting && !record->over && !team->coordinator)
        TRY(coordinator_start(record, &config_of(team)->team, &team->coordinator, error));
    if (record->joined && !record->over && !team->member)
        TRY(member_start(control_of(team), &config_of(team)->team, &team->member, error));
    return GRADD_OK;
}

static void disband(struct team *team) {
    if (team->engine)
        team->engine->type->close(team->engine);
    team->engine = NULL;
    team->membership.epoch = 0;
}

void team_stop(struct team *team) {
    disband(team);
    member_stop(team->member);
    coordinator_stop(team->coordinator);
    team->member = NULL;
    team->coordinator = NULL;
    team->failures = 0;
}

void team_forget(struct team *team) {
    struct team_record *record = &control_of(team)->team;
    team_stop(team);
    record->roll = (struct roll){0};
    record->synced = 0;
    record->over = false;
}

static void start_exchange(struct team *team) {
    member_guard(team->member, team->membership.epoch, team->engine);
}

/* `code` and `error` are the engine's. */
static gradd_code end_exchange(struct team *team, gradd_code code, gradd_error *error) {
    const uint64_t epoch = team->membership.epoch;
    member_guard(team->member, epoch, NULL);
    if (code == GRADD_OK && fault_point("exchange", ECONNRESET))
        code = FAIL(error, GRADD_PEER_LOST, "%m");
    if (team->engine) {
        control_of(team)->team.bytes_sent += team->engine->bytes_sent;
        team->engine->bytes_sent = 0;
    }
    if (code == GRADD_OK)
        return code;
    /* Asked first: closing the engine fails the others' exchanges too, and they end the epoch. */
    const bool current = member_is_current(team->member, epoch);
    disband(team);
    if (!current)
        return TEAM_REGROUPS;
    if (team->failures++ < config_of(team)->max_retries) {
        member_report_failure(team->member, epoch);
        return TEAM_REGROUPS;
    }
    char why[640];
    (void)snprintf(why, sizeof why,
                   "could not exchange with the others in %u attempts (%.400s); check the firewall "
                   "and communication.interface",
                   team->failures, error->message);
    member_leave(team->member, why);
    return TEAM_REGROUPS;
}

static gradd_code name_difference(struct team *team, struct agenda agenda, uint32_t other,
                                  gradd_error *error) {
    const uint32_t own = control_of(team)->team.rank;
    size_t size = 0;
    AUTO_FREE char *text = own == 0 || own == other ? facts_text(agenda, &size) : NULL;
    const struct verdict *verdict = &team->verdict;
    TRY(member_meet(team->member, team->membership.epoch, text, text ? size : 0, &team->verdict,
                    error));
    const uint32_t *ranks = team->membership.ranks;
    return facts_compare(
        (struct testimony){ranks[0], verdict->data[0], verdict->size[0]},
        (struct testimony){ranks[other], verdict->data[other], verdict->size[other]}, error);
}

/* What is brought starts with room for the facts' digest, and is as large for every member. */
static gradd_code meet(struct team *team, enum occasion occasion, uint32_t first_tensor,
                       uint64_t *brought, size_t size, gradd_error *error) {
    const struct agenda agenda = {team->work->memory, occasion, first_tensor};
    const struct verdict *verdict = &team->verdict;
    *brought = facts_digest(agenda);
    TRY(member_meet(team->member, team->membership.epoch, brought, size, &team->verdict, error));
    for (uint32_t i = 0; i < team->membership.count; i++)
        if (verdict->size[i] < sizeof *brought || verdict->size[i] != verdict->size[0] ||
            *(const uint64_t *)verdict->data[i] != *(const uint64_t *)verdict->data[0])
            return name_difference(team, agenda, i, error);
    return GRADD_OK;
}

static gradd_code check_in(struct team *team, enum occasion occasion, uint32_t first_tensor,
                           gradd_error *error) {
    return meet(team, occasion, first_tensor, &(uint64_t){0}, sizeof(uint64_t), error);
}

/* ---- Forming ---- */

struct standing {
    uint64_t digest;
    uint64_t completed_steps, history;
};

static struct standing standing_of(const struct team *team) {
    const struct progress *progress = &control_of(team)->progress;
    return (struct standing){0, progress->completed_steps, progress->history};
}

/* Never 0. */
static uint64_t fingerprint_gradients(const struct memory *memory) {
    const struct job_control *control = memory->control;
    uint64_t print = 0;
    for (uint32_t i = 0; i < memory->cuts.count.tensors; i++) {
        const struct tensor_record *tensor = &control->tensors[i];
        const void *gradient = memory_at(memory, tensor, BUFFER_GRADIENT, 0);
        if (gradient && control->marks[i] & MARK_READY && !(control->team.marks[i] & MARK_READY))
            print = XXH3_64bits_withSeed(gradient, buffer_size(tensor, BUFFER_GRADIENT), print);
    }
    return print | 1;
}

static bool is_in_doubt(const struct team *team) {
    const struct job_control *control = control_of(team);
    return control->team.prepared &&
           control->decision.after.completed_steps == control->progress.completed_steps + 1 &&
           (!control->team.gradients_print ||
            control->team.gradients_print == fingerprint_gradients(team->work->memory));
}

/* By the members' standings, since a new team's coordinator knows nothing of the last. */
static bool has_any_committed(const struct team *team) {
    const struct progress *after = &control_of(team)->decision.after;
    for (uint32_t i = 0; i < team->membership.count; i++) {
        const struct standing *other = team->verdict.data[i];
        if (other->completed_steps == after->completed_steps && other->history == after->history)
            return true;
    }
    return false;
}

static gradd_code use_interface(const char *name, char address[INET6_ADDRSTRLEN],
                                gradd_error *error) {
    const int family = strchr(address, ':') ? AF_INET6 : AF_INET;
    struct ifaddrs *all = NULL;
    getifaddrs(&all);
    const struct ifaddrs *each = all;
    while (each && (strcmp(each->ifa_name, name) != 0 || !each->ifa_addr ||
                    each->ifa_addr->sa_family != family))
        each = each->ifa_next;
    const bool found = each != NULL;
    if (found && family == AF_INET)
        inet_ntop(family, &((struct sockaddr_in *)each->ifa_addr)->sin_addr, address,
                  INET6_ADDRSTRLEN);
    else if (found)
        inet_ntop(family, &((struct sockaddr_in6 *)each->ifa_addr)->sin6_addr, address,
                  INET6_ADDRSTRLEN);
    freeifaddrs(all);
    return found
               ? GRADD_OK
               : FAIL(error, GRADD_INVALID_ARGUMENT,
                      "communication.interface is \"%s\", which has no IPv%d address on this node; "
                      "`ip address` lists them",
                      name, family == AF_INET ? 4 : 6);
}

/* Each member brings a greeting for every other, and then takes those that are meant for it. */
static gradd_code connect_engine(struct team *team, char address[INET6_ADDRSTRLEN],
                                 gradd_error *error) {
    const struct team_config *config = &config_of(team)->team;
    const struct engine_type *type = &gloo_engine;
    const struct engine_options options = {control_of(team)->team.rank, team->membership.count,
                                           address, config->peer_timeout};
    if (*config->interface)
        TRY(use_interface(config->interface, address, error));
    const size_t size = sizeof(uint64_t) + options.count * type->greeting_size;
    AUTO_FREE uint64_t *brought = malloc(size);
    if (!brought)
        return FAIL_NO_MEMORY(error);
    char *greetings = (char *)(brought + 1);
    TRY(end_exchange(team, type->open(&options, &team->engine, greetings, error), error));
    TRY(meet(team, TO_FORM, 0, brought, size, error));
    for (uint32_t i = 0; i < options.count; i++)
        memcpy(greetings + i * type->greeting_size,
               (const char *)team->verdict.data[i] + sizeof *brought +
                   options.index * type->greeting_size,
               type->greeting_size);
    start_exchange(team);
    return end_exchange(team, type->connect(team->engine, greetings, error), error);
}

/* It is connected at its first use in each membership, once the members are known to agree. */
static gradd_code need_engine(struct team *team, gradd_error *error) {
    if (team->engine)
        return GRADD_OK;
    const gradd_code code = connect_engine(team, team->address, error);
    if (code != GRADD_OK && code != TEAM_REGROUPS && code != GRADD_PEER_LOST) {
        char why[800];
        (void)snprintf(why, sizeof why, "has failed: %.700s", error->message);
        member_leave(team->member, why);
    }
    return code;
}

gradd_code team_form(struct team *team, bool *committed, gradd_error *error) {
    struct team_record *record = &control_of(team)->team;
    *committed = false;
    if (!team->member)
        return FAIL(error, GRADD_PEER_LOST, "%.1000s", record->ending);
    if (member_is_current(team->member, team->membership.epoch))
        return GRADD_OK;
    disband(team);
    /* First without the others, who may be past that step and waiting for this rank's trainer. */
    uint64_t agreed;
    TRY(member_ask_agreed(team->member, &agreed, error));
    const bool in_doubt = is_in_doubt(team);
    if ((*committed = in_doubt && agreed == record->vote))
        return GRADD_OK;
    TRY(member_await(team->member, &team->membership, team->address, error));
    record->world_size = team->membership.count;
    for (uint32_t i = 0; i < team->membership.count; i++)
        if (team->membership.ranks[i] == record->place.rank)
            record->rank = i;
    struct standing standing = standing_of(team);
    TRY(meet(team, TO_FORM, 0, &standing.digest, sizeof standing, error));
    *committed = in_doubt && has_any_committed(team);
    record->prepared = *committed;
    return GRADD_OK;
}

/* ---- Joining ---- */

gradd_code team_join(struct team *team, gradd_error *error) {
    struct standing standing = standing_of(team);
    TRY(meet(team, TO_JOIN, 0, &standing.digest, sizeof standing, error));
    const struct standing *first = team->verdict.data[0];
    for (uint32_t i = 1; i < team->membership.count; i++) {
        const struct standing *other = team->verdict.data[i];
        /* A job that has neither step nor history may yet load a checkpoint. The sync checks it. */
        if (first->history && other->history &&
            (other->completed_steps != first->completed_steps || other->history != first->history))
            return FAIL(error, GRADD_FAILED_PRECONDITION,
                        "rank 0 has step %" PRIu64 " of its job, but rank %u has step %" PRIu64
                        "%s; start all ranks with resume=\"never\", and restore a checkpoint",
                        first->completed_steps, team->membership.ranks[i], other->completed_steps,
                        other->completed_steps == first->completed_steps ? " of another run" : "");
    }
    return GRADD_OK;
}

gradd_code team_sync(struct team *team, uint32_t first_tensor, gradd_error *error) {
    const struct memory *memory = team->work->memory;
    if (!job_is_replica(&memory->config))
        return check_in(team, TO_END_SYNC, 0, error);
    TRY(check_in(team, TO_SYNC, first_tensor, error));
    TRY(need_engine(team, error));
    start_exchange(team);
    TRY(end_exchange(team, broadcast_weights(team->engine, memory, first_tensor, error), error));
    TRY(check_in(team, TO_END_SYNC, 0, error));
    memory->control->team.synced = memory->cuts.count.tensors;
    team->failures = 0;
    return GRADD_OK;
}

/* ---- The step ---- */

struct readiness {
    uint64_t digest;
    float unscale;
    uint32_t overflow;
    uint8_t marks[];
};

gradd_code team_exchange(struct team *team, struct step_inputs *inputs, gradd_error *error) {
    struct work *work = team->work;
    struct job_control *control = control_of(team);
    const uint32_t tensors = work->memory->cuts.count.tensors;
    if (control->team.synced != tensors)
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "the other ranks do not know the newest parameters; send Sync on every rank");
    AUTO_FREE struct readiness *own = malloc(sizeof *own + tensors);
    if (!own)
        return FAIL_NO_MEMORY(error);
    *own = (struct readiness){0, work->unscale, decide_overflowed(inputs)};
    for (uint32_t i = 0; i < tensors; i++)
        own->marks[i] =
            control->marks[i] | (control->commit.counts[i].accumulated ? MARK_READY : 0);
    TRY(meet(team, TO_EXCHANGE, 0, &own->digest, sizeof *own + tensors, error));

    /* Within a window each sums its own gradients, but low bits that one drops, all must. */
    const bool ends_window = decide_ends_window(inputs);
    const uint8_t shared = ends_window ? UINT8_MAX : MARK_RELOADED;
    float unscales[MAX_RANKS];
    for (uint32_t member = 0; member < team->membership.count; member++) {
        const struct readiness *other = team->verdict.data[member];
        unscales[member] = other->unscale;
        inputs->request.overflow |= ends_window && other->overflow;
        for (uint32_t i = 0; i < tensors; i++)
            control->team.marks[i] |= other->marks[i] & shared;
    }
    if (!ends_window)
        return GRADD_OK;
    TRY(work_save_counts(work, error));
    work_gather(work, 0);
    if (inputs->request.overflow)
        return GRADD_OK;
    TRY(reducer_reserve(&team->reducer, work, error));
    TRY(pager_refresh(work->memory->pager, error));
    TRY(need_engine(team, error));
    start_exchange(team);
    TRY(end_exchange(
        team, reducer_run(&team->reducer, team->engine, work, team->isa, unscales, error), error));
    return pager_settle(work->memory->pager, error);
}

gradd_code team_commit(struct team *team, gradd_error *error) {
    struct job_control *control = control_of(team);
    struct team_record *record = &control->team;
    struct progress *after = &control->decision.after;
    after->history = XXH3_64bits_withSeed(record->place.secret, TEAM_SECRET_SIZE,
                                          team->membership.epoch << 40 ^ after->completed_steps) |
                     1;
    record->vote = facts_digest((struct agenda){team->work->memory, TO_COMMIT, 0});
    record->gradients_print = 0;
    atomic_signal_fence(memory_order_seq_cst);
    record->prepared = true;
    crash_point("prepared");
    const gradd_code code = check_in(team, TO_COMMIT, 0, error);
    crash_point("voted");
    if (code == GRADD_OK)
        team->failures = 0;
    else if (code == GRADD_INVALID_ARGUMENT)
        record->prepared = false;
    return code;
}

void team_note_doubt(struct team *team) {
    struct team_record *record = &control_of(team)->team;
    if (record->prepared && !record->gradients_print)
        record->gradients_print = fingerprint_gradients(team->work->memory);
}
