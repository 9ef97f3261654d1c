// An adapter as its files have it, in either format.
#pragma once

#include <set>

#include "cotan/adapters.h"
#include "cotan/gguf.h"
#include "models/adapters/base.h"
#include "models/folder_writer.h"

namespace cotan::models {

/// The entry of either format's metadata that has `AdapterFile::base_samples`.
inline constexpr const char* kBaseSamplesKey = "cotan.base_samples";
/// Four matrices in each of the 4,096 layers that a model may have, which no real one comes near.
inline constexpr size_t kMostUpdates = 1 << 14;

/// The updates are by module, and in f32. The trained tensors have Transformers' names and layout.
struct AdapterFile : LoraAdapter {
  std::string origin;        ///< The path, for errors.
  std::string base_samples;  ///< As in identity.h. Only cotan writes them.

  // PEFT's.
  std::string task;                      ///< Such as "CAUSAL_LM", or empty.
  std::set<std::string> copied_modules;  ///< Those whose trained tensors are copies, which no other module shares.

  /// Of a GGUF file that has been read. Its modules are then the file's tensors, with the rows in the file's order.
  std::string architecture;

  /// Notes A or B, and checks it.
  void add_factor(const std::string& module, Tensor Update::* factor, const Tensor& numbers);
  /// Throws unless there are updates, each with two factors of one rank.
  void check_pairs() const;
};

/// A folder in PEFT's layout, or a GGUF file. Errors name the path.
AdapterFile read_adapter(const std::filesystem::path& path, std::span<const std::string> ignored_settings);

// In peft_reader.cpp and peft_writer.cpp.

inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

AdapterFile read_peft(const std::filesystem::path& folder, std::span<const std::string> ignored_settings);
/// `base_path` is where the base model was opened, if anywhere.
FolderContents to_peft(const AdapterFile& adapter, const AdapterBase& base, const std::filesystem::path& base_path);

// In gguf_adapter.cpp.

AdapterFile read_gguf_adapter(const GgufFile& file);
/// Gives such an adapter the modules and the rows of Transformers.
AdapterFile in_terms_of(const AdapterBase& base, AdapterFile adapter);
/// Throws for a base that has no GGUF adapters.
void require_gguf_architecture(const AdapterBase& base);
GgufFile to_gguf_adapter(const AdapterFile& adapter, const AdapterBase& base);

}  // namespace cotan::models
