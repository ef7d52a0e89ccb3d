/* A runner's seat in its team. A thread keeps the link to the coordinator alive, leaves when the
 * trainer or gradd has gone, and aborts the engine when the membership changes. The main thread
 * calls these. */
#pragma once

#include "common/job_memory.h"
#include "daemon/runner/exchange/engine.h"
#include "daemon/runner/team/link.h"
#include "daemon/runner/team/offers.h"

/* The membership has changed, or an exchange has failed: form anew, and start again. It never
 * leaves the runner. */
#define TEAM_REGROUPS GRADD_INTERRUPTED

struct member;

/* What each member brought to a meeting, 8-byte aligned. */
struct verdict {
    const void *data[MAX_RANKS];
    uint64_t size[MAX_RANKS];
};

gradd_code member_start(struct job_control *control, const struct team_config *config,
                        struct member **out, gradd_error *error);

/* Tells the others, unless the team is over. `why` follows "rank N". */
void member_leave(struct member *own, const char *why);
/* Leaves, if it has not. Accepts null. */
void member_stop(struct member *own);

/* Waits until every member is connected. `address` gets this one's, as the others reach it. */
gradd_code member_await(struct member *own, struct membership *out, char address[INET6_ADDRSTRLEN],
                        gradd_error *error);

/* Waits only for the coordinator, and gives the last word that every member brought. */
gradd_code member_ask_agreed(struct member *own, uint64_t *agreed, gradd_error *error);

bool member_is_current(struct member *own, uint64_t epoch);

/* While an engine is guarded, it is aborted as soon as that epoch is over, and the runner counts as
 * making progress, as it does in every wait here. Null ends that. */
void member_guard(struct member *own, uint64_t epoch, struct engine *engine);

/* Ends the epoch for all, and returns once it has ended. Close the engine only then: that fails the
 * others' exchanges too, and their reports must not overtake the one that has the cause. Gloo
 * closes by itself after a time-out, but then every member has been waiting, and none knows more.
 *
 * Unless `farewell` is empty, this member leaves with it as by member_leave(), but only if its
 * report is the one that ends the epoch. */
void member_report_failure(struct member *own, uint64_t epoch, const char *farewell);

/* Carries out a round (offers.h). */
typedef gradd_code round_function(void *context, const void *round, size_t size,
                                  gradd_error *error);

/* `run` is called for the rounds that follow, from member_attend() or member_meet(). */
void member_offer(struct member *own, const struct offer *offer, round_function *run,
                  void *context);

/* It can be read when a round has been called, or the epoch has ended. */
int member_bell(const struct member *own);

/* Has the rounds that have been called. If `withdrawing`, no other comes until the next offer. */
gradd_code member_attend(struct member *own, uint64_t epoch, bool withdrawing, gradd_error *error);

/* Answers another member's question, on the seat's thread. If `at_rest`, the main thread does
 * nothing meanwhile. Returns `length` bytes to be freed; null says nothing. */
typedef void *answer_function(void *context, const void *question, size_t size, bool at_rest,
                              size_t *length);

/* The main thread is at rest from here until it says otherwise, and in every wait of this file but
 * member_report_failure()'s. */
void member_rest(struct member *own, bool resting, answer_function *answer, void *context);

/* Free the answer. GRADD_NOT_FOUND if that rank is no member; after TEAM_REGROUPS, just ask again.
 */
gradd_code member_ask(struct member *own, uint32_t rank, const void *question, size_t size,
                      void **answer, size_t *length, gradd_error *error);

/* Ends the epoch for all, and the next one has the ranks that wait to come back. */
void member_admit(struct member *own, uint64_t epoch);

/* Every member that stays connected gets the verdict, or none does. It is valid until the next
 * meeting. */
gradd_code member_meet(struct member *own, uint64_t epoch, const void *data, size_t size,
                       struct verdict *out, gradd_error *error);
