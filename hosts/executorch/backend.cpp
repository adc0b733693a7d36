// LanewiseBackend. Loading or linking this library registers it with ExecuTorch.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>
#include <executorch/runtime/platform/log.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "hosts/executorch/arguments.h"
#include "hosts/executorch/sharing.h"
#include "hosts/executorch/trace.h"
#include "hosts/executorch/weights.h"

namespace lanewise {
namespace {

namespace runtime = executorch::runtime;
using CompileSpecs = runtime::ArrayRef<runtime::CompileSpec>;

std::string_view find_spec(CompileSpecs specs, std::string_view key) {
  for (const runtime::CompileSpec &spec : specs) {
    if (spec.key == key) {
      return {static_cast<const char *>(spec.value.buffer), spec.value.nbytes};
    }
  }
  return {};
}

// The size of ExecuTorch's pool, which takes no account of a CPU quota, capped by that.
int64_t default_threads() {
  const int64_t pool = executorch::extension::get_thread_count();
  lw_context *context = nullptr;
  if (lw_context_create(nullptr, &context, nullptr) != LW_OK) {
    return pool; // The delegate's own context fails likewise, and says why.
  }
  constexpr std::string_view name = "\ncpu quota: ";
  const std::string_view facts = lw_context_describe(context);
  const std::string_view text = facts.substr(facts.find(name) + name.size());
  int64_t quota = pool; // which "none" leaves as it is
  std::from_chars(text.data(), text.data() + text.size(), quota);
  lw_context_destroy(context);
  return std::min(pool, quota);
}

struct Options {
  int64_t threads = default_threads();
  std::string model;

  // A thread count that is no number goes to the model, which refuses it by name.
  void add(std::string_view word) {
    constexpr std::string_view prefix = "threads=";
    if (word.substr(0, prefix.size()) == prefix) {
      const char *end = word.data() + word.size();
      const auto parsed = std::from_chars(word.data() + prefix.size(), end, threads);
      if (parsed.ec == std::errc{} && parsed.ptr == end) {
        return;
      }
    }
    model.append(word).append(" ");
  }
};

struct OptionText {
  std::string operator()(int number) const { return std::to_string(number); }
  template <size_t N> std::string operator()(const std::array<char, N> &text) const {
    return {text.data(), strnlen(text.data(), N)};
  }
};

// What the application gives at load time overrides what was exported.
Options gather_options(const runtime::BackendInitContext &context, CompileSpecs specs) {
  Options options;
  for (std::string_view rest = find_spec(specs, "options"); !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    options.add(word);
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  for (const runtime::BackendOption &option : context.runtime_specs()) {
    options.add(option.key + ("=" + std::visit(OptionText{}, option.value)));
  }
  return options;
}

// An address that tells one loaded program from another, or null if its methods share no state.
const void *program_identity(const runtime::NamedDataMap *map) {
  if (!map) {
    return nullptr;
  }
  const auto count = map->get_num_keys();
  for (uint32_t i = 0; count.ok() && i < *count; i++) {
    const auto key = map->get_key(i);
    if (key.ok() && std::string_view(*key) == "lanewise.shared_state") {
      return *key;
    }
  }
  return nullptr;
}

struct ModelDeleter {
  void operator()(lw_model *model) const {
    leave_program(model);
    lw_model_destroy(model);
  }
};

class Delegate {
public:
  Error load(const runtime::BackendInitContext &context, const runtime::FreeableBuffer &blob,
             CompileSpecs specs) {
    lw_error error;
    const Options options = gather_options(context, specs);
    ET_CHECK_OK_OR_RETURN_ERROR(report(share_context(options.threads, context_, &error), error));
    ET_CHECK_OK_OR_RETURN_ERROR(create_model(context, blob, options.model));
    if (const void *program = program_identity(context.get_named_data_map())) {
      const char *method = context.get_method_name();
      const std::string place = std::string(find_spec(specs, "name")) + (method ? method : "");
      ET_CHECK_OK_OR_RETURN_ERROR(
          report(join_program(program, place, model_.get(), &error), error));
    }
    return arguments_.init(model_.get());
  }

  Error run(runtime::EventTracer *tracer, Span<EValue *> values) {
    if (!tracer) {
      return arguments_.run(model_.get(), values);
    }
    const Trace trace(model_.get(), tracer);
    return arguments_.run(model_.get(), values);
  }

private:
  Error create_model(const runtime::BackendInitContext &context,
                     const runtime::FreeableBuffer &blob, const std::string &options) {
    Weights weights(context.get_named_data_map());
    const lw_weight_source source = weights.source();
    lw_error error;
    lw_graph *graph = nullptr;
    lw_model *model = nullptr;
    lw_status status = lw_graph_load(blob.data(), blob.size(), &source, &graph, &error);
    if (status == LW_OK) {
      status = lw_model_create(context_.get(), graph, options.c_str(), &model, &error);
    }
    lw_graph_destroy(graph);
    model_.reset(model);
    return report(status, error);
  }

  std::shared_ptr<lw_context> context_;
  std::unique_ptr<lw_model, ModelDeleter> model_;
  Arguments arguments_;
};

class Backend final : public runtime::BackendInterface {
public:
  [[nodiscard]] bool is_available() const override { return true; }

  runtime::Result<runtime::DelegateHandle *> init(runtime::BackendInitContext &context,
                                                  runtime::FreeableBuffer *blob,
                                                  CompileSpecs specs) const override {
    try {
      auto delegate = std::make_unique<Delegate>();
      ET_CHECK_OK_OR_RETURN_ERROR(delegate->load(context, *blob, specs));
      blob->Free();
      return delegate.release();
    } catch (const std::bad_alloc &) {
      ET_LOG(Error, "Lanewise: out of memory");
      return Error::MemoryAllocationFailed;
    }
  }

  Error execute(runtime::BackendExecutionContext &context, runtime::DelegateHandle *handle,
                Span<EValue *> values) const override {
    return static_cast<Delegate *>(handle)->run(context.event_tracer(), values);
  }

  void destroy(runtime::DelegateHandle *handle) const override {
    delete static_cast<Delegate *>(handle);
  }
};

// Never destroyed, because an application's static objects may unload methods at exit.
[[maybe_unused]] const Error registration =
    runtime::register_backend({"LanewiseBackend", new (std::nothrow) Backend});

} // namespace
} // namespace lanewise
