/* A team's engine: connecting it, and what follows when an exchange fails. */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>

#include "common/crash.h"
#include "daemon/runner/team/meeting.h"

void team_disband(struct team *team) {
    if (team->engine)
        team->engine->type->close(team->engine);
    team->engine = NULL;
    team->membership.epoch = 0;
    team->routed = false;
}

static void start_exchange(struct team *team) {
    member_guard(team->member, team->membership.epoch, team->engine);
}

gradd_code team_end_exchange(struct team *team, gradd_code code, gradd_error *error) {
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
    team_disband(team);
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
    TRY(team_end_exchange(team, type->open(&options, &team->engine, greetings, error), error));
    TRY(team_meet(team, TO_FORM, 0, brought, size, error));
    for (uint32_t i = 0; i < options.count; i++)
        memcpy(greetings + i * type->greeting_size,
               (const char *)team->verdict.data[i] + sizeof *brought +
                   options.index * type->greeting_size,
               type->greeting_size);
    start_exchange(team);
    return team_end_exchange(team, type->connect(team->engine, greetings, error), error);
}

gradd_code team_begin_exchange(struct team *team, gradd_error *error) {
    const gradd_code code = team->engine ? GRADD_OK : connect_engine(team, team->address, error);
    if (code == GRADD_OK) {
        start_exchange(team);
    } else if (code != TEAM_REGROUPS && code != GRADD_PEER_LOST) {
        char why[800];
        (void)snprintf(why, sizeof why, "has failed: %.700s", error->message);
        member_leave(team->member, why);
    }
    return code;
}
