// A model as an adapter sees it: linear layers and tensors, under the names that they have in Transformers.
#pragma once

#include "models/decoder_design.h"
#include "runtime/update_merging.h"

namespace cotan::models {

/// A module's or a tensor's name without the wrappers that differ between classes, files and versions:
/// "model.layers.0.mlp.up_proj" is "layers.0.mlp.up_proj".
std::string key_of(std::string_view name);

/// The rows of a weight that are one module's. One weight may hold several, as in GenAI's files.
struct Site {
  std::string module;
  UpdatableWeight weight;
  int64_t first_row = 0, rows = 0;
  bool is_renamed = false;  ///< By `newer_name`. The weight then has a site under its older name too.
};

struct AdapterBase {
  /// A decoder has a design, unless it is an ONNX file that does not tell its family.
  AdapterBase(const Func& model, std::optional<DecoderDesign> design);

  /// Null if there is none.
  const Site* site(std::string_view module) const;
  /// As Transformers names that tensor or module in a model of this kind.
  std::string published_name(const std::string& name) const;
  /// Transformers 5 calls the modules of ViT and DINOv2 otherwise than their checkpoints do, and than 4 did. PEFT does
  /// not translate an adapter's targets, so cotan writes both names, and reads either.
  std::string newer_name(std::string name) const;

  /// Whether it is an ONNX graph, whose parameters keep their types.
  bool is_imported() const;

  std::string name;
  std::optional<DecoderDesign> design;
  Graph graph;
  ParamTensors params;
  std::map<std::string, Site> sites;  ///< By key.
  /// The parameters that are laid out as in Transformers, by key.
  std::map<std::string, std::string> tensors;
  /// The weights of linear layers whose modules are not known.
  std::vector<std::string> unnamed;

 private:
  void add_site(const std::string& module, const UpdatableWeight& weight, int64_t first_row, int64_t rows);
  void add_newer_names();
  void add_joined_sites(const std::string& layer, const UpdatableWeight& weight);
};

/// The property of an ONNX file in which cotan leaves what `outline_of_onnx` needs.
inline constexpr const char* kOutlineProperty = "cotan.outline";
/// Its text. Empty for a design whose adapters would need more than that.
std::string describe_outline(const DecoderDesign& design);
/// Of an exported decoder, from that property or from the configuration beside it. Only the family, the names, the
/// number of layers, the size of a head and the scale of attention are sure to be right.
std::optional<DecoderDesign> outline_of_onnx(const std::filesystem::path& file);

}  // namespace cotan::models
