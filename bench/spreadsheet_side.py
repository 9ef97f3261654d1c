"""cotan or Transformers tuning a classifier on a CSV, in a process of its own. spreadsheet.py starts it.

Both load the model, read and tokenise the table, train all weights for an epoch with the config's dropout, evaluate,
and save the result. Neither writes checkpoints.
"""

import csv
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from system import peak_bytes

BATCH, RATE = 16, 5e-5
EPOCHS = 1  # with more, compiling and saving would count for less

# From the model's folder and that of the data, to the held-out accuracy.
Job = Callable[[str, Path], float]


def import_cotan(threads: int) -> Job:
    import cotan

    def job(model: str, folder: Path) -> float:
        data: dict[str, Any] = {"text": "review", "target": "topic", "eval": folder / "held_out.csv"}
        recipe: dict[str, Any] = {"batch": BATCH, "epochs": EPOCHS, "lr": RATE, "device": "cpu", "threads": threads}
        pipeline = cotan.load_pipeline(model)
        tuning = cotan.train(pipeline, folder / "train.csv", output=folder / "tuned.onnx", **data, **recipe)
        return max(epoch.held_out.accuracy or 0 for epoch in tuning.report.epochs if epoch.held_out)

    return job


def import_transformers(threads: int, sampling: str) -> Job:
    import torch
    import transformers.models.bert.modeling_bert  # noqa: F401  # or it would be imported during the job
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    torch.set_num_threads(threads)

    def job(model: str, folder: Path) -> float:
        tokenizer, topics = AutoTokenizer.from_pretrained(model), dict[str, int]()

        def read(name: str) -> list[dict[str, Any]]:
            rows = list(csv.DictReader((folder / name).read_text().splitlines()))
            tokens = tokenizer([row["review"] for row in rows], truncation=True)["input_ids"]
            labels = [topics.setdefault(row["topic"], len(topics)) for row in rows]
            return [{"input_ids": ids, "label": label} for ids, label in zip(tokens, labels, strict=True)]

        training, held_out = read("train.csv"), read("held_out.csv")
        arguments = TrainingArguments(
            str(folder / "tuned"),
            use_cpu=True,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            num_train_epochs=EPOCHS,
            learning_rate=RATE,
            weight_decay=0.01,
            train_sampling_strategy=sampling,
            eval_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(
            AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(topics)),
            arguments,
            train_dataset=training,
            eval_dataset=held_out,
            processing_class=tokenizer,  # which pads each batch to its longest text
            compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()},
        )
        trainer.train()
        trainer.save_model()
        return float(max(entry.get("eval_accuracy", 0) for entry in trainer.state.log_history))

    return job


def main() -> None:
    side, model, folder, threads = sys.argv[1:]
    start = time.perf_counter()
    job = import_cotan(int(threads)) if side == "cotan" else import_transformers(int(threads), side)
    imported = time.perf_counter()
    accuracy = job(model, Path(folder))
    end = time.perf_counter()
    print(json.dumps({"job": end - imported, "with_imports": end - start, "accuracy": accuracy, "bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
