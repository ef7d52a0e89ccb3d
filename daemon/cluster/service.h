/* The Peer service, on the node's `listen` address. It has a gRPC server and threads of its own, so
 * no other call is reachable there, and neither TLS nor a peer's pages hold up the loop. */
#pragma once

#include "daemon/cluster/desk.h"
#include "daemon/cluster/lender.h"
#include "daemon/cluster/tls.h"

struct service;

/* The method that carries a request of this kind. */
const char *service_method(enum relay_kind kind);

gradd_code service_start(const char *address, const struct tls *tls, struct lender *lender,
                         struct desk *desk, uint64_t instance, struct service **out,
                         gradd_error *error);

/* Drops every connection and frees it. Not on the loop's thread, which it may wait for. */
void service_stop(struct service *service);
