// Registers the plugin as a C program does, and prints what a model gives for the input 1, 2, 3, 4.
// Usage: onnxruntime_host LIBONNXRUNTIME PLUGIN MODEL
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (!status) return;
  (void)fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static OrtSession *open_session(OrtEnv *env, const char *model) {
  const OrtEpDevice *const *devices;
  size_t count;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateSessionOptions(&options));
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; i++)
    if (strcmp(ort->EpDevice_EpName(devices[i]), "LanewiseExecutionProvider") == 0)
      check(ort->SessionOptionsAppendExecutionProvider_V2(
          options, env, &devices[i], 1, (const char *[]){"threads"}, (const char *[]){"2"}, 1));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static void run(OrtSession *session) {
  float x[] = {1, 2, 3, 4}, *y;
  OrtMemoryInfo *memory;
  OrtValue *input, *output = NULL;
  size_t bytes;
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  check(ort->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, (int64_t[]){1, 4}, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->Run(session, NULL, (const char *[]){"x"}, (const OrtValue *[]){input}, 1,
                 (const char *[]){"y"}, 1, &output));
  check(ort->GetTensorMutableData(output, (void **)&y));
  check(ort->GetTensorSizeInBytes(output, &bytes));
  for (size_t i = 0; i < bytes / sizeof *y; i++) printf("%.9g\n", y[i]);
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseMemoryInfo(memory);
}

int main(int argc, char **argv) {
  // ONNX Runtime's wheel has the library, but nothing to link with.
  void *library = argc == 4 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (!library) return 2;
  const OrtApiBase *(*get_base)(void) =
      (const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase");
  ort = get_base()->GetApi(ORT_API_VERSION);
  OrtEnv *env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &env));
  check(ort->DisableTelemetryEvents(env));
  // The second round shows that it can be registered again.
  for (int round = 0; round < 2; round++) {
    check(ort->RegisterExecutionProviderLibrary(env, "lanewise", argv[2]));
    OrtSession *session = open_session(env, argv[3]);
    run(session);
    ort->ReleaseSession(session);
    check(ort->UnregisterExecutionProviderLibrary(env, "lanewise"));
  }
  ort->ReleaseEnv(env);
  return 0;
}
