"""The layouts of `reward`: preference pairs with an optional margin, and the rows that `predict` scores."""

from orchestrator.data.chats import Chat
from orchestrator.data.columns import find_column, is_missing
from orchestrator.data.layouts.judged import whole_answer
from orchestrator.data.layouts.preferences import preference
from orchestrator.data.layouts.records import Layout, LayoutRequest, Names, Pair, Preference, Ranked
from orchestrator.data.numbers import number_in
from orchestrator.data.rows import Cells, RowError


def ranked_pair(request: LayoutRequest, names: Names) -> Layout:
    column = find_column("margin", names)
    pairs = preference(request, [name for name in names if name != column])

    def read(cells: Cells) -> Ranked:
        pair = pairs.read(cells)
        assert isinstance(pair, Preference)
        if column is None or is_missing(cells[column]) or cells[column] == "":
            return Ranked(pair)
        return Ranked(pair, number_in(cells[column], column))

    return pairs._replace(read=read, columns=(*pairs.columns, *filter(None, [column])))


def to_be_scored(request: LayoutRequest, names: Names) -> Layout:
    """Reads a pair, or a prompt with one answer, or a whole text. They take the form of the run's examples."""
    request = request._replace(as_chats=request.as_chats or request.has_chat_template)
    of_one_answer = request.without("chosen", "rejected")
    try:
        return ranked_pair(request, names)
    except RowError:
        pass
    for attempt in (of_one_answer, of_one_answer._replace(keys={})):
        try:
            return _alone(whole_answer(attempt, names))
        except RowError:
            continue
    if not find_column("text", names):
        raise RowError(
            "a row to be scored needs the columns prompt and completion, or messages, or chosen and rejected, or text."
        )
    template = request.template("text")
    text = template.bind(names)
    return Layout("text", lambda cells: Ranked((text(cells),)), template.columns(names))


def _alone(answered: Layout) -> Layout:
    def read(cells: Cells) -> Ranked:
        answer = answered.read(cells)
        assert isinstance(answer, Pair | Chat)
        if isinstance(answer, Chat) and not answer.trained:
            raise RowError("the chat has no answer of the assistant's to score. Add it.")
        return Ranked((answer,))

    return answered._replace(read=read)
