/* The commands and options, told to people and to shells. */
#include "options.h"

#include <ctype.h>
#include <string.h>

void print_help(const struct command *command)
{
    if (command) {
        printf("Usage: ckptfs %s %s [OPTION]...\n  %s\n", command->name, command->operands, command->summary);
    } else {
        puts("ckptfs shows a sharded training checkpoint as a Hugging Face model folder.\n\nUsage:");
        for (const struct command *each = commands; each->name; each++)
            printf("  ckptfs %-7s %-13s %s\n", each->name, each->operands, each->summary);
    }
    puts("\nOptions:");
    for (const struct setting *setting = settings; setting->name; setting++) {
        if (command && !(setting->commands & command->flag))
            continue;
        printf(setting->letter ? "  -%c, " : "  ", setting->letter);
        printf("--%s%s%s\n        ", setting->name, setting->value ? " " : "",
               setting->value ? setting->value : "");
        for (const struct command *each = commands; !command && each->name; each++)
            if ((setting->commands & READERS) != READERS && setting->commands & each->flag)
                printf(setting->commands < 2 * each->flag ? "%s: " : "%s, ", each->name);
        puts(setting->help);
    }
    puts("\nExit status: 0 done, 1 failed, 2 wrong usage, 3 the checkpoint is incomplete. See ckptfs(1).");
}

/* A capital marks a placeholder, as in SIZE|none and last:N; what is in brackets is optional. */
static void print_choices(const char *choices)
{
    for (const char *choice = choices; *choice; choice += *choice == '|') {
        int size = (int)strcspn(choice, "|[");
        if (!isupper((unsigned char)choice[0]) && !isupper((unsigned char)choice[size - 1]))
            printf("%.*s\n", size, choice);
        choice += strcspn(choice, "|");
    }
}

void print_completions(const char *command_name, const char *previous, const char *word)
{
    unsigned flag = *command_name ? MOUNT : ALL;
    for (const struct command *command = commands; command->name; command++) {
        if (!*command_name && *word != '-')
            printf("%s\t%s\n", command->name, command->summary);
        if (strcmp(command->name, command_name) == 0)
            flag = command->flag;
    }
    for (const struct setting *setting = settings; setting->name; setting++) {
        if (*word == '-' && (setting->commands & flag) == flag)
            printf("--%s\t%s\n", setting->name, setting->help);
        else if (setting->value && strncmp(previous, "--", 2) == 0 &&
                 strcmp(previous + 2, setting->name) == 0)
            print_choices(setting->value);
    }
}
