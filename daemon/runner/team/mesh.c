/* A team's engine: connecting it, and what follows when an exchange fails. */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>

#include "common/crash.h"
#include "daemon/runner/team/meeting.h"

void team_close_engine(struct engine **engine) {
    if (*engine)
        (*engine)->type->close(*engine);
    *engine = NULL;
}

void team_disband(struct team *team) {
    merge_abandon(team);
    memset(&team->compression, 0, sizeof team->compression);
    team_close_engine(&team->engine);
    team_close_engine(&team->gpu_engine);
    team->membership.epoch = 0;
    team->routed = team->chosen = team->settled = false;
    early_forget(&team->early);
}

static void start_exchange(struct team *team) {
    member_guard(team->member, team->membership.epoch, team->engine);
}

static void count_bytes(const struct team *team, struct engine *engine) {
    if (!engine)
        return;
    control_of(team)->team.bytes_sent += engine->bytes_sent;
    engine->bytes_sent = 0;
}

static void report_failure(struct team *team, const gradd_error *cause) {
    const bool counts =
        !team->serves_latecomers && device_check(team->device, &(gradd_error){0}) == GRADD_OK;
    char farewell[640] = "";
    if (counts && team->failures++ >= config_of(team)->max_retries)
        (void)snprintf(farewell, sizeof farewell,
                       "could not exchange with the others in %u attempt%s (%.400s); check the "
                       "firewall and communication.interface or port_range",
                       team->failures, team->failures == 1 ? "" : "s", cause->message);
    member_report_failure(team->member, team->membership.epoch, farewell);
}

gradd_code team_end_exchange(struct team *team, gradd_code code, gradd_error *error) {
    const uint64_t epoch = team->membership.epoch;
    member_guard(team->member, epoch, NULL);
    if (code == GRADD_OK && fault_point("exchange", ECONNRESET))
        code = FAIL(error, GRADD_PEER_LOST, "%m");
    control_of(team)->team.coded_bytes += team->exchange.sent_bytes;
    control_of(team)->team.dense_bytes +=
        team->exchange.dense_bytes * config_of(team)->team.local_steps;
    team->exchange.sent_bytes = team->exchange.dense_bytes = 0;
    count_bytes(team, team->engine);
    count_bytes(team, team->gpu_engine);
    if (code == GRADD_OK)
        return code;
    if (member_is_current(team->member, epoch))
        report_failure(team, error);
    team_disband(team);
    TRY(device_check(team->device, error)); /* which no other attempt would mend */
    return TEAM_REGROUPS;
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

gradd_code team_swap_greetings(struct team *team, void *greetings, size_t size,
                               gradd_error *error) {
    const uint32_t count = team->membership.count;
    AUTO_FREE uint64_t *brought = malloc(sizeof *brought + count * size);
    if (!brought)
        return FAIL_NO_MEMORY(error);
    memcpy(brought + 1, greetings, count * size);
    TRY(team_meet(team, TO_FORM, 0, brought, sizeof *brought + count * size, error));
    for (uint32_t i = 0; i < count; i++)
        memcpy((char *)greetings + i * size,
               (const char *)team->verdict.data[i] + sizeof *brought +
                   control_of(team)->team.rank * size,
               size);
    return GRADD_OK;
}

static gradd_code connect_engine(struct team *team, char address[INET6_ADDRSTRLEN],
                                 gradd_error *error) {
    const struct team_config *config = &config_of(team)->team;
    const struct engine_type *type = &gloo_engine;
    const struct engine_options options = {control_of(team)->team.rank,
                                           team->membership.count,
                                           address,
                                           .timeout = config->peer_timeout,
                                           .first_port = config->ports.first,
                                           .last_port = config->ports.last};
    if (*config->interface)
        TRY(use_interface(config->interface, address, error));
    AUTO_FREE void *greetings = calloc(options.count, type->greeting_size);
    if (!greetings)
        return FAIL_NO_MEMORY(error);
    TRY(team_end_exchange(team, type->open(&options, &team->engine, greetings, error), error));
    TRY(team_swap_greetings(team, greetings, type->greeting_size, error));
    crash_point("connecting");
    start_exchange(team);
    return team_end_exchange(team, type->connect(team->engine, greetings, error), error);
}

gradd_code team_begin_exchange(struct team *team, gradd_error *error) {
    const gradd_code code = team->engine ? GRADD_OK : connect_engine(team, team->address, error);
    if (code == GRADD_OK) {
        const struct roster *roster = &team->exchange.roster;
        for (uint32_t i = 0; i < roster->count && team->routed; i++)
            team->engine->near[i] = roster->node[i] == control_of(team)->team.place.node;
        start_exchange(team);
    } else if (code != TEAM_REGROUPS && code != GRADD_PEER_LOST) {
        char why[800];
        (void)snprintf(why, sizeof why, "has failed: %.700s", error->message);
        member_leave(team->member, why);
    }
    return code;
}
