/* Which codec a team's tensors travel in (docs/slow-links.md). As for team.h. */
#pragma once

#include "daemon/runner/exchange/own.h"

struct team;

/* For one membership. Zero it at first. */
struct compression {
    bool chosen;
    enum compression_method method; /* never "auto" */
    struct lossy_coding coding;
    uint8_t sparse[MAX_TENSORS / 8]; /* a bit for each gradient that was mostly zero on some rank */
};

/* Comes after team_need_routes(), and before anything is exchanged along them. */
gradd_code team_choose_method(struct team *team, gradd_error *error);

/* Sets how a part's gradient travels in the coming update. It is the same on every member. */
void compression_of_gradient(const struct team *team, struct load_part *part);
/* Likewise for what a member has staged itself. */
enum carriage compression_of_change(const struct team *team, uint32_t tensor);

/* Takes the members' MARK_SPARSE for the exchanges that follow. */
void compression_note_marks(struct team *team);
