// The two functions that ONNX Runtime looks up, and the factory that they give it.
#include "hosts/onnxruntime/provider.h"

static const char *get_name(const OrtEpFactory *factory) {
  (void)factory;
  return PROVIDER_NAME;
}

static const char *get_vendor(const OrtEpFactory *factory) {
  (void)factory;
  return "Lanewise";
}

static uint32_t get_vendor_id(const OrtEpFactory *factory) {
  (void)factory;
  return 0;
}

static const char *get_version(const OrtEpFactory *factory) {
  (void)factory;
  return lw_version();
}

static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                              size_t device_count, OrtEpDevice **supported, size_t most,
                              size_t *count) {
  *count = 0;
  for (size_t i = 0; i < device_count && *count == 0 && most > 0; i++) {
    if (ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
    ORT_TRY(ort->GetEpApi()->CreateEpDevice(factory, devices[i], NULL, NULL, supported));
    *count = 1;
  }
  return NULL;
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **ep) {
  (void)factory, (void)devices, (void)metadata, (void)device_count;
  return provider_create(options, logger, ep);
}

static void release_provider(OrtEpFactory *factory, OrtEp *ep) {
  (void)factory;
  provider_destroy(ep);
}

static OrtStatus *create_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
  (void)factory;
  *transfer = NULL;
  return NULL;
}

static bool is_stream_aware(const OrtEpFactory *factory) {
  (void)factory;
  return false;
}

LW_API OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base,
                                    const OrtLogger *logger, OrtEpFactory **factories, size_t most,
                                    size_t *count) {
  static OrtEpFactory factory = {.ort_version_supported = ORT_API_VERSION,
                                 .GetName = get_name,
                                 .GetVendor = get_vendor,
                                 .GetVendorId = get_vendor_id,
                                 .GetVersion = get_version,
                                 .GetSupportedDevices = get_devices,
                                 .CreateEp = create_provider,
                                 .ReleaseEp = release_provider,
                                 .CreateDataTransfer = create_transfer,
                                 .IsStreamAware = is_stream_aware};
  (void)name, (void)logger;
  *count = 0;
  const OrtApi *api = base->GetApi(ORT_API_VERSION);
  if (!api)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "Lanewise needs ONNX Runtime 1.24 or later");
  ort = api;
  if (most == 0) return failure("the host has no room for a factory");
  factories[(*count)++] = &factory;
  return NULL;
}

LW_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
  (void)factory;
  return NULL;
}
