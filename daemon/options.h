/* gradd's command line and environment. */
#pragma once

#include "common/config.h"
#include "kernels/kernels.h"

struct options {
    struct node_config config; /* the file, overridden by flags; `socket` is always set */
    enum isa isa;
};

enum { KEEP_GOING = -1, EXIT_USAGE = 2 };

/* Returns KEEP_GOING, or an exit status after it has printed the help or an error. */
int options_parse(int argc, char **argv, struct options *out);
