"""TRL's SFTTrainer, with Liger or under Unsloth: python peer_trainer.py trl|unsloth FOLDER

`order.json` there has the job, and its token ids in the order of our steps. Unsloth needs older libraries than ours and
has to be imported before them, so this file imports nothing of the project, and imports late.
"""

import gc
import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch

RECOMPUTED = (2, True)
SETTINGS = ((2, False), (1, False), RECOMPUTED)
"""Micro-batch and gradient checkpointing, the fastest first. The first that fits is used."""
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load_with_peft(job):
    import peft
    import transformers

    options = {"dtype": torch.bfloat16, "device_map": {"": 0 if torch.cuda.is_available() else "cpu"}}
    if job["model"]["quantization"] == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"]["path"], **options)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **lora_options(job))
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)  # in fp32 the adapter is slower


def load_with_unsloth(job, recompute):
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        job["model"]["path"],
        max_seq_length=job["data"]["max_length"],
        dtype=torch.bfloat16,
        load_in_4bit=job["model"]["quantization"] == "nf4",
        use_gradient_checkpointing=recompute and "unsloth",
    )
    return FastLanguageModel.get_peft_model(
        model, use_gradient_checkpointing=recompute and "unsloth", **lora_options(job)
    )


def lora_options(job):
    adapter = job["adapter"]
    sizes = {"r": adapter["rank"], "lora_alpha": adapter["alpha"], "lora_dropout": adapter["dropout"]}
    return sizes | {"target_modules": PROJECTIONS}


def train(peer, order, rows, recompute, folder):
    import datasets
    import transformers
    import trl

    job, ends = order["job"], []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    is_renamed = "activation_checkpointing" in trl.SFTConfig.__dataclass_fields__
    arguments = trl.SFTConfig(
        output_dir=str(folder / peer),
        max_steps=job["train"]["steps"],
        learning_rate=job["train"]["learning_rate"],
        lr_scheduler_type="constant",
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=job["train"]["batch_size"] // rows,
        max_length=job["data"]["max_length"],
        train_sampling_strategy="sequential",
        use_liger_kernel=peer == "trl" and torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        bf16=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{"activation_checkpointing" if is_renamed else "gradient_checkpointing": recompute},
    )
    trainer = trl.SFTTrainer(
        model=load_with_unsloth(job, recompute) if peer == "unsloth" else load_with_peft(job),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(order["rows"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(job["model"]["path"]),
        callbacks=[Stopwatch()],
    )
    trainer.train()
    steps = [line for line in trainer.state.log_history if "grad_norm" in line]
    timed_tokens = sum(len(row["input_ids"]) for row in order["rows"][job["train"]["batch_size"] :])
    return {
        "micro_batch": rows,
        "gradient_checkpointing": recompute,
        "tokens_per_second": timed_tokens / (ends[-1] - ends[0]),
        "memory_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else None,
        "losses": [float(line["loss"]) for line in steps],
        "gradient_norms": [float(line["grad_norm"]) for line in steps],
    }


def main(peer, folder):
    # With several GPUs in sight, Trainer would spread the batch over them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["USE_HUB_KERNELS"] = "NO"  # transformers would download them
    importlib.import_module(peer)
    order = json.loads((folder / "order.json").read_text())
    for setting in SETTINGS:
        try:
            (folder / f"{peer}.json").write_text(json.dumps(train(peer, order, *setting, folder)))
            return
        except torch.OutOfMemoryError:
            if setting == RECOMPUTED:
                raise
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
