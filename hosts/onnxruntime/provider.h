// The execution provider of one session.
#ifndef LW_HOSTS_ONNXRUNTIME_PROVIDER_H
#define LW_HOSTS_ONNXRUNTIME_PROVIDER_H

#include "hosts/onnxruntime/ort.h"

#define PROVIDER_NAME "LanewiseExecutionProvider"

OrtStatus *provider_create(const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **ep);
void provider_destroy(OrtEp *ep);

#endif
