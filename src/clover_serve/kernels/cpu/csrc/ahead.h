// Reading ahead: between two products, idle workers fetch the next one's weights into the shared cache.
//
// Passes repeat, so a matrix is expected to be followed by the one that followed it last time. A wrong guess, or one
// whose memory has been freed, wastes some bandwidth and nothing else.
#pragma once

#include "panel.h"

// Told of each dense product, once it has run.
void note_product(const Matrix *matrix);

// Fetches a little more. Returns false if there is nothing to fetch.
bool read_ahead(void);
