/* The compressed exchange of direct.h. It takes the lanes, the buckets and the order of the host's
 * "direct" route, and so gives its bits. With a hierarchy, only the first member of each node takes
 * that route, with the node's sum. The main thread only. */
#pragma once

#include "daemon/runner/exchange/direct.h"

/* In place of a buffer: zeros are exchanged, and nothing is kept. */
#define NO_BUFFER BUFFER_COUNT

/* As exchange_staged(), for parts whose terms are in that buffer, wherever their segments have it.
 * Those that are not CARRY_LOSSY take the lossless codec. The stream has no collective left. */
gradd_code coded_exchange(struct direct direct, enum buffer terms, gradd_error *error);

/* Makes the connections that it needs, which take memory on the GPU. It uses no load. */
gradd_code coded_connect(struct direct direct, gradd_error *error);
