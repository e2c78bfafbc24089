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

static _Thread_local struct fault_watch *current_watch;

void fault_watch_start(struct fault_watch *watch)
{
    watch->fault.kind = ERROR_NONE;
    watch->outer = current_watch;
    current_watch = watch;
}

bool fault_watch_end(struct fault_watch *watch, bool is_done, struct error *error)
{
    current_watch = watch->outer;
    if (!watch->fault.kind)
        return is_done;
    fault_note(&watch->fault);
    /* Where it was not passed over, the callers have added what they know. */
    if (is_done || error->kind != watch->fault.kind || !strstr(error->message, watch->fault.message))
        *error = watch->fault;
    return false;
}

void fault_note(const struct error *fault)
{
    if (current_watch && !current_watch->fault.kind && fault->kind)
        current_watch->fault = *fault;
}

static bool is_fault(int number)
{
    return number == EIO || number == ENOMEM || number == EMFILE || number == ENFILE || number == ETIMEDOUT ||
           number == ENOTCONN || number == ESTALE;
}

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
    int number = errno;
    const char *cause = strerror_r(number, buffer, sizeof buffer);
    error->kind = ERROR_SYSTEM;
    error->hint[0] = '\0';
    FORMAT_INTO(error->message, format);
    append_cause(error, cause);
    if (is_fault(number))
        fault_note(error);
}

void error_record_no_memory(struct error *error)
{
    error_record(error, ERROR_SYSTEM, "out of memory");
    fault_note(error);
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
