#include "progress_bar.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { BAR_COLUMNS = 30, USUAL_COLUMNS = 80 };

#define REDRAW_SECONDS 0.1

static struct {
    pthread_mutex_t lock;
    const char *label;
    double started, drawn; /* under lock; 0 until the first report */
} bar = { .lock = PTHREAD_MUTEX_INITIALIZER };

void draw_bar(char *text, int width, double fraction)
{
    for (int i = 0; i < width; i++)
        text[i] = i < fraction * width ? '#' : ' ';
    text[width] = '\0';
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* A line that wraps could not be drawn over. */
static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : USUAL_COLUMNS;
}

static void draw(double fraction, double total_bytes, double seconds)
{
    char filled[BAR_COLUMNS + 1], left[32] = "", line[128];
    draw_bar(filled, BAR_COLUMNS, fraction);
    if (seconds >= 1 && fraction > 0)
        snprintf(left, sizeof left, ", %.0f s left", seconds * (1 - fraction) / fraction);
    snprintf(line, sizeof line, "%s [%s] %3.0f%% of %.1f GB%s", bar.label, filled, 100 * fraction,
             total_bytes / 1e9, left);
    fprintf(stderr, "\r%.*s\033[K", terminal_columns() - 1, line);
}

static void on_progress(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    double now = seconds_now();
    (void)context;
    if (!total_bytes || pthread_mutex_trylock(&bar.lock) != 0)
        return;
    if (!bar.started)
        bar.started = now;
    if (!bar.drawn || now - bar.drawn >= REDRAW_SECONDS) {
        bar.drawn = now;
        draw((double)done_bytes / (double)total_bytes, (double)total_bytes, now - bar.started);
    }
    pthread_mutex_unlock(&bar.lock);
}

void progress_bar_start(struct ckptfs_options *options, const char *label)
{
    const char *terminal = getenv("TERM");
    bar.label = label;
    if (isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0))
        options->on_progress = on_progress;
}

void progress_bar_end(void)
{
    if (bar.drawn)
        fputs("\r\033[K", stderr);
    bar.started = bar.drawn = 0;
}
