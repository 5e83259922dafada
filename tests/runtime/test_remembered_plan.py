"""A start that nothing has changed for does not trace the model again."""

from orchestrator.runtime import remembered_plan


def test_a_plan_is_made_again_only_if_what_it_depends_on_has_changed(tiny_job, train, tmp_path, monkeypatch):
    made, choose_plan = [], remembered_plan.choose_plan
    monkeypatch.setattr(remembered_plan, "choose_plan", lambda *given: made.append(1) or choose_plan(*given))

    def plans_anew(keys):
        made.clear()
        run = train(tiny_job({"output.cache": str(tmp_path), "train.steps": 1, "data.eval": None, **keys}))
        assert run.summary["status"] == "finished"
        return bool(made)

    assert plans_anew({})
    assert not plans_anew({"train.learning_rate": 1e-4})
    assert plans_anew({"plan.recompute": 1.0}) and plans_anew({"data.prompt": "{question}?"})
    for file in (tmp_path / "planned").iterdir():
        file.write_text('{"plan": ')
    assert plans_anew({})
