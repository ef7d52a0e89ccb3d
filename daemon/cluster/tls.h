/* The node's credential, and what both ends of a connection between daemons agree on. Any thread.
 */
#pragma once

#include <grpc/grpc_security.h>

#include "common/config.h"

enum { PEER_PROTOCOL = 1 };
#define PEER_SERVICE "/gradd.v1.Peer/"

struct tls {
    grpc_channel_credentials *client;
    grpc_server_credentials *server;
};

/* Reads the three files, and refuses them unless they belong together. */
gradd_code tls_load(struct tls *out, const struct cluster_config *config, gradd_error *error);
void tls_free(struct tls *tls);

/* Constant. */
const grpc_channel_args *tls_channel_args(void);
