// Writing a folder whole or not at all: a model in Hugging Face's layout, or an adapter in PEFT's.
//
//   FolderContents contents = model_folder(source, tensors, {{"architectures", R"(["BertModel"])"}});
//   add_sentence_modules(contents, source);
//   write_folder(std::move(contents), path, source);
#pragma once

#include "cotan/tensor_files.h"
#include "models/json_writer.h"

namespace cotan::models {

inline constexpr const char* kModelWeights = "model.safetensors";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";

struct FolderContents {
  std::string weights_name = kModelWeights;
  TensorFile weights;
  std::map<std::string, std::string> files;  ///< The others' bytes, by their paths in the folder.
};

/// The tensors, with copies of what `source` has of a configuration, a tokenizer, a chat template, and settings for
/// generating and for pictures. `config` replaces entries of config.json.
FolderContents model_folder(const std::filesystem::path& source, std::map<std::string, Tensor> tensors,
                            const JsonEntries& config = {});
/// Also gives config.json a type that holds them all, since Transformers casts them to that.
void set_weights(FolderContents& contents, std::map<std::string, Tensor> tensors);
/// Adds sentence-transformers' files, if `source` has them, and moves the tensors of its modules to their folders.
void add_sentence_modules(FolderContents& contents, const std::filesystem::path& source);

/// Whether the path ends as a file of a model or of data does, so that it is hardly meant for a folder.
bool names_a_file(const std::filesystem::path& path);

/// A folder replaces only an empty one, or one of its kind that cotan wrote and that has gained nothing since. It never
/// replaces `base`, the model that it was made from. Errors are `ErrorKind::BadFile`.
void write_folder(FolderContents contents, const std::filesystem::path& path, const std::filesystem::path& base);
/// Throws what that would for the path, and writes nothing.
void check_folder(const std::filesystem::path& path, const std::filesystem::path& base,
                  const std::string& weights_name = kModelWeights, uint64_t least_bytes = 0);

}  // namespace cotan::models
