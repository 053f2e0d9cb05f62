"""YAML 1.2, parsed with bounds on the time and memory that a file can cost."""

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError

from loadmaster.errors import InputError

# The parser is pure Python and takes some 50 microseconds a value, so these keep any file to a second or two.
MAX_CHARACTERS = 256 * 2**10
MAX_VALUES = 20_000


def parse_yaml(text: str, label: str, *, max_depth: int) -> object:
    """The one document in `text`. `label` names its file in messages."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{label} is larger than {MAX_CHARACTERS >> 10} KiB, the most read as YAML: use a .json file")
    # Text pasted from a web page is indented with no-break spaces, which YAML would take as part of each key.
    text = text.replace("\u00a0", " ")
    try:
        _check_size(text, label, max_depth)
        documents = [document for document in _parser().load_all(text) if document is not None]
    except InputError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{label}, line {mark.line + 1}, column {mark.column + 1}" if mark else label
        raise InputError(f"{where}: not YAML: {_cause(error)}") from None
    # The parser lets errors of any type through for such things as the date 2024-13-01 and `!!bool maybe`.
    except Exception as error:
        raise InputError(f"{label}: not YAML: {_one_line(str(error)) or 'a value does not fit its tag'}") from None
    if len(documents) > 1:
        raise InputError(f"{label} holds {len(documents)} YAML documents, separated by ---: keep one")
    if not documents:
        raise InputError(f"{label} is empty")
    return documents[0]


def _parser() -> YAML:
    parser = YAML(typ="safe", pure=True)
    parser.composer.warn_double_anchors = False
    return parser


def _check_size(text: str, label: str, max_depth: int) -> None:
    """Counts the values that the document would have with its aliases expanded, without expanding them."""
    values = 0
    size_of: dict[str, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in _parser().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before = unclosed.pop()
            if anchor:
                size_of[anchor] = values - values_before
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise InputError(f"{label}, line {event.start_mark.line + 1}: an alias refers to what contains it")
            values += size_of.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            values += 1
        if len(unclosed) > max_depth:
            raise InputError(f"{label} is nested more than {max_depth} levels deep")
        if values > MAX_VALUES:
            raise InputError(f"{label} holds more than {MAX_VALUES:,} values, counting each use of an alias")


def _cause(error: MarkedYAMLError) -> str:
    problem = error.problem or error.context or "cannot be parsed"
    if "'\\t'" in problem:
        return "a tab is not allowed here; use spaces"
    return _one_line(problem)


def _one_line(message: str) -> str:
    return " ".join(message.split())[:200]
