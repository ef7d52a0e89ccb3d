/* The daemon's log: one line per event on standard error. Any thread. */
#pragma once

/* The line is made printable, so it may quote anything that a user sent. */
void log_event(const char *format, ...) __attribute__((format(printf, 1, 2)));
