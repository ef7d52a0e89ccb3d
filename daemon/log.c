#include "daemon/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "common/text.h"

void log_event(const char *format, ...) {
    char raw[1536];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    char line[sizeof raw];
    text_printable(line, sizeof line, raw);

    const time_t now = time(NULL);
    struct tm utc;
    char stamp[32];
    (void)strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &utc));
    (void)fprintf(stderr, "%s gradd: %s\n", stamp, line);
}
