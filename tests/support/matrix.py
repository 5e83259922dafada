"""The matrix of published models: each is planned, trained and exported with LoRA, with QLoRA and with all weights.

`docs/write_models.py` records and shows its results, and `tests/models/test_published.py` holds them against a new run.
A case is trained twice: as a whole run on one worker, which is then exported, and on two ZeRO-3 workers, which all
cases share in one launch.
"""

import contextlib
import functools
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import torch
import transformers

import orchestrator
from orchestrator import Job, JobError
from orchestrator.commands.trained.weights import trained
from orchestrator.models.loading import ModelLoader
from orchestrator.models.merging import merged_tensors
from orchestrator.models.saving import save_model, save_whole_model
from orchestrator.models.tensor_files import LazyTensor
from orchestrator.spec.events import ignore
from orchestrator.storage.location import Location
from tests.support.published import PUBLISHED, load_published, save_published, stored_weights
from tests.support.ranks import assign, train_all
from tests.support.reference import reference_curve
from tests.support.tasks import KEYS, LABELS, class_logits, mean_loss_of, with_answers
from tests.support.tiny import byte_tokenizer, uneven_rows, write_rows

_LORA = {"adapter": {"type": "lora", "rank": 4}}
METHODS = {"lora": _LORA, "qlora": {**_LORA, "model.quantization": "nf4"}, "full": {}}
CHECKS = ("plans", "packs", "stage0", "stage3", "exports")
LORA_CHECKS = ("targets", "generates", "dpo", "classification")
"""These are made with LoRA only."""
RECORD = Path(__file__).parents[1] / "models" / "published.json"
PASSED = "yes"

_ROWS = with_answers(uneven_rows(12))
_TRAIN = {"batch_size": 4, "steps": 3, "learning_rate": 3e-3, "weight_decay": 0.0, "warmup": 1, "precision": "fp32"}
_TOKENS = torch.arange(40, 100, 2)[None]
_CPU = torch.device("cpu")


class Cell(NamedTuple):
    model: str
    method: str
    check: str

    @property
    def id(self):
        return "-".join(self)


CELLS = [
    *itertools.starmap(Cell, itertools.product(PUBLISHED, METHODS, CHECKS)),
    *itertools.starmap(Cell, itertools.product(PUBLISHED, ["lora"], LORA_CHECKS)),
]


def recorded_results():
    """Returns the result of each cell, by its id."""
    return json.loads(RECORD.read_text())


class Matrix:
    """Runs the chosen cells. Each piece of work is done once, when it is first needed."""

    def __init__(self, folder, cells):
        rows = write_rows(Path(folder, "rows.jsonl"), uneven_rows(len(_ROWS)))
        bases = {name: save_published(Path(folder, name), name) for name in {cell.model for cell in cells}}
        self._cases = {cell[:2]: Case(cell.model, cell.method, bases[cell.model], rows) for cell in cells}
        self._sharded = [cell[:2] for cell in cells if cell.check == "stage3"]

    def result(self, cell):
        """Returns what the manual says of the cell, and raises an error if its check fails."""
        case = self._cases[cell[:2]]
        if cell.check == "stage3":
            case.sharded_assignment()  # raises what has kept the case out of the launch
            case.check_sharded(self._sharded_outcomes[cell[:2]])
            return PASSED
        return getattr(case, cell.check)() or PASSED

    @functools.cached_property
    def _sharded_outcomes(self):
        assignments = {}
        for key in self._sharded:
            with contextlib.suppress(Exception):
                assignments[key] = self._cases[key].sharded_assignment()
        return train_all(assignments)


class Case:
    """One model with one method. Its public methods are the checks."""

    def __init__(self, name, method, base, rows):
        self.name = name
        self.method = method
        self.base = base
        self.folder = base.with_name(f"{name}-{method}")
        self.job = Job(
            task="sft",
            model={"path": str(base)},
            data={"train": str(rows), "prompt": "{question}=", "completion": "{answer}"},
            train=_TRAIN,
            output={"path": str(self.folder / "run")},
        ).replace(METHODS[method])

    def plans(self):
        """A GPU's plan comes from a trace of the model, and counts the language model's weights alone."""
        answer = orchestrator.plan(self.job.replace({"train.precision": "bf16"}), gpu="A100")
        assert answer.fits
        assert not [note for note in answer.notes if "trace" in note], answer.notes
        language_model = self._without_towers(load_published(self.base, self.name))
        adapter = answer.trainable_parameters if self.job.adapter else 0
        assert answer.parameters - adapter == sum(weight.numel() for weight in language_model.values())

    def packs(self):
        assert self._run.summary["plan"]["packing"], "the planner does not offer packing"
        self.stage0()

    def stage0(self):
        assert _curve(self._run) == pytest.approx(self._reference, rel=1e-4)

    def sharded_assignment(self):
        """The whole run is packed, so one method of each model shows here that padded rows give the same."""
        packs = self.method != "lora" and self._run.summary["plan"]["packing"]
        job = self.job.replace({"output.path": str(self.folder / "sharded")})
        return assign(job, workers=2, zero=3, recompute=1.0, packing=packs)

    def check_sharded(self, outcome):
        assert outcome.curve == pytest.approx(self._reference, rel=1e-4)
        saved = self._load(self.folder / "sharded" / "model")
        # Adam turns the rounding of tiny gradients into whole steps, so two plans' weights agree less than curves do.
        assert (_logits(saved) - self._run_logits).norm() < 0.02 * (self._run_logits - self._start_logits).norm()
        if not self.job.adapter:
            self._check_what_is_kept(self.folder / "sharded" / "model")

    def exports(self):
        assert not torch.allclose(self._run_logits, self._start_logits, atol=1e-2), "an untrained model must not pass"
        whole = Path(orchestrator.export(self._run, self.folder / "whole", merge=bool(self.job.adapter), quiet=True))
        merged = load_published(whole, self.name)
        torch.testing.assert_close(_logits(merged), self._run_logits, rtol=1e-4, atol=1e-4)
        self._check_experts(merged)
        self._check_what_is_kept(whole)
        torch.testing.assert_close(_logits(self._load(self._saved)), self._run_logits, rtol=1e-4, atol=1e-4)
        if not self.job.adapter:
            self._check_what_is_kept(self._saved)

    def targets(self):
        """Returns the layers that the default adapter has weights for."""
        names = [name.partition(".lora_")[0].removesuffix(".base_layer") for name in stored_weights(self._saved)]
        return " ".join(sorted({name.rpartition(".")[2] for name in names}))

    def generates(self):
        """Prompts of unequal lengths share a batch in `predict`. Plain PEFT answers each alone."""
        prompts, tokenizer = ["a", "abcde" * 3], byte_tokenizer()
        rows = [{"question": prompt} for prompt in prompts]
        answers = orchestrator.predict(self._run, rows, max_new_tokens=12, quiet=True)["prediction"]
        model = self._load(self._saved)
        for prompt, answer in zip(prompts, answers, strict=True):
            given = torch.tensor([tokenizer.encode(prompt + "=")])
            written = model.generate(input_ids=given, max_new_tokens=12, do_sample=False)[0, given.shape[1] :]
            assert answer == tokenizer.decode([token for token in written.tolist() if token != 0]).strip()

    def dpo(self):
        job = self._job_for("dpo").replace({"train.steps": 2})
        model = self._load(self._untrained_adapter, is_trainable=True)
        mean_loss = mean_loss_of(job, _ROWS, load_published(self.base, self.name))
        expected = reference_curve(job, _ROWS, mean_loss, model=model)
        assert _curve(orchestrator.run(job, ray=False, quiet=True)) == pytest.approx(expected, rel=1e-3)

    def classification(self):
        """Where transformers has no class to load a classifier on, `plan` must say so."""
        job = self._job_for("classification")
        if PUBLISHED[self.name].model_class.config_class not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            with pytest.raises(JobError, match="transformers has a head for"):
                orchestrator.plan(job, gpu="A100")
            return "refused"
        run = orchestrator.run(job, ray=False, quiet=True)
        predicted = orchestrator.predict(run, _ROWS[:3], quiet=True)
        folder = Path(job.output.path, "model")
        config = transformers.AutoConfig.from_pretrained(folder)
        base = transformers.AutoModelForSequenceClassification.from_pretrained(self.base, config=config)
        model = peft.PeftModel.from_pretrained(base, folder)
        expected = torch.stack([class_logits(model, row).softmax(-1) for row in _ROWS[:3]])
        found = torch.tensor(predicted.iloc[:, -len(LABELS) :].to_numpy(), dtype=torch.float32)
        assert expected.std() > 0.01, "an untrained head must not pass"
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        return PASSED

    def _job_for(self, task):
        self.folder.mkdir(exist_ok=True)
        data = KEYS[task]["data"] | {"train": str(write_rows(self.folder / "answers.jsonl", _ROWS))}
        output = str(self.folder / task)
        return self.job.replace({**KEYS[task], "data": data, "output.path": output, "plan": {"zero": 0}})

    @property
    def _saved(self):
        return Path(self._run.path, "model")

    @functools.cached_property
    def _run(self):
        """The planner chooses whether to pack. The rows are so uneven that it does, if the model can be packed."""
        return orchestrator.run(self.job.replace({"plan": {"zero": 0}}), ray=False, quiet=True)

    @functools.cached_property
    def _run_logits(self):
        """These come from the last checkpoint, through the code that trained it."""
        with trained(str(self._run.path), "last", trust_code=False) as weights:
            return _logits(weights.loader(ignore).load(_CPU).model)

    @functools.cached_property
    def _start_logits(self):
        return _logits(load_published(self._start, self.name))

    @functools.cached_property
    def _reference(self):
        """The plain loop runs on the published class, with its towers, from the adapter's own random start."""
        if self.job.adapter:
            model = self._load(self._untrained_adapter, is_trainable=True)
        else:
            model = load_published(self.base, self.name).requires_grad_(False)
            for weight in self._without_towers(model).values():
                weight.requires_grad = True
        return reference_curve(self.job, _ROWS, model=model)

    @functools.cached_property
    def _untrained_adapter(self):
        loader, folder = self._loader(), self.folder / "untrained"
        model = loader.load(_CPU).model
        save_model(model, self.job.model, loader.layout(), Location(str(folder)), LazyTensor.of, writes=True)
        return folder

    @functools.cached_property
    def _start(self):
        """The folder of the weights that are trained on. For QLoRA those are the 4-bit ones, dequantized."""
        if self.job.model.quantization == "none":
            return self.base
        loader, folder = self._loader(), self.folder / "dequantized"
        for name, weight in loader.model.named_parameters():
            if weight.requires_grad:
                loader.trained[name] = functools.partial(torch.zeros, weight.shape)
        save_whole_model(loader.model, merged_tensors(loader), loader.layout(), Location(str(folder)), writes=True)
        return folder

    def _loader(self):
        return ModelLoader(self.job.with_defaults(), ignore)

    def _load(self, folder, **options):
        """Loads what a run saved in plain transformers or PEFT, where every matrix of an adapter must be set."""
        if not self.job.adapter:
            return load_published(folder, self.name)
        model = peft.PeftModel.from_pretrained(load_published(self._start, self.name), folder, **options)
        loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        torch.testing.assert_close(loaded, stored_weights(folder), rtol=0, atol=0)
        return model

    def _check_experts(self, merged):
        """The experts of a mixture are trained by every method, and QLoRA quantizes them."""
        published = load_published(self.base, self.name)
        start = load_published(self._start, self.name)
        for name, weight in self._without_towers(merged).items():
            if weight.dim() == 3 and "conv" not in name:
                assert not torch.equal(weight, start.get_parameter(name)), f"{name} was not trained"
                is_quantized = not torch.equal(start.get_parameter(name), published.get_parameter(name))
                assert is_quantized == (self.method == "qlora"), name

    def _check_what_is_kept(self, folder):
        """A whole model has the base's config, processor files, and names and shapes on disk, and its very towers."""
        published = PUBLISHED[self.name]
        stored = stored_weights(self.base)
        exported = stored_weights(folder)
        assert _shapes(exported) == _shapes(stored)
        towers = {tower.rpartition(".")[2] for tower in published.towers}
        for name in stored:
            if name in published.ignored_weights or towers & set(name.split(".")):
                assert torch.equal(exported[name], stored[name]), name
        for file in published.processor_files:
            assert (folder / file).read_bytes() == (self.base / file).read_bytes()
        config_class = published.model_class.config_class
        assert _settings(config_class.from_pretrained(folder)) == _settings(config_class.from_pretrained(self.base))

    def _without_towers(self, model):
        towers = PUBLISHED[self.name].towers
        return {name: weight for name, weight in model.named_parameters() if not name.startswith(towers)}


def _curve(run):
    return [step[key] for key in ("loss", "grad_norm") for step in run.metrics]


def _shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def _settings(config):
    """A part's dtype may be given or left to the whole."""
    settings = config.to_dict()
    for part in config.sub_configs:
        if settings.get(part):
            settings[part].pop("dtype")
    return settings


def _logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=_TOKENS, use_cache=False).logits
