// Language models, and generating text with them.
#include <cotan/language_model.h>

#include <chrono>

#include "chat.h"
#include "downloads.h"
#include "interruption.h"

COTAN_RECORD(cotan::Sampling, Sampling, it.temperature, it.top_k, it.top_p, it.min_p, it.repetition_penalty);
COTAN_RECORD(cotan::Reply, Reply, it.text, it.tokens, it.prompt_tokens, it.reason, it.reused_tokens, it.prompt_seconds,
             it.reply_seconds);

namespace bindings {
namespace {

using TextListener = COTAN_TYPED("collections.abc.Callable[[str], object]");
using StopQuestion = COTAN_TYPED("collections.abc.Callable[[], object]");
using ProfileListener = COTAN_TYPED("collections.abc.Callable[[cotan.records.Plan], object]");
using Clock = std::chrono::steady_clock;

// Looking for Ctrl-C takes the GIL, for which a busy thread makes one wait 5 ms.
constexpr std::chrono::milliseconds kSignalInterval{50};

/// Lets a reply call Python. A `KeyboardInterrupt`, wherever it is raised, ends the reply as `should_stop` does, and is
/// raised again once the reply is kept.
class Listening {
 public:
  Listening(ReplyOptions& options, nb::handle on_text, nb::handle should_stop, nb::handle on_profile) {
    if (!on_text.is_none())
      options.on_text = [=, this](std::string_view text) { call([&] { on_text(std::string(text)); }); };
    if (!on_profile.is_none()) options.on_profile = [=, this](const Plan& plan) { call([&] { on_profile(plan); }); };
    options.should_stop = [=, this] { return stops(should_stop); };
  }
  Listening(const Listening&) = delete;
  Listening& operator=(const Listening&) = delete;

  void raise_interrupt() const {
    if (interrupt_) std::rethrow_exception(interrupt_);
  }

 private:
  void call(const std::function<void()>& function) {
    if (interrupt_) return;
    const SignalOwner nobody(nullptr);
    with_gil([&] {
      try {
        function();
      } catch (const nb::python_error& raised) {
        if (!raised.matches(PyExc_KeyboardInterrupt)) throw;
        interrupt_ = std::current_exception();
      }
    });
  }

  bool stops(nb::handle should_stop) {
    bool is_asked_to = false;
    if (!should_stop.is_none() || Clock::now() - last_look_ >= kSignalInterval) {
      call([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        is_asked_to = !should_stop.is_none() && nb::bool_(should_stop());
      });
      last_look_ = Clock::now();
    }
    return is_asked_to || interrupt_;
  }

  SignalOwner owner_{this};
  std::exception_ptr interrupt_;
  Clock::time_point last_look_ = Clock::now();
};

/// Binds one of the ways to get a reply, all of which take `ReplyOptions` as keywords.
template <class Prompt, auto kMethod>
void bind_replying(nb::class_<Generator>& generator, const char* name, const char* prompt_name, const char* doc) {
  using Count = std::optional<int64_t>;
  using Real = std::optional<double>;
  const auto method = [](Generator& self, const Prompt& prompt, Count max_tokens, Real temperature, Count top_k,
                         Real top_p, Real min_p, Real repetition_penalty, uint64_t seed, bool ignore_end_tokens,
                         bool parse_special_tokens, const TextListener& on_text, const StopQuestion& should_stop,
                         const ProfileListener& on_profile) {
    ReplyOptions options{.max_tokens = max_tokens,
                         .temperature = temperature,
                         .top_k = top_k,
                         .top_p = top_p,
                         .min_p = min_p,
                         .repetition_penalty = repetition_penalty,
                         .seed = seed,
                         .ignore_end_tokens = ignore_end_tokens,
                         .parse_special_tokens = parse_special_tokens};
    Listening listening(options, on_text.object, should_stop.object, on_profile.object);
    auto result = without_gil(kMethod, self, prompt, options);
    listening.raise_interrupt();
    return result;
  };
  const auto none = [](const char* keyword) { return nb::arg(keyword) = nb::none(); };
  generator.def(name, method, nb::arg(prompt_name), nb::kw_only(), none("max_tokens"), none("temperature"),
                none("top_k"), none("top_p"), none("min_p"), none("repetition_penalty"), "seed"_a = 0,
                "ignore_end_tokens"_a = false, "parse_special_tokens"_a = false, none("on_text"), none("should_stop"),
                none("on_profile"), doc);
}

void bind_language_model(nb::module_& module) {
  nb::class_<LanguageModel>(module, "LanguageModel",
                            "A decoder with its tokenizer. It is immutable and safe to share between threads.\n"
                            "All its `Generator`s share one copy of the weights on each device.")
      .def_prop_ro("func", &LanguageModel::func, nb::rv_policy::copy, "What `load_model` gives.")
      .def_prop_ro("tokenizer", &LanguageModel::tokenizer, nb::rv_policy::copy, "Raises if the model has none.")
      .def_prop_ro("context", &LanguageModel::context, "The most tokens that a prompt and its reply may have together.")
      .def_prop_ro("vocabulary", &LanguageModel::vocabulary, "How many logits it gives.")
      .def_prop_ro("sampling", &LanguageModel::sampling, "What the model's generation config asks for.")
      .def_prop_ro("end_tokens", &LanguageModel::end_tokens, "Those that end a reply.")
      .def(
          "with_params",
          [](const LanguageModel& self, Like<Feeds> values) {
            return without_gil(&LanguageModel::with_params, self, *values);
          },
          "values"_a, "The model with copies of these values, such as what a `Trainer` has learnt.")
      .def("__repr__", [](const LanguageModel& self) { return "<LanguageModel '" + self.func().name() + "'>"; });
  module.def(
      "load_language_model",
      [](Like<Path> path, const std::optional<Like<Path>>& adapter, Like<Strings> trainable, bool map_files,
         Like<Strings> ignored_settings) {
        return without_gil(load_language_model, model_path(path),
                           ModelOptions{*trainable, map_files, *ignored_settings, adapter_path(adapter)});
      },
      "path"_a, nb::kw_only(), "adapter"_a = nb::none(), "trainable"_a = nb::tuple(), "map_files"_a = false,
      "ignored_settings"_a = nb::tuple(),
      "Opens what `load_model` opens, if that is a decoder, with its tokenizer and its generation config.");
}

void define_generator(Generator* self, const LanguageModel& model, Like<Session> device, const std::string& system,
                      const TemplateVariables& variables, Like<DType> cache_type, std::optional<int64_t> cache_tokens) {
  const GeneratorOptions options{.device = *device,
                                 .system = system,
                                 .variables = to_json_texts(variables),
                                 .cache_type = cache_type.object.is_none() ? std::nullopt : std::optional(*cache_type),
                                 .cache_tokens = cache_tokens};
  without_gil([&] { new (self) Generator(model, options); });
}

void bind_generator(nb::module_& module) {
  COTAN_ENUM(module, StopReason, "Why a reply ended.", EndToken, MaxTokens, ContextFull, Stopped);
  nb::class_<Generator> generator(module, "Generator",
                                  "One conversation, and its cache of keys and values.\n"
                                  "Use one for each thread: a call during another raises.");
  generator.def("__init__", define_generator, "model"_a, "device"_a = "auto", nb::kw_only(), "system"_a = "",
                "variables"_a = nb::none(), "cache_type"_a = nb::none(), "cache_tokens"_a = nb::none(),
                "`variables` are for the chat template. The cache starts with room for `cache_tokens`, and doubles.");
  bind_replying<std::string, &Generator::reply>(
      generator, "reply", "message",
      "Adds the user's turn and the model's answer to the conversation. Sampling that is left out is the model's.\n"
      "`on_text` gets the text as it comes. `should_stop` and Ctrl-C end the reply, which is kept.");
  bind_replying<std::string, &Generator::complete>(
      generator, "complete", "text", "Continues a text, with no chat template. The conversation stays as it is.");
  bind_replying<Tokens, &Generator::generate>(
      generator, "generate", "prompt", "Continues tokens. What they share with the last call's is not computed again.");
  bind_replying<std::vector<Tokens>, &Generator::generate_batch>(
      generator, "generate_batch", "prompts", "Continues several lists of tokens together, each as it would be alone.");
  generator.def_prop_ro("messages", &Generator::messages, "A copy of the conversation.");
  generator.def("set_messages", &Generator::set_messages, "messages"_a, "Replaces the conversation.");
}

}  // namespace

void bind_language_models(nb::module_& module) {
  bind_language_model(module);
  bind_generator(module);
}

}  // namespace bindings
