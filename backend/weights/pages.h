// The pages under packed weights. Getting them from the system takes longer than packing does, and
// on a virtual machine that returns free memory to its host, many times longer.
#ifndef LW_BACKEND_WEIGHTS_PAGES_H
#define LW_BACKEND_WEIGHTS_PAGES_H

#include "base/parallel.h"

// Has each thread fault in other huge pages. Threads that pack side by side would all wait for the
// same one. It overwrites some of the bytes.
void lw_fault_in(lw_pool *pool, void *start, size_t bytes);

// Returns to the system the whole pages among these bytes, which stay usable but lose their values.
void lw_give_back(void *start, size_t bytes);

#endif
