/* Deleting through descriptors, so that no link leads anywhere else. */
#pragma once

/* Removes as much as it can. It follows no link and enters no mount. */
void remove_tree(int holder, const char *name);
