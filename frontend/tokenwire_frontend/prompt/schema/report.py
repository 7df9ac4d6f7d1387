"""What compiling one schema has to tell, and the limit on its work. Paths are JSON pointers into the user's schema."""

from tokenwire._common.notes import MAX_NOTES, NoteKind

TOO_COMPLEX = "has too many combinations of subschemas to compile: simplify it"
_MAX_PATH_CHARS = 160


class SchemaError(Exception):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path} {problem}")


def child_path(path: str, key: str | int) -> str:
    joined = f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"
    return joined if len(joined) <= _MAX_PATH_CHARS else f"#...{joined[-_MAX_PATH_CHARS:]}"


class SchemaReport:
    def __init__(self, steps: int) -> None:
        self.steps = self.steps_left = steps
        self.notes: dict[tuple[NoteKind, str], None] = {}
        self.needs_check = False
        """The grammar allows some output that the schema does not."""

    def spend(self, steps: int, path: str) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise SchemaError(path, TOO_COMPLEX)

    def afford(self, steps: int) -> bool:
        """Spends steps on enforcing something that could be left to the check, while over half of all are left."""
        if affordable := self.steps_left - steps > self.steps // 2:
            self.steps_left -= steps
        return affordable

    def unenforced(self, path: str, keyword: str) -> None:
        message = f"{path}/{keyword} is not fully enforced while generating, and is checked on the finished output"
        if not self.needs_check or len(self.notes) < MAX_NOTES:
            self.notes[NoteKind.UNENFORCED_SCHEMA, message] = None
        self.needs_check = True

    def adapted(self, path: str, what: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes[NoteKind.ADAPTED_SCHEMA, f"{path} {what}"] = None
