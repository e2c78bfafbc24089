/* A bar on standard error, if that is a terminal. One at a time. */
#pragma once

#include "ckptfs.h"

/* Makes the options report to the bar. */
void progress_bar_start(struct ckptfs_options *options, const char *label);
/* Wipes it. Call before printing anything else. */
void progress_bar_end(void);

/* Fills `text`, which has room for `width` characters and a NUL, with # for a fraction of its width. */
void draw_bar(char *text, int width, double fraction);
