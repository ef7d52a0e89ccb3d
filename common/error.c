#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"

void error_set(gradd_error *error, gradd_code code, const char *format, ...) {
    if (!error)
        return;
    char raw[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    error->code = code;
    text_printable(error->message, sizeof error->message, raw);
}
