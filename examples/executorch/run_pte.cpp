// Runs each .pte file on inputs of all ones. Nothing here names Lanewise: linking registers it.
//
//   run_pte FILE...
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdio>
#include <vector>

using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::Error;
using executorch::runtime::EValue;

// Prints the first values of an fp32 tensor.
static void print_output(const EValue &output) {
  if (!output.isTensor()) return;
  const auto &tensor = output.toTensor();
  if (tensor.scalar_type() != executorch::aten::ScalarType::Float) return;
  for (ssize_t i = 0; i < tensor.numel() && i < 8; i++)
    std::printf("%s%g", i ? " " : "", tensor.const_data_ptr<float>()[i]);
  std::printf("\n");
}

static Error run(const char *path) {
  Module module(path);
  const auto method = module.method_meta("forward");
  if (!method.ok()) return method.error();

  std::vector<TensorPtr> tensors;
  std::vector<EValue> inputs;
  for (size_t i = 0; i < method->num_inputs(); i++) {
    const auto info = method->input_tensor_meta(i);
    if (!info.ok()) return info.error();
    const auto sizes = info->sizes();
    tensors.push_back(
        executorch::extension::ones({sizes.begin(), sizes.end()}, info->scalar_type()));
    inputs.emplace_back(tensors.back());
  }

  const auto outputs = module.forward(inputs);
  if (!outputs.ok()) return outputs.error();
  for (const EValue &output : *outputs) print_output(output);
  return Error::Ok;
}

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    const Error error = run(argv[i]);
    if (error == Error::Ok) continue;
    std::fprintf(stderr, "%s: ExecuTorch error 0x%x\n", argv[i], static_cast<unsigned>(error));
    return 1;
  }
  return 0;
}
