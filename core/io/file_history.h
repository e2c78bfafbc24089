/* Whether a source still holds the bytes that it was opened with.
 *
 * A write moves the mtime, but the writer can put that back. Nobody can put the ctime back, but deleting,
 * renaming, linking and chmod move it too, and those must not fail a read. So a new ctime needs an excuse:
 * inotify's word that nothing wrote to the file or, where inotify cannot know, a visible change of that kind.
 */
#pragma once

#include "io/file.h"

void file_history_start(struct file *file);
/* Call it after a read, with the descriptor that was read. */
bool file_history_check(const struct file *file, int descriptor, struct error *error);
