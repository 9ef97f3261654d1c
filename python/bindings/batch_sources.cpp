// Sources of batches that Python makes or reads, and keeping them on the caller's thread.
#include <thread>
#include <utility>

#include "callbacks.h"
#include "trainer.h"

COTAN_RECORD(cotan::EpochStart, EpochStart, it.epoch, it.seed, it.shuffle, it.skip);

namespace bindings {
namespace {

constexpr std::chrono::milliseconds kPollingTime{20};  // for Ctrl-C, which wakes no thread

using StartFunction = COTAN_TYPED(
    "collections.abc.Callable[[cotan.records.EpochStart], "
    "collections.abc.Iterable[collections.abc.Mapping[str, numpy.typing.ArrayLike]]]");
using BatchIterator = COTAN_TYPED("collections.abc.Iterator[dict[str, cotan._core.Tensor]]");

/// A Python iterator that the library may call and destroy on any thread.
BatchSource::Next next_of(nb::iterator given) {
  const auto release = [](PyObject* object) { with_gil([&] { Py_DECREF(object); }); };
  return [iterator = std::shared_ptr<PyObject>(given.release().ptr(), release)] {
    std::optional<Batch> batch;
    with_gil([&] {
      const nb::object item = nb::steal(PyIter_Next(iterator.get()));
      if (PyErr_Occurred()) throw nb::python_error();
      if (!item.is_valid()) return;
      if (!nb::hasattr(item, "keys")) refuse(item, "a mapping from names to arrays as each batch");
      batch = Batch{*Like<Feeds>{item}};
    });
    return batch;
  };
}

void define_source(BatchSource* self, const StartFunction& start, std::optional<int64_t> count,
                   std::map<std::string, std::string> identity) {
  const auto start_pass = [callback = Callback(nb::find(self), start.object)](const EpochStart& where) {
    BatchSource::Next next;
    with_gil([&] { next = next_of(nb::iter(callback.function()(where))); });
    return next;
  };
  new (self) BatchSource(start_pass, count);
  self->identity = std::move(identity);
}

BatchIterator iterate(const BatchSource& source, const EpochStart& start) {
  struct Pass {
    BatchSource::Next next;
    std::mutex mutex;
  };
  const auto pass = std::make_shared<Pass>();
  pass->next = without_gil(source.start, start);
  const nb::object next = nb::cpp_function([pass, owner = nb::find(source)] {
    const std::optional<Batch> batch = without_gil([&] {
      const std::lock_guard lock(pass->mutex);
      return pass->next();
    });
    if (!batch) return nb::object(nb::none());
    nb::dict tensors;
    for (const auto& [name, value] : batch->feeds) tensors[nb::cast(name)] = value.tensor;
    return nb::object(tensors);
  });
  return {nb::builtins()["iter"](next, nb::none())};
}

/// Has a value while this lives, and is false afterwards.
class Flag {
 public:
  Flag(bool& flag, bool value) : flag_(flag) { flag_ = value; }
  Flag(const Flag&) = delete;
  Flag& operator=(const Flag&) = delete;
  ~Flag() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

void Errands::serve(const BatchSource& source, const std::function<void(const BatchSource&)>& loop) {
  BatchSource stand_in([&](const EpochStart& start) { return start_pass(source, start); }, source.count);
  stand_in.identity = source.identity;
  interruption_.poll();
  std::packaged_task<void()> work([&] { loop(stand_in); });
  std::future<void> result = work.get_future();
  std::thread worker([&] {
    work();
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
    changed_.notify_one();
  });
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kPollingTime, [&] { return has_ended_ || !waiting_.empty(); });
    if (has_ended_) break;
    std::packaged_task<void()> errand;
    if (!waiting_.empty()) {
      errand = std::move(waiting_.front());
      waiting_.pop_front();
    }
    lock.unlock();
    errand.valid() ? errand() : interruption_.poll();
  }
  worker.join();
  pass_ = nullptr;
  interruption_.rethrow();
  result.get();
}

void Errands::run(const std::function<void()>& errand) {
  std::unique_lock lock(mutex_);
  std::future<void> done = waiting_.emplace_back(errand).get_future();
  lock.unlock();
  changed_.notify_one();
  done.get();
}

BatchSource::Next Errands::start_pass(const BatchSource& source, const EpochStart& start) {
  run_for_source(false, [&] {
    pass_ = nullptr;
    pass_ = source.start(start);
  });
  return [this, is_beside_steps = false]() mutable {
    std::optional<Batch> batch;
    run_for_source(std::exchange(is_beside_steps, true), [&] { batch = pass_(); });
    return batch;
  };
}

void Errands::run_for_source(bool is_beside_steps, const std::function<void()>& errand) {
  run([&] {
    interruption_.rethrow();  // after Ctrl-C, the source must not keep the run waiting again
    try {
      const Flag guard(trainer_.is_behind_source, is_beside_steps);
      errand();
    } catch (const nb::python_error& raised) {
      // An interrupt does not wait behind the batches that are ready.
      with_gil([&] {
        if (!raised.matches(PyExc_Exception)) interruption_.keep_current_exception();
      });
      throw;
    }
    interruption_.poll();
  });
}

void bind_batch_source(nb::module_& module) {
  const EpochStart defaults;
  nb::class_<BatchSource>(module, "BatchSource", nb::dynamic_attr(),
                          "Batches that are made while a `Trainer` runs. Iterating gives those of a first epoch.")
      .def("__init__", define_source, "start"_a, nb::kw_only(), "count"_a = nb::none(), "identity"_a = nb::dict(),
           "`start(EpochStart)` gives an epoch's batches, less those to `skip`. `count` is how many an epoch has.\n"
           "`identity` has whatever decides the batches, by name: a checkpoint with other entries is refused.")
      .def_ro("count", &BatchSource::count)
      .def_ro("identity", &BatchSource::identity)
      .def(
          "start",
          [](const BatchSource& self, int64_t epoch, uint64_t seed, bool shuffle, int64_t skip) {
            return iterate(self, {epoch, seed, shuffle, skip});
          },
          "epoch"_a = defaults.epoch, nb::kw_only(), "seed"_a = defaults.seed, "shuffle"_a = defaults.shuffle,
          "skip"_a = defaults.skip, "The batches of one epoch.")
      .def("__iter__", [](const BatchSource& self) { return iterate(self, {}); })
      .def("__repr__", [](const BatchSource& self) { return nb::str("<BatchSource count={}>").format(self.count); });
}

}  // namespace bindings
