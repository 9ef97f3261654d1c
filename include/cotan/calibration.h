// Typical inputs for quantizing, from the data that a model is trained on.
#pragma once

#include "cotan/examples.h"

namespace COTAN_PUBLIC cotan {

/// For `QuantizeOptions::data`, from all that `train` reads. Of raw data it takes up to 128 examples, in equal numbers
/// from each class, or 32 for a decoder. Targets need not be there. `on_remark` hears what was made of the data.
Feeds load_calibration_data(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options = {},
                            const std::function<void(const std::string&)>& on_remark = {});

}  // namespace cotan
