#include "daemon/runner/team/meeting.h"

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

gradd_code team_meet(struct team *team, enum occasion occasion, uint32_t first_tensor,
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

gradd_code team_meet_unevenly(struct team *team, enum occasion occasion, uint64_t *brought,
                              size_t least, size_t size, gradd_error *error) {
    const struct agenda agenda = {team->work->memory, occasion, 0};
    const struct verdict *verdict = &team->verdict;
    *brought = facts_digest(agenda);
    TRY(member_meet(team->member, team->membership.epoch, brought, size, &team->verdict, error));
    /* Digests first, so that it names the same two members as one that is in team_meet(). */
    for (uint32_t i = 0; i < team->membership.count; i++)
        if (verdict->size[i] < sizeof *brought ||
            *(const uint64_t *)verdict->data[i] != *(const uint64_t *)verdict->data[0])
            return name_difference(team, agenda, i, error);
    for (uint32_t i = 0; i < team->membership.count; i++)
        if (verdict->size[i] < least)
            return name_difference(team, agenda, i, error);
    return GRADD_OK;
}

gradd_code team_check_in(struct team *team, enum occasion occasion, uint32_t first_tensor,
                         gradd_error *error) {
    return team_meet(team, occasion, first_tensor, &(uint64_t){0}, sizeof(uint64_t), error);
}
