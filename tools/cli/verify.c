#include "outcome.h"
#include "progress_bar.h"

static void print_list(const cJSON *list, const char *label, int most)
{
    const cJSON *entry;
    int count = 0;
    cJSON_ArrayForEach (entry, list)
        if (count++ < most)
            printf("%-12s%s\n", label, text_of(entry, "message"));
    if (count > most)
        printf("%-12s%d more, which --json lists\n", label, count - most);
}

static void print_verification(const cJSON *result, const struct invocation *invocation)
{
    enum { MOST_FINDINGS = 50, MOST_OTHERS = 8 };
    const cJSON *checked = item_of(result, "checked");
    int count = cJSON_GetArraySize(item_of(result, "findings"));
    (void)invocation;
    if (text_of(result, "run"))
        printf("run         %s (one checkpoint of it is verified)\n", text_of(result, "run"));
    printf("checkpoint  %s\n", text_of(result, "checkpoint"));
    printf("checked     %.0f checksums in %.0f files; %.0f tensors and %.0f moments for NaN and Inf\n",
           number_of(checked, "checksums"), number_of(checked, "files"), number_of(checked, "tensors"),
           number_of(checked, "moments"));
    printf("compared    %.0f working copies, %.0f replicas, %.0f ties\n",
           number_of(checked, "working_copies"), number_of(checked, "replicas"), number_of(checked, "ties"));
    print_list(item_of(result, "unchecked"), "not checked", MOST_OTHERS);
    print_list(item_of(result, "warnings"), "warning", MOST_OTHERS);
    print_list(item_of(result, "findings"), "FOUND", MOST_FINDINGS);
    if (count)
        printf("result      %d problem%s\n", count, count == 1 ? "" : "s");
    else
        puts("result      no damage found");
}

int run_verify(struct invocation *invocation)
{
    struct ckptfs_error error;
    if (invocation->options.average)
        return report(CKPTFS_USAGE, "an average has no files to verify; verify each of its checkpoints");
    progress_bar_start(&invocation->options, "verifying");
    char *json = ckptfs_verify(invocation->operands[0], &invocation->options, &error);
    return print_outcome(json, &error, invocation, "ok", print_verification);
}
