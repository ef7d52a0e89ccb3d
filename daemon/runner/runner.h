/* A runner: the child process that does one job's work, as the job's owner. */
#pragma once

/* Serves the channel of common/channel.h until it closes. Returns the exit status. */
int runner_main(void);
