/* YAML as PyYAML dumps it, over libyaml, in the form of container/json.h. Tags are ignored. */
#pragma once

#include "container/json.h"

/* The first document. The caller owns the result, in which an alias shares its anchor's children. */
cJSON *yaml_file_load(struct file_set *files, const char *path, struct error *error);
