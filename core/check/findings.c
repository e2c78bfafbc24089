#include "check/findings.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void findings_destroy(struct findings *findings)
{
    arena_destroy(&findings->arena);
}

void findings_add(struct findings *findings, struct finding finding, const char *format, ...)
{
    char message[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    for (char *end = message; (end = strchr(end, '\n'));)
        *end = ' ';
    text_make_printable(message);

    pthread_mutex_lock(&findings->lock);
    if ((finding.message = arena_string(&findings->arena, message, strlen(message), &findings->error)))
        (void)vector_push(&findings->arena, &findings->list, finding, &findings->error);
    pthread_mutex_unlock(&findings->lock);
}

void findings_add_error(struct findings *findings, const struct error *error, const char *file,
                        const char *tensor)
{
    const char *kind = error->kind == ERROR_INCOMPLETE    ? "incomplete"
                       : error->kind == ERROR_UNSUPPORTED ? "refused"
                                                          : "unreadable";
    findings_add(findings, (struct finding){ .kind = kind, .file = file, .tensor = tensor }, "%s%s%s%s%s",
                 tensor ? tensor : "", tensor ? ": " : "", error->message, *error->hint ? ". " : "",
                 error->hint);
}

static int compare_findings(const void *a, const void *b)
{
    const struct finding *x = a, *y = b;
    int order = strcmp(x->kind, y->kind);
    return order ? order : strverscmp(x->message, y->message);
}

static bool append(cJSON *list, const struct finding *finding, struct error *error)
{
    cJSON *entry = cJSON_CreateObject();
    return json_append(list, entry, error) &&
           json_add(entry, "kind", json_create_text(finding->kind), error) &&
           json_add(entry, "file", json_create_text(finding->file), error) &&
           json_add(entry, "tensor", json_create_text(finding->tensor), error) &&
           json_add(entry, "message", json_create_text(finding->message), error);
}

bool findings_to_json(struct findings *findings, cJSON *report, struct error *error)
{
    static const char *const keys[SEVERITY_COUNT] = { "findings", "warnings", "unchecked" };
    cJSON *lists[SEVERITY_COUNT];
    if (findings->error.kind)
        return error_set(error, findings->error.kind, "%s", findings->error.message);
    for (size_t i = 0; i < SEVERITY_COUNT; i++)
        if (!json_add(report, keys[i], lists[i] = cJSON_CreateArray(), error))
            return false;
    if (findings->list.count)
        qsort(findings->list.items, findings->list.count, sizeof *findings->list.items, compare_findings);
    vector_each (finding, &findings->list) {
        bool is_repeat = finding > findings->list.items && compare_findings(finding - 1, finding) == 0;
        if (!is_repeat && !append(lists[finding->severity], finding, error))
            return false;
    }
    return json_add(report, "ok", cJSON_CreateBool(!lists[SEVERITY_FINDING]->child), error);
}
