/* A node's and a job's configuration. Both are plain values that own no memory. Any thread. */
#pragma once

#include <limits.h>

#include "common/settings.h"

enum { LEVEL_NAME_SIZE = 64 };

struct level_config {
    char name[LEVEL_NAME_SIZE];
    uint64_t capacity_mb;
};

struct node_config {
    char socket[PATH_MAX];    /* empty for the default */
    char state_dir[PATH_MAX]; /* empty for none */
    uint64_t threads;         /* per job; 0 for one per CPU of the trainer */
    uint64_t max_jobs;
    double retention; /* durations are in seconds */
    double runner_timeout;
    double idle_exit; /* 0 for never */
    struct level_config host;
};

enum { LOSS_SCALE_NONE = 0, LOSS_SCALE_DYNAMIC = -1 };

struct job_config {
    double loss_scale; /* one of the two above, or a fixed scale */
    uint64_t accumulation_steps;
};

/* For the functions of settings.h, with a struct node_config and a struct job_config. */
extern const struct settings node_settings;
extern const struct settings job_settings;

/* Every loss scale stays in this range, so that two of them multiplied still fit a float. */
#define LEAST_LOSS_SCALE 0x1p-60
#define MOST_LOSS_SCALE 0x1p60
#define FIRST_DYNAMIC_LOSS_SCALE 65536.0
