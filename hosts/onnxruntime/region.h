// A region of the host's graph as one model, and its calls.
#ifndef LW_HOSTS_ONNXRUNTIME_REGION_H
#define LW_HOSTS_ONNXRUNTIME_REGION_H

#include "hosts/onnxruntime/source.h"

typedef struct region_settings {
  lw_context *context;
  const char *options;
  const source *whole;   // the partitioned graph, for its facts
  const char *save_path; // if not NULL, the region is only saved there, and cannot run
} region_settings;

// Sets `info` also on failure, if there is anything to destroy.
OrtStatus *region_create(const region_settings *settings, const OrtGraph *graph,
                         const OrtNode *fused, OrtNodeComputeInfo **info);
void region_destroy(OrtNodeComputeInfo *info);

#endif
