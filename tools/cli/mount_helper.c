/* mount(8) has its own letters and exit statuses for its helpers: there, -f means to mount nothing. */
#include "cli.h"

#include <unistd.h>

enum { HELPER_USAGE = 1, HELPER_FAILED = 32 };

int run_mount_helper(int count, char **arguments)
{
    static struct invocation invocation;
    static char no_options[] = "";
    char *options = no_options;
    bool is_fake = false, is_misused = false;
    for (int letter; (letter = getopt(count, arguments, "sfnvt:o:")) != -1;) {
        is_misused |= letter == '?' || (letter == 'o' && options != no_options);
        is_fake |= letter == 'f';
        options = letter == 'o' ? optarg : options;
    }
    if (is_misused || count - optind != 2) {
        report(CKPTFS_USAGE, "usage: mount.ckptfs SRC DIR [-sfnv] [-o OPTION,...]");
        return HELPER_USAGE;
    }
    char *line[] = { arguments[0],          "mount", "-o", options, "--", arguments[optind],
                     arguments[optind + 1], NULL };
    optind = 0; /* starts getopt afresh */
    if (!invocation_parse(&invocation, sizeof line / sizeof *line - 1, line))
        return HELPER_USAGE;
    return is_fake || run_mount(&invocation) == CKPTFS_OK ? 0 : HELPER_FAILED;
}
