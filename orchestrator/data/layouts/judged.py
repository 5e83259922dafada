"""The layouts of `kto`: answers that are each marked as good or bad, or pairs, which give one of each."""

from typing import Any

from orchestrator.data.chats import Chat
from orchestrator.data.columns import find_column, first_of, truth_of
from orchestrator.data.layouts.conversations import messages_in
from orchestrator.data.layouts.preferences import preference
from orchestrator.data.layouts.records import Judged, Layout, LayoutRequest, Names, Pair, Preference
from orchestrator.data.layouts.supervised import supervised
from orchestrator.data.rows import Cells, RowError, shown
from orchestrator.spec.task_keys import label_text

_VERDICTS = {
    **dict.fromkeys(("good", "desirable", "chosen", "yes", "👍"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "no", "-1", "👎"), False),
}


def judged(request: LayoutRequest, names: Names) -> Layout:
    keys = request.keys.keys()
    has_verdicts = keys & {"label", "label_map", "completion"} or first_of(names, "label", "kto_tag")
    if keys & {"chosen", "rejected"} or (not has_verdicts and find_column("chosen", names)):
        return _unpaired(request, names)
    column = request.label_column(names, "kto_tag")
    renamed = request.keys.get("label_map", {})
    answered = whole_answer(request.without("label", "label_map"), [name for name in names if name != column])

    def read(cells: Cells) -> Judged:
        answer = answered.read(cells)
        assert isinstance(answer, Pair | Chat)
        return Judged((answer,), (_is_good(cells[column], column, renamed),))

    return answered._replace(name=f"{answered.name}, and label", read=read, columns=(*answered.columns, column))


def whole_answer(request: LayoutRequest, names: Names) -> Layout:
    """Reads the rows of `sft`, and Axolotl's names for their columns. Of a chat, only the last turn is the answer."""
    aliases = {} if request.keys else _aliases(names)
    layout = supervised(request, [aliases.get(name, name) for name in names])
    own_names = {alias: name for name, alias in aliases.items()}

    def read(cells: Cells) -> Pair | Chat:
        if (column := own_names.get("messages")) and not messages_in(cells[column], column):
            raise RowError(f"the row has no prompt, and {shown(column)} is not a whole chat. Set data.prompt.")
        record = layout.read(cells | {alias: cells[name] for name, alias in aliases.items()})
        assert isinstance(record, Pair | Chat)
        return record._replace(trained=record.trained[-1:]) if isinstance(record, Chat) else record

    columns, prompt_columns = (
        tuple(own_names.get(name, name) for name in read_names)
        for read_names in (layout.columns, layout.prompt_columns)
    )
    return Layout(layout.name, read, columns, prompt_columns)


def _aliases(names: Names) -> dict[str, str]:
    completion = find_column("completion", names)
    if not completion or first_of(names, "prompt", "output"):
        return {}
    if prompt := first_of(names, "messages", "conversations"):
        return {prompt: "prompt"}
    if find_column("instruction", names):
        return {completion: "output"}
    if prompt := first_of(names, "question", "query"):
        return {prompt: "prompt"}
    return {completion: "messages"}


def _unpaired(request: LayoutRequest, names: Names) -> Layout:
    if foreign := sorted(request.keys.keys() & {"label", "label_map", "completion"}):
        raise RowError(f"data.{foreign[0]} does not go with data.chosen and data.rejected. Remove one or the other.")
    pairs = preference(request, names)

    def read(cells: Cells) -> Judged:
        pair = pairs.read(cells)
        assert isinstance(pair, Preference)
        return Judged(pair, (True, False))

    return pairs._replace(read=read)


def _is_good(value: Any, column: str, renamed: dict[str, Any]) -> bool:
    word = str(label_text(value)).strip()
    word = str(renamed.get(word, word))
    verdict = _VERDICTS.get(word.lower(), truth_of(word))
    if verdict is None:
        raise RowError(
            f"the column {shown(column)} holds {shown(value)}, which says neither good nor bad. Write true or false, "
            f"or tell which it is in data.label_map, as in {{{shown(word)}: true}}."
        )
    return verdict
