"""A base that is published quantized trains as its dequantized twin does, and stays quantized in memory."""

import functools
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator import JobError
from orchestrator.models.loading import ModelLoader, weightless_model
from orchestrator.models.quantization.layers import quantized_weights
from orchestrator.models.quantize import quantized_by_name
from orchestrator.planner.traced_model import RowShape, TracedModel
from orchestrator.spec.events import Notice, ignore
from tests.support.published import PUBLISHED, save_published
from tests.support.quantized import FORMS, change_config, save_quantized
from tests.support.ranks import assign, train_all, train_here
from tests.support.reference import mean_loss, reference_curve
from tests.support.runs import load_export

CPU = torch.device("cpu")
LORA = {"type": "lora", "rank": 4}
# With AVX-512, bitsandbytes' own layers dequantize wrongly unless each row is whole blocks of 64.
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128}
DENSE = [
    ("qwen3", "nf4-unsloth"),
    ("qwen3", "fp4"),
    ("qwen3", "fp8-block"),
    ("qwen3", "int4"),
]
OTHERS = [
    ("gpt2", "nf4"),
    ("qwen3", "fp8-ragged"),
    ("qwen3", "fp8-tensor"),
    ("qwen3", "int4-asymmetric"),
    ("qwen3", "int4-channel"),
]
CASES = DENSE + OTHERS


def cases(default, slow=()):
    marked = [pytest.param(case, marks=pytest.mark.slow) for case in slow if case not in default]
    return pytest.mark.parametrize("case", [*default, *marked], ids="-".join)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tiny_model):
    @functools.cache
    def plain(family):
        if family not in PUBLISHED:
            return tiny_model(family)
        changes = WHOLE_BLOCKS if family == "qwen3" else {}
        return save_published(tmp_path_factory.mktemp(family), family, **changes)

    @functools.cache
    def quantized(family, form):
        return save_quantized(tmp_path_factory.mktemp(family), plain(family), form)

    return quantized


@pytest.fixture(scope="module")
def job_on(tiny_job):
    def job(folder, changes=None):
        return tiny_job({"model.path": str(folder), "adapter": LORA, **(changes or {})})

    return job


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda *case: shutil.copytree(saved(*case).folder, tmp_path / "model")


def notices(events):
    return " ".join(event.message for event in events if isinstance(event, Notice))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@cases(CASES)
def test_weights_stay_quantized_and_have_the_values_that_their_library_gives(case, precision, saved, job_on):
    events = []
    job, twin_job = (job_on(folder, {"train.precision": precision}).with_defaults() for folder in saved(*case))
    model = ModelLoader(job, events.append).load(CPU).model
    twin = dict(ModelLoader(twin_job, ignore).load(CPU).model.named_parameters())
    quantized = quantized_weights(model)
    assert quantized and not [event for event in events if event.warning]
    for name, parameter in model.named_parameters():
        value = quantized[parameter].unpack(parameter) if parameter in quantized else parameter
        assert torch.equal(value, twin[name]), name
    bits = 8 * sum(flat.nbytes for flat in quantized) / sum(weight.shape.numel() for weight in quantized.values())
    assert bits <= (8.5 if "fp8" in case[1] else 6.5)  # tiny groups have many scales


@cases(CASES)
def test_the_planner_knows_the_weights_sizes_from_the_config_alone(case, saved, job_on, tmp_path):
    shutil.copy(saved(*case).folder / "config.json", tmp_path)
    planned = weightless_model(job_on(tmp_path).with_defaults())
    loaded = ModelLoader(job_on(saved(*case).folder).with_defaults(), ignore).model
    sizes = {name: weight.nbytes for name, weight in quantized_by_name(loaded).items()}
    predicted = {name: weight.nbytes for name, weight in quantized_by_name(planned).items()}
    assert predicted == pytest.approx(sizes, rel=0.01)


@cases([("qwen3", "fp8-ragged"), ("qwen3", "int4-asymmetric")], CASES)
def test_the_planner_traces_the_dequantization(case, saved, job_on):
    traced = TracedModel(job_on(saved(*case).folder).with_defaults())
    traced.training((RowShape(16, 0, 8),), 0.0, "cpu")
    assert traced.untraceable is None


def test_no_dequantized_weight_is_kept_for_the_backward_pass(saved, job_on):
    model = ModelLoader(job_on(saved("qwen3", "fp8-block").folder).with_defaults(), ignore).load(CPU).model
    smallest = min(weight.shape.numel() for weight in quantized_weights(model).values())
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model.model(input_ids=torch.ones(1, 3, dtype=torch.long))
    assert 0 < max(tensor.numel() for tensor in kept) < smallest


@cases([("qwen3", "fp8-block")], DENSE)
def test_one_worker_learns_what_a_plain_loop_does_on_the_dequantized_weights(case, saved, job_on, tiny_rows):
    job, twin_job = map(job_on, saved(*case))
    assert train_here(assign(job)).curve == pytest.approx(reference_curve(twin_job, tiny_rows["train"]), rel=1e-4)


@pytest.fixture(scope="module")
def sharded(saved, job_on):
    assignments = {}
    for case in CASES:
        for precision in ("fp32", "bf16"):
            job = job_on(saved(*case).folder, {"train.precision": precision})
            assignments[case, precision] = assign(job, workers=3, zero=3)
        twin_job = job_on(saved(*case).twin, {"train.precision": "bf16"})
        assignments[case, "bf16 twin"] = assign(twin_job, workers=3, zero=3)
    return train_all(assignments)


@cases([], CASES)
def test_zero_3_learns_what_the_dequantized_weights_do(case, sharded, saved, job_on, tiny_rows):
    twin_job = job_on(saved(*case).twin)
    if case in DENSE:
        expected = reference_curve(twin_job, tiny_rows["train"])
    else:
        expected = train_here(assign(twin_job)).curve
    assert sharded[case, "fp32"].curve == pytest.approx(expected, rel=1e-4)
    # Under the same plan the weights have the same bits, unless DeepSpeed's casts have touched codes or scales.
    assert sharded[case, "bf16"].curve == pytest.approx(sharded[case, "bf16 twin"].curve, rel=1e-3)


@cases([("qwen3", "int4")], [case for case in CASES if case[1] != "fp8-ragged" and case[0] != "gpt2"])
def test_eval_predict_and_both_exports_give_the_runs_model(case, saved, job_on, train, tiny_rows, tmp_path):
    """transformers itself refuses FP8 blocks that do not divide a matrix."""
    job = job_on(saved(*case).folder, {"train.learning_rate": 2e-2})
    run = train(job)
    loss = run.summary["eval"]["loss"]
    assert loss != pytest.approx(run.summary["eval_before"]["loss"], rel=1e-3)
    assert orchestrator.evaluate(run, quiet=True)["loss"] == pytest.approx(loss, rel=1e-5)
    [prediction] = orchestrator.predict(run, [{"question": "ab"}], max_new_tokens=4, quiet=True)["prediction"]
    logits = {}
    for merge in (True, False):
        folder = orchestrator.export(run, tmp_path / f"merge-{merge}", merge=merge, quiet=True)
        model, tokenizer = load_export(folder, job)
        assert isinstance(model, peft.PeftModel) != merge
        prompt = torch.tensor([tokenizer.encode("ab=")])
        model.train()  # else bitsandbytes switches to a coarser bf16 kernel; these models have no dropout
        assert mean_loss(model, tiny_rows["eval"]).item() == pytest.approx(loss, rel=1e-4)
        logits[merge] = model(input_ids=prompt).logits
        answer = model.generate(input_ids=prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True).strip() == prediction
    torch.testing.assert_close(logits[True], logits[False], atol=1e-4, rtol=1e-4)
    assert "quantization_config" not in (tmp_path / "merge-True/config.json").read_text()


def test_plan_refuses_to_train_all_weights(saved, job_on):
    job = job_on(saved("qwen3", "fp8-block").folder, {"adapter": None})
    with pytest.raises(JobError, match=r"adapter: .* is published in FP8.* Set adapter: lora"):
        orchestrator.plan(job, gpu="T4")


def test_nf4_rounds_fp8_weights_as_it_does_their_values(saved, job_on):
    events = []
    job, twin_job = (job_on(folder, {"model.quantization": "nf4"}) for folder in saved("qwen3", "fp8-block"))
    ours = ModelLoader(job.with_defaults(), events.append).load(CPU).model
    twin = ModelLoader(twin_job.with_defaults(), ignore).load(CPU).model
    assert quantized_by_name(ours) == quantized_by_name(twin)
    for flat, expected in zip(quantized_weights(ours), quantized_weights(twin), strict=True):
        assert torch.equal(flat.view(torch.uint8), expected.view(torch.uint8))
    assert "only a merged export" in notices(events)


def test_nf4_leaves_an_nf4_upload_and_its_skipped_modules_as_they_are(saved, job_on):
    folder = saved("qwen3", "nf4-unsloth").folder
    asked, unasked = (job_on(folder, {"model.quantization": value}).with_defaults() for value in ("nf4", "none"))
    weights = quantized_by_name(weightless_model(asked))
    assert weights == quantized_by_name(weightless_model(unasked))
    assert "model.layers.0.mlp.up_proj.weight" in weights and "model.layers.1.mlp.up_proj.weight" not in weights


@pytest.mark.parametrize(("form", "name"), [("fp4", "FP4"), ("int4", "compressed-tensors int4")])
def test_nf4_over_another_4_bit_format_is_refused(form, name, saved, job_on):
    with pytest.raises(JobError, match=rf"model\.quantization: .* published in {name}.* Remove model\.quantization"):
        weightless_model(job_on(saved("qwen3", form).folder, {"model.quantization": "nf4"}).with_defaults())


def compressed(storage="pack-quantized", inputs=None, **changes):
    config = FORMS["int4"].config
    group = config["config_groups"]["group_0"]
    group = group | {"weights": group["weights"] | changes, "input_activations": inputs}
    return config | {"format": storage, "config_groups": {"group_0": group}}


REFUSED = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "awq": {"quant_method": "awq", "bits": 4, "version": "gemm"},
    "bitsandbytes in 8 bits": {"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False},
    "MLX": {"bits": 4, "group_size": 64},
    "experts in fp4": {"quant_method": "fp8", "expert_dtype": "fp4"},
    "int8": compressed(num_bits=8),
    "float8": compressed("float-quantized", type="float", num_bits=8),
    "nvfp4": compressed("nvfp4-pack-quantized", type="float"),
    "quantized activations": compressed(inputs={"num_bits": 8}),
    "actorder": compressed(actorder="group"),
    "cannot be read": {"quant_method": "fp8", "weight_block_size": 128},
}


@pytest.mark.parametrize("name", REFUSED)
def test_plan_refuses_other_formats_by_name(name, copy_of, job_on):
    folder = copy_of("qwen3", "fp8-block")
    change_config(folder, quantization_config=REFUSED[name])
    with pytest.raises(JobError, match=rf"model\.path: .*{name}.* Use the model that it was made from"):
        orchestrator.plan(job_on(folder), gpu="T4")


def test_a_random_start_has_no_use_for_the_files_format(copy_of, job_on):
    folder = copy_of("qwen3", "fp8-block")
    change_config(folder, quantization_config=REFUSED["gptq"])
    assert not quantized_weights(ModelLoader(job_on(folder, {"model.init": "random"}).with_defaults(), ignore).model)


@pytest.mark.parametrize(
    ("form", "lost", "error"),
    [
        ("nf4-unsloth", "weight.nested_absmax", "the files lack .*q_proj.weight.nested_absmax"),
        ("int4", "weight_scale", "the files lack .*q_proj.weight_scale"),
        ("fp8-block", "weight_scale_inv", "q_proj.weight is in FP8, but has no scales"),
    ],
)
def test_a_lost_part_of_a_weight_is_named(form, lost, error, copy_of, job_on):
    folder = copy_of("qwen3", form)
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"model.layers.0.self_attn.q_proj.{lost}"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(JobError, match=error):
        ModelLoader(job_on(folder).with_defaults(), ignore).load(CPU)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"quantization_config": FORMS["fp8-ragged"].config}, "is not in FP8 as the quantization_config"),
        ({"intermediate_size": 96}, r"has shape \[64, 128\], but the config asks for \[64, 96\]"),
    ],
)
def test_files_that_contradict_their_config_are_refused(changes, error, copy_of, job_on):
    folder = copy_of("qwen3", "fp8-block")
    change_config(folder, **changes)
    with pytest.raises(JobError, match=error):
        ModelLoader(job_on(folder).with_defaults(), ignore).load(CPU)


def test_the_files_decide_what_is_quantized_and_a_wrong_plan_is_told_of(copy_of, job_on):
    folder = copy_of("qwen3", "nf4-unsloth")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    change_config(folder, quantization_config=config | {"llm_int8_skip_modules": None})
    events = []
    model = ModelLoader(job_on(folder).with_defaults(), events.append).load(CPU).model
    assert "model.layers.1.mlp.up_proj.weight" not in quantized_by_name(model)
    assert "3 weights, such as model.layers.1.mlp.gate_proj.weight, are held unquantized" in notices(events)
