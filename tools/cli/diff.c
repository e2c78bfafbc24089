#include "outcome.h"
#include "progress_bar.h"

#include <math.h>
#include <string.h>

enum { BAR_COLUMNS = 24, MOST_ROWS = 20 };

/* JSON has no infinity. */
static double relative_change(const cJSON *entry)
{
    double relative = number_of(entry, "relative_change");
    return isnan(relative) ? INFINITY : relative;
}

static void print_side(const cJSON *side)
{
    char *shape = cJSON_Print(item_of(side, "shape"));
    printf("%s %s", text_of(side, "dtype"), shape ? shape : "");
    cJSON_free(shape);
}

static void print_tensor(const cJSON *tensor)
{
    const cJSON *first = item_of(tensor, "first"), *second = item_of(tensor, "second");
    if (item_of(tensor, "changed"))
        printf("%10.3g %10.3g %12.0f", relative_change(tensor), number_of(tensor, "largest_change"),
               number_of(tensor, "changed"));
    else
        printf("%34s", cJSON_IsNull(first)    ? "only in B"
                       : cJSON_IsNull(second) ? "only in A"
                                              : "not comparable");
    printf("  %s", text_of(tensor, "name"));
    if (strncmp(text_of(tensor, "status"), "other_", strlen("other_")) == 0) {
        fputs(": ", stdout);
        print_side(first);
        fputs(" in A, ", stdout);
        print_side(second);
        fputs(" in B", stdout);
    }
    if (number_of(tensor, "not_finite") > 0)
        printf(" (%.0f NaN or Inf)", number_of(tensor, "not_finite"));
    putchar('\n');
}

static void print_tensors(const cJSON *tensors, bool lists_all)
{
    const cJSON *tensor;
    size_t counts[2] = { 0 }; /* apart, so that unpaired names do not crowd out the changes */
    size_t hidden = 0;
    printf("%10s %10s %12s  %s\n", "relative", "largest", "changed", "tensor");
    cJSON_ArrayForEach (tensor, tensors) {
        if (strcmp(text_of(tensor, "status"), "same") == 0)
            continue;
        if (lists_all || counts[item_of(tensor, "changed") != NULL]++ < MOST_ROWS)
            print_tensor(tensor);
        else
            hidden++;
    }
    if (hidden)
        printf("%34s  %zu more, which --tensors lists\n", "", hidden);
}

static void print_layers(const cJSON *layers)
{
    const cJSON *layer;
    char bar[BAR_COLUMNS + 1];
    double longest = 0;
    cJSON_ArrayForEach (layer, layers)
        if (isfinite(relative_change(layer)) && relative_change(layer) > longest)
            longest = relative_change(layer);
    printf("\n%10s %*s layer\n", "relative", BAR_COLUMNS, "");
    cJSON_ArrayForEach (layer, layers) {
        draw_bar(bar, BAR_COLUMNS, relative_change(layer) / (longest ? longest : 1));
        printf("%10.3g %s %s\n", relative_change(layer), bar, text_of(layer, "name"));
    }
}

static void print_difference(const cJSON *result, const struct invocation *invocation)
{
    const cJSON *total = item_of(result, "total");
    int count = cJSON_GetArraySize(item_of(result, "tensors"));
    if (cJSON_IsTrue(item_of(result, "same"))) {
        printf("all %d tensors are the same\n", count);
        return;
    }
    print_tensors(item_of(result, "tensors"), invocation->wants_tensors);
    if (number_of(total, "changed") > 0)
        print_layers(item_of(result, "layers"));
    printf("\n%.0f of %d tensors differ; relative change %.3g, largest %.3g\n",
           number_of(result, "differing"), count, relative_change(total), number_of(total, "largest_change"));
}

int run_diff(struct invocation *invocation)
{
    struct ckptfs_error error;
    struct ckptfs_options *options = &invocation->options;
    options->hides_other_views = options->hides_param_groups = true;
    progress_bar_start(options, "comparing");
    OPENED *first = ckptfs_open(invocation->operands[0], options, &error);
    OPENED *second = first ? ckptfs_open(invocation->operands[1], options, &error) : NULL;
    if (!second)
        return report_error(&error);
    report_checkpoint(first, "A");
    report_checkpoint(second, "B");
    return print_outcome(ckptfs_diff(first, second, &error), &error, invocation, "same", print_difference);
}
