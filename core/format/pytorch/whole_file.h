/* A file of whole tensors: torch.save or safetensors. */
#pragma once

#include "format/state_dict.h"

/* Adds every tensor of a file whose top level is a state_dict. */
bool whole_file_add(struct state_dict *state, const char *path);
