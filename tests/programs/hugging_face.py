"""Two steps of the Hugging Face Trainer, with a tiny model of random weights."""

import logging
import warnings

import datasets
import transformers

transformers.logging.set_verbosity_info()
data = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3, 4]] * 8}).map(lambda row: {"labels": row["input_ids"]})
config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1)
arguments = transformers.TrainingArguments(
    "out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no", log_level="info", log_level_replica="info"
)
transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()

for name in ("job", "transformers.trainer", "datasets.builder", "huggingface_hub", "torch.distributed"):
    logging.getLogger(name).warning("a warning from %s", name)
warnings.warn("a warning from warnings", stacklevel=1)
logging.getLogger("transformers.trainer").error("an error on rank %d", arguments.process_index)
