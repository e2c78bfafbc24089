/* What tasks on different machines must agree on before their shares may be joined. */
#pragma once

#include "export/share.h"

/* Stands for the program, the options, the source files and the layout of the output. */
uint64_t fingerprint_of(const struct share *share);
