// The one XLA FFI handler, which serves every library. Python packs a library's argument struct when it
// traces a call; here it receives the addresses of XLA's buffers, and XLA's stream.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))

namespace moe::xla {

namespace ffi = ::xla::ffi;
using Load = const char* (*)();
using Run = const char* (*)(const void*);
using Words = ffi::Span<const int64_t>;

// Programs hold a library's name, never its address, which would mean nothing to another process.
class Libraries {
 public:
  void add(const char* name, Load load, Run run) {
    const std::lock_guard lock(mutex_);
    entries_.emplace(name, Entry{load, run});
  }

  // XLA has made `device` current.
  ffi::Error run(std::string_view name, int32_t device, const void* arguments) {
    std::unique_lock lock(mutex_);
    const auto found = entries_.find(name);
    if (found == entries_.end())
      return failure("this process has not loaded " + std::string(name) + "; trace the function here first");
    Entry& entry = found->second;
    if (!entry.devices.count(device)) {
      if (const char* message = entry.load()) return failure(message);
      entry.devices.insert(device);
    }
    lock.unlock();
    const char* message = entry.run(arguments);
    return message ? failure(message) : ffi::Error::Success();
  }

 private:
  struct Entry {
    Load load;
    Run run;
    std::set<int32_t> devices;  // on which it is loaded
  };

  static ffi::Error failure(const std::string& cause) {
    return ffi::Error::Internal("moe_kernels could not launch its kernels: " + cause);
  }

  std::mutex mutex_;
  std::map<std::string, Entry, std::less<>> entries_;
};

inline Libraries libraries;

// `words` is the struct, whose first word is the stream. `buffers` says for each word whose address it is,
// counting operands and then results, or is -1 where the word stays as it is.
inline ffi::Error launch(void* stream, int32_t device, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, std::string_view library, Words words, Words buffers) {
  if (words.size() == 0 || words.size() != buffers.size())
    return ffi::Error::InvalidArgument("moe_kernels: words and buffers differ in length");
  std::vector<int64_t> arguments(words.begin(), words.end());
  arguments[0] = reinterpret_cast<intptr_t>(stream);
  for (size_t word = 1; word < arguments.size(); ++word) {
    if (buffers[word] < 0) continue;
    if (const size_t index = buffers[word]; index < operands.size()) {
      const auto operand = operands.get<ffi::AnyBuffer>(index);
      if (operand.has_error()) return operand.error();
      arguments[word] = reinterpret_cast<intptr_t>(operand->untyped_data());
    } else {
      auto result = results.get<ffi::AnyBuffer>(index - operands.size());
      if (result.has_error()) return result.error();
      arguments[word] = reinterpret_cast<intptr_t>(result.value()->untyped_data());
    }
    if (arguments[word] % 16)
      return ffi::Error::InvalidArgument("moe_kernels: a buffer is not aligned to 16");
  }
  return libraries.run(library, device, arguments.data());
}

// Adds all of `launch`'s parameters that follow the stream and the device.
template <class Binding>
auto with_call(Binding&& binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("library")
      .template Attr<Words>("words")
      .template Attr<Words>("buffers");
}

}  // namespace moe::xla

MOE_EXPORT void moe_add_library(const char* name, moe::xla::Load load, moe::xla::Run run) {
  moe::xla::libraries.add(name, load, run);
}

MOE_EXPORT XLA_FFI_Error* moe_handler(XLA_FFI_CallFrame* frame) {
  using namespace moe::xla;
  static auto* handler =
      with_call(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::DeviceOrdinal>())
          .To(launch)
          .release();
  return handler->Call(frame);
}
