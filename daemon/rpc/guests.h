/* Peer.Carry: this daemon as a parameter server. In a trainer's place, it drives each guest's job
 * (common/servers.h) by the orders of that job's patron. The loop's thread only. */
#pragma once

#include "daemon/jobs/job.h"

struct guests {
    struct jobs *jobs;
    struct guest *first;
};

/* From here on it takes the orders of the jobs' cluster, if there is one. */
void guests_open(struct guests *guests, struct jobs *jobs);
