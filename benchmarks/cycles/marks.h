// How call.c tells plugin.c what to count: by two hints, which a CPU takes as NOP.
#ifndef LW_BENCHMARKS_CYCLES_MARKS_H
#define LW_BENCHMARKS_CYCLES_MARKS_H

#define START_COUNTING 0xD5032FDF // hint #126
#define STOP_COUNTING 0xD5032FFF  // hint #127

#endif
