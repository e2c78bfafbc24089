/* Prints the seconds that the C library takes to open a checkpoint and read tensors into new memory.
 *
 *     library-timer SOURCE BASE [PART]
 *
 * Reads the tensors whose names contain PART, or with no PART only opens it. BASE is the option --base, or
 * empty. */

#include "timing.h"

#include <ckptfs_tensors.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    if (argc != 3 && argc != 4)
        errx(2, "usage: library-timer SOURCE BASE [PART]");
    double start = now_seconds();
    struct ckptfs_error error;
    struct ckptfs_options options = { .base = *argv[2] ? argv[2] : NULL,
                                      .hides_other_views = true,
                                      .hides_param_groups = true };
    struct ckptfs *checkpoint = ckptfs_open(argv[1], &options, &error);
    size_t count = 0, wanted = 0;
    struct ckptfs_tensor *tensors = checkpoint ? ckptfs_list_tensors(checkpoint, &count, &error) : NULL;
    if (!tensors)
        errx(1, "%s", error.message);
    if (argc == 3)
        exit(0);
    struct ckptfs_slice *slices = calloc(count, sizeof *slices);
    for (size_t i = 0; slices && i < count; i++) {
        size_t size = tensors[i].element_bytes;
        for (unsigned d = 0; d < tensors[i].rank; d++)
            size *= tensors[i].shape[d];
        if (strstr(tensors[i].name, argv[3]))
            slices[wanted++] =
                (struct ckptfs_slice){ .name = tensors[i].name, .out = malloc(size), .out_bytes = size };
    }
    if (!wanted || !ckptfs_read_slices(checkpoint, slices, wanted, CKPTFS_HOST, &error))
        errx(1, "%s", wanted ? error.message : "no tensor has such a name");
    printf("%.6f\n", now_seconds() - start);
    exit(0);
}
