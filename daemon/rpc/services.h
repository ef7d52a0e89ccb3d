/* The methods of gradd.proto's services. */
#pragma once

#include "daemon/rpc/server.h"

extern const struct method method_session;
extern const struct method method_status, method_list_jobs, method_get_job, method_remove_job,
    method_collect;
