#pragma once

#include <stddef.h>
#include <stdint.h>

/* zlib's CRC-32, continued over more bytes. */
uint32_t crc_update(uint32_t crc, const void *bytes, size_t size);
