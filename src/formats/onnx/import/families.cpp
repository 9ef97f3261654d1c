// The table of importers. Each of these families is a file in ops/.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {

Importers activation_importers();
Importers attention_importers();
Importers block_quantization_importers();
Importers cast_importers();
Importers control_flow_importers();
Importers convolution_importers();
Importers elementwise_importers();
Importers encoder_importers();
Importers grouped_attention_importers();
Importers grouped_product_importers();
Importers indexing_importers();
Importers integer_product_importers();
Importers linear_attention_importers();
Importers linear_importers();
Importers loss_importers();
Importers microsoft_attention_importers();
Importers microsoft_importers();
Importers ml_importers();
Importers normalization_importers();
Importers optimizer_importers();
Importers packing_importers();
Importers quantization_importers();
Importers quantized_operator_importers();
Importers random_importers();
Importers recurrent_importers();
Importers reduction_importers();
Importers resize_importers();
Importers respelled_importers();
Importers retired_importers();
Importers sampling_importers();
Importers sequence_importers();
Importers selection_importers();
Importers shape_importers();
Importers signal_importers();
Importers support_vector_importers();
Importers text_importers();
Importers tree_importers();

// clang-format off
constexpr Importers (*kFamilies[])() = {
    activation_importers,
    attention_importers,
    block_quantization_importers,
    cast_importers,
    control_flow_importers,
    convolution_importers,
    elementwise_importers,
    encoder_importers,
    grouped_attention_importers,
    grouped_product_importers,
    indexing_importers,
    integer_product_importers,
    linear_attention_importers,
    linear_importers,
    loss_importers,
    microsoft_attention_importers,
    microsoft_importers,
    ml_importers,
    normalization_importers,
    optimizer_importers,
    packing_importers,
    quantization_importers,
    quantized_operator_importers,
    random_importers,
    recurrent_importers,
    reduction_importers,
    resize_importers,
    respelled_importers,
    retired_importers,
    sampling_importers,
    sequence_importers,
    selection_importers,
    shape_importers,
    signal_importers,
    support_vector_importers,
    text_importers,
    tree_importers,
};
// clang-format on

const Importer* find_importer(std::string_view domain, std::string_view op_type) {
  static const auto& kTable = *new auto([] {
    std::unordered_multimap<std::string_view, const Importer*> table;
    for (const auto family : kFamilies) {
      for (const Importer& importer : family()) table.emplace(importer.op_type, &importer);
    }
    return table;
  }());
  for (auto [entry, end] = kTable.equal_range(op_type); entry != end; ++entry)
    if (entry->second->domain == domain) return entry->second;
  return nullptr;
}

}  // namespace cotan::onnx
