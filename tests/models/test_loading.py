import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from orchestrator import JobError
from orchestrator.models import saving
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import Notice
from tests.support.ranks import assign, train_all, train_here
from tests.support.reference import mean_loss
from tests.support.tiny import altered_copy, load_plain, write_rows


def weights_of(job):
    return ModelLoader(job.with_defaults(), print).load(torch.device("cpu")).model.state_dict()


def test_sharded_and_pickled_files_load_like_a_single_one(tiny_job, tiny_model, tmp_path):
    expected, model = weights_of(tiny_job()), load_plain(tiny_model())
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    assert (tmp_path / "sharded/model.safetensors.index.json").exists()
    for name in ("sharded", "pickled"):
        torch.testing.assert_close(weights_of(tiny_job({"model.path": str(tmp_path / name)})), expected, rtol=0, atol=0)


class _RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_runs_no_code(tiny_job, tiny_model, tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    torch.save({"weight": _RunsCode(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(JobError, match="holds more than tensors"):
        weights_of(tiny_job({"model.path": str(tmp_path)}))
    assert not (tmp_path / "ran").exists()


def test_a_missing_weight_is_an_error_under_zero_3_too(tiny_job, tiny_model, tmp_path):
    model = altered_copy(tiny_model(), tmp_path / "model", lambda weights: weights.pop("model.norm.weight"))
    for outcome in train_all(
        {zero: assign(tiny_job({"model.path": model}), workers=2, zero=zero) for zero in (0, 3)}
    ).values():
        assert isinstance(outcome.error, JobError)
        assert "lacks weights that its config asks for: model.norm.weight" in str(outcome.error)


def test_weights_that_are_left_over_are_named(tiny_job):
    (notice,) = train_here(assign(tiny_job({"model.config.num_hidden_layers": 1}), kernels="reference")).of(Notice)
    assert notice.warning and "not used: model.layers.1." in notice.message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.config.hidden_size": 64}, "has shape"),
        ({"model.config.atention_dropout": 0.1}, "Did you mean 'attention_dropout'"),
        ({"adapter": {"type": "lora", "targets": ["q_proj", "v_prog"]}}, "'v_prog' matches no linear.*'v_proj'"),
        ({"adapter": {"type": "ia3", "targets": ["lm_head"]}}, "the output head go into adapter.also_train"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(tiny_job, changes, message):
    with pytest.raises(JobError, match=message):
        weights_of(tiny_job(changes))


def test_an_adapter_that_no_gradient_reaches_is_refused_before_step_1(tiny_job, tiny_model):
    """Without an encoder, GPT-2 never calls its cross-attention."""
    adapter = {"type": "lora", "also_train": ["crossattention"]}
    job = tiny_job({"model.path": str(tiny_model("gpt2", add_cross_attention=True)), "adapter": adapter})
    outcome = train_here(assign(job, recompute=1.0))
    assert isinstance(outcome.error, JobError)
    assert "no gradient reaches transformer.h.0.crossattention" in str(outcome.error)


def test_a_model_that_sees_later_tokens_is_refused(tiny_job, tiny_model):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    outcome = train_here(assign(tiny_job({"model.path": str(tiny_model("bert", vocab_size=259, **sizes))})))
    assert "sees later tokens" in str(outcome.error)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_random_weights_follow_the_architecture_and_the_seed(tiny_job, tiny_model, family):
    drawn = weights_of(tiny_job({"model.init": "random"}, family))
    reseeded = weights_of(tiny_job({"model.init": "random", "train.seed": 1}, family))
    for name, usual in load_file(tiny_model(family) / "model.safetensors").items():
        if usual.std() == 0:
            assert torch.equal(drawn[name], usual), name
        elif name != "lm_head.weight":
            assert drawn[name].std() == pytest.approx(usual.std(), rel=0.25), name
            assert not torch.equal(drawn[name], reseeded[name]), name


def test_random_weights_depend_neither_on_their_neighbours_nor_on_the_plan(tiny_job, tiny_rows):
    random = {"model.init": "random", "adapter": "dora"}
    deep, shallow = (weights_of(tiny_job({**random, "model.config.num_hidden_layers": depth})) for depth in (2, 1))
    torch.testing.assert_close(shallow, {name: deep[name] for name in shallow}, rtol=0, atol=0)
    sharded = train_all({0: assign(tiny_job(random), workers=3, zero=3)})[0]
    assert sharded.curve == pytest.approx(train_here(assign(tiny_job(random))).curve, rel=1e-4)
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(f"{sharded.assignment.job.output.path}/model")
    assert mean_loss(saved, tiny_rows["eval"]).item() == pytest.approx(sharded.eval_losses[-1], rel=1e-5)


def test_a_large_model_is_saved_in_shards(tiny_job, tiny_rows, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 30_000)
    outcome = train_here(assign(tiny_job()))
    folder = Path(outcome.assignment.job.output.path, "model")
    assert len(set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    assert mean_loss(load_plain(folder), tiny_rows["eval"]).item() == pytest.approx(outcome.eval_losses[-1], rel=1e-5)


@pytest.mark.slow
def test_no_rank_holds_the_whole_model_while_it_is_loaded_or_saved(tiny_job, tiny_model, tmp_path):
    """Each of two ranks is capped below the weights' size. A random base is saved whole beside its adapter."""
    model = tiny_model(hidden_size=768, intermediate_size=3072, num_hidden_layers=12)
    cap = (model / "model.safetensors").stat().st_size * 9 // 10
    data = write_rows(tmp_path / "row.jsonl", [{"question": "a", "answer": "b"}])
    changes = {"model.path": str(model), "adapter": "ia3", "data.train": str(data), "data.eval": None, "train.steps": 1}
    changes["resources.device_memory"] = cap
    jobs = {
        init: assign(tiny_job({**changes, "model.init": init}), workers=2, zero=3) for init in ("pretrained", "random")
    }
    for outcome in train_all(jobs).values():
        assert outcome.error is None, outcome.error
    assert Path(jobs["random"].job.output.path, "model/base/model.safetensors").stat().st_size > cap
    unsharded = train_all({0: assign(tiny_job(changes))})[0]
    assert re.search("MemoryError|can't allocate memory", str(unsharded.error))
