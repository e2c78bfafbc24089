#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define FORMAT_INTO(buffer, format)                                                                          \
    do {                                                                                                     \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        vsnprintf(buffer, sizeof(buffer), format, arguments);                                                \
        va_end(arguments);                                                                                   \
    } while (0)

static void append_cause(struct error *error, const char *cause)
{
    size_t used = strlen(error->message);
    snprintf(error->message + used, sizeof error->message - used, ": %s", cause);
}

void error_record(struct error *error, enum error_kind kind, const char *format, ...)
{
    error->kind = kind;
    error->hint[0] = '\0';
    FORMAT_INTO(error->message, format);
}

void error_record_errno(struct error *error, const char *format, ...)
{
    char buffer[128];
    const char *cause = strerror_r(errno, buffer, sizeof buffer);
    error->kind = ERROR_SYSTEM;
    error->hint[0] = '\0';
    FORMAT_INTO(error->message, format);
    append_cause(error, cause);
}

void error_record_prefix(struct error *error, const char *format, ...)
{
    char cause[sizeof error->message];
    memcpy(cause, error->message, sizeof cause);
    FORMAT_INTO(error->message, format);
    append_cause(error, cause);
}

void error_record_hint(struct error *error, const char *format, ...)
{
    FORMAT_INTO(error->hint, format);
}
